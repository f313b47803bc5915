"""The cases of the FP8 GEMM."""

import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

from twin8.common.formats import PORTABLE_FORMATS, resolve_format
from twin8.common.target import Target, computes_in_fnuz
from twin8.common.tensor import BY_ROW, Block
from twin8.ops.cast.reference import quantize
from twin8.ops.families import Variant, families_of, own_families
from twin8.ops.gemm.problem import FAR_PITCH, Gemm, Options, has_far_rows
from twin8.ops.gemm.shared import Shared
from twin8.runtime.conformance import Case, noise

_BF16, _F16, _F32 = torch.bfloat16, torch.float16, torch.float32
_SETTINGS = (  # with the bias's dtype, and the splits
    (Options(BY_ROW, BY_ROW, None, _BF16, False), None, 1),
    (Options((1, 128), (128, 128), "gelu", _F16, False), _F32, 1),
    (Options((), BY_ROW, "relu", _F32, False), _F16, 3),
    (Options(BY_ROW, (), "silu", _BF16, True), _BF16, 1),
    (Options((1, 128), (1, 128), None, _F32, False), None, 1),
    (Options((), (), None, _F16, True), None, 2),
    (Options(BY_ROW, BY_ROW, None, _F32, True), _BF16, 1),
)
_OF_LIBRARIES = (  # with whether x and w are e5m2, and the bias's dtype
    (Options((), (), None, _BF16, False), (0, 0), _BF16),
    (Options((), (), None, _F32, False), (1, 0), None),
    (Options((), (), None, _F16, True), (0, 1), _F16),
    (Options(BY_ROW, BY_ROW, None, _BF16, True), (0, 0), _BF16),
    (Options(BY_ROW, BY_ROW, None, _BF16, False), (1, 0), None),
)


def of_a_sum(got: torch.Tensor, want: torch.Tensor) -> torch.Tensor:
    """A tensor core errs by a share of its terms, which a small result does not show."""
    typical = want.float().square().nan_to_num(0, 0).mean().sqrt().item()
    return ~got.isclose(want, max(2e-3, torch.finfo(want.dtype).eps), 0.02 * typical, True)


def far_apart(rows: torch.Tensor) -> torch.Tensor:
    """A copy whose pitch needs 64-bit offsets."""
    return rows.new_empty_strided(rows.shape, (FAR_PITCH // rows.itemsize, 1)).copy_(rows)


class Inputs(NamedTuple):
    kernel: str
    dtypes: tuple[torch.dtype, ...]  # of x and w
    options: Options = _SETTINGS[0][0]
    bias_dtype: torch.dtype | None = None
    shape: tuple[int, int, int] = (133, 272, 528)  # M, N, K: more K tiles than a ring holds
    is_far: bool = False
    has_residual: bool = False

    def case(self) -> Case:
        return Case(self, of_a_sum, f"linear, {self.kernel.partition('-')[0]}", "linear")

    def __call__(self) -> tuple[Any, ...]:
        rows = 2 if self.is_far else self.shape[0]
        x, x_scale = self._operand(rows, self.dtypes[0], self.options.x_block, seed=1)
        w = self._operand(self.shape[1], self.dtypes[1], self.options.w_block, seed=2)
        of_bias = (rows, self.shape[1]) if self.has_residual else self.shape[1:2]
        bias = noise(*of_bias, seed=3).to(self.bias_dtype) if self.bias_dtype else None
        x = far_apart(x) if self.is_far else x
        return x, x_scale, *w, bias, *self.options[:5], self.kernel, False

    def _operand(self, rows: int, dtype: torch.dtype, block: Block, seed: int) -> tuple[Any, ...]:
        """Its size varies by row and along K, so that no two scales are alike."""
        down, along = (torch.arange(n, device="cpu") / n for n in (rows, self.shape[2]))
        real = noise(rows, self.shape[2], seed=seed) * (1 + down[:, None]) * (2 - along) / 4
        return quantize(real, resolve_format(dtype, False), block=block)


def is_far(gemm: Gemm, variant: Variant) -> bool:
    return isinstance(variant.family, Shared) and has_far_rows(gemm)


def like(gemm: Gemm, variant: Variant) -> Case:
    (x, _, w, _, bias), name = gemm.tensors, str(variant._replace(splits=min(variant.splits, 2)))
    inputs = Inputs(
        name, (x.dtype, w.dtype), Options(*gemm.options[:5]), getattr(bias, "dtype", None)
    )
    inputs = inputs._replace(has_residual=gemm.tensors.has_residual)
    return inputs._replace(is_far=is_far(gemm, variant)).case()


def every(target: Target) -> Iterator[Case]:
    """Every tile twice. Formats, scalings, epilogues, clusters and splits take turns."""
    fp8 = [resolve_format(name, computes_in_fnuz(target.arch)).dtype for name in PORTABLE_FORMATS]
    variants = [
        tile._replace(cluster=cluster)
        for family in reversed(own_families("linear", target))
        for tile, cluster in zip(
            family.variants() * 2, itertools.cycle(family.clusters[::-1] or [(1, 1)])
        )
    ]
    formats, settings = itertools.cycle(itertools.product(fp8, fp8)), itertools.cycle(_SETTINGS)
    for variant, dtypes, (options, bias, splits) in zip(variants, formats, settings, strict=False):
        if variant.pingpong and variant.cols > 128:  # it has registers for nothing else
            options = options._replace(x_block=BY_ROW, w_block=BY_ROW, fast_accum=True)
        yield Inputs(str(variant._replace(splits=splits)), dtypes, options, bias).case()
    if variants:
        yield Inputs(str(variants[0]), (fp8[0], fp8[0]), is_far=True).case()
    for family, splits in itertools.product(own_families("linear", target), (1, 2)):
        name = str(min(family.variants(), key=lambda v: v[1:3])._replace(splits=splits))
        yield Inputs(name, (fp8[0], fp8[0]), bias_dtype=_BF16, has_residual=True).case()
    library = next(f for f in families_of("linear") if f.calls_library and f.runs_on(target))
    for options, wide, bias in _OF_LIBRARIES:
        yield Inputs(library.name, tuple(fp8[each] for each in wide), options, bias).case()
    yield Inputs(library.name, (fp8[0], fp8[0]), bias_dtype=_BF16, has_residual=True).case()
