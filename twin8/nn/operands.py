"""Checks of a layer's tensors. Most are made within its passes, so that a plan skips them."""

import torch

from twin8.common.torch_compat import is_any_autocast_enabled
from twin8.distributed.dtensor import is_distributed
from twin8.ops import checks

Tensor = torch.Tensor


def autocast_dtype(x: torch.Tensor) -> torch.dtype | None:
    """None unless autocast is on for its device."""
    if not is_any_autocast_enabled():
        return None
    device_type = "cuda" if x.is_cuda else "cpu"
    if torch.is_autocast_enabled(device_type) and not x.is_meta:
        return torch.get_autocast_dtype(device_type)
    return None


def result_dtype(x: Tensor, weight: Tensor) -> torch.dtype:
    checks.check_input("the input", x)
    check_whole(weight)
    if torch.compiler.is_dynamo_compiling() and weight.ndim != 3:
        check_weight(x, weight)  # PyTorch 2.11 fails if an autograd function fixes a dynamic size
    if (dtype := autocast_dtype(x)) is not None:
        return dtype
    if x.dtype != weight.dtype:
        checks.check_input("the weight", weight)
        raise TypeError(
            f"the input is {x.dtype} and the weight is {weight.dtype}; convert one, or use "
            "torch.autocast"
        )
    return x.dtype


def check_whole(weight: Tensor) -> None:
    if is_distributed(weight):
        raise TypeError(
            f"the weight is a DTensor during the call, with the placements {weight.placements}. "  # type: ignore[attr-defined]
            "Only a Linear takes one, by ColwiseParallel or RowwiseParallel; leave this layer out "
            "with convert(skip=...)"
        )


def check_weight(x: Tensor, weight: Tensor) -> None:
    checks.check_input("the weight", weight)
    if weight.ndim != 2:
        raise ValueError(f"the weight must be a matrix, got shape {list(weight.shape)}")
    if x.ndim == 0 or x.shape[-1] != weight.shape[1]:
        raise ValueError(f"the input must have shape [..., {weight.shape[1]}], got {list(x.shape)}")
    checks.check_device("the weight", weight, x.device)


def check_vector(name: str, vector: Tensor | None, size: int, x: Tensor) -> None:
    if vector is not None:
        checks.check_beside(name, vector, (size,), x)
