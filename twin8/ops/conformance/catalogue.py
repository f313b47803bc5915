"""The cases that stand for all of twin8's kernels on a target."""

import itertools
from collections.abc import Iterator

import torch

from twin8.common.formats import (
    ENCODINGS,
    INPUT_KERNEL_NAMES,
    PORTABLE_FORMATS,
    Format,
    resolve_format,
)
from twin8.common.target import Target, computes_in_fnuz
from twin8.common.tensor import BY_ROW, Block
from twin8.ops import tuning
from twin8.ops.cast_problem import PLAIN, Fusion, Recipe
from twin8.ops.conformance.attention_cases import AttentionCase, TilesCase
from twin8.ops.conformance.cast_cases import EVEN, RAGGED, BatchCase, CastCase
from twin8.ops.conformance.check import Case
from twin8.ops.conformance.gemm_cases import GemmCase
from twin8.ops.conformance.int_cases import IntCase
from twin8.ops.conformance.other_cases import DequantizeCase, TransposeCase, UpdateCase
from twin8.ops.gemm.kernel import CLUSTERS, Kernel, own_family, tiles_of
from twin8.ops.gemm.problem import Options

_BLOCKS: tuple[Block, ...] = ((), BY_ROW, (1, 128), (128, 128), (3, 20))
_FUSIONS = (
    Fusion("dbias"),
    Fusion("dbias", "gelu"),
    Fusion("dglu", "silu"),
    Fusion("glu", "relu"),
    Fusion("layer", eps=1e-5),
)
_BF16, _F16, _F32 = torch.bfloat16, torch.float16, torch.float32


def cases(target: Target, table: tuning.Table) -> Iterator[Case]:
    e4m3, e5m2 = (resolve_format(name, computes_in_fnuz(target.arch)) for name in PORTABLE_FORMATS)
    yield from _with_one_scale((e4m3, e5m2), table)
    yield from _by_tiles(e4m3, e5m2)
    yield from _by_rows(e4m3)
    yield from _of_layers(e4m3, e5m2)
    yield from _with_integers(target)
    yield TransposeCase(RAGGED)
    yield TransposeCase(EVEN)
    yield BatchCase(_BF16, Recipe(e4m3))
    yield BatchCase(_F32, Recipe(e5m2, (1, 128)))
    dtypes = itertools.cycle(INPUT_KERNEL_NAMES)
    yield from map(DequantizeCase, itertools.cycle(ENCODINGS), _BLOCKS, dtypes)
    yield UpdateCase()
    yield UpdateCase(states=130)
    yield from _products(e4m3.dtype, e5m2.dtype, target)
    if target.multiplies_fp8:
        yield from _of_attention(target)


def _with_one_scale(portable: tuple[Format, Format], table: tuning.Table) -> Iterator[Case]:
    """Every input dtype, encoding and configuration, with both kinds of scale."""
    formats = dict.fromkeys([*portable, *(resolve_format(dtype, False) for dtype in ENCODINGS)])
    for dtype, fmt, measured in itertools.product(INPUT_KERNEL_NAMES, formats, (False, True)):
        alone = CastCase(dtype, Recipe(fmt, transpose=False), measured)
        yield alone
        if fmt == portable[0]:
            yield alone._replace(sliced=True)
        for tile in (None, *dict.fromkeys(table.configs(dtype.itemsize, float("inf")))):
            yield CastCase(dtype, Recipe(fmt), measured, tile=tile)


def _by_tiles(e4m3: Format, e5m2: Format) -> Iterator[Case]:
    """Every prologue with every scaling. Dtypes and shapes take turns, to keep the list short."""
    dtypes, shapes = itertools.cycle((_BF16, _F32, _BF16, _F16)), itertools.cycle((EVEN, RAGGED))
    for block, shape in itertools.product(_BLOCKS[1:], (EVEN, RAGGED)):
        yield CastCase(_BF16, Recipe(e4m3, block), shape=shape)
    for fusion, block in itertools.product(_FUSIONS, _BLOCKS):
        recipe = Recipe(e5m2 if fusion.kind.startswith("d") else e4m3, block, fusion=fusion)
        norm = (_F32, True) if fusion.is_norm else ()
        yield CastCase(next(dtypes), recipe, True, next(shapes), None, False, *norm)


def _by_rows(fmt: Format) -> Iterator[Case]:
    """Rows within a wave, in a block's registers, and longer than those hold."""
    for fusion, shape in (
        *((PLAIN, shape) for shape in ((300, 3), RAGGED, (3, 8192), (3, 28672), (2, 40001))),
        (Fusion("glu", "silu"), (3, 14336)),
    ):
        yield CastCase(_BF16, Recipe(fmt, BY_ROW, False, fusion), shape=shape)
    for shape in ((5, 1099), (3, 8192)):
        yield CastCase(_BF16, Recipe(fmt, (1, 128), False), shape=shape)
    rms = Recipe(fmt, transpose=False, fusion=Fusion("rms", eps=1e-6))
    for recipe, measured, shape in (
        (rms, True, (3, 4096)),
        (rms._replace(block=BY_ROW), True, (3, 4096)),
        (rms._replace(block=BY_ROW), True, (2, 28672)),
        (rms._replace(block=(1, 128)), True, RAGGED),
        (rms._replace(transpose=True), False, EVEN),
        (rms._replace(transpose=True), False, RAGGED),
    ):
        yield CastCase(_BF16, recipe, measured, shape, weight_dtype=_BF16)


