"""The stored forms of masks, saved values and the schedule.

Version 3 lies in an optimizer's parameter groups, which a plain optimizer loads untouched. Its
tensors have fixed shapes, since torch.distributed.checkpoint loads in place. Version 2 is
`BlockMasking.state_dict()`. Version 1 lacks its "plain", and knew only Linear and Conv2d.
"""

from __future__ import annotations

from collections.abc import Mapping, Set
from typing import Any

from torch import Tensor

from switchsum.masking.blocks import Mask
from switchsum.masking.weights import Choice, Clock, MaskedWeight

GROUP_KEY = "block_masking"
_BY_NAME, _BY_PLACE = 2, 3

Weights = Mapping[str, MaskedWeight]


def by_place(weights: Weights) -> dict[str, Any]:
    """For one parameter group."""
    return {"version": _BY_PLACE, "weights": {at: each.fields() for at, each in weights.items()}}


def check_by_place(weights: Weights, state: Mapping[str, Any] | None) -> None:
    if state is None:
        return
    if (version := state.get("version")) != _BY_PLACE:
        raise ValueError(
            f"the optimizer's masking state has version {version}; this reads {_BY_PLACE}"
        )
    for place in weights.keys() & state["weights"].keys():
        _check_blocks(weights[place], state["weights"][place], f"parameter {place} of its group")


def load_by_place(weights: Weights, state: Mapping[str, Any] | None) -> None:
    """A weight of which the state says nothing takes its mask from its values."""
    check_by_place(weights, state)
    for place, weight in weights.items():
        if state is not None and place in state["weights"]:
            weight.load_fields(state["weights"][place])


def by_name(weights: Weights, clock: Clock) -> dict[str, Any]:
    layers = {}
    for name, weight in weights.items():
        if not weight.plain:
            mask, saved = weight.choice()
            kept = mask.kept.view(weight.tiling.rows, weight.tiling.columns)
            layers[name] = {"mask": kept.clone(), "masked": saved.to("cpu", copy=True)}
    return {
        "version": _BY_NAME,
        "steps": clock.steps,
        "chosen_at": clock.chosen_at,
        "layers": layers,
        "plain": [name for name in weights if name not in layers],
    }


def load_by_name(weights: Weights, state: Mapping[str, Any], since_version_2: Set[str]) -> None:
    if (version := state.get("version")) not in (1, _BY_NAME):
        raise ValueError(f"the masking state has version {version}; this reads 1 to {_BY_NAME}")
    layers, clock = state["layers"], (state["steps"], state["chosen_at"])
    plain = since_version_2 if version == 1 else set(state["plain"])
    if differing := (layers.keys() | plain) ^ weights.keys():
        raise ValueError(f"the state masks other layers: see {', '.join(sorted(differing))}")
    for name, layer in layers.items():
        _check_blocks(weights[name], layer, f"layer {name}")
    for name, weight in weights.items():
        choice = weight.dense()
        if name not in plain:
            mask = Mask(weight.tiling, layers[name]["mask"].flatten().to("cpu", copy=True))
            saved = layers[name]["masked"][: len(mask.masked)]
            choice = Choice(mask, saved.to(weight.parameter.data, copy=True))
        weight.load(choice, name in plain, *clock)


def _check_blocks(weight: MaskedWeight, fields: Mapping[str, Tensor], where: str) -> None:
    tiling, mask, saved = weight.tiling, fields["mask"], fields["masked"]
    shapes = (tiling.rows, tiling.columns), (tiling.width, tiling.height)
    if (mask.shape, saved.shape[1:]) != shapes or len(saved) < (mask == 0).sum():
        raise ValueError(f"the state has other blocks for {where}; check `block`")
