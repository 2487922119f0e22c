"""The outcome of one check."""

from typing import Literal, NamedTuple

ADDRESS_CURE = "set SWITCHSUM_ADDRESS, or the agent's --address, to this host's on the fabric"


class Finding(NamedTuple):
    check: str
    verdict: Literal["ok", "warning", "failed"]
    detail: str
    cure: str = ""
