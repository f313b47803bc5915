"""The op that transposes a matrix that is already in FP8, such as a gathered weight."""

import torch

from twin8.backends.devices import device_of
from twin8.ops import conformance
from twin8.ops.conformance.cast_cases import EVEN, RAGGED
from twin8.ops.memo import Memo
from twin8.ops.registry import define_op
from twin8.ops.transpose_launch import PreparedTranspose
from twin8.ops.views import aligned

Tensor = torch.Tensor

_prepared: Memo[PreparedTranspose] = Memo()


def _run(codes: Tensor) -> Tensor:
    device = device_of(codes)
    if device is None or codes.numel() == 0:
        return codes.T.clone(memory_format=torch.contiguous_format)
    run = _prepared.get((device, codes.shape))
    if run is None:
        run, cases = (
            PreparedTranspose(device, *codes.shape),
            map(conformance.TransposeCase, (EVEN, RAGGED)),
        )
        if all(conformance.passes_first_use(device, codes.device, case) for case in cases):
            _prepared.remember((device, codes.shape), run)
    return run(aligned(codes))


transpose = define_op(
    "transpose(Tensor codes) -> Tensor", _run, lambda codes: codes.new_empty(codes.shape[::-1])
)
