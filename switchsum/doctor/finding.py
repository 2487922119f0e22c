"""The outcome of one check."""

from typing import Literal, NamedTuple

ADDRESS_CURE = "set SWITCHSUM_ADDRESS, or the agent's --address, to this host's on the fabric"


class Finding(NamedTuple):
    check: str
    verdict: Literal["ok", "warning", "failed"]
    detail: str
    cure: str = ""

    @staticmethod
    def of_error(check: str, error: object, cure: str) -> "Finding":
        """An error gives its own cure after a semicolon. `cure` is for one that has none."""
        detail, _, own = str(error).partition("; ")
        return Finding(check, "failed", detail, own or cure)
