"""info, compile, selftest and tune."""

import re
import sys

import pytest
import torch

import twin8
from tests.ops.gemm.support import tiles_of
from tests.support import SAMPLES, forget_devices, keep_cases, keep_first_cases, require_toolchain
from twin8.backends.emulator.runtime import TARGETS
from twin8.cli import gemms, int_gemms, tune_casts, tune_gemm
from twin8.common.target import Target
from twin8.ops import tuning
from twin8.ops.tiles import TileConfig
from twin8.ops.tuning.table import Table, read_entries
from twin8.runtime.op import OPS


def test_info_without_a_gpu_says_what_is_missing(twin8_command, no_gpu, monkeypatch):
    monkeypatch.setitem(sys.modules, "cuda.pathfinder", None)
    status, out, _ = twin8_command("info")
    assert status == 0
    assert re.search(r"backend +the PyTorch reference", out)
    assert re.search(r"encoding +e4m3 is float8_e4m3fn up to 448", out)
    assert re.search(r"for sm_90 +missing: .* Run: pip install", out)


@pytest.mark.gpu
def test_info_on_a_gpu(twin8_command):
    status, out, _ = twin8_command("info")
    named = {line.split()[0] for line in out.splitlines() if line}
    assert status == 0
    assert named >= {"device", "backend", "compiler", "encoding", "conversion", "table", "cache"}
    assert torch.cuda.get_device_name() in out


@pytest.mark.parametrize(("arch", "suffix"), [("gfx942", "hsaco"), ("sm_90", "cubin")])
def test_compile_writes_each_code_object(twin8_command, tmp_path, monkeypatch, arch, suffix):
    require_toolchain(arch)
    keep_cases(monkeypatch, "quantize", 3)
    status, out, _ = twin8_command("compile", "--target", arch, "--out", tmp_path / "code")
    listed = re.findall(r"^(\S+) +\d+ +\d+ +\d+$", out, re.MULTILINE)
    assert status == 0
    assert f"{len(listed)} kernels for {arch}" in out
    written = {path.name: path.read_bytes()[:4] for path in (tmp_path / "code").iterdir()}
    assert written == {f"{name}.{arch}.{suffix}": b"\x7fELF" for name in listed}


@pytest.mark.parametrize("command", [("compile", "--target", "gfx942"), ("tune",)], ids=str)
def test_a_missing_package_is_reported_before_any_work(
    twin8_command, emulator, no_gpu, tmp_path, monkeypatch, command
):
    monkeypatch.setitem(sys.modules, "msgpack", None)
    for op in OPS.values():
        monkeypatch.setattr(op, "plan", lambda *_: pytest.fail("the work began"))
    with twin8.emulate("gfx942"):
        status, out, err = twin8_command(*command, "--out", tmp_path / "new/out")
    assert (status, out, [*tmp_path.iterdir()]) == (1, "", [])
    assert "Run: pip install hip-python msgpack" in err


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("compile", "--target", "gfx1100"), "no kernels for 'gfx1100'"),
        (("selftest",), "no GPU was found; `--emulate gfx942`"),
        (("tune",), "tuning needs kernels on a GPU"),
    ],
)
def test_what_cannot_be_done_gets_one_message(twin8_command, no_gpu, arguments, message):
    status, out, err = twin8_command(*arguments)
    assert (status, out, err.count("\n")) == (2, "", 1)
    assert message in err


def test_selftest_passes_in_the_emulator(twin8_command, emulator, monkeypatch):
    for op in OPS.values():  # tests/ops/test_cases.py runs the rest
        keep_first_cases(monkeypatch, op, 1)
    status, out, _ = twin8_command("selftest", "--emulate", "gfx942")
    assert status == 0
    assert "e4m3 is float8_e4m3fnuz up to 224" in out
    assert re.search(r"All \d+ cases equal the reference", out)


def test_selftest_fails_on_a_mismatch(twin8_command, emulator, sources, monkeypatch):
    keep_cases(monkeypatch, "quantize", 1)
    sources("kernels/fp8.cuh", "clamp_number(scaled, max_)", "scaled")
    status, out, _ = twin8_command("selftest", "--emulate", "gfx942")
    assert status == 1
    assert re.search(
        r"FAILED quantize, .*float32.*float8_e4m3fnuz.* elements of result 0 differ", out
    )


