"""A plan as plain data, the same for both models. It is also what --json prints."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Vertex:
    """A switch that sums, or a parameter server."""

    name: str
    hosts: tuple[str, ...]
    """Those that send straight to it."""
    children: tuple["Vertex", ...] = ()


@dataclass(frozen=True)
class SubModel:
    share: float
    """Of the gradient."""
    slots: int | None
    """On each switch of its tree. The paper's model has none."""
    traffic: float
    """Bytes in a step, counted once for each link that they cross."""
    tree: Vertex


@dataclass(frozen=True)
class GroupPlan:
    name: str
    """The job's, with the group's number if it has several."""
    hosts: tuple[str, ...]
    gradient: int
    reason: str
    sub_models: tuple[SubModel, ...]
    peer_share: float = 0.0
    needed_slots: int | None = None
    useful_slots: int | None = None
    gain: float | None = None
    """On aggregation servers, the speed to expect, over that of a ring."""
    bottleneck: str | None = None


@dataclass(frozen=True)
class Use:
    """Of a switch's memory, in slots, or in bytes in the paper's model."""

    switch: str
    used: int
    size: int


@dataclass(frozen=True)
class Method:
    name: str
    traffic: float
    on_switches: float | None = None
    """The fraction of the gradients that switches sum."""
    host_link: float | None = None
    """The bytes that a host sends for each byte of gradient, on average."""


@dataclass(frozen=True)
class Result:
    model: str
    groups: tuple[GroupPlan, ...]
    switches: tuple[Use, ...]
    comparison: tuple[Method, ...]
    """No aggregation, first fit, this plan and the LP bound."""
    misfits: tuple[str, ...] = ()
    """What switches' tables have no room for."""
