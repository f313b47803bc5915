"""The cases of the casts. All are given as the arguments of `layer_cast`, the most general op."""

import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

from twin8.common.formats import ENCODINGS, INPUT_KERNEL_NAMES, Format, resolve_format
from twin8.common.target import Target, computes_in_fnuz
from twin8.common.tensor import BY_ROW, Block
from twin8.ops import tuning
from twin8.ops.cast.launches import Cast, Tiling
from twin8.ops.cast.problem import PLAIN, Fusion, Recipe
from twin8.ops.tiles import TileConfig, transpose_config
from twin8.ops.views import layout_of
from twin8.runtime.conformance import Case, exact, noise, rounded
from twin8.runtime.symbols import example

# The second suits the exact kernels, and still ends in a partial row of tiles.
RAGGED, EVEN = (131, 197), (272, 256)
BLOCKS: tuple[Block, ...] = ((), BY_ROW, (1, 128), (128, 128), (3, 20))
GIVEN_SCALE = 0.013
_WIDEST_ROW = 2**16  # past it, wider rows run the same kernel
_SPECIAL_VALUES = (0.0, -0.0, -1e-7, 6e4, -6e4, float("inf"), -float("inf"), float("nan"))
_RMS, _LAYER = Fusion("rms", eps=1e-6), Fusion("layer", eps=1e-5)
_FUSIONS = (Fusion("dbias"), Fusion("dbias", "gelu"), Fusion("dglu", "silu"), Fusion("glu", "relu"))
_FAMILIES = {"dbias": "cast_transpose_dbias", "dglu": "cast_transpose_dglu", "glu": "glu_quantize"}
_BF16, _F16, _F32 = torch.bfloat16, torch.float16, torch.float32


class Inputs(NamedTuple):
    dtype: torch.dtype
    recipe: Recipe
    measured: bool = True
    shape: tuple[int, int] = RAGGED  # of the gradient, of half of a gated input, or of x
    sliced: bool = False  # into a view with two row dimensions
    weight_dtype: torch.dtype | None = None
    has_bias: bool = False
    delayed: bool = False  # it has a history, which is empty if the scale is to be measured
    branch_dtype: torch.dtype | None = None
    seams: int = 0  # between the tensors that x is joined from
    join_dim: int = 0

    def case(self) -> Case:
        _, _, transpose, fusion, padded, *_ = self.recipe
        plain = "norm_quantize" if fusion.is_norm else "cast_transpose" if transpose else "quantize"
        extras = self.delayed, self.branch_dtype, self.seams, fusion.apart, fusion.zero_centred
        is_a_layers = any(extras) or "gather" in fusion.kind or padded or not self.recipe.is_scaled
        family = "layer_cast" if is_a_layers else _FAMILIES.get(fusion.kind, plain)
        return Case(self, exact if fusion == PLAIN else rounded, family, "layer_cast")

    def __call__(self) -> tuple[Any, ...]:
        (fmt, block, transpose, fusion, *rest, _), cols = self.recipe, self.shape[1]
        kind, act, eps, apart, zero_centred = fusion
        x, joined = self._matrix(2 * cols if kind == "glu" and not apart else cols, seed=8), []
        if self.seams:
            parts = [each.clone() for each in x.tensor_split((70, 128)[: self.seams])]
            x, *joined = (each.t() if self.join_dim else each for each in parts)
        branch = self._matrix(cols, seed=13).to(self.branch_dtype) if self.branch_dtype else None
        act_input = self._matrix(2 * cols if kind == "dglu" else cols, seed=9)
        act_input = act_input if kind == "dglu" or (kind == "dbias" and act) else None
        up = self._matrix(cols, seed=12) if apart else None
        weight, bias = (noise(cols, seed=seed).to(self.weight_dtype) for seed in (10, 11))
        norm = weight if self.weight_dtype else None, bias if self.has_bias else None
        scale, amax = (x.new_full((), value, dtype=_F32) for value in (GIVEN_SCALE, 0))
        history = scale.new_full((2,), not self.measured) if self.delayed else None
        state = None if self.measured and not self.delayed else scale, amax
        stored = fmt.dtype, fmt.max != torch.finfo(fmt.dtype).max, block
        rest = [*(state if self.recipe.is_scaled else (None, None)), *rest]
        rest += [zero_centred, branch, *[*joined, None, None][:2], self.join_dim]
        sources = (len(x) - 1 - noise(self.shape[0], seed=14).abs() * 99 % len(x)).int()
        factors = noise(self.shape[0], seed=15) if kind == "weighted_gather" else None
        rest += [sources if "gather" in kind else None, factors, None, 0]
        return x, act_input, up, *norm, kind, act, eps, transpose, history, *stored, *rest

    def _matrix(self, width: int, seed: int) -> Any:
        values = noise(self.shape[0] + self.sliced * 5, width + self.sliced * 3, seed=seed)
        if self.recipe.fusion == PLAIN and not self.measured:  # also those that no format can hold
            values[-1, 1 : 1 + len(_SPECIAL_VALUES)] = values.new_tensor(_SPECIAL_VALUES)
        x = values.to(self.dtype)
        return x[len(x) % 5 :].unflatten(0, (5, -1))[:, 1:, 1:-2] if self.sliced else x


