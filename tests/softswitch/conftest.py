import contextlib
import threading
from collections.abc import Callable, Iterator

import pytest

from softswitch.datapath import Datapath


@pytest.fixture
def bare() -> Iterator[Datapath]:
    """A datapath without ports."""
    with Datapath() as datapath:
        yield datapath


@pytest.fixture
def datapath(bare: Datapath) -> Datapath:
    """A datapath with ports 0 to 3 in memory."""
    for port in range(4):
        bare.add_port(port)
    return bare


@pytest.fixture
def start(bare: Datapath) -> Iterator[Callable[[], None]]:
    """Starts the forwarding thread."""
    thread = threading.Thread(target=bare.run)
    yield thread.start
    bare.stop()
    with contextlib.suppress(RuntimeError):  # never started
        thread.join()
