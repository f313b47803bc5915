"""What a cast is asked to do, and the shapes of its results."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from twin8.common.formats import ENCODINGS, Format
from twin8.common.tensor import Block, ceil_div, matrix_shape, scale_shape

Tensor = torch.Tensor
Shape = tuple[int, ...]

_PADDED_ROWS = 128  # a cache line of qt, and a K tile of the GEMM that reads it


class Fusion(NamedTuple):
    """What is computed from the inputs before the cast."""

    kind: str = "plain"  # or "dbias", "dglu", "glu", "gather", "weighted_gather", or a norm
    act: str | None = None
    eps: float = 0.0
    apart: bool = False  # gate and up are two tensors, and not the halves of one
    zero_centred: bool = False  # a norm multiplies by 1 + weight

    @property
    def is_norm(self) -> bool:
        return self.kind in ("rms", "layer")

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


class Results(NamedTuple):
    """With one scale, qt shares q's."""

    q: Any
    q_scale: Any
    qt: Any = None
    qt_scale: Any = None
    dbias: Any = None
    sum: Any = None  # x + branch


class Shard(NamedTuple):
    """The input is this rank's part of a matrix. It has one scale, or one for each row."""

    group: str  # the name of a process group
    dim: int  # of the matrix, along which it is sharded


class Recipe(NamedTuple):
    """Everything about a cast but its tensors."""

    fmt: Format
    block: Block = ()
    transpose: bool = True
    fusion: Fusion = PLAIN
    padded: bool = False  # with zeros at the end of qt's rows, so that any token count suits a GEMM
    tile: Any = None  # forces a TileConfig on a plain cast with one scale; () is the general one
    shard: Shard | None = None

    @property
    def is_scaled(self) -> bool:
        """Otherwise its format is a wider dtype, and q is the fused value itself."""
        return self.fmt.dtype in ENCODINGS

    @property
    def has_scales_by_column(self) -> bool:
        """A layer's block scales are column-major, so that a GEMM's K step reads them together."""
        return self.padded and self.block == (1, 128)

    def result_shapes(self, shape: Sequence[int]) -> Results:
        shape = self.fusion.output_shape(shape)
        rows, cols = matrix_shape(shape)
        flipped = cols, ceil_div(rows, _PADDED_ROWS) * _PADDED_ROWS if self.padded else rows
        of_qt = flipped, scale_shape(flipped, self.block) if self.block else None
        dbias = shape[-1:] if self.fusion.kind == "dbias" else None
        qt, qt_scale = of_qt if self.transpose else (None, None)
        q_scale = scale_shape(shape, self.block) if self.is_scaled else None
        return Results(shape, q_scale, qt, qt_scale, dbias)

    def empty_results(self, operands: "Operands") -> tuple[Any, ...]:
        x, shapes = operands.x, self.result_shapes(operands.shape)
        shapes = shapes._replace(sum=None if operands.branch is None else x.shape)
        dtypes = *(self.fmt.dtype, torch.float32) * 2, x.dtype, x.dtype
        results: list[Tensor | None] = []
        for i, (shape, dtype) in enumerate(zip(shapes, dtypes, strict=True)):
            if shape is not None and i in (1, 3) and self.has_scales_by_column:
                results.append(x.new_empty_strided(shape, (1, shape[0]), dtype=dtype))
            else:
                results.append(None if shape is None else x.new_empty(shape, dtype=dtype))
        return tuple(results)


class Operands(NamedTuple):
    x: Tensor  # or the gradient
    scale: Tensor | None = None
    amax: Tensor | None = None
    act_input: Tensor | None = None
    weight: Tensor | None = None
    bias: Tensor | None = None
    up: Tensor | None = None  # laid out as the gate, which is then x
    history: Tensor | None = None  # of a delayed scale, which counts once this has an entry
    branch: Tensor | None = None  # a norm is of x + branch, rounded to x's dtype
    joined: Sequence[Tensor] = ()  # the input is torch.cat([x, *joined], join_dim), a matrix
    join_dim: int = 0
    sources: Tensor | None = None  # int32: the input is x[sources], a matrix
    factors: Tensor | None = None  # fp32: one for each of those rows

    @property
    def shape(self) -> Shape:
        shape = list(self.x.shape)
        if self.sources is not None:
            shape[0] = self.sources.shape[0]
        for each in self.joined:
            shape[self.join_dim] += each.shape[self.join_dim]
        return tuple(shape)
