"""RMSNorm and SiLU as one op with a backward pass, written with twin8.Kernel.

    python examples/fused_rms_norm.py                    # on a GPU of either vendor
    python examples/fused_rms_norm.py --emulate gfx942   # with no GPU

It compares the op and its gradients with PyTorch's. The kernels are in fused_rms_norm.cu.
"""

import argparse
import contextlib
import functools
from pathlib import Path

import torch
import torch.nn.functional as F

import twin8

SOURCE = Path(__file__).with_suffix(".cu")
THREADS = 256  # whole waves of 32 and of 64


@functools.cache
def kernel(name: str, dtype: torch.dtype) -> twin8.Kernel:
    return twin8.Kernel(SOURCE, name, T=dtype, THREADS=THREADS)


@torch.library.custom_op("example::rms_norm_silu", mutates_args=())
def rms_norm_silu(x: torch.Tensor, weight: torch.Tensor, eps: float) -> torch.Tensor:
    """silu(rms_norm(x) * weight) along the last dimension."""
    x, weight = x.contiguous(), weight.contiguous()
    y, rows, cols = torch.empty_like(x), x.shape[:-1].numel(), x.shape[-1]
    # A launch checks dtypes and devices, but only the caller knows the shapes.
    if weight.shape != (cols,):
        raise ValueError(f"weight must have the shape ({cols},), got {tuple(weight.shape)}")
    kernel("forward", x.dtype)(x, weight, y, cols, eps, grid=rows, block=THREADS)
    return y


@torch.library.custom_op("example::rms_norm_silu_backward", mutates_args=())
def rms_norm_silu_backward(
    dy: torch.Tensor, x: torch.Tensor, weight: torch.Tensor, eps: float
) -> tuple[torch.Tensor, torch.Tensor]:
    dy, x, weight = dy.contiguous(), x.contiguous(), weight.contiguous()
    dx, dweight = torch.empty_like(x), torch.zeros_like(weight, dtype=torch.float32)
    rows, cols = x.shape[:-1].numel(), x.shape[-1]
    kernel("backward", x.dtype)(dy, x, weight, dx, dweight, cols, eps, grid=rows, block=THREADS)
    return dx, dweight.to(weight.dtype)


def save_inputs(ctx, inputs, output):
    x, weight, ctx.eps = inputs
    ctx.save_for_backward(x, weight)


def gradients(ctx, dy):
    return *rms_norm_silu_backward(dy, *ctx.saved_tensors, ctx.eps), None


rms_norm_silu.register_autograd(gradients, setup_context=save_inputs)
# The shapes of the results, for torch.compile.
rms_norm_silu.register_fake(lambda x, weight, eps: x.new_empty(x.shape))
rms_norm_silu_backward.register_fake(
    lambda dy, x, weight, eps: (x.new_empty(x.shape), weight.new_empty(weight.shape))
)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--emulate", choices=["gfx942", "sm_90"], help="run on the CPU instead")
    parser.add_argument("--compile", nargs="*", default=[], metavar="TARGET", help="such as gfx942")
    options = parser.parse_args()
    if not (options.emulate or torch.cuda.is_available()):
        parser.error("there is no GPU: add --emulate gfx942 or --emulate sm_90")

    torch.manual_seed(0)
    device = "cpu" if options.emulate else "cuda"
    x, weight, dy = (
        torch.randn(shape, device=device, dtype=torch.bfloat16, requires_grad=True)
        for shape in ((16, 1000), (1000,), (16, 1000))
    )
    with twin8.emulate(options.emulate) if options.emulate else contextlib.nullcontext():
        y = rms_norm_silu(x, weight, 1e-6)
        got = y, *torch.autograd.grad(y, (x, weight), dy)
    y = F.silu(F.rms_norm(x.float(), weight.shape, weight.float(), 1e-6)).to(x.dtype)
    torch.testing.assert_close(got, (y, *torch.autograd.grad(y, (x, weight), dy)))
    print("y, dx and dweight match PyTorch's")

    for target in options.compile:
        for name in ("forward", "backward"):
            built = kernel(name, x.dtype).compile(target)
            print(f"{name} on {target}: {built.registers} registers, {built.shared_bytes} B shared")


if __name__ == "__main__":
    main()
