"""The cases of integer weights."""

import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

from twin8.common.target import Target
from twin8.ops.families import Variant, own_families
from twin8.ops.gemm.cases import far_apart, is_far, of_a_sum
from twin8.ops.gemm.problem import Gemm
from twin8.ops.int_gemm import fp4, packing
from twin8.runtime.conformance import Case, noise

_M, _N, _K = 69, 200, 840  # seven K tiles: more than a ring holds, or Hopper takes at a time
_BF16, _F16, _F32 = torch.bfloat16, torch.float16, torch.float32
_FORMATS = ((4, 0, 0), (8, 128, 1), (4, 32, 1), (8, 0, 1), (4, 64, 0))  # bits, group, zeros
_SETTINGS = (  # the splits, and the last fields of Inputs
    (1, _BF16, _BF16, None, None),
    (2, _BF16, _BF16, "silu", _BF16),
    (1, _F16, _F32, "gelu", _F32),
    (3, _F16, _F16, "relu", _F16),
)


class Inputs(NamedTuple):
    """Of a GEMM or, without a kernel, of the real values."""

    bits: int
    group: int
    has_zeros: int
    order: int
    kernel: str = ""
    dtype: torch.dtype = _BF16
    out_dtype: torch.dtype = _BF16
    act: str | None = None
    bias_dtype: torch.dtype | None = None
    is_far: bool = False
    has_residual: bool = False
    fp4_block: int = 0
    is_reordered: int = 0

    def case(self) -> Case:
        family = f"int_linear, {self.kernel.partition('-')[0]}"
        return Case(self, of_a_sum, family, "int_linear") if self.kernel else Case(self)

    def __call__(self) -> tuple[Any, ...]:
        layout = packing.Layout(_N, _K, *self[:4], *self[-2:])
        seeded = torch.Generator().manual_seed(2)
        options: dict[str, Any] = {"generator": seeded, "dtype": torch.int8, "device": "cpu"}
        codes = torch.randint(-layout.bias, layout.bias, (_N, _K + layout.groups), **options)
        scale = (0.2 + noise(_N, layout.groups, seed=4).abs()) / layout.bias / 16
        blocks = scale.new_empty(layout.shape, dtype=torch.uint8)
        beside = None if self.group else scale[:, 0].contiguous()
        if self.fp4_block == fp4.MX_BLOCK:
            scale, beside = fp4.from_e8m0((scale.log2() + 127).byte())
        elif self.fp4_block:
            scale, beside = fp4.from_e4m3((128 * scale).to(torch.float8_e4m3fn), scale[:, 0])
        packing.pack(
            codes[:, :_K], scale, codes[:, _K:] if self.has_zeros else None, layout, blocks
        )
        weight = blocks, shuffled(_K) if self.is_reordered else beside
        if not self.kernel:
            return *weight, layout, self.out_dtype
        x = noise(_M, _K, seed=1).to(self.dtype)
        x = far_apart(x[:2]) if self.is_far else x
        of_bias = (len(x), _N) if self.has_residual else (_N,)
        bias = noise(*of_bias, seed=3).to(self.bias_dtype) if self.bias_dtype else None
        return x, *weight, bias, layout, self.act, self.out_dtype, self.kernel


def shuffled(k: int) -> torch.Tensor:
    return noise(k, seed=5).argsort().int()


def of_layout(layout: packing.Layout, *others: Any, **named: Any) -> Inputs:
    inputs = Inputs(layout.bits, layout.group, layout.has_zeros, layout.order, *others, **named)
    return inputs._replace(fp4_block=layout.fp4_block, is_reordered=layout.is_reordered)


def of_gathering(target: Target) -> Case:
    kernel = str(own_families("int_linear", target)[0].variants()[0])
    return Inputs(4, 128, 1, packing.ORDERS[target.wave], kernel, is_reordered=1).case()


def like(gemm: Gemm, variant: Variant) -> Case:
    (x, *_, bias), options = gemm.tensors, gemm.options
    name = str(variant._replace(splits=min(variant.splits, 2)))
    epilogue = options.out_dtype, options.act, getattr(bias, "dtype", None), is_far(gemm, variant)
    return of_layout(options.ints, name, x.dtype, *epilogue, gemm.tensors.has_residual).case()


def of_dequantize(target: Target) -> Iterator[Case]:
    for form, dtype in zip(_FORMATS, (_BF16, _F32, _F16), strict=False):
        yield Inputs(*form, packing.ORDERS[target.wave], out_dtype=dtype).case()
    for block in (fp4.MX_BLOCK, fp4.NV_BLOCK):
        yield Inputs(4, 0, 0, packing.ORDERS[target.wave], out_dtype=_F32, fp4_block=block).case()


def of_gemm(target: Target) -> Iterator[Case]:
    """Every tile, and each shared one twice. Formats, epilogues and splits take turns."""
    families = reversed(own_families("int_linear", target))
    tiles = [tile for each in families for tile in each.variants() * (1 if each.only_on else 2)]
    turns = zip(tiles, itertools.cycle(_FORMATS), itertools.cycle(_SETTINGS))
    for tile, (bits, group, zeros), (splits, *rest) in turns:
        name, group = str(tile._replace(splits=splits)), group * tile.family.takes_groups(tile)
        yield Inputs(bits, group, zeros, packing.ORDERS[target.wave], name, *rest).case()  # type: ignore[arg-type]
    for family in own_families("int_linear", target):
        inputs = Inputs(4, 128, 1, packing.ORDERS[target.wave], str(family.variants()[0]))
        yield inputs._replace(bias_dtype=_BF16, has_residual=True).case()
        for block, dtype in itertools.product((fp4.MX_BLOCK, fp4.NV_BLOCK), (_BF16, _F16)):
            yield inputs._replace(group=0, has_zeros=0, dtype=dtype, fp4_block=block).case()
    yield of_gathering(target)
