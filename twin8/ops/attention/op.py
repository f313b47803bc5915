"""The ops of attention's forward pass, and the real values of its operands."""

from typing import Any

import torch

from twin8.backends.devices import stores_fnuz
from twin8.common.formats import resolve_format
from twin8.ops.attention import cases, plan, reference, tiles
from twin8.ops.attention.problem import Operands, Options, Result
from twin8.ops.attention.tiles import Tiles
from twin8.runtime.op import Op

Tensor = torch.Tensor

TILES_SCHEMA = ", ".join(f"Tensor {name}_codes, Tensor {name}_terms" for name in "qkv")
OPTIONS_SCHEMA = (
    "SymInt rows, SymInt keys, SymInt shift, float scale, ScalarType dtype, bool by_token"
)
_STATES_SCHEMA = ", ".join(f"Tensor? {name}_scale, Tensor? {name}_history" for name in "qkv")
MEASURED = (None,) * 6


def rounded(q: Tensor, k: Tensor, v: Tensor, states: tuple[Tensor | None, ...]) -> Operands:
    """`states` has a delayed scale and its history for each."""
    encoding = resolve_format("e4m3", stores_fnuz(q.device)).dtype
    return Operands.of(_round(q, k, v, encoding, *states))


def attend(
    operands: Operands, options: Options, earlier: Result | None = None, kernel: str | None = None
) -> Result:
    """With `earlier`, in fp32 and of the same layout, it is attention over the keys of both."""
    merges = (None, None) if earlier is None else earlier
    return Result(*_attend(*operands.tensors(), *merges, *options, kernel))


def _empty_values(codes: Any, terms: Any, is_v: bool, tokens: int, *form: Any) -> Tensor:
    return tiles.empty_real(codes, (*codes.shape[:2], tokens, Tiles(codes, terms).head_size), *form)


def _values(codes: Any, terms: Any, is_v: bool, tokens: int, *form: Any) -> Tensor:
    return tiles.laid_out(reference.values(Tiles(codes, terms), is_v, tokens, form[0]), *form)


def _parse(*given: Any) -> tuple[Operands, Any, Options, str | None]:
    return Operands.of(given[:6]), given[6:8], Options(*given[8:14]), given[14]


def _empty_result(*given: Any) -> tuple[Tensor, Tensor]:
    (q, _, _), _, options, _ = _parse(*given)
    out = _empty_values(*q, False, options.rows, options.dtype, options.by_token)
    return out, out.new_empty(out.shape[:3], dtype=torch.float32)


def _reference(*given: Any) -> tuple[Tensor, Tensor]:
    operands, earlier, options, _ = _parse(*given)
    out, lse = reference.attend(operands, options, None if earlier[0] is None else Result(*earlier))
    return tiles.laid_out(out, options.dtype, options.by_token), lse


_round = Op(
    f"attention_round(Tensor q, Tensor k, Tensor v, ScalarType encoding, {_STATES_SCHEMA})"
    f" -> ({', '.join(['Tensor'] * 6)})",
    results=lambda *given: tuple(t for x in given[:3] for t in tiles.empty_tiles(x, given[3])),
    plan=plan.rounding,
    reference=lambda *given: reference.rounded(given[:3], given[3], given[4:]).tensors(),
    cases=cases.of_rounding,
)
values = Op(
    "attention_values(Tensor codes, Tensor terms, bool is_v, SymInt tokens, ScalarType dtype, "
    "bool by_token) -> Tensor",
    results=_empty_values,
    plan=plan.real_values,
    reference=_values,
    cases=cases.of_real_values,
)
_attend = Op(
    f"attention({TILES_SCHEMA}, Tensor? earlier_out, Tensor? earlier_lse, {OPTIONS_SCHEMA}, "
    "str? kernel=None) -> (Tensor, Tensor)",
    results=_empty_result,
    plan=lambda target, made, *given: plan.attending(target, made, *_parse(*given)),
    reference=_reference,
    cases=cases.of_attending,
)
