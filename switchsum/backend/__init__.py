"""The "switchsum" backend of torch.distributed."""

from typing import Any

import torch.distributed as dist

NAME = "switchsum"


def _create(options: Any, _: object) -> dist.ProcessGroup:
    from switchsum.backend.group import ProcessGroupSwitchsum

    return ProcessGroupSwitchsum(
        options.store,
        options.group_rank,
        options.group_size,
        options.timeout,
        list(options.global_ranks_in_group or range(options.group_size)),
    )


def register() -> None:
    if dist.is_available():
        dist.Backend.register_backend(NAME, _create, extended_api=True, devices=["cpu", "cuda"])
