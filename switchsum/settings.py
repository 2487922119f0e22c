"""What a training process takes from its environment. A bad value raises ValueError."""

from __future__ import annotations

import os
import socket
from pathlib import Path
from typing import Literal

from controlplane.api import invitation, nic
from hostagent.ipc.ports import Ports
from hostagent.ipc.request import CODECS, DEFAULT_CODEC, Codec

_SWITCH = {"1": True, "true": True, "on": True, "0": False, "false": False, "off": False}


def _get(name: str) -> str | None:
    return os.environ.get(name, "").strip() or None


def _switch(name: str, default: str) -> bool:
    if (value := (_get(name) or default).lower()) not in _SWITCH:
        raise ValueError(f"{name} is {value!r}; set it to 1 or 0")
    return _SWITCH[value]


def enabled() -> bool:
    """Whether groups that name Gloo, NCCL or no backend are to be ours."""
    return _switch("SWITCHSUM_ENABLE", "0")


def encrypts() -> bool:
    """Whether values are hidden from the switches and servers that add them."""
    return _switch("SWITCHSUM_ENCRYPT", "1")


def summary() -> bool:
    """Whether the first rank says which path the job starts on, and what it has gained."""
    return _switch("SWITCHSUM_SUMMARY", "1")


def controller() -> str | None:
    return _get("SWITCHSUM_CONTROLLER")


def secret() -> str:
    """What all of a job's hosts know and strangers do not. Empty without credentials."""
    try:
        invited = invitation.parse(controller() or "")
    except ValueError as error:
        raise ValueError(f"SWITCHSUM_CONTROLLER: {error}") from None
    return invited.token if invited else token() or ""


def token() -> str | None:
    return _get("SWITCHSUM_TOKEN")


def job() -> str | None:
    return _get("SWITCHSUM_JOB")


def agent() -> str | None:
    return _get("SWITCHSUM_AGENT")


def slurm_step() -> tuple[str | None, str | None]:
    """The ids of the job and the step with which Slurm will end this process."""
    return _get("SLURM_JOB_ID"), _get("SLURM_STEP_ID")


def ports() -> Ports | None:
    return None if (text := _get("SWITCHSUM_PORTS")) is None else Ports.parse(text)


def codec() -> Codec:
    if (bits := _get("SWITCHSUM_PRECISION")) is None:
        return DEFAULT_CODEC
    if bits not in (known := {str(precision): each for precision, each in CODECS.items()}):
        *others, last = known
        raise ValueError(
            f"SWITCHSUM_PRECISION is {bits!r}; set it to {', '.join(others)} or {last}"
        )
    return known[bits]


def forced_path() -> Literal["switch", "peer", "gossip"] | None:
    match path := (_get("SWITCHSUM_PATH") or "").lower():
        case "":
            return None
        case "switch":
            return "switch"
        case "peer":
            return "peer"
        case "gossip":
            return "gossip"
    raise ValueError(
        f"SWITCHSUM_PATH is {path!r}; set it to switch, gossip or peer, or leave it unset"
    )


def fallback() -> Literal["gossip", "peer"]:
    """What a script's own DistributedDataParallel does while the job has no leases."""
    match value := (_get("SWITCHSUM_FALLBACK") or "peer").lower():
        case "gossip":
            return "gossip"
        case "peer":
            return "peer"
    raise ValueError(f"SWITCHSUM_FALLBACK is {value!r}; set it to gossip or peer")


def authority() -> str | None:
    """The PEM text of the authority that signed the controller's certificate."""
    if (path := _get("SWITCHSUM_CA")) is None:
        return None
    try:
        return Path(path).read_text(errors="replace")
    except OSError as error:
        raise ValueError(f"SWITCHSUM_CA: cannot read {path}: {error.strerror}") from None


def address() -> str:
    """The IPv4 address at which other hosts reach this one.

    It is the first there is of: SWITCHSUM_ADDRESS, the address of Gloo's interface, the address
    that leads to MASTER_ADDR, and what the host's name resolves to, as for Gloo.
    """
    if chosen := _get("SWITCHSUM_ADDRESS"):
        return chosen
    if name := (_get("GLOO_SOCKET_IFNAME") or "").split(",")[0]:
        if found := next((own for own, card in nic.addresses().items() if card == name), None):
            return found
        raise ValueError(f"GLOO_SOCKET_IFNAME: {name} has no IPv4 address")
    if _get("MASTER_ADDR"):
        return spare_address() or "127.0.0.1"
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as probe:
        try:
            probe.bind((socket.gethostname(), 0))
        except OSError:
            return "127.0.0.1"
        return str(probe.getsockname()[0])


def address_for_gloo() -> str | None:
    """None if Gloo has been given its own."""
    return None if _get("GLOO_SOCKET_IFNAME") else address()


def spare_address() -> str | None:
    """The address that leads to MASTER_ADDR: a network that all hosts share, perhaps a second."""
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as probe:
        try:
            # This only asks the routing table; nothing is sent.
            probe.connect((_get("MASTER_ADDR") or "127.0.0.1", 9))
        except (OSError, UnicodeError):
            return None
        found: str = probe.getsockname()[0]
    return None if found.startswith("127.") else found
