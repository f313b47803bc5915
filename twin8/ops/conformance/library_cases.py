"""Cases for the work that twin8 leaves to PyTorch's libraries. Only the self-test runs them."""

from collections.abc import Iterator
from typing import NamedTuple

import torch

from twin8.backends.launcher import Device
from twin8.common.formats import PORTABLE_FORMATS, resolve_format
from twin8.common.target import Target, computes_in_fnuz
from twin8.common.tensor import BY_ROW
from twin8.ops.attention import backward, launch
from twin8.ops.attention.problem import Operands, Options, Result
from twin8.ops.conformance.check import Case
from twin8.ops.conformance.compare import Outputs
from twin8.ops.conformance.gemm_cases import GemmCase
from twin8.ops.gemm import problem
from twin8.ops.gemm.kernel import Kernel
from twin8.ops.reference import attention as reference

_BF16, _F16, _F32 = torch.bfloat16, torch.float16, torch.float32
_ROWS, _KEYS, _HEADS, _KEY_HEADS = 150, 200, 4, 2


def library_cases(target: Target) -> Iterator[Case]:
    if not target.multiplies_fp8:
        return
    yield AttentionBackwardCase(128, _BF16, shift=_KEYS - _ROWS, by_token=True)
    yield AttentionBackwardCase(64, _F16, shift=_KEYS, by_token=False)
    if target.emulated:  # it has no vendor GEMM
        return
    fnuz = computes_in_fnuz(target.arch)
    e4m3, e5m2 = (resolve_format(name, fnuz).dtype for name in PORTABLE_FORMATS)
    for dtypes, block, out_dtype, bias_dtype, fast_accum in (
        ((e4m3, e4m3), (), _BF16, _BF16, False),
        ((e5m2, e4m3), (), _F32, None, False),
        ((e4m3, e5m2), (), _F16, _F16, True),
        ((e4m3, e4m3), BY_ROW, _BF16, _BF16, True),
        ((e5m2, e4m3), BY_ROW, _BF16, None, False),
    ):
        options = problem.Options(block, block, None, out_dtype, fast_accum)
        yield GemmCase(Kernel("vendor"), dtypes, options, bias_dtype)


class AttentionBackwardCase(NamedTuple):
    """With GQA, against autograd in fp32 on the FP8 operands' real values."""

    head_size: int
    dtype: torch.dtype
    shift: int
    by_token: bool

    @property
    def family(self) -> str:
        return "attention, backward"

    @property
    def exact(self) -> bool:
        return False

    def outputs(self, device: Device | None, target: Target, where: torch.device) -> Outputs:
        seeded, size = torch.Generator().manual_seed(0), self.head_size
        (q, grad), (k, v) = (
            torch.randn(2, 2, *shape, size, generator=seeded, dtype=_F32, device="cpu")
            for shape in ((_HEADS, _ROWS), (_KEY_HEADS, _KEYS))
        )
        rounded = reference.rounded((q, k, v), launch.encoding_of(target), [None] * 6)
        real = [
            reference.values(tiles, x is v, x.shape[2], _F32).requires_grad_()
            for tiles, x in zip(rounded, (q, k, v), strict=True)
        ]
        options = Options(_ROWS, _KEYS, self.shift, size**-0.5, self.dtype, self.by_token)
        (out, lse), grad = _attention(real, options), grad.to(where, self.dtype)
        if device is None:
            found = torch.autograd.grad(out, real, grad.float())
        else:
            result = Result(out.detach().to(where, self.dtype), lse.detach().to(where))
            operands = Operands.of([each.to(where) for each in rounded.tensors()])
            found = backward.gradients((grad, None), result, operands, options)
        return {f"{name}'s gradient": each for name, each in zip("qkv", found, strict=True)}


@torch.enable_grad()
def _attention(real: list[torch.Tensor], options: Options) -> Result:
    k, v = (x.repeat_interleave(_HEADS // _KEY_HEADS, 1) for x in real[1:])
    scores = real[0] @ k.mT * options.scale
    hidden = torch.ones_like(scores, dtype=torch.bool).triu(options.shift + 1)
    scores = scores.masked_fill(hidden, -torch.inf)
    return Result(scores.softmax(3) @ v, scores.logsumexp(3))
