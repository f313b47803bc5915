"""Cases for the casts, alone and in batches."""

from typing import NamedTuple

import torch

from twin8.backends.launcher import Device
from twin8.common.formats import dtype_name
from twin8.common.target import Target
from twin8.common.tensor import matrix_shape, scaling_of
from twin8.ops import tuning
from twin8.ops.cast_launch import PreparedCast
from twin8.ops.cast_plan import CastPlan
from twin8.ops.cast_problem import PLAIN, RESULTS, CastProblem, Operands, Recipe, problem_of
from twin8.ops.conformance.compare import Outputs
from twin8.ops.multi_launch import PreparedBatch
from twin8.ops.packing import packed_results
from twin8.ops.reference import cast as reference
from twin8.ops.tiles import TileConfig

Tensor = torch.Tensor

RAGGED, EVEN = (131, 197), (256, 256)
_WIDEST_ROW = 2**16  # past it, wider rows run the same kernel
_GIVEN_SCALE = 0.013
_SPECIAL_VALUES = (0.0, -0.0, -1e-7, 6e4, -6e4, float("inf"), -float("inf"), float("nan"))
_FAMILIES = {
    "dbias": "cast_transpose_dbias",
    "dglu": "cast_transpose_dglu",
    "glu": "glu_quantize",
    "rms": "norm_quantize",
    "layer": "norm_quantize",
}


def noise(*shape: int, seed: int) -> Tensor:
    """Values over many binades."""
    seeded = torch.Generator().manual_seed(seed)
    normal = torch.randn(2, *shape, generator=seeded, dtype=torch.float32, device="cpu")
    return normal[0] * (2 * normal[1]).exp2()


class CastCase(NamedTuple):
    dtype: torch.dtype
    recipe: Recipe
    measured: bool = True
    shape: tuple[int, int] = RAGGED  # of the gradient, of half of a gated input, or of x
    tile: TileConfig | None = None  # for a plain cast with one scale; it sets the shape
    sliced: bool = False  # into a view with two row dimensions
    weight_dtype: torch.dtype | None = None
    has_bias: bool = False
    delayed: bool = False  # it has a history, which is empty if the scale is to be measured

    @property
    def family(self) -> str:
        plain = "cast_transpose" if self.recipe.transpose else "quantize"
        return _FAMILIES.get(self.recipe.fusion.kind, plain)

    @property
    def exact(self) -> bool:
        return self.recipe.fusion == PLAIN

    def __str__(self) -> str:
        fmt, block, transpose, (kind, act, *_) = self.recipe
        scale = f"{'measured' if self.measured else 'given'} scale by {scaling_of(block)}"
        return (
            f"{self.family}, {dtype_name(self.dtype)} to {dtype_name(fmt.dtype)}, {kind}, {act=}, "
            f"{transpose=}, {scale}, {self.tile or self.shape}{', sliced' * self.sliced}"
            f"{', delayed' * self.delayed}"
        )

    def outputs(self, device: Device | None, target: Target, where: torch.device) -> Outputs:
        operands = self._operands(target, where)
        if device is None:
            results = reference.cast(self.recipe, operands)
        else:
            table = tuning.shipped_table(target)
            if self.exact and not self.recipe.block:
                table = tuning.forced(self.dtype.itemsize, self.tile)
            results = PreparedCast(device, problem_of(self.recipe, operands), table)(operands)
        return {**dict(zip(RESULTS, results, strict=True)), "amax": operands.amax}

    def _operands(self, target: Target, where: torch.device) -> Operands:
        (rows, cols), (kind, act, _, apart) = self.shape, self.recipe.fusion
        if self.tile:
            rows = 3 * self.tile.tile_rows(self.dtype.itemsize, target)
            cols = 2 * self.tile.tile_cols

        def matrix(width: int, seed: int) -> Tensor:
            values = noise(rows + self.sliced * 5, width + self.sliced * 3, seed=seed)
            if self.exact and not self.measured:  # also those that no format can hold
                values[-1, 1 : 1 + len(_SPECIAL_VALUES)] = values.new_tensor(_SPECIAL_VALUES)
            x = values.to(self.dtype).to(where)
            return x[len(x) % 5 :].unflatten(0, (5, -1))[:, 1:, 1:-2] if self.sliced else x

        def vector(seed: int) -> Tensor:
            return noise(cols, seed=seed).to(self.weight_dtype).to(where)

        gated_cols = cols if apart else 2 * cols
        x = matrix(gated_cols if kind == "glu" else cols, seed=8)
        scale = x.new_full((), _GIVEN_SCALE, dtype=torch.float32)
        has_act_input = kind == "dglu" or (kind == "dbias" and act is not None)
        return Operands(
            x,
            None if self.measured and not self.delayed else scale,
            x.new_zeros((), dtype=torch.float32),
            matrix(gated_cols if kind == "dglu" else cols, seed=9) if has_act_input else None,
            vector(seed=10) if self.weight_dtype else None,
            vector(seed=11) if self.has_bias else None,
            matrix(cols, seed=12) if apart else None,
            scale.new_full((2,), not self.measured) if self.delayed else None,
        )


def case_like(problem: CastProblem, planned: CastPlan) -> CastCase:
    """A small case for the kernels that this plan runs."""
    recipe, kernels = problem.recipe, {step.launch.spec.name for step in planned.steps}
    rows, cols = EVEN if planned.exact else RAGGED
    if "cast_rows" in kernels:  # which is compiled for a width
        height, width = matrix_shape(recipe.fusion.output_shape(problem.layout.shape))
        rows, cols = 5 if height % 128 else 128, min(width, _WIDEST_ROW + width % 128)
    tuned = planned.exact and recipe.fusion == PLAIN and not recipe.block
    sliced = not planned.exact and len(problem.layout.as_matrix().row_dims) > 1
    return CastCase(
        problem.dtype,
        recipe,
        problem.measured and not problem.delayed,
        (rows, cols),
        planned.tile if tuned else None,
        sliced,
        problem.weight_dtype,
        problem.has_bias,
        problem.delayed,
    )


class BatchCase(NamedTuple):
    dtype: torch.dtype
    recipe: Recipe
    measured: bool = True

    @property
    def family(self) -> str:
        return "multi_cast_transpose"

    @property
    def exact(self) -> bool:
        return True

    def outputs(self, device: Device | None, target: Target, where: torch.device) -> Outputs:
        shapes = [RAGGED, EVEN, (1, 43), (128, 256)]
        xs = [noise(*shape, seed=i).to(self.dtype).to(where) for i, shape in enumerate(shapes)]
        amaxes = [x.new_zeros((), dtype=torch.float32) for x in xs]
        scales = (
            [] if self.measured else [amax + _GIVEN_SCALE * i for i, amax in enumerate(amaxes, 1)]
        )
        each = [Operands(x, scales[i] if scales else None, amaxes[i]) for i, x in enumerate(xs)]
        if device is None:
            results = [reference.cast(self.recipe, operands) for operands in each]
        else:
            packings = packed_results(self.recipe, shapes)
            buffers = packings.allocate(xs[0])
            problems = [problem_of(self.recipe, operands) for operands in each]
            batch = PreparedBatch(device, problems, packings, tuning.shipped_table(target))
            batch(buffers, xs, scales, amaxes)
            results = [
                (q, q_scale, qt, qt_scale if self.recipe.block else None)
                for q, q_scale, qt, qt_scale in packings.views(buffers)
            ]
        return {
            f"{name} {i}": result
            for i, amax in enumerate(amaxes)
            for name, result in (*zip(RESULTS[:4], results[i], strict=False), ("amax", amax))
        }
