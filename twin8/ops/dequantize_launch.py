"""Plans and runs the dequantize kernel."""

import torch

from twin8.backends.arguments import Param
from twin8.backends.interface import KernelSpec
from twin8.backends.launcher import Device, Launch, Launcher
from twin8.common.formats import INPUT_KERNEL_NAMES
from twin8.common.target import Target
from twin8.common.tensor import BY_ROW, Block, ceil_div
from twin8.ops.cast_steps import encoding
from twin8.ops.outputs import allocator, dense
from twin8.ops.views import WIDEST_LOAD, Layout, layout_of, reading

Tensor = torch.Tensor

_THREADS, _CHUNKS = 256, 4
_SCALE_GRID = Param("QQqq", 8)


def plan(
    layout: Layout,
    fp8: torch.dtype,
    block: Block,
    scale_strides: tuple[int, ...],
    dtype: torch.dtype,
    target: Target,
) -> Launch:
    view = layout.as_matrix() if block else layout.in_order()
    rows, cols = block or (view.rows, 0)
    chunk = WIDEST_LOAD // dtype.itemsize  # its results fill one store
    defines = (
        *reading("Byte", view, chunk, _THREADS, target),
        *encoding(fp8, target),
        ("OUTPUT", INPUT_KERNEL_NAMES[dtype]),
        ("CHUNKS", _CHUNKS),
        ("ONE_SCALE_A_CHUNK", int(cols % chunk == 0)),
    )
    params = (view.param(), _SCALE_GRID)
    spec = KernelSpec("dequantize", "dequantize.cu", defines, 3, params, _THREADS)
    blocks = ceil_div(view.rows * ceil_div(view.cols, chunk), _THREADS * _CHUNKS)
    grid = (rows, cols or view.cols, *(scale_strides or (0, 0)))
    return Launch(spec, blocks, (*view.values(chunk), *grid))


class PreparedDequantize:
    def __init__(
        self, device: Device, data: Tensor, scale: Tensor, block: Block, dtype: torch.dtype
    ) -> None:
        self._flattens = block == BY_ROW and scale.ndim != 2
        strides = self._as_grid(scale).stride()
        launch = plan(layout_of(data), data.dtype, block, strides, dtype, device.target)
        self._launch, self._result = Launcher(device, launch), dense(data.shape, dtype)

    def __call__(self, data: Tensor, scale: Tensor) -> Tensor:
        real = allocator(data)(*self._result)
        self._launch(data, self._as_grid(scale), real)
        return real

    def _as_grid(self, scale: Tensor) -> Tensor:
        return scale.reshape(-1, 1) if self._flattens else scale
