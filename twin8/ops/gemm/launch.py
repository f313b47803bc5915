"""Runs a product on a device, by the kernel that was chosen for it."""

import functools
from collections.abc import Callable
from typing import Any

import torch

from twin8.backends.launcher import Device, Launch, Launcher
from twin8.common.target import Target
from twin8.common.tensor import scaling_of, unchecked
from twin8.ops.activation import activate
from twin8.ops.gemm import int_steps, steps, vendor
from twin8.ops.gemm.kernel import Kernel
from twin8.ops.gemm.problem import GemmProblem, Operand, Tensors
from twin8.ops.ints.dequantize_launch import PreparedDequantize
from twin8.ops.outputs import allocator, dense
from twin8.ops.tape import as_one_step, recording

Tensor = torch.Tensor
PreparedGemm = Callable[[Tensors], Tensor]

_MOST_ADDRESSES = 1024  # of one operand: the layers of a model share a problem


def prepare(
    device: Device, problem: GemmProblem, kernel: Kernel, out_shape: tuple[int, ...]
) -> PreparedGemm:
    """Plans and loads, so that a call only allocates and launches."""
    if kernel.family == "vendor":
        return as_one_step(functools.partial(vendor.multiply, problem))
    if kernel.family == "dequantize" and problem.ints:
        layout = problem.ints._replace(wave=device.target.wave)
        dequantize = PreparedDequantize(device, layout, problem.x.dtype)
        return as_one_step(functools.partial(_multiply_real, problem, dequantize))
    gemm = _OwnGemm(device, problem, kernel, out_shape)
    return as_one_step(gemm) if kernel.family == "dequantize" else gemm


class _OwnGemm:
    """Sums, and then runs the epilogue apart if the sums are partial."""

    def __init__(
        self, device: Device, problem: GemmProblem, kernel: Kernel, out_shape: tuple[int, ...]
    ) -> None:
        splits = steps.cut(problem, kernel).splits
        self._out, self._partials = dense(out_shape, problem.out_dtype), None
        self._steps: list[Any] = [_summer(device, problem, kernel)]
        if splits > 1 or kernel.family == "dequantize":
            self._partials = dense((splits, problem.x.rows, problem.w.rows), torch.float32)
            finish = steps.finish_launch(problem, kernel, device.target)
            self._steps.append(Launcher(device, finish))

    def __call__(self, tensors: Tensors) -> Tensor:
        (x, x_scale, w, w_scale, bias), tape = tensors, recording.tape
        empty = tape.empty if tape else allocator(x)
        out, partials = empty(*self._out), empty(*self._partials) if self._partials else None
        fields = (x, w, x_scale, w_scale, bias, out, partials)  # of `Product` in product.cuh
        for step in self._steps:
            tape.launch(step, fields) if tape else step(*fields)
        return out


def _summer(device: Device, problem: GemmProblem, kernel: Kernel) -> Callable[..., None]:
    if kernel.family == "dequantize":
        return functools.partial(_sum_dequantized, problem, device.target)
    if kernel.family == "hopper":
        return _HopperLauncher(device, problem, kernel)
    return Launcher(device, main_launch(problem, kernel, device.target))


def main_launch(problem: GemmProblem, kernel: Kernel, target: Target) -> Launch:
    return (int_steps if problem.ints else steps).main_launch(problem, kernel, target)  # type: ignore[no-any-return]


class _HopperLauncher(Launcher):
    """Its kernel takes tensor maps before the pointers: of x and, in FP8, of w and the result."""

    def __init__(self, device: Device, problem: GemmProblem, kernel: Kernel) -> None:
        super().__init__(device, main_launch(problem, kernel, device.target))
        (x, w, depth), (down, across) = problem[:3], kernel.cluster

        def map_at(*layout: int) -> Callable[[int], bytes]:
            encode = functools.partial(device.runtime.tensor_map, *layout)  # type: ignore[attr-defined]
            return functools.lru_cache(_MOST_ADDRESSES)(encode)

        rows_used = min(kernel.rows, x.rows)
        if problem.ints:
            self.maps = ((map_at(x.rows, depth, x.pitch // 2, 2, rows_used), 0),)
            return
        x_box = kernel.rows // across if across > 1 else rows_used
        staged = steps.stages_output(problem, kernel)
        self.maps = (
            (map_at(x.rows, depth, x.pitch, 1, x_box), 0),
            (map_at(w.rows, depth, w.pitch, 1, kernel.cols // down), 1),
            (map_at(x.rows, w.rows, w.rows, 2, rows_used) if staged else lambda address: b"", 5),
        )

    def __call__(self, *tensors: Tensor | None) -> None:
        at = [0 if t is None else t.data_ptr() for t in tensors]
        self.at((*[encode(at[pointer]) for encode, pointer in self.maps], *at), tensors)


@torch.no_grad()
def _sum_dequantized(problem: GemmProblem, target: Target, *fields: Any) -> None:
    """For a GPU without FP8 matrix units. Every code is exact in bf16; its scale follows later."""
    x, w, x_scale, w_scale, *_, partials = fields
    has_bf16_to_fp32 = x.is_cuda and not target.is_amd
    if has_bf16_to_fp32 and problem.mode != "block":
        x, w = x.bfloat16().reshape(-1, problem.depth), w.bfloat16()
        torch.mm(x, w.T, out_dtype=torch.float32, out=partials[0])
    else:
        x, w = _in_fp32(x, x_scale, problem.x), _in_fp32(w, w_scale, problem.w)
        torch.mm(x, w.T, out=partials[0])  # autocast leaves alone what has `out`


def _in_fp32(data: Tensor, scale: Tensor, operand: Operand) -> Tensor:
    if operand.has_blocks:
        data = unchecked(data, scale, scaling_of(operand.block)).dequantize()
    return data.float().reshape(operand.rows, -1)


@torch.no_grad()
def _multiply_real(
    problem: GemmProblem, dequantize: PreparedDequantize, tensors: Tensors
) -> Tensor:
    """By the vendor's 16-bit product, with the real values of integer weights."""
    x, _, blocks, scale, bias = tensors
    w = dequantize(blocks, scale)
    out = x.new_empty((*x.shape[:-1], len(w)))
    rows, sums = x.view(-1, problem.depth)[:, : w.shape[1]], out.view(-1, len(w))
    if bias is None:
        torch.mm(rows, w.T, out=sums)  # autocast leaves alone what has `out`
    else:
        torch.addmm(bias.to(x.dtype), rows, w.T, out=sums)
    return activate(problem.act, out)
