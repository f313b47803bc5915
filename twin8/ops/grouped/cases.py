"""The cases of the grouped GEMMs."""

import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

from twin8.common.formats import resolve_format
from twin8.common.target import Target, computes_in_fnuz
from twin8.common.tensor import BY_ROW, Block
from twin8.ops.cast.reference import quantize
from twin8.ops.families import own_families
from twin8.ops.gemm.cases import of_a_sum
from twin8.ops.gemm.problem import K_TILE, Options, Tensors
from twin8.ops.int_gemm import cases as int_cases
from twin8.ops.int_gemm.packing import ORDERS, Layout
from twin8.runtime.conformance import Case, noise

_BF16, _F32 = torch.bfloat16, torch.float32
_ENDS = 0, 1, 141, 141, 150  # empty groups, one of a row, and one of several tiles
_ROWS, _N, _K = 153, 136, 272  # the last rows are in no group


def _offsets(*ends: int) -> torch.Tensor:
    return torch.tensor(ends, dtype=torch.int32, device="cpu")


def _operand(rows: int, k: int, dtype: torch.dtype, block: Block, seed: int) -> tuple[Any, ...]:
    """Its size differs from seed to seed, so that another group's scale shows."""
    return quantize(
        noise(rows, k, seed=seed) * (1 + seed / 4), resolve_format(dtype, False), block=block
    )


class Fp8Inputs(NamedTuple):
    kernel: str | None
    dtypes: tuple[torch.dtype, ...]  # of x and w
    blocks: tuple[Block, ...] = BY_ROW, BY_ROW
    out_dtype: torch.dtype = _BF16
    bias_dtype: torch.dtype | None = None
    is_beside: bool = False  # the groups' weights lie side by side, as in a dgrad

    def case(self) -> Case:
        return Case(self, of_a_sum, "grouped GEMM", "grouped_linear")

    def __call__(self) -> tuple[Any, ...]:
        x = _operand(_ROWS, _K, self.dtypes[0], self.blocks[0], seed=0)
        each = [_operand(_N, _K, self.dtypes[1], self.blocks[1], 1 + i) for i in range(len(_ENDS))]
        codes = torch.stack([w.view(torch.uint8) for w, _ in each], int(self.is_beside))
        w = (codes.transpose(0, 1) if self.is_beside else codes).view(self.dtypes[1])
        scale = torch.stack([torch.atleast_2d(scale) for _, scale in each])
        bias = noise(len(_ENDS), _N, seed=9).to(self.bias_dtype) if self.bias_dtype else None
        return *x, w, scale, bias, _offsets(*_ENDS), *self.blocks, self.out_dtype, self.kernel


class IntInputs(NamedTuple):
    dense: int_cases.Inputs

    def case(self) -> Case:
        return Case(self, of_a_sum, "grouped GEMM", "grouped_int_linear")

    def __call__(self) -> tuple[Any, ...]:
        """Each group gets the dense case's weight, with its K tiles and scales in another order."""
        _, blocks, scale, bias, layout, _, out_dtype, kernel = self.dense()
        layout = layout._replace(k=layout.steps * K_TILE)

        def stacked(part: Any, dim: int) -> Any:
            turns = range(len(_ENDS))
            return None if part is None else torch.stack([part.roll(i, dim) for i in turns])

        x = noise(_ROWS, layout.k).to(self.dense.dtype)
        scale = int_cases.shuffled(layout.k) if layout.is_reordered else scale
        stacks = stacked(blocks, 1), stacked(scale, 0), stacked(bias, 0)
        return x, *stacks, _offsets(*_ENDS), layout, out_dtype, kernel


class WgradInputs(NamedTuple):
    kernel: str
    dtypes: tuple[torch.dtype, ...]
    block: Block = BY_ROW
    out_dtype: torch.dtype = _BF16

    def case(self) -> Case:
        return Case(self, of_a_sum, "grouped GEMM", "grouped_wgrad")

    def __call__(self) -> tuple[Any, ...]:
        a, b = (_operand(n, 768, self.dtypes[i], self.block, i) for i, n in enumerate((150, _N)))
        return *a, *b, _offsets(128, 512, 640), self.block, self.out_dtype, self.kernel


WITHOUT_KERNELS = Fp8Inputs(None, (torch.float8_e4m3fnuz, torch.float8_e5m2)).case()


def like(given: Tensors, options: Options, kernel: str) -> Case:
    dtypes, bias = (given.x.dtype, given.w.dtype), getattr(given.bias, "dtype", None)
    if isinstance(layout := options.ints, Layout):
        dense = int_cases.of_layout(layout, kernel, dtypes[0], options.out_dtype, None, bias)
        return IntInputs(dense).case()
    if options.over_tokens:
        return WgradInputs(kernel, dtypes, options.x_block, options.out_dtype).case()
    return Fp8Inputs(kernel, dtypes, options[:2], options.out_dtype, bias).case()


def every(target: Target) -> Iterator[Case]:
    """Each family's largest and smallest tiles, with and without a cluster."""
    fp8 = (resolve_format("e4m3", computes_in_fnuz(target.arch)).dtype,) * 2
    forms = itertools.cycle(
        [
            ((BY_ROW, BY_ROW), _BF16, _BF16),
            (((1, 128), (128, 128)), _BF16, None),
            (((), ()), _F32, _F32),
        ]
    )
    for family in own_families("linear", target):
        tiles = sorted((v for v in family.variants() if not v.pingpong), key=lambda v: v[1:3])
        clusters = [*family.clusters[:3]] or [(1, 1)]
        for tile, cluster in [*((tiles[-1], each) for each in clusters), (tiles[0], (1, 1))]:
            name, (blocks, out_dtype, bias) = str(tile._replace(cluster=cluster)), next(forms)
            yield Fp8Inputs(name, fp8, blocks, out_dtype, bias, is_beside=bias is None).case()
            yield WgradInputs(name, fp8, blocks[0], out_dtype).case()
    for family in own_families("int_linear", target):
        low, order = str(family.variants()[0]), ORDERS[target.wave]
        yield IntInputs(int_cases.Inputs(4, 128, 1, order, low, bias_dtype=_BF16)).case()
        yield IntInputs(int_cases.Inputs(8, 0, 0, order, f"{family.name}-64x128")).case()
        yield IntInputs(int_cases.Inputs(4, 0, 0, order, low, fp4_block=32)).case()
    yield IntInputs(int_cases.Inputs(4, 128, 1, order, low, is_reordered=1)).case()
