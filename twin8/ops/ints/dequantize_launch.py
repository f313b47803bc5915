"""Runs the kernel that gives the real values of integer weights."""

import math

import torch

from twin8.backends.arguments import I64
from twin8.backends.interface import Defines, KernelSpec
from twin8.backends.launcher import Device, Launch, Launcher
from twin8.common.formats import INPUT_KERNEL_NAMES
from twin8.ops.ints.packing import Layout
from twin8.ops.outputs import allocator, dense

STRIP_WAVES = 4  # one for each strip of a block


def reading(layout: Layout, dtype: torch.dtype) -> Defines:
    """The parameters of int_weights.cuh."""
    return (
        ("BITS", layout.bits),
        ("INPUT", INPUT_KERNEL_NAMES[dtype]),
        ("GROUP", layout.group),
        ("ZEROS", layout.has_zeros),
    )


class PreparedDequantize:
    def __init__(self, device: Device, layout: Layout, dtype: torch.dtype) -> None:
        output = ("OUTPUT", INPUT_KERNEL_NAMES[dtype])
        defines = (*reading(layout, torch.float16), output, ("WAVES", STRIP_WAVES))
        threads = STRIP_WAVES * device.target.wave
        spec = KernelSpec("int_dequantize", "int_dequantize.cu", defines, 3, (I64, I64), threads)
        self._launch = Launcher(device, Launch(spec, math.prod(layout.shape[:2]), layout[:2]))
        self._out = dense(layout[:2], dtype)

    def __call__(self, blocks: torch.Tensor, scale: torch.Tensor | None) -> torch.Tensor:
        real = allocator(blocks)(*self._out)
        self._launch(blocks, scale, real)
        return real
