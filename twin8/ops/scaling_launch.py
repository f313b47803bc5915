"""Runs the kernel that updates delayed scales."""

import functools

import torch

from twin8.backends.arguments import Param
from twin8.backends.interface import KernelSpec
from twin8.backends.launcher import Device, Launch, Launcher

Tensor = torch.Tensor

_THREADS = 256
_STATE_BYTES = 32
# States travel in the launch's arguments, which a graph captures and no table could outlive.
_CAPACITIES = (127, 1023)


def launch_updates(
    device: Device,
    scales: list[Tensor],
    amaxes: list[Tensor],
    histories: list[Tensor],
    divisors: list[float],
    agreed: Tensor | None,
) -> None:
    fitting = [n for n in _CAPACITIES if 8 + n * _STATE_BYTES <= device.target.argument_bytes]
    capacity = next((n for n in fitting if n >= len(scales)), fitting[-1])
    for first in range(0, len(scales), capacity):
        these = range(first, min(first + capacity, len(scales)))
        tensors = [each[i] for i in these for each in (scales, amaxes, histories)]
        settings = [number for i in these for number in (histories[i].numel(), divisors[i])]
        launcher = _launcher(device, capacity, tuple(settings))
        addresses = [tensor.data_ptr() for tensor in tensors] + [0] * 3 * (capacity - len(these))
        if agreed is None:
            launcher.at([0, *addresses], tensors)
        else:
            launcher.at([agreed.data_ptr() + 4 * first, *addresses], [agreed, *tensors])


@functools.lru_cache(64)
def _launcher(device: Device, capacity: int, settings: tuple[float, ...]) -> Launcher:
    """The settings are each state's length of history and divisor."""
    defines = (("WAVES", _THREADS // device.target.wave), ("MOST_STATES", capacity))
    params = (Param(f"{1 + 3 * capacity}Q{'If' * capacity}", 8),)
    spec = KernelSpec("update_scales", "update_scales.cu", defines, 0, params, _THREADS)
    unused = [0] * (2 * capacity - len(settings))
    return Launcher(device, Launch(spec, len(settings) // 2, (*settings, *unused)))
