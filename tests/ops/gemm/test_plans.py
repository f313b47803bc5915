"""`linear`'s arguments, and which kernel a GEMM gets on each target."""

import functools
import re
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import twin8
from tests.support import (
    E4M3,
    E4M3FNUZ,
    E5M2,
    INF,
    assert_gemm,
    exact_gemm,
    forget_devices,
    keep_cases,
)
from twin8.backends.devices import device_for
from twin8.common.target import Target
from twin8.common.tensor import ceil_div, scale_shape
from twin8.ops import tuning
from twin8.ops.families import parse
from twin8.ops.gemm import cases, library, plan
from twin8.ops.gemm.op import fp8_linear
from twin8.ops.gemm.problem import Options, Tensors, gemm_of
from twin8.runtime.plan import plan_of
from twin8.runtime.symbols import example

H100, MI300X = Target("sm_90", 132), Target("gfx942", 304)
X, W = twin8.quantize(torch.ones(4, 32)), twin8.quantize(torch.ones(16, 32))


@pytest.mark.parametrize("function", [twin8.linear, twin8.linear_kernel])
@pytest.mark.parametrize(
    ("kind", "message", "arguments"),
    [
        (ValueError, r"same K, got x \[4, 31\] and w \[16, 32\]", {"x": torch.ones(4, 31)}),
        (ValueError, r"x must be \[..., K\]", {"x": torch.ones(())}),
        (ValueError, r"w must be \[N, K\]", {"w": twin8.quantize(torch.ones(2, 16, 32))}),
        (ValueError, "w is on meta, but the input is on cpu", {"w": W.to("meta")}),
        (ValueError, "bias is on meta", {"bias": torch.ones(16, device="meta")}),
        (ValueError, r"bias must have shape \[16\], .* got \[4\]", {"bias": torch.ones(4)}),
        (TypeError, "bias must be a float32", {"bias": 1.0}),
        (
            TypeError,
            "w must be an Fp8Tensor or an IntWeight, got a torch.float32",
            {"w": torch.ones(16, 32)},
        ),
        (TypeError, "x must be .* got a torch.float8_e4m3fn", {"x": X.data}),
        (TypeError, "out_dtype must be .* got torch.float64", {"out_dtype": torch.float64}),
        (ValueError, "act must be .* got 'tanh'", {"act": "tanh"}),
        (
            ValueError,
            r"w must be scaled by one of .* got \(1, 128\)",
            {"w": twin8.quantize(torch.ones(16, 32), scaling=(1, 128))},
        ),
        (
            ValueError,
            r"x must be scaled by one of .* got \(1, 32\)",
            {"x": twin8.quantize(torch.ones(4, 32), scaling=(1, 32))},
        ),
        (TypeError, "kernel must be a name", {"kernel": 128}),
        (ValueError, "kernel must start with one of .* got 'cublas'", {"kernel": "cublas"}),
        (ValueError, "no use for 'pingpong'", {"kernel": "portable-pingpong"}),
        (ValueError, "no use for 'split3'", {"kernel": "hopper-split2-split3"}),
        (ValueError, "does not exist; hopper has 128x256, ", {"kernel": "hopper-128x256-pingpong"}),
        (ValueError, "a split is 1 to 64", {"kernel": "portable-split0"}),
        (ValueError, "needs tensors on a GPU", {"kernel": "portable"}),
    ],
)
def test_wrong_argument(function, kind, message, arguments):
    with pytest.raises(kind, match=message):
        function(**{"x": X, "w": W, **arguments})


def test_a_side_past_the_limit_is_refused_before_any_copy(emulator):
    huge = twin8.Fp8Tensor(X.data[:1].expand(2**30 + 1, 32), X.scale, "tensor")
    with twin8.emulate("gfx942"):
        for operands in ((huge, W), (X, huge)):
            with pytest.raises(ValueError, match=r"at most 2\*\*30"):
                twin8.linear(*operands)