def test_tune_keeps_the_fastest_and_then_only_tiles_that_divide_more():
    large, slower_twin = TileConfig(16, 8, 8, 128, 4), TileConfig(8, 8, 16, 128, 4)
    small, slowest = TileConfig(8, 4, 8, 64, 4), TileConfig(16, 8, 16, 256, 4)
    times = [
        {large: 10, slower_twin: 11, small: 9.9, slowest: 20},
        {large: 100, slower_twin: 101, small: 130},
    ]
    assert tune_casts.choose(times, 2, Target("sm_90")) == [large, small]


@pytest.mark.gpu
@pytest.mark.heavy
def test_tune_writes_a_table_that_is_used(twin8_command, tuning_folder, monkeypatch):
    for tuner in (tune_casts, tune_gemm):
        monkeypatch.setattr(tuner, "candidates", lambda *p, every=tuner.candidates: every(*p)[:2])
    monkeypatch.setattr(tune_casts, "_SIZE_CLASSES", {0: ((2048, 2048),)})
    monkeypatch.setattr(gemms, "USUAL", [(gemms.Shape(256, 2048, 2048), "fast")])
    monkeypatch.setattr(int_gemms, "work_for", lambda _: [(gemms.Shape(128, 512, 2048), "int4")])
    assert twin8_command("tune")[0] == 0
    (path,) = tuning_folder.iterdir()
    table = Table.of(read_entries(path, Target(path.name.partition("-")[0])), "")
    assert {entry.input_bytes for entry in table.entries} == {2, 4}
    assert list(table.kernels("fast", 200, 2048, 2048))
    assert list(table.kernels("int4", 100, 512, 2048))
    forget_devices()  # the tuner's own GEMMs have read the tables
    assert f"{path}, then" in twin8_command("info")[1]


def test_tune_prefers_the_vendor_within_noise_and_then_names_our_best():
    vendor, quick, slow = *tiles_of("vendor"), *tiles_of("hopper")[:2]
    assert tune_gemm.choose({vendor: 101, quick: 100, slow: 110}) == [vendor, quick]
    assert tune_gemm.choose({vendor: 104, quick: 100, slow: 110}) == [quick]
    assert tune_gemm.choose({slow: 110, quick: 100}) == [quick]
    assert tune_gemm.choose({slow: 101, quick: 100}) == [slow]


def test_tuning_integer_gemms(twin8_command, emulator, tuning_folder, no_gpu, monkeypatch):
    slow, quick = (each._replace(panel=5) for each in tiles_of("portable", "int_linear")[1::-1])
    monkeypatch.setattr(tune_gemm, "int_candidates", lambda *_: [slow, quick])
    monkeypatch.setattr(tune_gemm, "time_gemms", lambda *_, **__: {slow: 2.0, quick: 1.0})
    with twin8.emulate("gfx942"):
        assert twin8_command("tune", "int-gemm", "--shape", "8x32x36")[0] == 0
    forget_devices()
    with twin8.emulate("gfx942"):
        w = twin8.quantize_weight(torch.ones(32, 36), 4, group_size=32)
        assert twin8.linear_kernel(torch.ones(5, 36).half(), w) == str(quick)


def test_tuning_a_shape_keeps_the_files_other_entries(
    twin8_command, emulator, tuning_folder, no_gpu, monkeypatch
):
    target, quick = TARGETS["gfx942"], tiles_of("portable")[1]._replace(panel=5)
    path = tuning.user_file(target)
    path.write_bytes((SAMPLES / "tuning-v2.json").read_bytes())
    before = read_entries(path, target)
    monkeypatch.setattr(tune_gemm, "candidates", lambda *_: [quick])
    monkeypatch.setattr(tune_gemm, "time_gemms", lambda some, rounds: dict.fromkeys(some, 1.0))
    with twin8.emulate("gfx942"):
        for shape in ("8x32x40", "8x32x40", "12x32x40"):
            assert twin8_command("tune", "--shape", shape)[0] == 0
        tuning.table_for.cache_clear()  # the tuner's own GEMMs have read the tables
        x, w = (twin8.quantize(torch.ones(rows, 40)) for rows in (5, 32))
        assert twin8.linear_kernel(x, w) == str(quick)
        after = read_entries(path, target)
        assert (after[0], *after[7:]) == before
        assert [entry.max_m for entry in after[1:7]] == [8] * 3 + [12] * 3

        path.write_text(mistyped := path.read_text().replace("vendor", "vender"))
        status, _, err = twin8_command("tune", "--shape", "8x32x40")
        assert (status, path.read_text()) == (1, mistyped)
        assert "entry 8: kernel must start with" in err
