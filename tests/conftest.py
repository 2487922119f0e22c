import compileall
import os
import signal
from pathlib import Path


def pytest_configure():
    # A shell's background job ignores SIGINT, and so would every process that a test interrupts.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    os.environ.pop("SWITCHSUM_ENABLE", None)  # tests compare with the real Gloo


def pytest_sessionstart():
    # Under PYTHONDONTWRITEBYTECODE, each of a thousand processes would compile what it imports.
    for package in Path(__file__).parents[1].glob("*/__init__.py"):
        compileall.compile_dir(package.parent, quiet=2)


def pytest_addoption(parser):
    group = parser.getgroup("switch", "run tests/p4src/test_packets.py on your own switch")
    group.addoption("--p4runtime", metavar="HOST:PORT", help="its server. The suite resets it!")
    group.addoption("--device-id", type=int, default=1)
    group.addoption("--pipeline", metavar="DIR", help="the build to push, such as build/tofino1")
    group.addoption(
        "--cable",
        action="append",
        default=[],
        metavar="PORT=INTERFACE",
        help="four times: a port of one pipe, and this machine's interface that is cabled to it",
    )