def problem(m, n, k, mode="precise", w_dtype=E4M3, bias_dtype=None, dense=True, **changes):
    blocks = ((1, 128), (128, 128)) if mode == "block" else ((1, 0), (1, 0))

    def operand(rows, dtype, block, pitch):
        data = torch.empty(rows, pitch, dtype=dtype, device="meta")[:, :k]
        return data, torch.empty(scale_shape((rows, k), block), device="meta")

    x, w = operand(m, E4M3, blocks[0], k), operand(n, w_dtype, blocks[1], k if dense else 2 * k)
    bias = bias_dtype and torch.empty(n, dtype=bias_dtype, device="meta")
    options = Options(*blocks, None, torch.bfloat16, mode == "fast")._replace(**changes)
    return Tensors(*x, *w, bias), options


def chosen(problem, target, request=None, table=tuning.GENERAL_ONLY):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(tuning, "table_for", lambda _: table)
        return next(plan.ranked(gemm_of(*problem, target), request and parse(request, "linear")))


@pytest.mark.parametrize(
    ("changes", "family"),
    [
        ({}, "vendor"),
        ({"bias_dtype": torch.bfloat16}, "vendor"),
        ({"bias_dtype": torch.float32}, "portable"),
        ({"act": "gelu"}, "portable"),
        ({"out_dtype": torch.float16}, "portable"),
        ({"mode": "block"}, "portable"),
        ({"w_dtype": E5M2}, "portable"),
        ({"n": 1000}, "portable"),
        ({"dense": False}, "portable"),
    ],
)
def test_gfx942_prefers_the_vendor_for_what_that_accepts(changes, family):
    given = problem(**{"m": 4096, "n": 4096, "k": 4096, **changes})
    assert chosen(given, MI300X, table=tuning.shipped_table(MI300X)).family.name == family


@pytest.mark.parametrize(
    ("shape", "mode", "start"),
    [
        ((1, 7168, 8192), "precise", "hopper-64x64-cooperative-cluster1x1-split1-"),
        ((1, 256, 16384), "precise", "hopper-64x32-cooperative-cluster1x1-split1[0-9]"),
        ((256, 4096, 4096), "precise", "hopper-128x64-cooperative-cluster2x1-split1-"),
        ((8192, 14336, 4096), "precise", "hopper-128x192-cooperative-cluster2x1"),
        ((8192, 14336, 4096), "fast", "hopper-128x192-pingpong-cluster2x1"),
    ],
)
def test_hoppers_tile_follows_the_shape(shape, mode, start):
    assert re.match(start, str(chosen(problem(*shape, mode), H100)))


def test_hoppers_estimate_finds_the_tiles_that_won_on_large_shapes():
    """Most of a model's shapes are in no table, so the estimate decides its speed."""
    entries = tuning.shipped_table(H100).gemms
    large = [each for each in entries if each.mode in ("precise", "block") and each.min_m > 2048]
    assert large
    for each in large:
        estimated = chosen(problem(each.max_m, each.n, each.k, each.mode), H100)
        assert f"-{estimated.rows}x{estimated.cols}-" in each.kernel, each


def test_the_table_comes_first_within_its_range_and_a_request_before_that():
    entries = [
        tuning.GemmEntry("precise", 100, 200, 4096, 4096, name, "")
        for name in ("vendor", "hopper-128x256-cluster1x2-panel3")
    ]
    table, inside = tuning.Table.of(entries, ""), problem(200, 4096, 4096)
    own = "hopper-128x256-cooperative-cluster1x2-split{}-panel3"
    assert str(chosen(inside, H100, None, table)) == "vendor"
    assert str(chosen(inside, H100, "hopper-split1", table)) == own.format(1)
    assert chosen(problem(200, 4096, 4096, act="relu"), H100, None, table).cluster == (1, 2)
    assert str(chosen(inside, H100, "hopper-64x64", table)).startswith("hopper-64x64-")
    for outside in (problem(201, 4096, 4096), problem(200, 4096, 4096, "fast")):
        assert chosen(outside, H100, None, table) == chosen(outside, H100)


@pytest.mark.parametrize(
    ("target", "request_", "message"),
    [
        (MI300X, "hopper", "it needs sm_90, and this is gfx942"),
        (Target("sm_80"), "portable", "sm_80 has no FP8 tensor cores"),
        (H100, "hopper-128x192-pingpong", "needs fast_accum=True"),
        (H100, "vendor", "the vendor's library has no activation"),
        (H100, "reference", "only CPU tensors"),
    ],
)
def test_a_kernel_that_cannot_run_is_never_replaced(target, request_, message):
    with pytest.raises(ValueError, match=message):
        chosen(problem(64, 64, 64, act="relu"), target, request_)