def with_tile(inputs: Inputs, tile: TileConfig | None, target: Target) -> Inputs:
    """For a plain cast with one scale. None is the general configuration."""
    if tile is None:
        return inputs._replace(recipe=inputs.recipe._replace(tile=()))
    shape = 2 * tile.tile_rows(inputs.dtype.itemsize, target) + 16, 2 * tile.tile_cols
    return inputs._replace(recipe=inputs.recipe._replace(tile=tile), shape=shape)


def like(cast: Cast, tiling: Tiling | None) -> Case:
    """A small case for the kernels that a plan runs."""
    x, _, _, _, weight, bias, *_, branch, joined, join_dim, _, _ = cast.operands
    fusion = cast.recipe.fusion._replace(eps=1e-5 * cast.recipe.fusion.is_norm)
    is_exact = bool(tiling and tiling.exact)
    if fusion.is_norm and cast.results.qt and not tiling:  # transpose.cu has an exact form too
        view, pitch = layout_of(cast.results.q).as_matrix(), cast.results.qt.shape[1]
        is_exact = transpose_config(cast.target).suits(view, pitch)
    fmt = Format(cast.recipe.fmt.dtype, example(cast.recipe.fmt.max))
    recipe = cast.recipe._replace(fmt=fmt, fusion=fusion, shard=None)
    rows, cols = EVEN if is_exact else RAGGED
    has_one_scale = fusion == PLAIN and not (recipe.block or joined)
    if fusion.is_norm or not (tiling or has_one_scale):  # cast_rows.cu is compiled for a width
        width = example((cast.results.q.shape or (1,))[-1])
        rows, cols = 16 if is_exact else 5, min(width, _WIDEST_ROW + width % 128)
    if joined:  # only weights are, so three parts are the most
        rows = max(rows, RAGGED[0])
    sliced = not is_exact and len(layout_of(x).as_matrix().row_dims) > 1
    norm = getattr(weight, "dtype", None), bias is not None
    measured = cast.operands.scale is None
    inputs = Inputs(x.dtype, recipe, measured, (rows, cols), sliced, *norm, cast.is_delayed)
    further = getattr(branch, "dtype", None), len(joined), join_dim * bool(joined)
    inputs = Inputs(*inputs[:8], *further)
    if tiling and has_one_scale:
        inputs = with_tile(inputs, tiling.config if is_exact else None, cast.target)
    return inputs.case()


def every(target: Target) -> Iterator[Case]:
    e4m3, e5m2 = (resolve_format(name, computes_in_fnuz(target.arch)) for name in ("e4m3", "e5m2"))
    groups = _by_tiles(e4m3, e5m2), _by_rows(e4m3), _of_layers(e4m3, e5m2), _of_decoder_layers(e4m3)
    with_one_scale = _with_one_scale((e4m3, e5m2), target)
    return map(Inputs.case, itertools.chain(with_one_scale, *groups, _of_experts(e4m3)))


def _with_one_scale(portable: tuple[Format, Format], target: Target) -> Iterator[Inputs]:
    """Every input dtype, encoding and configuration, with both kinds of scale."""
    formats = dict.fromkeys([*portable, *(resolve_format(dtype, False) for dtype in ENCODINGS)])
    for dtype, fmt, measured in itertools.product(INPUT_KERNEL_NAMES, formats, (False, True)):
        alone = Inputs(dtype, Recipe(fmt, transpose=False), measured)
        yield from [alone, alone._replace(sliced=True)] if fmt == portable[0] else [alone]
        for tile in (None, *dict.fromkeys(tuning.table_for(target).configs(dtype.itemsize))):
            yield with_tile(Inputs(dtype, Recipe(fmt), measured), tile, target)


def _by_tiles(e4m3: Format, e5m2: Format) -> Iterator[Inputs]:
    """Every prologue with every scaling. Dtypes and shapes take turns, to keep the list short."""
    dtypes, shapes = itertools.cycle((_BF16, _F32, _BF16, _F16)), itertools.cycle((EVEN, RAGGED))
    for block, shape in itertools.product(BLOCKS[1:], (EVEN, RAGGED)):
        yield Inputs(_BF16, Recipe(e4m3, block), shape=shape)
    for fusion, block in itertools.product((*_FUSIONS, _LAYER), BLOCKS):
        recipe = Recipe(e5m2 if fusion.kind.startswith("d") else e4m3, block, fusion=fusion)
        norm = (_F32, True) if fusion.is_norm else ()
        yield Inputs(next(dtypes), recipe, True, next(shapes), False, *norm)


