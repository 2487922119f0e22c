"""Reading and writing the tensors that a caller hands to a collective."""

import torch


def is_plain(tensor: torch.Tensor) -> bool:
    """Whether its memory holds exactly its values, in order."""
    return tensor.is_contiguous() and not tensor.is_neg()


def write_back(tensor: torch.Tensor, values: torch.Tensor) -> None:
    """Write a result as C++ backends do: unseen by autograd, and on any thread."""
    with torch.inference_mode(tensor.is_inference()):
        tensor.data.copy_(values.view(tensor.shape) if values.dim() == 1 else values)
    if tensor.is_cuda:
        torch.cuda.current_stream(tensor.device).synchronize()
