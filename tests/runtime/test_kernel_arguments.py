"""A wrong use of twin8.Kernel is a TypeError or a ValueError, before anything is launched."""

import numpy as np
import pytest
import torch
from torch._subclasses import FakeTensorMode

import twin8
from tests.runtime.test_kernel import with_kernels

SOURCE = """
#include "twin8.cuh"
__global__ __launch_bounds__(2 * HALF) void put(
    float* out, const twin8::bf16* x, int n, unsigned char small, bool flag, float real) {
  __shared__ float padding[256];
  padding[threadIdx.x] = n + small + flag + real;
  __syncthreads();
  *out = padding[0] + (x ? float(*x) : 0.0f);
}
__global__ void by_value(float2 pair) {}
__global__ void fp8(twin8::e4m3* q) {}
"""
PUT = twin8.Kernel(SOURCE, "put", HALF=64)


def launch(out, **changes):
    arguments = {"x": None, "n": 1, "small": 2, "flag": True, "real": 0.5}
    options = {"grid": 1, "block": 1, "shared_bytes": 0}
    for name, value in changes.items():
        (arguments if name in arguments else options)[name] = value
    PUT(out, *arguments.values(), **options)


@with_kernels
@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"x": 0}, TypeError, "x is a pointer: pass a tensor or None, not int"),
        ({"n": 2**31}, ValueError, "n must be -2147483648 to 2147483647, got 2147483648"),
        ({"n": -(2**31) - 1}, ValueError, "n must be -2147483648"),
        ({"n": 1.0}, TypeError, "n must be an int, got float"),
        ({"n": None}, TypeError, "n must be an int, got NoneType"),
        (
            {"n": torch.tensor(1)},
            TypeError,
            "n must be an int, got Tensor. Declare it as a pointer",
        ),
        ({"small": -1}, ValueError, "small must be 0 to 255"),
        ({"flag": 2}, ValueError, "flag must be 0 to 1"),
        ({"real": "1"}, TypeError, "real must be a float, got str"),
        ({"real": 1e39}, ValueError, "real is a 32-bit float, which cannot hold"),
        ({"grid": -1}, ValueError, "grid must be one to three sizes"),
        ({"grid": ()}, ValueError, "grid must be one to three sizes"),
        ({"grid": (1, 1, 1, 1)}, ValueError, "grid must be one to three sizes"),
        ({"grid": (1, 65536)}, ValueError, "grid must be .* at most"),
        ({"grid": 2**31}, ValueError, "grid must be .* at most"),
        ({"grid": 1.0}, TypeError, "grid takes ints, got float"),
        ({"block": 0}, ValueError, "block must be .* at least 1"),
        ({"block": True}, TypeError, "block takes ints, got bool"),
        ({"block": (1, 1, 65)}, ValueError, "block must be .* at most"),
        (
            {"block": (43, 3)},
            ValueError,
            "129 threads, and its __launch_bounds__ allows at most 128",
        ),
        ({"shared_bytes": -1}, ValueError, "shared_bytes must be 0 to"),
        ({"shared_bytes": 227 * 1024 - 1023}, ValueError, "shared_bytes must be 0 to"),
        ({"shared_bytes": None}, TypeError, "shared_bytes takes ints"),
    ],
    ids=str,
)
def test_a_wrong_argument(backend, changes, error, message):
    out = backend.tensor(0)
    with pytest.raises(error, match=message):
        launch(out, **changes)
    assert out.item() == 0


@with_kernels
def test_a_wrong_tensor(backend):
    out, x = backend.tensor(0), backend.randn(4, 4)
    with pytest.raises(
        TypeError, match=r"takes 6 arguments \(out, x, n, small, flag, real\), got 2"
    ):
        PUT(out, x, grid=1, block=1)
    with pytest.raises(TypeError, match=r"x must be a torch\.bfloat16 tensor, got torch\.float16"):
        launch(out, x=x.half())
    with pytest.raises(ValueError, match=r"x is on meta, but the first tensor is on (cpu|cuda)"):
        launch(out, x=x.to("meta"))
    for view in (x.T, x[:, 0], x[0, 0].expand(2), x.to_sparse()):
        with pytest.raises(ValueError, match="x must be dense and contiguous"):
            launch(out, x=view)
    with pytest.raises(TypeError, match="x is a FakeTensor"):
        launch(out, x=FakeTensorMode().from_tensor(x))
    assert out.item() == 0


@with_kernels
def test_what_it_accepts(backend):
    out, x = backend.tensor(0), torch.nn.Parameter(backend.tensor([8, 16], torch.bfloat16))
    launch(out, x=x, n=np.int64(-3), small=True, flag=0, real=4, grid=np.int32(1))
    assert (out.item(), out.requires_grad) == (10, False)
    launch(out, x=x[1:], real=np.float32(0.5))
    assert out.item() == 20.5


@with_kernels
def test_a_portable_pointer_takes_only_the_devices_encoding(backend):
    other = torch.float8_e4m3fn if backend.fnuz else torch.float8_e4m3fnuz
    with pytest.raises(TypeError, match=f"q must be a .* got {other}"):
        twin8.Kernel(SOURCE, "fp8", HALF=64)(backend.tensor([0], other), grid=1, block=1)


@with_kernels
def test_a_struct_cannot_be_passed_by_value(backend):
    with pytest.raises(TypeError, match="pair has a type that a launch cannot pass by value"):
        twin8.Kernel(SOURCE, "by_value", HALF=64)(1.0, grid=1, block=1)


@pytest.mark.usefixtures("emulator")
def test_each_target_has_its_own_limits():
    with twin8.emulate("sm_90"):
        launch(torch.zeros(1), shared_bytes=226 * 1024)
    with twin8.emulate("gfx942"):
        launch(torch.zeros(1), shared_bytes=63 * 1024)
        with pytest.raises(ValueError, match="shared_bytes must be 0 to 64512"):
            launch(torch.zeros(1), shared_bytes=63 * 1024 + 1)
        with pytest.raises(ValueError, match="gfx942 runs at most 33554431 of this size"):
            launch(torch.zeros(1), grid=2**25, block=128)


@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_tensors_off_the_gpu_need_the_emulator(device):
    with pytest.raises(ValueError, match=rf"tensors on {device}.*twin8\.emulate"):
        launch(torch.zeros(1, device=device))


@pytest.mark.parametrize(
    ("arguments", "constants", "error", "message"),
    [
        ((b"", "put"), {}, TypeError, "source must be the kernel's text or a Path"),
        (("put.cu", "put"), {}, ValueError, "To read a file, give a Path"),
        ((SOURCE, "get"), {}, ValueError, "named get. It defines put, by_value, fp8"),
        ((SOURCE, "put<3>"), {}, ValueError, "template arguments as constants"),
        ((SOURCE, None), {}, TypeError, "name must be"),
        ((SOURCE, "put"), {"EPS": 0.1}, TypeError, "EPS must be an int, a bool or a torch dtype"),
        ((SOURCE, "put"), {"N": 2**64}, ValueError, "N must fit in 64 bits"),
        ((SOURCE, "put"), {"a b": 1}, ValueError, "needs a name that C"),
        ((SOURCE, "put"), {"T": torch.complex64}, ValueError, "T is torch.complex64"),
    ],
    ids=lambda value: "" if isinstance(value, tuple) else None,
)
def test_a_wrong_declaration(arguments, constants, error, message):
    with pytest.raises(error, match=message):
        twin8.Kernel(*arguments, **constants)


def test_an_unknown_target():
    with pytest.raises(ValueError, match="no kernels for 'gfx1100'"):
        PUT.compile("gfx1100")
