"""Attention's gradients, by PyTorch's fused 16-bit kernels on the FP8 operands' real values."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

from twin8.backends.devices import device_of
from twin8.common.torch_compat import cudnn_attention_backward
from twin8.ops.attention import cases, flash, op, reference, tiles
from twin8.ops.attention.problem import Gradients, Operands, Options, Result
from twin8.runtime.op import Op

Tensor = torch.Tensor

_LEAST_SIDE_FOR_CUDNN = 2048  # it builds a plan for each new shape, which takes a long time


class _Region(NamedTuple):
    """Of the scores: a whole rectangle, or the lower half of a square."""

    rows: slice
    keys: slice
    is_causal: bool


def gradients(
    grads: tuple[Tensor | None, Tensor | None], result: Result, operands: Operands, options: Options
) -> Gradients:
    """From those of the output and the log-sum-exp. The result may cover more keys than these."""
    return _gradients_op(*grads, *result, *operands.tensors(), *options)  # type: ignore[no-any-return]


class WithGradients(torch.autograd.Function):
    """Attention on one device. q, k and v are there only to receive gradients."""

    @staticmethod
    def forward(
        ctx: Any,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        options: Options,
        gives_lse: bool,
        *rounded: Tensor,
    ) -> Any:
        out, lse = op.attend(Operands.of(rounded), options)
        ctx.options, ctx.gives_lse = options, gives_lse
        ctx.save_for_backward(out, lse, *rounded)
        if not torch.compiler.is_compiling():
            ctx.set_materialize_grads(False)
        return out, lse

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, of_out: Tensor | None, of_lse: Tensor | None) -> Any:
        out, lse, *rounded = ctx.saved_tensors
        grads = of_out, of_lse if ctx.gives_lse else None  # a compiled graph passes zeros
        found = gradients(grads, Result(out, lse), Operands.of(rounded), ctx.options)
        return (*found, *[None] * 8)


def _gradients(of_out: Tensor | None, of_lse: Tensor | None, *arguments: Any) -> Gradients:
    out, lse = arguments[:2]
    operands, options = Operands.of(arguments[2:8]), Options(*arguments[8:])
    rows, keys, shift, _, dtype, by_token = options
    regions = list(_regions(rows, keys, shift)) if out.numel() and keys else []
    if not regions or (of_out is None and of_lse is None):
        return tuple(each.zero_() for each in _fake_gradients(None, None, *arguments))  # type: ignore[return-value]
    q, k, v = (
        op.values(*x, x is operands.v, rows if x is operands.q else keys, dtype, by_token)
        for x in operands
    )
    shares = [] if of_out is None else [(of_out, v, out)]
    if of_lse is not None:
        # A score's gradient has the term -p * (grad . out). These leave that alone, as p * of_lse.
        first = torch.zeros_like(out).index_fill_(3, lse.new_zeros(1, dtype=torch.long), 1)
        shares.append((first, torch.zeros_like(v), first * -of_lse[..., None]))

    whole = slice(0, rows), slice(0, keys)
    if of_lse is None and len(regions) == 1 and regions[0][:2] == whole:
        totals = _of_region(regions[0], q, k, shares[0], lse, options)
    else:
        totals = tuple(torch.zeros_like(x, dtype=torch.float32) for x in (q, k, v))  # type: ignore[assignment]
        for region in regions:
            for share in shares:
                of_q, of_k, of_v = _of_region(region, q, k, share, lse, options)
                totals[0][:, :, region.rows] += of_q
                totals[1][:, :, region.keys] += of_k
                if share[1] is v:
                    totals[2][:, :, region.keys] += of_v
    return tuple(tiles.laid_out(each, dtype, by_token) for each in totals)  # type: ignore[return-value]


def _regions(rows: int, keys: int, shift: int) -> Iterator[_Region]:
    """PyTorch's kernels disagree on what causal means for any other shape."""
    top, left = max(-shift, 0), keys if shift >= keys - 1 else max(shift, 0)
    side = min(rows - top, keys - left)
    if left and top < rows:
        yield _Region(slice(top, rows), slice(0, left), False)
    if side > 0:
        yield _Region(slice(top, top + side), slice(left, left + side), True)
    if side > 0 and top + side < rows:
        yield _Region(slice(top + side, rows), slice(left, keys), False)


def _of_region(
    region: _Region, q: Tensor, k: Tensor, share: tuple[Tensor, ...], lse: Tensor, options: Options
) -> Gradients:
    def parts(span: slice, *tensors: Tensor) -> Iterator[Tensor]:
        """All in one layout, since cuDNN's plans are looked up by that of q, k and v alone."""
        for x in tensors:
            part = x if (span.start, span.stop) == (0, x.shape[2]) else x[:, :, span]
            yield tiles.laid_out(part, options.dtype, options.by_token)

    (grad, v, out), lse = share, lse[:, :, region.rows].contiguous()
    (grad, q, out), (k, v) = parts(region.rows, grad, q, out), parts(region.keys, k, v)
    fused = _by_pytorch if q.is_cuda and device_of(q) else reference.gradients
    return fused(grad, q, k, v, Result(out, lse), region.is_causal, options.scale)


def _by_pytorch(
    grad: Tensor, q: Tensor, k: Tensor, v: Tensor, result: Result, is_causal: bool, scale: float
) -> Gradients:
    (out, lse), backends = result, torch.backends.cuda
    sizes = q.shape[2], k.shape[2]
    if min(sizes) >= _LEAST_SIDE_FOR_CUDNN and backends.can_use_cudnn_attention(
        backends.SDPAParams(q, k, v, None, 0.0, is_causal, q.shape[1] != k.shape[1])
    ):
        unused = lse.new_empty(2, dtype=torch.long)  # dropout's state
        given = (grad, q, k, v, out, lse[..., None], unused[0], unused[1], None, None, None, *sizes)
        return cudnn_attention_backward(*given, 0.0, is_causal, scale=scale)
    return flash.gradients(grad, q, k, v, result, is_causal, scale)


def _fake_gradients(*arguments: Any) -> Gradients:
    out, k_codes, options = arguments[2], arguments[6], Options(*arguments[10:])
    of_keys = (*k_codes.shape[:2], options.keys, out.shape[3])
    shapes = out.shape, of_keys, of_keys
    return tuple(tiles.empty_real(out, s, options.dtype, options.by_token) for s in shapes)  # type: ignore[return-value]


_gradients_op = Op(
    "attention_gradients(Tensor? of_out, Tensor? of_lse, Tensor out, Tensor lse, "
    f"{op.TILES_SCHEMA}, {op.OPTIONS_SCHEMA}) -> (Tensor, Tensor, Tensor)",
    results=_fake_gradients,
    plan=None,
    reference=_gradients,
    cases=cases.of_gradients,
)
