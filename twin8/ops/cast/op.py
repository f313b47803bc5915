"""The ops of the casts. All share one plan and one reference, and differ in their arguments."""

from collections.abc import Callable
from typing import Any

import torch

from twin8.common.formats import PORTABLE_FORMATS, Format, resolve_format
from twin8.ops import checks
from twin8.ops.cast import cases, reference
from twin8.ops.cast.plan import plan
from twin8.ops.cast.problem import Fusion, Operands, Recipe, Shard
from twin8.ops.tiles import TileConfig
from twin8.runtime.op import Op

FORMAT_SCHEMA = "ScalarType dtype, float limit, int[] block"
_STATE_SCHEMA = "Tensor? scale, Tensor(a!)? amax"
_PORTABLE_LIMITS = dict(
    resolve_format(name, fnuz) for name in PORTABLE_FORMATS for fnuz in (False, True)
)

Parsed = tuple[Recipe, Operands]


def _define(name: str, arguments: str, count: int, parse: Callable[..., Parsed]) -> Op:
    """The op gives the first `count` of the Results."""

    def results(*given: Any) -> Any:
        recipe, operands = parse(*given)
        return recipe.empty_results(operands)[:count]

    def checked(*given: Any) -> Parsed:
        recipe, operands = parse(*given)
        checks.check_apart([operands.amax], [operands.scale])
        return recipe, operands

    return Op(
        f"{name}({arguments}) -> ({', '.join(['Tensor'] * count)})",
        results=results,
        plan=lambda target, out, *given: plan(target, out, *checked(*given)),
        reference=lambda *given: reference.cast(*checked(*given))[:count],
        cases=lambda target: (case for case in cases.every(target) if case.family == name),
    )


def _public(name: str, own_schema: str, count: int, **fixed: Any) -> Op:
    """Its own arguments come first. Each but the input has the name of a field that it sets."""
    names = [each.split()[1] for each in own_schema.split(",")]

    def parse(x: Any, *given: Any) -> Parsed:
        *own, dtype, limit, block, scale, amax = given
        get = (fixed | dict(zip(names[1:], own, strict=True))).get
        fusion = Fusion(get("norm") or get("kind", "plain"), get("act"), get("eps", 0.0))
        recipe = Recipe(Format(dtype, limit), tuple(block), get("transpose", True), fusion)
        return recipe, Operands(x, scale, amax, get("act_input"), get("weight"), get("bias"))

    return _define(name, f"{own_schema}, {FORMAT_SCHEMA}, {_STATE_SCHEMA}", count, parse)


quantize = _public("quantize", "Tensor x", 2, transpose=False)
cast_transpose = _public("cast_transpose", "Tensor x", 4)
dbias = _public("cast_transpose_dbias", "Tensor grad, Tensor? act_input, str? act", 5, kind="dbias")
dglu = _public("cast_transpose_dglu", "Tensor grad, Tensor act_input, str? act", 4, kind="dglu")
glu = _public("glu_quantize", "Tensor act_input, str? act, bool transpose", 4, kind="glu")
norm = _public(
    "norm_quantize", "Tensor x, Tensor weight, Tensor? bias, str norm, float eps, bool transpose", 4
)


def _parse_layers(*given: Any) -> Parsed:
    x, act_input, up, weight, bias, kind, act, eps, transpose, history, *rest = given
    dtype, portable, block, scale, amax, padded, tile, zero_centred, branch, *rest = rest
    *parts, dim, sources, factors, group, sharded_dim = rest
    limit = _PORTABLE_LIMITS[dtype] if portable else torch.finfo(dtype).max
    fusion = Fusion(kind, act, 0.0 if eps is None else eps, up is not None, zero_centred)
    tile = tile and TileConfig(*tile)
    shard = Shard(group, sharded_dim) if group else None
    recipe = Recipe(Format(dtype, limit), tuple(block), transpose, fusion, padded, tile, shard)
    further = history, branch, [each for each in parts if each is not None], dim, sources, factors
    return recipe, Operands(x, scale, amax, act_input, weight, bias, up, *further)


# Every cast that a layer makes. It takes no float that it can do without: with `dynamic=True`,
# torch.compile makes each a symbol, and fails when two autograd functions share one.
# Programs saved from torch.export name it, so a new argument needs a default, which a list of
# tensors cannot have. Hence `second` and `third`, which are joined to x.
layer_cast = _define(
    "layer_cast",
    "Tensor x, Tensor? act_input, Tensor? up, Tensor? weight, Tensor? bias, str kind, str? act, "
    "float? eps, bool transpose, Tensor? history, ScalarType dtype, bool portable, int[] block, "
    f"{_STATE_SCHEMA}, bool padded=False, int[]? tile=None, bool zero_centred=False, "
    "Tensor? branch=None, Tensor? second=None, Tensor? third=None, int join_dim=0, "
    "Tensor? sources=None, Tensor? factors=None, str? group=None, int sharded_dim=0",
    6,
    _parse_layers,
)