@given(
    shape=st.tuples(*[st.integers(1, 20000)] * 3),
    mode=st.sampled_from(["fast", "precise", "block"]),
    target=st.sampled_from([H100, MI300X, Target("sm_90", 78), Target("sm_89", 142)]),
)
def test_a_plan_covers_its_problem_and_can_be_named(shape, mode, target):
    (m, n, k), fp8 = shape, E4M3FNUZ if target.is_amd else E4M3
    tensors, options = given = problem(m, n, 16 * ceil_div(k, 16), mode, act="relu")
    tensors = tensors._replace(x=tensors.x.view(fp8), w=tensors.w.view(fp8))
    kernel = chosen(given, target)
    call = fp8_linear.split((*tensors, *options[:5], str(kernel), False))
    mainloop = plan_of(*call, target).steps[0]
    p = mainloop.arguments["p"]["scheduler"]
    splits, k_tiles = example(p["splits"]), example(p["steps_per_split"])
    assert (splits - 1) * k_tiles < ceil_div(k, 128) <= splits * k_tiles
    assert p["order"]["down"] * kernel.rows * kernel.cluster[0] >= m
    assert p["order"]["across"] * kernel.cols * kernel.cluster[1] >= n
    assert mainloop.spec.dynamic_shared_bytes <= 227 * 1024
    assert chosen(given, target, str(kernel)) == kernel


@pytest.fixture
def pretend(emulator, request):
    """Plans as for other hardware, while the emulator runs the kernels."""
    forget_devices()
    plan.say_once.cache_clear()
    with twin8.emulate(getattr(request, "param", "gfx942")):
        yield device_for(torch.device("cpu")).target
    forget_devices()


@pytest.mark.parametrize("scaling", ["row", (128, 128)], ids=str)
def test_without_fp8_tensor_cores_it_dequantizes_and_says_so_once(pretend, monkeypatch, scaling):
    monkeypatch.setattr(Target, "multiplies_fp8", False)
    x, w = (twin8.quantize(torch.randn(rows, 300), scaling=scaling) for rows in (9, 140))
    bias = torch.randn(140)
    with warnings.catch_warnings(record=True) as said:
        warnings.simplefilter("always")
        for act in (None, "silu"):
            y = twin8.linear(x, w, bias, act=act, out_dtype=torch.float32)
            assert_gemm(y, exact_gemm(x, w, bias, act))
    assert [str(each.message) for each in said] == [
        "emulated gfx942 has no FP8 tensor cores, so twin8.linear dequantizes."
    ]
    assert twin8.linear_kernel(x, w) == "dequantize"


@pytest.fixture
def vendor(pretend, monkeypatch):
    """Plans choose the vendor GEMM. Its stand-in runs the hooks in this list on each result."""
    hooks = []

    def scaled_mm(a, b, a_scale, b_scale, bias, _, dtype, fast_accum, *, out):
        exact = (a.double() * a_scale) @ (b.double() * b_scale) + (0 if bias is None else bias)
        for hook in hooks:
            hook(exact)
        return out.copy_(exact)

    monkeypatch.setattr(library.Vendor, "runs_on", lambda *_: True)
    monkeypatch.setattr(torch, "_scaled_mm", scaled_mm)
    plan._refused_by_vendor.clear()
    yield hooks
    plan._refused_by_vendor.clear()


def test_what_the_vendor_turns_down_goes_to_our_kernel_with_a_warning(vendor):
    def refuse(_):
        raise RuntimeError("no algorithm found")

    vendor.append(refuse)
    assert twin8.linear_kernel(X, W) == "vendor"
    with pytest.raises(RuntimeError, match="refused the GEMM: no algorithm found"):
        twin8.linear(X, W, kernel="vendor")
    with pytest.warns(UserWarning, match="no algorithm found. twin8.linear uses its own kernel"):
        assert twin8.linear(X, W).tolist() == [[32] * 16] * 4
    assert twin8.linear_kernel(X, W).startswith("portable")


