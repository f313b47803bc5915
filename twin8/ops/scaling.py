"""The op behind `DelayedScaling.update`."""

import torch

from twin8.backends.devices import device_of
from twin8.ops import conformance
from twin8.ops.reference import scaling as reference
from twin8.ops.registry import define_op
from twin8.ops.scaling_launch import launch_updates

Tensor = torch.Tensor


def _run(
    scales: list[Tensor],
    amaxes: list[Tensor],
    histories: list[Tensor],
    divisors: list[float],
    agreed: Tensor | None,
) -> None:
    device = device_of(scales[0])
    if device is None:
        return reference.update_scales(scales, amaxes, histories, divisors, agreed)
    conformance.passes_first_use(device, scales[0].device, conformance.UpdateCase())
    torch._C._increment_version((*scales, *amaxes, *histories))
    launch_updates(device, scales, amaxes, histories, divisors, agreed)


update_scales = define_op(
    "update_scales(Tensor(a!)[] scales, Tensor(b!)[] amaxes, Tensor(c!)[] histories, "
    "float[] divisors, Tensor? agreed) -> ()",
    _run,
    lambda *_: None,
)
