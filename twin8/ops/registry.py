"""Registers ops with PyTorch's dispatcher, so that tracing, export and compilation see them."""

from collections.abc import Callable
from typing import Any

import torch

_LIBRARY = torch.library.Library("twin8", "DEF")


def define_op(schema: str, run: Callable[..., Any], fake: Callable[..., Any]) -> Callable[..., Any]:
    """Defines `twin8::<schema>`, an op without a gradient, for CPU and GPU tensors."""
    name = _LIBRARY.define(schema, tags=(torch.Tag.pt2_compliant_tag,))
    _LIBRARY.impl(name, run, "CPU")
    _LIBRARY.impl(name, run, "CUDA")
    _LIBRARY.impl(name, torch.library.fallthrough_kernel, "Autograd")
    torch.library.register_fake(f"twin8::{name}", fake, lib=_LIBRARY)
    op: Callable[..., Any] = getattr(torch.ops.twin8, name).default
    return op
