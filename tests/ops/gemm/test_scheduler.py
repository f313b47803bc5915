"""The tile scheduler, the ring of K steps, and the shared kernels' choice of tile for gfx942."""

import dataclasses

import pytest
import torch

import twin8
from tests.ops.gemm.support import F32, operands, own_families, tiles_of
from tests.ops.int_gemm.test_numbers import assert_exact_sum, random_weight
from tests.support import E4M3FNUZ, assert_gemm, exact_gemm, forget_devices
from twin8.backends.emulator.runtime import TARGETS
from twin8.common.target import Target
from twin8.ops.gemm.op import fp8_linear
from twin8.ops.gemm.problem import FAR_PITCH
from twin8.ops.int_gemm.op import int_linear
from twin8.ops.int_gemm.packing import ORDERS, Layout
from twin8.runtime.plan import plan_of
from twin8.runtime.symbols import example

# N and K of q and o, k and v, all three joined, gate and up, both joined, down, and the head.
LLAMA_8B = [(n, 4096) for n in (4096, 1024, 6144, 14336, 28672, 128256)] + [(4096, 14336)]


@pytest.mark.parametrize(
    ("arch", "cus", "xcds"),
    [
        *(("gfx942", cus, xcds) for cus, xcds in ((304, 8), (228, 6), (80, 4), (38, 1), (7, 1))),
        *(("gfx950", 256, 8), ("gfx90a", 104, 1), ("sm_90", 114, 1)),
    ],
)
def test_the_xcds_follow_from_the_cus(arch, cus, xcds):
    assert Target(arch, cus).xcds == xcds


def meta(*shape, dtype=torch.float32):
    return torch.empty(shape, dtype=dtype, device="meta")


def mainloop_of(form, m, n, k, target):
    if form == "fp8":
        x, w = ((meta(rows, k, dtype=E4M3FNUZ), meta(rows, 1)) for rows in (m, n))
        options = (1, 0), (1, 0), None, torch.bfloat16, False, "portable", False
        call = fp8_linear.split((*x, *w, None, *options))
    else:
        layout, x = Layout(n, k, *form, ORDERS[target.wave]), meta(m, k, dtype=torch.bfloat16)
        w = meta(*layout.shape, dtype=torch.uint8), None if layout.group else meta(n)
        call = int_linear.split((x, *w, None, layout, None, x.dtype, None))
    return plan_of(*call, target).steps[0]


@pytest.mark.parametrize("cus", [304, 228, 80])
@pytest.mark.parametrize("form", ["fp8", (4, 0, 0), (4, 128, 1), (8, 0, 0)], ids=str)
def test_decoding_gives_every_cu_a_block_that_streams(form, cus):
    for m in (1, 16, 32):
        for n, k in LLAMA_8B:
            launch = mainloop_of(form, m, n, k, Target("gfx942", cus))
            assert example(launch.grid[0]) >= cus, (m, n, k)
            assert dict(launch.spec.defines)["TILE_ROWS"] <= 32, (m, n, k)


@pytest.mark.parametrize("cus", [304, 228, 80])
def test_training_gets_the_large_tile_whole(cus):
    for n, k in LLAMA_8B[2:]:
        defines = dict(mainloop_of("fp8", 8192, n, k, Target("gfx942", cus)).spec.defines)
        assert (defines["TILE_ROWS"], defines["TILE_COLS"], defines["PARTIAL"]) == (128, 128, 0)


@pytest.fixture(params=[304, 228, 80])
def card(request, emulator, monkeypatch):
    target = dataclasses.replace(TARGETS["gfx942"], multiprocessors=request.param)
    monkeypatch.setitem(TARGETS, "gfx942", target)
    forget_devices()
    with twin8.emulate("gfx942"):
        yield target
    forget_devices()