def _by_rows(fmt: Format) -> Iterator[Inputs]:
    """Rows within a wave, in a block's registers, and longer than those hold."""
    for block, fusion, shapes in (
        (BY_ROW, PLAIN, ((300, 3), RAGGED, (3, 8192), (3, 28672), (2, 40001))),
        (BY_ROW, Fusion("glu", "silu"), ((3, 14336),)),
        ((1, 128), PLAIN, ((5, 1099), (3, 8192))),
        ((), _RMS, ((3, 4096),)),
        (BY_ROW, _RMS, ((3, 4096), (2, 28672))),
        ((1, 128), _RMS, (RAGGED,)),
    ):
        recipe, weight = Recipe(fmt, block, False, fusion), _BF16 if fusion.is_norm else None
        yield from (Inputs(_BF16, recipe, True, shape, weight_dtype=weight) for shape in shapes)
    for shape in (EVEN, RAGGED):
        yield Inputs(_BF16, Recipe(fmt, fusion=_RMS), False, shape, weight_dtype=_BF16)


def _of_layers(e4m3: Format, e5m2: Format) -> Iterator[Inputs]:
    """A delayed scale with each kind of first pass, before and after its first update.

    Then padded transposes by row, and the gated casts of frozen weights, which need no transpose.
    """
    glu, dglu = Fusion("glu", "silu"), Fusion("dglu", "silu")
    for measured in (True, False):
        delayed = Inputs(_BF16, Recipe(e4m3, padded=True), measured, delayed=True)
        yield from (delayed, delayed._replace(recipe=Recipe(e4m3, transpose=False)))
        for fmt, fusion in ((e4m3, glu), (e5m2, dglu)):
            yield delayed._replace(recipe=Recipe(fmt, (), True, fusion, True), shape=(131, 256))
        recipe = Recipe(e4m3, transpose=False, fusion=_RMS)
        yield delayed._replace(recipe=recipe, shape=(3, 4096), weight_dtype=_BF16)
    for fusion in (glu, dglu):
        yield Inputs(_BF16, Recipe(e4m3, BY_ROW, True, fusion, True), shape=(131, 256))
        yield Inputs(_BF16, Recipe(e4m3, BY_ROW, False, fusion._replace(apart=fusion is glu)))


def _of_decoder_layers(fmt: Format) -> Iterator[Inputs]:
    """Joined weights in both directions, norms behind a residual, and results that are not FP8."""
    for block, shape in (((), RAGGED), (BY_ROW, EVEN), ((128, 128), EVEN)):
        for seams, dim, transpose in ((2, 0, False), (1, 0, True), (2, 1, False)):
            recipe = Recipe(fmt, block, transpose)
            yield Inputs(_BF16, recipe, shape=shape, seams=seams, join_dim=dim)
    gemma, wide = _RMS._replace(zero_centred=True), Format(_BF16, torch.finfo(_BF16).max)
    for dtype, recipe, shape in (
        (_BF16, Recipe(fmt, BY_ROW, True, _RMS, True), (131, 256)),
        (_F32, Recipe(fmt, (1, 128), True, gemma, True), (37, 136)),
        (_BF16, Recipe(fmt, BY_ROW, False, gemma), (3, 4096)),
        (_F32, Recipe(wide, (), False, _RMS), RAGGED),
        (_BF16, Recipe(wide, (), False, _RMS), (3, 4096)),
    ):
        yield Inputs(dtype, recipe, shape=shape, weight_dtype=dtype, branch_dtype=_BF16)
    for shape in ((131, 256), RAGGED):
        yield Inputs(_BF16, Recipe(fmt, (1, 128), True, Fusion("dglu", "silu"), True), shape=shape)
    for kind, shape in (("glu", EVEN), ("dglu", EVEN), ("dglu", RAGGED)):
        yield Inputs(_BF16, Recipe(wide, (), False, Fusion(kind, "gelu")), shape=shape)


def _of_experts(fmt: Format) -> Iterator[Inputs]:
    """Gathered rows, for the forward pass, and weighted ones, for the backward pass."""
    gather, weighted = Fusion("gather"), Fusion("weighted_gather")
    for recipe, shape in (
        (Recipe(fmt, BY_ROW, True, gather, True), EVEN),
        (Recipe(fmt, BY_ROW, True, weighted, True), RAGGED),
        (Recipe(fmt, (1, 128), True, weighted, True), EVEN),
        (Recipe(fmt, BY_ROW, False, gather), (5, 2048)),
        (Recipe(Format(_BF16, torch.finfo(_BF16).max), (), False, gather), RAGGED),
    ):
        yield Inputs(_BF16, recipe, shape=shape)
