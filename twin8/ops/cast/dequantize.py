"""The op behind `Fp8Tensor.dequantize`."""

import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

from twin8.common.formats import ENCODINGS, INPUT_KERNEL_NAMES
from twin8.common.target import Target
from twin8.common.tensor import BY_ROW, Block, ceil_div, scale_shape
from twin8.ops.cast import reference
from twin8.ops.cast.cases import BLOCKS, RAGGED
from twin8.ops.cast.launches import encoding
from twin8.ops.views import WIDEST_LOAD, aligned, layout_of
from twin8.runtime.conformance import Case, noise
from twin8.runtime.op import Op
from twin8.runtime.plan import Steps, launch

_THREADS, _CHUNKS = 256, 4


def _plan(target: Target, out: Any, q: Any, fp8: Any, scales: Any, block: Block, _: Any) -> Steps:
    view = layout_of(q).as_matrix() if block else layout_of(q).in_order()
    (rows, cols), strides = block or (view.rows, 0), scales.stride() or (0, 0)
    if block == BY_ROW and scales.ndim != 2:
        scales, strides = (yield from aligned(scales)), (1, 0)
    chunk = WIDEST_LOAD // out.itemsize  # its results fill one store
    defines = view.defines("Byte", chunk) | encoding(fp8, target) | {"CHUNKS": _CHUNKS}
    defines |= {"OUTPUT": INPUT_KERNEL_NAMES[out.dtype], "ONE_SCALE_PER_CHUNK": cols % chunk == 0}
    grid = {"block_rows": rows, "block_cols": cols or view.cols}
    grid |= {"row_stride": strides[0], "col_stride": strides[1]}
    arguments = {"q": q, "scales": scales, "out": out, "view": view.argument(chunk), "grid": grid}
    blocks = ceil_div(view.rows * ceil_div(view.cols, chunk), _THREADS * _CHUNKS)
    yield launch(target, "cast/dequantize.cu", blocks, _THREADS, defines, arguments)
    yield Case(_EveryCode(fp8, block, out.dtype))


class _EveryCode(NamedTuple):
    fp8: torch.dtype
    block: Block
    dtype: torch.dtype

    def __call__(self) -> tuple[Any, ...]:
        codes = torch.arange(RAGGED[0] * RAGGED[1], device="cpu").to(torch.uint8).view(RAGGED)
        scale = noise(*scale_shape(RAGGED, self.block)).abs()
        return codes, self.fp8, scale, self.block, self.dtype


def _cases(target: Target) -> Iterator[Case]:
    fp8, dtypes = itertools.cycle(ENCODINGS), itertools.cycle(INPUT_KERNEL_NAMES)
    return map(Case, map(_EveryCode, fp8, BLOCKS, dtypes))


# It takes bytes, since PyTorch's own checks of an op cannot compare FP8 inputs.
dequantize = Op(
    "dequantize(Tensor codes, ScalarType fp8, Tensor scale, int[] block, ScalarType dtype) "
    "-> Tensor",
    results=lambda codes, fp8, scale, block, dtype: codes.new_empty(codes.shape, dtype=dtype),
    plan=_plan,
    reference=lambda codes, fp8, *rest: reference.dequantize(codes.view(fp8), *rest),
    cases=_cases,
)