@pytest.mark.parametrize(("n", "splits"), [(64, 1), (200, 1), (330, 1), (330, 3)])
def test_each_tile_is_computed_once_with_any_count_of_xcds(card, n, splits):
    x, w = (twin8.quantize(torch.randn(rows, 384), scaling="row") for rows in (40, n))
    y = twin8.linear(x, w, out_dtype=F32, kernel=f"portable-16x64-split{splits}-panel2")
    assert_gemm(y, exact_gemm(x, w))


def test_an_xcd_takes_neighbouring_tiles(sources):
    """The kernel is made to write the XCD that its block would run on."""
    sources(
        "kernels/gemm/gemm.cuh",
        "finished(acc[i], row_scale, columns[i])",
        "float(block_index() % 8)",
    )
    with twin8.emulate("gfx942"):
        x, w = (twin8.quantize(torch.ones(rows, 16)) for rows in (4 * 16, 8 * 64))
        y = twin8.linear(x, w, out_dtype=F32, kernel="portable-16x64-split1-panel2")
    squares = torch.tensor([[0.0, 2, 4, 6], [1, 3, 5, 7]])
    assert torch.equal(y[::16, ::64], squares.repeat_interleave(2, 0).repeat_interleave(2, 1))


def names(op):
    return [f"portable-{tile.rows}x{tile.cols}-split1" for tile in tiles_of("portable", op)]


@pytest.mark.parametrize("kernel", names("linear"))
def test_fp8_at_every_place_in_the_ring(backend, kernel):
    if "portable" not in own_families(backend):
        pytest.skip("no tiles here")
    for k in (16, 128, 144, 384, 400, 528, 1040):
        x, w = operands(backend, 3, 20, k, ((1, 128), (128, 128)))
        assert_gemm(twin8.linear(x, w, out_dtype=F32, kernel=kernel), exact_gemm(x, w))


@pytest.mark.parametrize("kernel", names("int_linear"))
def test_integers_at_every_place_in_the_ring(backend, kernel):
    if backend.name == "reference":
        pytest.skip("no tiles here")
    for k in (8, 128, 136, 384, 392, 520, 768, 776, 1544):
        (w, real), x = random_weight(backend, 20, k, 4, 128, True), backend.randn(3, k)
        assert_exact_sum(twin8.linear(x, w, out_dtype=F32, kernel=kernel), x.double() @ real.T)


def spread(rows, pitch):
    """Its pages are mostly never touched."""
    return rows.new_empty_strided(rows.shape, (pitch // rows.itemsize, 1)).copy_(rows)


def test_rows_that_lie_further_apart_than_32_bits_reach(backend):
    if "portable" not in own_families(backend):
        pytest.skip("no tiles here")
    pitch = 2**31 + 16
    x, w = operands(backend, 3, 20, 144, ((1, 128), (128, 128)))
    far = twin8.Fp8Tensor(spread(x.data, pitch), x.scale, x.scaling)
    for kernel in names("linear")[:3:2]:
        assert_gemm(twin8.linear(far, w, out_dtype=F32, kernel=kernel), exact_gemm(x, w))
    far = twin8.Fp8Tensor(x.data, spread(x.scale, pitch), x.scaling)
    assert_gemm(twin8.linear(far, w, out_dtype=F32, kernel="portable"), exact_gemm(x, w))
    (w, real), x = random_weight(backend, 20, 136, 4), backend.randn(3, 136)
    y = twin8.linear(spread(x, pitch), w, out_dtype=F32, kernel="portable")
    assert_exact_sum(y, x.double() @ real.T)


def test_the_widest_pitch_that_32_bits_reach(backend):
    if "portable" not in own_families(backend):
        pytest.skip("no tiles here")
    x, w = operands(backend, 128, 20, 144)
    near = twin8.Fp8Tensor(spread(x.data, FAR_PITCH - 16), x.scale, x.scaling)
    y = twin8.linear(near, w, out_dtype=F32, kernel=names("linear")[0])
    assert_gemm(y, exact_gemm(x, w))
