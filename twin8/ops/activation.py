"""An activation by PyTorch's own kernel, where none of twin8's applies it."""

import torch
import torch.nn.functional as F


def activate(act: str | None, x: torch.Tensor) -> torch.Tensor:
    if act == "gelu":
        return F.gelu(x, approximate="tanh")
    return x if act is None else F.silu(x) if act == "silu" else F.relu(x)
