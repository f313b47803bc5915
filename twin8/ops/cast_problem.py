"""What a cast is asked to do, and the shapes of its results."""

from collections.abc import Sequence
from typing import NamedTuple

import torch

from twin8.common.formats import Format
from twin8.common.tensor import Block, matrix_shape, scale_shape
from twin8.ops.views import Layout, layout_of

Tensor = torch.Tensor
Shape = tuple[int, ...]

ACTIVATIONS = {None: "Identity", "gelu": "Gelu", "silu": "Silu", "relu": "Relu"}
NORMS = ("rms", "layer")
RESULTS = ("q", "q_scale", "qt", "qt_scale", "dbias")


class Fusion(NamedTuple):
    """What is computed from the inputs before the cast."""

    kind: str = "plain"  # or "dbias", "dglu", "glu", or a norm
    act: str | None = None
    eps: float = 0.0
    apart: bool = False  # gate and up are two tensors, and not the halves of one

    @property
    def is_norm(self) -> bool:
        return self.kind in NORMS

    @property
    def operands(self) -> int:
        """The matrices that a kernel loads, where [gate | up] counts as two."""
        return {"dbias": 2 if self.act else 1, "glu": 2, "dglu": 3}.get(self.kind, 1)

    def output_shape(self, shape: Sequence[int]) -> Shape:
        if self.kind == "dglu":
            return (*shape[:-1], shape[-1] * 2)
        if self.kind == "glu" and not self.apart:
            return (*shape[:-1], shape[-1] // 2)
        return tuple(shape)


PLAIN = Fusion()


class Recipe(NamedTuple):
    """Everything about a cast but its tensors."""

    fmt: Format
    block: Block = ()
    transpose: bool = True
    fusion: Fusion = PLAIN

    def results(self, shape: Sequence[int], dtype: torch.dtype) -> dict[str, "Buffer"]:
        """Those of RESULTS that it gives for this input. With one scale, qt shares q's."""
        shape = self.fusion.output_shape(shape)
        flipped = matrix_shape(shape)[::-1]
        results = {
            "q": Buffer(shape, self.fmt.dtype),
            "q_scale": Buffer(scale_shape(shape, self.block), torch.float32),
        }
        if self.transpose:
            results["qt"] = Buffer(flipped, self.fmt.dtype)
        if self.transpose and self.block:
            results["qt_scale"] = Buffer(scale_shape(flipped, self.block), torch.float32)
        if self.fusion.kind == "dbias":
            results["dbias"] = Buffer(shape[-1:], dtype)
        return results


class Buffer(NamedTuple):
    shape: Shape
    dtype: torch.dtype
    zeroed: bool = False


class Operands(NamedTuple):
    x: Tensor  # or the gradient
    scale: Tensor | None = None
    amax: Tensor | None = None
    act_input: Tensor | None = None
    weight: Tensor | None = None
    bias: Tensor | None = None
    up: Tensor | None = None  # laid out as the gate, which is then x or act_input
    history: Tensor | None = None  # of a delayed scale, which counts once this has an entry


class CastProblem(NamedTuple):
    recipe: Recipe
    layout: Layout
    dtype: torch.dtype
    measured: bool = True  # the scale
    act_layout: Layout | None = None
    weight_dtype: torch.dtype | None = None
    has_bias: bool = False
    delayed: bool = False  # the GPU chooses between a given scale and a measured one


def problem_of(recipe: Recipe, operands: Operands) -> CastProblem:
    x, scale, _, act_input, weight, bias, _, history = operands
    return CastProblem(
        recipe,
        layout_of(x),
        x.dtype,
        scale is None or history is not None,
        None if act_input is None else layout_of(act_input),
        None if weight is None else weight.dtype,
        bias is not None,
        history is not None,
    )