def _of_layers(e4m3: Format, e5m2: Format) -> Iterator[Case]:
    """A delayed scale with each kind of first pass, before and after its first update.

    Then the gated casts of frozen weights, which need no transpose.
    """
    for measured in (True, False):
        case = CastCase(_BF16, Recipe(e4m3), measured, delayed=True)
        yield case
        yield case._replace(recipe=Recipe(e4m3, transpose=False))
        for fmt, kind in ((e4m3, "glu"), (e5m2, "dglu")):
            recipe = Recipe(fmt, fusion=Fusion(kind, "silu", apart=True))
            yield case._replace(recipe=recipe, shape=EVEN)
        rms = Recipe(e4m3, transpose=False, fusion=Fusion("rms", eps=1e-6))
        yield case._replace(recipe=rms, shape=(3, 4096), weight_dtype=_BF16)
    for kind in ("glu", "dglu"):
        yield CastCase(_BF16, Recipe(e4m3, BY_ROW, False, Fusion(kind, "silu", apart=True)))


def _products(e4m3: torch.dtype, e5m2: torch.dtype, target: Target) -> Iterator[Case]:
    """Every tile twice. Formats, scalings, epilogues, clusters and splits take turns."""
    if not target.multiplies_fp8:
        yield GemmCase(Kernel("dequantize"), (e4m3, e5m2), bias_dtype=_F16)
        return
    kernels = tiles_of("portable") * 2
    if own_family(target) == "hopper":
        clusters = itertools.cycle(CLUSTERS[::-1])
        kernels += [tile._replace(cluster=next(clusters)) for tile in tiles_of("hopper") * 2]
    formats = itertools.cycle(itertools.product((e4m3, e5m2), (e4m3, e5m2)))
    settings = itertools.cycle(
        (
            (Options(BY_ROW, BY_ROW, None, _BF16, False), None, 1),
            (Options((1, 128), (128, 128), "gelu", _F16, False), _F32, 1),
            (Options((), BY_ROW, "relu", _F32, False), _F16, 3),
            (Options(BY_ROW, (), "silu", _BF16, True), _BF16, 1),
            (Options((1, 128), (128, 128), None, _F32, False), None, 1),
            (Options((), (), None, _F16, True), None, 2),
            (Options(BY_ROW, BY_ROW, None, _F32, True), _BF16, 1),
        )
    )
    for kernel, dtypes, (options, bias_dtype, splits) in zip(
        kernels, formats, settings, strict=False
    ):
        if kernel.needs_fast_accum:
            options = options._replace(x_block=BY_ROW, w_block=BY_ROW, fast_accum=True)
        yield GemmCase(kernel._replace(splits=splits), dtypes, options, bias_dtype)


def _of_attention(target: Target) -> Iterator[Case]:
    yield TilesCase(128, _BF16)
    yield TilesCase(64, _F16)
    for family in dict.fromkeys(("portable", own_family(target))):
        yield AttentionCase(family, 128, _BF16, shift=500)
        yield AttentionCase(family, 64, _F16, shift=-20)
        yield AttentionCase(family, 128, _F32, shift=0, merges=True)


def _with_integers(target: Target) -> Iterator[Case]:
    """Every tile, each portable one twice. Formats, epilogues and splits take turns."""
    forms = [
        IntCase(4, 0, 0),
        IntCase(8, 128, 1),
        IntCase(4, 32, 1),
        IntCase(8, 0, 1),
        IntCase(4, 64, 0),
    ]
    for form, dtype in zip(forms, (_BF16, _F32, _F16), strict=False):
        yield form._replace(out_dtype=dtype)
    kernels = tiles_of("portable", ints=True) * 2
    if own_family(target) == "hopper":
        kernels += tiles_of("hopper", ints=True)
    settings = itertools.cycle(
        (
            (1, _BF16, _BF16, None, None),
            (2, _BF16, _BF16, "silu", _BF16),
            (1, _F16, _F32, "gelu", _F32),
            (3, _F16, _F16, "relu", _F16),
        )
    )
    for kernel, form, (splits, *rest) in zip(kernels, itertools.cycle(forms), settings):
        group = form.group if kernel.takes_int_groups else 0
        yield IntCase(form.bits, group, form.has_zeros, kernel._replace(splits=splits), *rest)  # type: ignore[arg-type]
