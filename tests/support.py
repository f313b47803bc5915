import functools
import os
import shutil
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import pytest
import torch

import twin8
from twin8.backends import amdgpu, devices
from twin8.backends.devices import compiler_for
from twin8.backends.emulator import host
from twin8.common.errors import SetupError
from twin8.common.target import Target
from twin8.common.tensor import block_of, matrix_shape
from twin8.ops import tuning
from twin8.ops.cast import reference
from twin8.runtime import cache
from twin8.runtime.op import OPS, Op

ROOT = Path(__file__).parent.parent
SAMPLES = ROOT / "tests/samples"
E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2
E4M3FNUZ, E5M2FNUZ = torch.float8_e4m3fnuz, torch.float8_e5m2fnuz
FP8_DTYPES = [E4M3, E5M2, E4M3FNUZ, E5M2FNUZ]
INPUT_DTYPES = [torch.bfloat16, torch.float16, torch.float32]
KERNELS = {path.stem for path in (ROOT / "twin8/common/kernels").glob("*/*.cu")}  # the portable
NAN, INF = float("nan"), float("inf")


class Backend(NamedTuple):
    name: str
    device: torch.device

    @property
    def fnuz(self):
        return twin8.get_format("e4m3", self.device).dtype == E4M3FNUZ

    def tensor(self, values, dtype=torch.float32):
        return torch.tensor(values, dtype=dtype, device=self.device)

    def randn(self, *shape, dtype=torch.bfloat16, seed=0):
        values = torch.randn(shape, generator=torch.Generator().manual_seed(seed))
        return values.to(dtype).to(self.device)


def codes(q):
    return getattr(q, "data", q).view(torch.uint8).cpu()


def hex_of(q):
    return bytes(codes(q).flatten().tolist()).hex(" ").upper()


def fp8(text, dtype):
    return torch.tensor(list(bytes.fromhex(text)), dtype=torch.uint8).view(dtype)


def every_value(dtype):
    return torch.arange(-(2**15), 2**15, dtype=torch.int16).view(dtype)


def assert_same(got, expected):
    torch.testing.assert_close(got.cpu(), expected.cpu(), rtol=0, atol=0, equal_nan=True)


def assert_casts_equal_reference(x, fmt="e4m3", scale=None, scaling="tensor"):
    """Both ops and everything that they give, against the reference on a dense CPU copy."""
    amaxes = torch.zeros(2, device=x.device)
    given = None if scale is None else torch.tensor(scale)
    q, qt = twin8.cast_transpose(x, fmt, scaling=scaling, scale=scale, amax=amaxes[0])
    alone = twin8.quantize(x, fmt, scaling=scaling, scale=scale, amax=amaxes[1])

    stored, amax = twin8.get_format(fmt, x.device), torch.zeros(())
    of_x = reference.quantize(x.cpu(), stored, given, amax, block_of(scaling))
    flipped = x.cpu().reshape(matrix_shape(x.shape)).T
    of_flipped = reference.quantize(flipped, stored, given, None, block_of(scaling))
    for result, (expected, expected_scale) in ((q, of_x), (qt, of_flipped), (alone, of_x)):
        assert (result.dtype, result.device, result.scaling) == (stored.dtype, x.device, scaling)
        assert result.data.is_contiguous()
        assert result.shape == expected.shape
        assert torch.equal(codes(result), codes(expected))
        assert_same(result.scale, expected_scale)
    assert_same(amaxes, amax.expand(2))


def forget_devices():
    """The next use of a device is its first, with kernels and tables read anew."""
    for remembered in (devices._emulated, devices._gpu, tuning.table_for):
        remembered.cache_clear()
    cache.forget_plans()


def unlisted_op(schema, **parts):
    """An op for one test module, which `selftest` and `compile` must not find in the others."""
    absent = {"results": lambda *_: None, "reference": None, "cases": lambda _: []}
    return OPS.pop(Op(schema, **absent | parts).name)


def keep_cases(monkeypatch, name, count=None):
    """Leaves `selftest` and `compile` only the first cases of one op."""
    for op in OPS.values():
        keep_first_cases(monkeypatch, op, count if op.name == name else 0)


def keep_first_cases(monkeypatch, op, count):
    monkeypatch.setattr(op, "cases", lambda target, of=op.cases: [*of(target)][:count])


def python(*arguments, cwd=ROOT, check=True, **environment):
    """Runs a fresh interpreter on this checkout."""
    done = subprocess.run(
        [sys.executable, *map(str, arguments)],
        cwd=cwd,
        env={**os.environ, **{name: str(value) for name, value in environment.items()}},
        capture_output=True,
        text=True,
        timeout=600,
    )
    assert not check or done.returncode == 0, done.stdout + done.stderr
    return done


def llvm_tool(name):
    found = (shutil.which(f"{name}{suffix}") for suffix in (*range(-30, -18), ""))
    return next(filter(None, found), None) or unavailable(f"{name} is not on PATH")


def unavailable(reason):
    """Skips, unless this run has promised to have every toolchain."""
    if os.environ.get("TWIN8_REQUIRE_TOOLCHAINS") == "1":
        pytest.fail(reason)
    pytest.skip(reason)


def require_toolchain(name):
    """`name` is "emulator", "clang" or a target."""
    if reason := _missing(name):
        unavailable(reason)


@functools.cache
def _missing(name):
    try:
        if name == "emulator":
            host.executor()
            host.HostCompiler()
        elif name == "clang":
            return None if amdgpu.find_clang() else "clang 20 or later is not on PATH"
        else:
            compiler_for(Target(name))
    except SetupError as error:
        return str(error)
    return None


def in_float64(q):
    """The real values of an Fp8Tensor, by a route that shares nothing with twin8."""
    values, scale = q.data.double(), q.scale.double()
    if isinstance(q.scaling, tuple):
        rows, cols = matrix_shape(q.shape)
        scale = scale.repeat_interleave(q.scaling[0], 0).repeat_interleave(q.scaling[1], 1)
        scale = scale[:rows, :cols].reshape(q.shape)
    return values * scale


def exact_gemm(x, w, bias=None, act=None):
    sums = torch.nn.functional.linear(
        in_float64(x), in_float64(w), None if bias is None else bias.double()
    )
    if act == "gelu":
        return torch.nn.functional.gelu(sums, approximate="tanh")
    return getattr(torch.nn.functional, act)(sums) if act else sums


def assert_gemm(got, expected, error=5e-4):
    """Within `error` as a whole and not far beyond it anywhere, apart from its dtype's rounding."""
    assert got.shape == expected.shape
    assert got.is_contiguous()
    rounding, wrong = torch.finfo(got.dtype).eps / 2, (got.double() - expected).abs()
    typical = expected.square().mean().sqrt()
    assert wrong.square().mean().sqrt() <= (error + rounding) * typical
    assert (wrong <= (error + rounding) * expected.abs() + 20 * error * typical).all()
