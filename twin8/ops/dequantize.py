"""The op behind `Fp8Tensor.dequantize`."""

import torch

from twin8.backends.devices import device_of
from twin8.common.tensor import Block
from twin8.ops import conformance
from twin8.ops.dequantize_launch import PreparedDequantize
from twin8.ops.memo import Memo
from twin8.ops.reference import cast as reference
from twin8.ops.registry import define_op
from twin8.ops.views import layout_key

Tensor = torch.Tensor

_prepared: Memo[PreparedDequantize] = Memo()


def _run(
    codes: Tensor, fp8: torch.dtype, scale: Tensor, block: Block, dtype: torch.dtype
) -> Tensor:
    data, device, block = codes.view(fp8), device_of(codes), tuple(block)
    if device is None or data.numel() == 0:
        return reference.dequantize(data, scale, block, dtype)
    key = (device, layout_key(data), scale.stride(), block, dtype)
    run = _prepared.get(key)
    if run is None:
        run = PreparedDequantize(device, data, scale, block, dtype)
        case = conformance.DequantizeCase(data.dtype, block, dtype)
        if conformance.passes_first_use(device, data.device, case):
            _prepared.remember(key, run)
    return run(data, scale)


# It takes bytes, since PyTorch's own checks of an op cannot compare FP8 inputs.
define_op(
    "dequantize(Tensor codes, ScalarType fp8, Tensor scale, int[] block, ScalarType dtype) "
    "-> Tensor",
    _run,
    lambda codes, fp8, scale, block, dtype: codes.new_empty(codes.shape, dtype=dtype),
)
