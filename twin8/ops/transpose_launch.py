"""Runs the kernel that transposes FP8 codes."""

import torch

from twin8.backends.launcher import Device, Launcher
from twin8.ops.cast_steps import transpose_step


class PreparedTranspose:
    """For dense, aligned matrices of one shape."""

    def __init__(self, device: Device, rows: int, cols: int) -> None:
        self._launch = Launcher(device, transpose_step(rows, cols, device.target).launch)
        self._shape = cols, rows

    def __call__(self, codes: torch.Tensor) -> torch.Tensor:
        flipped = codes.new_empty(self._shape)
        self._launch(codes, flipped)
        return flipped
