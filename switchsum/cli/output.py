"""The commands' standard output, which may be closed, on a full disk, or only ASCII."""

import io
import os
import sys
from typing import Any


class OutputError(OSError):
    """Stdout takes no more. It is raised once, and what follows is dropped."""

    def __init__(self, cause: OSError) -> None:
        gone = isinstance(cause, BrokenPipeError)
        why = "its reader has gone" if gone else f"{cause.strerror}; send it elsewhere"
        super().__init__(f"cannot write to stdout: {why}")


class _Stdout(io.FileIO):
    failed = False

    def write(self, data: Any, /) -> int:
        if self.failed:
            return len(data)
        try:
            return super().write(data)
        except OSError as error:
            self.failed = True
            raise OutputError(error) from None


def guard() -> None:
    """From now on, a failed write raises OutputError, and no character fails to encode."""
    # The next socket would take the number of a closed stream, and get what is written to that.
    while (descriptor := os.open(os.devnull, os.O_RDWR)) <= 2:
        os.set_inheritable(descriptor, True)
    os.close(descriptor)
    if (stock := sys.stdout) is sys.__stdout__:
        sys.stdout = io.TextIOWrapper(
            io.BufferedWriter(_Stdout(1, "w", closefd=False)),
            encoding=getattr(stock, "encoding", None),
            errors="backslashreplace",
            line_buffering=os.isatty(1) or getattr(stock, "write_through", False),
        )
