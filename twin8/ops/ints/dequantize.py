"""The op behind `IntWeight.dequantize`."""

from collections.abc import Sequence

import torch

from twin8.backends.devices import device_of
from twin8.ops import conformance
from twin8.ops.ints.dequantize_launch import PreparedDequantize
from twin8.ops.ints.packing import Layout, repacked
from twin8.ops.memo import Memo
from twin8.ops.reference import ints as reference
from twin8.ops.registry import define_op

Tensor = torch.Tensor

_prepared: Memo[PreparedDequantize] = Memo()


def _run(blocks: Tensor, scale: Tensor | None, sizes: Sequence[int], dtype: torch.dtype) -> Tensor:
    device, layout = device_of(blocks), Layout(*sizes)
    if device is None or not blocks.numel():
        return reference.dequantize(blocks, scale, layout).to(dtype)
    if layout.wave != (wave := device.target.wave):  # it was made outside this emulation
        blocks, layout = repacked(blocks, layout, wave), layout._replace(wave=wave)
    run = _prepared.get((device, layout, dtype))
    if run is None:
        run, case = PreparedDequantize(device, layout, dtype), conformance.IntCase.like(layout)
        if conformance.passes_first_use(device, blocks.device, case._replace(out_dtype=dtype)):
            _prepared.remember((device, layout, dtype), run)
    return run(blocks, scale)


dequantize_ints = define_op(
    "dequantize_ints(Tensor blocks, Tensor? scale, int[] layout, ScalarType dtype) -> Tensor",
    _run,
    lambda blocks, scale, layout, dtype: blocks.new_empty(layout[:2], dtype=dtype),
)
