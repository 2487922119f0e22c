"""Errors whose message is one line for the user."""

import errno


class SwitchError(Exception):
    """The switch cannot start or go on."""


class ListenError(SwitchError):
    """An address cannot be listened on."""

    def __init__(self, what: str, address: str, error: Exception | None = None) -> None:
        self.busy = getattr(error, "errno", None) == errno.EADDRINUSE
        why = getattr(error, "strerror", None) or error or "gRPC refuses it"
        self.cause = f"cannot {what} {address}: {'the port is in use' if self.busy else why}"
        """Without a cure, for a caller that has its own."""
        super().__init__(f"{self.cause}; choose another address")


class ProgramError(SwitchError):
    """A pipeline is malformed, or uses something that the native switch lacks."""
