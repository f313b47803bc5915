"""Runs a product on a device, by the kernel that was chosen for it."""

import functools
from collections.abc import Callable
from typing import Any

import torch

from twin8.backends.launcher import Device, Launcher
from twin8.common.tensor import scaling_of, unchecked
from twin8.ops.gemm import steps, vendor
from twin8.ops.gemm.kernel import Kernel
from twin8.ops.gemm.problem import GemmProblem, Operand, Tensors
from twin8.ops.outputs import allocator, dense

Tensor = torch.Tensor
PreparedGemm = Callable[[Tensors], Tensor]

_MOST_ADDRESSES = 1024  # of one operand: the layers of a model share a problem


def prepare(
    device: Device, problem: GemmProblem, kernel: Kernel, out_shape: tuple[int, ...]
) -> PreparedGemm:
    """Plans and loads, so that a call only allocates and launches."""
    if kernel.family == "vendor":
        return functools.partial(vendor.multiply, problem)
    kind = {"hopper": _Hopper, "portable": _Portable, "dequantize": _Dequantized}[kernel.family]
    return kind(device, problem, kernel, out_shape)


class _OwnGemm:
    """Sums, and then runs the epilogue apart if the sums are partial."""

    def __init__(
        self, device: Device, problem: GemmProblem, kernel: Kernel, out_shape: tuple[int, ...]
    ) -> None:
        splits = steps.cut(problem, kernel).splits
        self._out, self._finish = dense(out_shape, problem.out_dtype), None
        self._partials = dense((splits, problem.x.rows, problem.w.rows), torch.float32)
        if splits > 1 or kernel.family == "dequantize":
            self._finish = Launcher(device, steps.finish_launch(problem, kernel, device.target))
        self._load(device, problem, kernel)

    def __call__(self, tensors: Tensors) -> Tensor:
        x, x_scale, w, w_scale, bias = tensors
        empty, finish = allocator(x), self._finish
        out = empty(*self._out)
        fields = (x, w, x_scale, w_scale, bias, out, empty(*self._partials) if finish else None)
        self._sum(*fields)
        if finish:
            finish(*fields)
        return out

    def _load(self, device: Device, problem: GemmProblem, kernel: Kernel) -> None:
        raise NotImplementedError

    def _sum(self, *fields: Any) -> None:
        """Takes the tensors of `Product` in product.cuh."""
        raise NotImplementedError


class _Portable(_OwnGemm):
    def _load(self, device: Device, problem: GemmProblem, kernel: Kernel) -> None:
        self._launch = Launcher(device, steps.main_launch(problem, kernel, device.target))

    def _sum(self, *fields: Any) -> None:
        self._launch(*fields)


class _Hopper(_OwnGemm):
    def _load(self, device: Device, problem: GemmProblem, kernel: Kernel) -> None:
        self._launch = Launcher(device, steps.main_launch(problem, kernel, device.target))
        (x, w, depth), (down, across) = problem[:3], kernel.cluster

        def map_at(*layout: int) -> Callable[[int], bytes]:
            encode = functools.partial(device.runtime.tensor_map, *layout)  # type: ignore[attr-defined]
            return functools.lru_cache(_MOST_ADDRESSES)(encode)

        rows_used = min(kernel.rows, x.rows)
        x_box = kernel.rows // across if across > 1 else rows_used
        self._x_map = map_at(x.rows, depth, x.pitch, 1, x_box)
        self._w_map = map_at(w.rows, depth, w.pitch, 1, kernel.cols // down)
        self._out_map: Callable[[int], bytes] = lambda address: b""
        if steps.stages_output(problem, kernel):
            self._out_map = map_at(x.rows, w.rows, w.rows, 2, rows_used)

    def _sum(self, *fields: Any) -> None:
        at = [0 if tensor is None else tensor.data_ptr() for tensor in fields]
        self._launch.at((self._x_map(at[0]), self._w_map(at[1]), self._out_map(at[5]), *at), fields)


class _Dequantized(_OwnGemm):
    """For a GPU without FP8 matrix units. Every code is exact in bf16; its scale follows later."""

    def _load(self, device: Device, problem: GemmProblem, kernel: Kernel) -> None:
        self._problem = problem
        self._has_bf16_to_fp32 = not (device.target.is_amd or device.target.emulated)

    @torch.no_grad()
    def _sum(self, *fields: Any) -> None:
        (x, w, x_scale, w_scale, *_, partials), problem = fields, self._problem
        if self._has_bf16_to_fp32 and problem.mode != "block" and x.is_cuda:
            x, w = x.bfloat16().reshape(-1, problem.depth), w.bfloat16()
            torch.mm(x, w.T, out_dtype=torch.float32, out=partials[0])
        else:
            x, w = _in_fp32(x, x_scale, problem.x), _in_fp32(w, w_scale, problem.w)
            torch.mm(x, w.T, out=partials[0])  # autocast leaves alone what has `out`


def _in_fp32(data: Tensor, scale: Tensor, operand: Operand) -> Tensor:
    if operand.has_blocks:
        data = unchecked(data, scale, scaling_of(operand.block)).dequantize()
    return data.float().reshape(operand.rows, -1)