def test_a_vendor_gemm_that_fails_its_first_check_gives_way_with_a_warning(vendor, monkeypatch):
    monkeypatch.setattr(Target, "is_unproven", True)
    vendor.append(lambda out: out.mul_(2))
    with pytest.raises(RuntimeError, match="first check"):
        twin8.linear(X, W, kernel="vendor")
    with pytest.warns(UserWarning, match="GEMM failed its first check: .* its own kernel"):
        assert twin8.linear(X, W).tolist() == [[32] * 16] * 4
    assert twin8.linear_kernel(X, W).startswith("portable")


@pytest.mark.parametrize("pretend", ["gfx942", "sm_90"], indirect=True)
def test_the_vendor_gemm_changes_no_value_of_either_encoding(vendor):
    calls = []
    vendor.append(calls.append)
    w = twin8.quantize(torch.ones(16, 1))
    for dtype, values in ((E4M3FNUZ, [240, 1]), (E5M2, [-INF, 1])):
        x = twin8.Fp8Tensor(torch.tensor(values)[:, None].to(dtype), torch.ones(()), "tensor")
        assert twin8.linear(x, w, kernel="vendor").T.tolist() == [values] * 16
    assert len(calls) == 2


@pytest.mark.parametrize("pretend", ["gfx942", "sm_90"], indirect=True)
@pytest.mark.parametrize("caller", ["linear", "layer", "integers"])
def test_a_capture_never_makes_the_vendors_handle(pretend, vendor, monkeypatch, caller):
    """PyTorch has one for each thread, and on ROCm for each stream too."""
    now, handles, calls = SimpleNamespace(stream=0, capturing=False), set(), []

    def use_handle(out):
        handle = threading.current_thread(), now.stream * pretend.is_amd
        assert handle in handles or not now.capturing, "it allocated during a capture"
        handles.add(handle)
        calls.append(handle)
        return out

    vendor.append(use_handle)
    monkeypatch.setattr(plan, "is_capturing", lambda _: now.capturing)
    monkeypatch.setattr(plan, "stream_of", lambda _: now.stream)
    monkeypatch.setattr(plan._handles, "made", set())
    x = torch.ones(300 if caller == "integers" else 4, 32, dtype=torch.bfloat16)
    if caller == "layer":
        gemm = twin8.nn.Linear(32, 16, False, dtype=x.dtype).requires_grad_(False)
        gemm.weight.fill_(1)
    elif caller == "integers":
        codes = torch.ones(16, 32, dtype=torch.int8)
        gemm = functools.partial(
            twin8.linear, w=twin8.IntWeight.from_codes(codes, torch.ones(16, 1), 8)
        )
        monkeypatch.setattr(torch, "mm", lambda *a, mm=torch.mm, **k: use_handle(mm(*a, **k)))
    else:
        gemm = functools.partial(twin8.linear, w=twin8.quantize(torch.ones(16, 32), scaling="row"))

    def calls_vendor(stream, capturing):
        now.stream, now.capturing, before = stream, capturing, len(calls)
        with twin8.emulate(pretend.arch):
            assert (gemm(x) == 32).all()
        return len(calls) > before

    assert not calls_vendor(0, capturing=True)
    assert all(calls_vendor(0, capturing=False) for _ in range(3))
    assert calls_vendor(0, capturing=True)
    assert calls_vendor(1, capturing=True) == (not pretend.is_amd)
    with ThreadPoolExecutor(1) as other_thread:
        assert not other_thread.submit(calls_vendor, 0, capturing=True).result()
    assert calls_vendor(1, capturing=False)
    assert calls_vendor(1, capturing=True)


def test_selftest_covers_the_vendor_gemm(vendor, twin8_command, no_gpu, monkeypatch):
    keep_cases(monkeypatch, "linear")
    monkeypatch.setattr(fp8_linear, "cases", lambda target: list(cases.every(target))[-5:])
    status, out, _ = twin8_command("selftest", "--emulate", "gfx942")
    assert (status, bool(re.search(r"linear, vendor +5 +0", out))) == (0, True)
    vendor.append(lambda out: out.mul_(2))  # as if it read FNUZ as OCP
    status, out, _ = twin8_command("selftest", "--emulate", "gfx942")
    assert (status, bool(re.search(r"linear, vendor +0 +5", out))) == (1, True)
