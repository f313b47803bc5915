"""Attention's ops: making tiles of the keys and values, and the two passes."""

from typing import Any

import torch

from twin8.backends.devices import stores_fnuz
from twin8.common.formats import resolve_format
from twin8.ops.attention import backward_plan, cases, plan, reference, rounding, tiles
from twin8.ops.attention.problem import (
    OPERANDS_SCHEMA,
    OPTIONS_SCHEMA,
    Gradients,
    Operands,
    Options,
    Result,
    split,
)
from twin8.ops.attention.tiles import Tiles
from twin8.runtime.op import Op

Tensor = torch.Tensor
Delayed = tuple[Tensor | None, Tensor | None]  # the values' scale, and its history

MEASURED = None, None


def tiles_of(
    k: Tensor, v: Tensor, bounds: Tensor | None = None, state: Delayed = MEASURED
) -> Tiles:
    encoding = resolve_format("e4m3", stores_fnuz(k.device)).dtype
    return Tiles(*_round(k, v, bounds, encoding, *state))


def attend(
    operands: Operands, options: Options, earlier: Result | None = None, kernel: str | None = None
) -> Result:
    """With `earlier`, in fp32 and of the same layout, it is attention over the keys of both."""
    return Result(*_attend(*operands, *options, *(earlier or (None, None)), kernel))


def gradients(
    operands: Operands,
    options: Options,
    result: Result,
    of_out: Tensor,
    of_lse: Tensor | None,
    kernel: str | None = None,
) -> Gradients:
    """The result is in q's dtype, and may cover more keys than these."""
    return Gradients(*_gradients(*operands, *options, *result, of_out, of_lse, kernel))


def _empty_result(*given: Any) -> tuple[Tensor, ...]:
    (q, *_), options, _ = split(given)
    out = tiles.empty_real(q, (*q.shape[:3], options.value_size), options.dtype, options.by_token)
    return out, q.new_empty(q.shape[:3], dtype=torch.float32)


def _result_by_reference(*given: Any) -> tuple[Tensor, ...]:
    operands, options, (*earlier, _) = split(given)
    out, lse = reference.attend(operands, options, None if earlier[0] is None else Result(*earlier))
    return tiles.laid_out(out, options.dtype, options.by_token), lse


def _empty_gradients(*given: Any) -> tuple[Tensor, ...]:
    (q, k, *_), options, _ = split(given)
    of_keys = *k.shape[:2], options.keys
    shapes = q.shape, (*of_keys, q.shape[3]), (*of_keys, options.value_size)
    return (
        *(tiles.empty_real(q, shape, options.dtype, options.by_token) for shape in shapes),
        *(q.new_empty(q.shape[:3], dtype=torch.float32) for _ in range(2)),
    )


def _gradients_by_reference(*given: Any) -> tuple[Tensor, ...]:
    operands, options, (out, lse, of_out, of_lse, _) = split(given)
    found = reference.gradients(operands, options, Result(out, lse), of_out, of_lse)
    return (
        *(tiles.laid_out(each, options.dtype, options.by_token) for each in found[:3]),
        *(each.contiguous() for each in found[3:]),
    )


_round = Op(
    "attention_round(Tensor k, Tensor v, Tensor? bounds, ScalarType encoding, Tensor? scale, "
    "Tensor? history) -> (Tensor, Tensor, Tensor)",
    results=lambda *given: (*tiles.empty_tiles(*given[:4]),),
    plan=plan.rounding,
    reference=lambda *given: (*rounding.tiles_of(*given),),
    cases=cases.of_rounding,
)
_attend = Op(
    f"attention({OPERANDS_SCHEMA}, {OPTIONS_SCHEMA}, Tensor? earlier_out, Tensor? earlier_lse, "
    "str? kernel) -> (Tensor, Tensor)",
    results=_empty_result,
    plan=lambda target, made, *given: plan.attending(target, made, *split(given)),
    reference=_result_by_reference,
    cases=cases.of_attending,
)
_gradients = Op(
    f"attention_gradients({OPERANDS_SCHEMA}, {OPTIONS_SCHEMA}, Tensor out, Tensor lse, "
    "Tensor of_out, Tensor? of_lse, str? kernel) -> (Tensor, Tensor, Tensor, Tensor, Tensor)",
    results=_empty_gradients,
    plan=lambda target, made, *given: backward_plan.gradients(target, made, *split(given)),
    reference=_gradients_by_reference,
    cases=cases.of_gradients,
)
