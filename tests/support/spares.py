"""`switchsum serve` on bare machines."""

import re
import sys
import time

SWITCHSUM = [sys.executable, "-m", "switchsum"]


def said(process, pattern, seconds=120):
    """Wait until the process has printed something like that."""
    deadline = time.monotonic() + seconds
    while True:
        over = process.poll() is not None or time.monotonic() > deadline
        if found := re.search(pattern, process.output):
            return found
        assert not over, process.output
        time.sleep(0.02)


def stop(process):
    process.terminate()
    assert process.wait(60) == 0, process.output
