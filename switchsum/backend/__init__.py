"""The "switchsum" backend of torch.distributed."""

# First of all: torch's import ends by registering us, and must find no module of ours half run.
import torch  # noqa: F401
