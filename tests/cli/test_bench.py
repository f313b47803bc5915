import json
import os
import re
import sys
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import save, save_file

import twin8
from twin8.cli.bench import gemm, llama, multi, portable
from twin8.cli.gemms import RandomGemm, Shape
from twin8.nn.casts import RECIPES, Casts
from twin8.ops.cast import reference
from twin8.ops.decode import decode_attention
from twin8.ops.grouped.op import grouped_fp8_linear

pytestmark = pytest.mark.usefixtures("no_gpu")


@pytest.fixture(autouse=True)
def few_copies(monkeypatch):
    monkeypatch.setattr("twin8.cli.timing._MOST_COPIES", 2)


@pytest.fixture
def model(tmp_path):
    torch.manual_seed(0)
    tensors = {
        "embedding": torch.randn(301, 256),
        "stack": torch.randn(2, 200, 256).bfloat16(),
        "overflowed": torch.randn(256, 256).half().fill_diagonal_(torch.inf),
        "bias": torch.randn(256),
        "positions": torch.arange(16).view(4, 4),
    }
    save_file(tensors, tmp_path / "my model.safetensors")
    return tmp_path / "my model.safetensors"


@pytest.mark.parametrize(("op", "bytes_written"), [("cast-transpose", 2), ("quantize", 1)])
def test_a_files_matrices_are_timed(twin8_command, model, tmp_path, op, bytes_written):
    status, out, _ = twin8_command("bench", op, "--input", model, "--json", tmp_path / "new/r.json")
    results = json.loads((tmp_path / "new/r.json").read_text())["results"]
    assert status == 0
    assert "on the CPU, by the PyTorch reference" in out
    assert [row["name"] for row in results] == ["stack", "embedding", "overflowed"]
    assert results[1]["bytes"] == 301 * 256 * (4 + bytes_written)
    assert all(row["us"][name] > 0 for row in results for name in ("twin8", "copy", "eager"))


def test_a_report_goes_through_a_link_or_a_pipe(twin8_command, model, tmp_path):
    (tmp_path / "link").symlink_to(tmp_path / "report")
    read_end, write_end = os.pipe()
    for path in (tmp_path / "link", f"/dev/fd/{write_end}"):
        assert twin8_command("bench", "quantize", "--input", model, "--json", path)[0] == 0
    for report in ((tmp_path / "report").read_bytes(), os.read(read_end, 2**16)):
        assert json.loads(report)["op"] == "quantize"


@pytest.mark.parametrize(("op", "variants"), [("scalings", 9), ("fused", 18)])
def test_every_variant_runs_on_a_file(twin8_command, tmp_path, op, variants):
    save_file({"odd": torch.randn(301, 259).half()}, tmp_path / "model.safetensors")
    arguments = ("--input", tmp_path / "model.safetensors", "--json", tmp_path / "r.json")
    assert twin8_command("bench", op, *arguments)[0] == 0
    rows = json.loads((tmp_path / "r.json").read_text())["results"]
    per_element = {row["name"]: round(row["bytes"] / 301 / 259, 1) for row in rows}
    assert len(per_element) == variants
    name = {"scalings": "cast_transpose by row", "fused": "dbias, gelu, given scale"}[op]
    assert per_element[name] == 6


def test_multi_is_timed_beside_a_loop(twin8_command, monkeypatch):
    monkeypatch.setattr(multi, "_SHAPE", (96, 96))
    status, out, _ = twin8_command("bench", "multi")
    assert status == 0
    assert re.search(r"measured scale +\d+ +\d+ +[\d.]+x", out)


def test_mlp_times_each_recipe_beside_bf16(twin8_command, tmp_path):
    assert twin8_command("bench", "mlp", "--json", tmp_path / "r")[0] == 0
    (row,) = json.loads((tmp_path / "r").read_text())["results"]
    assert len(row["us"]) == 1 + 2 * len(RECIPES)
    assert all(row["us"][name] > 0 for name in ("bf16", "rowwise", "delayed, fused"))


@pytest.mark.parametrize("op", ["mlp", "layer", "llama"])
def test_no_wrong_gradient_is_timed(twin8_command, monkeypatch, op):
    if op != "mlp":
        pytest.importorskip("transformers")
    right = Casts.dgrad
    monkeypatch.setattr(Casts, "dgrad", lambda *arguments: 1.3 * right(*arguments))
    status, _, err = twin8_command("bench", op)
    assert status == 1
    assert "rowwise is wrong" in err


def test_layer_times_each_recipe_beside_bf16(twin8_command, tmp_path):
    pytest.importorskip("transformers")
    assert twin8_command("bench", "layer", "--json", tmp_path / "r")[0] == 0
    (row,) = json.loads((tmp_path / "r").read_text())["results"]
    assert list(row["us"]) == ["bf16", *RECIPES]


def test_parallel_times_a_share_and_counts_its_bytes(twin8_command, tmp_path, monkeypatch):
    pytest.importorskip("transformers")
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    status, out, _ = twin8_command("bench", "parallel", "--json", tmp_path / "r")
    assert status == 0
    assert "a model, not a measurement" in out
    (row,) = json.loads((tmp_path / "r").read_text())["results"]
    assert list(row["us"]) == ["bf16", *RECIPES]
    assert set(row["bytes"].values()) == {4 * 2 * 32 * 64 * 2}  # four sums of the stream in bf16


def test_llama_times_every_group_of_rows(twin8_command, tmp_path, monkeypatch):
    pytest.importorskip("peft")
    monkeypatch.setitem(sys.modules, "torchao.float8", None)
    status, out, _ = twin8_command("bench", "llama", "--full", "--json", tmp_path / "r")
    assert status == 0
    assert "torchao rowwise, compiled was left out" in out
    usual, *others = json.loads((tmp_path / "r").read_text())["results"]
    assert list(usual["us"]) == ["bf16", *RECIPES]
    assert [list(row["us"]) for row in others] == 6 * [["bf16", "rowwise"]]
    steps = sorted(others[1]["steps"], key=lambda step: step["length"])
    assert [step["first"] for step in steps] == ["bf16", "rowwise", "rowwise", "bf16"]


def test_llamas_groups_leave_the_model_to_each_other(monkeypatch):
    pytest.importorskip("peft")
    float8 = SimpleNamespace(
        Float8LinearConfig=SimpleNamespace(from_recipe_name=str),
        convert_to_float8_training=lambda layers, config: twin8.convert(layers, config),
    )
    monkeypatch.setitem(sys.modules, "torchao.float8", float8)
    monkeypatch.setattr(torch, "compile", lambda function, **_: function)
    trainee, notes = llama.quarter_llama(torch.device("cpu")), []
    modules, before = repr(trainee.model), [each.clone() for each in trainee.parameters]
    assert len(llama.time_lora(trainee, notes)) == 3
    assert all(map(torch.equal, trainee.parameters, before))
    (row,) = llama.time_torchao(trainee, notes)
    assert (len(row["us"]), notes, repr(trainee.model)) == (5, [], modules)
    assert len(trainee.optimizer.state) == len(before)


def test_no_arguments_are_needed(twin8_command):
    status, out, _ = twin8_command("bench")
    assert status == 0
    assert out.startswith("cast-transpose on the CPU")
    assert "768x1024" in out


def test_a_wrong_result_is_not_timed(twin8_command, model, monkeypatch):
    right = reference.quantize
    monkeypatch.setattr(reference, "quantize", lambda x, *rest: right(-x, *rest))
    status, out, err = twin8_command("bench", "--input", model)
    assert status == 1
    assert "wrong result for stack" in err
    assert "GB/s" not in out


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "it is empty"),
        (b"PK\x03\x04" + bytes(60), "as torch.save writes; twin8 never unpickles"),
        (b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        (b"<!doctype html><title>404</title>", "not a whole safetensors file"),
        (save({"w": torch.ones(8, 8)})[:-1], "not a whole safetensors file"),
        (save({"w": torch.ones(8, 8, dtype=torch.int8)}), "it holds 2-d I8"),
        (save({"w": torch.ones(0, 8)}), "no fp32, fp16 or bf16 matrix with elements"),
    ],
    ids=range(7),
)
def test_a_wrong_file_gets_one_message(twin8_command, tmp_path, content, message):
    (tmp_path / "model.safetensors").write_bytes(content)
    status, out, err = twin8_command("bench", "--input", tmp_path / "model.safetensors")
    assert (status, out, err.count("\n")) == (2, "", 1)
    assert message in err


def test_wrong_paths_are_refused_before_any_work(twin8_command, model):
    before = model.read_bytes()
    for arguments, message in [
        (("--input", model.with_name("none")), "does not exist"),
        (("--input", model.parent), "is not a file"),
        (("--input", "n" * 300), "does not exist"),
        (("--json", "n" * 300), "cannot write"),
        (("--json", model), "would overwrite"),
        (("--json", model.parent), "it is a folder"),
        (("--json", model / "results.json"), "cannot write"),
    ]:
        status, out, err = twin8_command("bench", *arguments)
        assert (status, out) == (2, "")
        assert message in err
    assert model.read_bytes() == before


def test_gemm_times_a_given_shape_in_each_mode(twin8_command, tmp_path):
    assert (
        twin8_command("bench", "gemm", "--shape", "3x400x1000", "--full", "--json", tmp_path / "r")[
            0
        ]
        == 0
    )
    report = json.loads((tmp_path / "r").read_text())
    rows = report["results"]
    assert [0 < row["precise"] < 1e-5 for row in report["errors"]] == [True, True]
    assert [(row["shape"], row["mode"]) for row in rows] == [
        ([3, 400, 1000], mode) for mode in ("fast", "precise", "block")
    ]
    assert all(row["us"][name] > 0 for row in rows for name in ("twin8", "bf16"))


def test_the_row_of_block_scales_runs_alone():
    (row,) = gemm.measure_blocks(torch.device("cpu"))[0]["results"]
    assert (row["mode"], list(row["us"])) == ("block", ["twin8", "bf16"])


def test_deep_gemm_gets_its_scales_in_aligned_columns(monkeypatch):
    def fp8_gemm_nt(x, w, y, compiled_dims):
        assert x[1].stride() == (1, 8)
        x = x[0].float() * x[1].repeat_interleave(128, 1)
        y.copy_(x @ (w[0].float() * w[1].repeat_interleave(128, 1)).T)

    monkeypatch.setitem(sys.modules, "deep_gemm", SimpleNamespace(fp8_gemm_nt=fp8_gemm_nt))
    work = RandomGemm(Shape(6, 128, 256), "block", torch.device("cpu"))
    work.contender(gemm._deep_gemm(work), "DeepGEMM")


def test_int_gemm_times_each_kind_of_weight_beside_bf16(twin8_command, tmp_path):
    assert (
        twin8_command("bench", "int-gemm", "--shape", "3x70x200", "--json", tmp_path / "r")[0] == 0
    )
    (row,) = json.loads((tmp_path / "r").read_text())["results"]
    assert set(row["us"]) == {"bf16", "int8", "int4", "int8-groups", "int4-groups"}


def test_imported_times_each_kind_of_weight_beside_int4(twin8_command, tmp_path):
    assert twin8_command("bench", "imported", "--shape", "3x8x96", "--json", tmp_path / "r")[0] == 0
    (row,) = json.loads((tmp_path / "r").read_text())["results"]
    assert set(row["us"]) == {"int4-groups", "mxfp4", "nvfp4", "activation order"}


def test_portable_times_each_shared_kernel_and_needs_kernels(twin8_command, emulator, monkeypatch):
    assert twin8_command("bench", "portable")[0] == 2
    monkeypatch.setattr(portable, "_INTS", [(Shape(3, 70, 200), "int4-groups")])
    monkeypatch.setattr(portable, "_FP8", [(Shape(3, 70, 208), "block")])
    monkeypatch.setattr(portable, "_ATTENTION", [(1, 1, 40, False), (1, 1, 40, True)])
    with twin8.emulate("gfx942"):
        rows = portable.measure(torch.device("cpu"))[0]["results"]
    assert [row["kernel"].partition("-")[0] for row in rows] == ["portable"] * 4
    assert all([*row["us"]] == ["twin8", "bf16"] for row in rows)


def test_gemm_times_no_wrong_result(twin8_command, monkeypatch):
    monkeypatch.setattr(twin8, "linear", lambda x, w, **_: x.dequantize() @ w.dequantize().T * 1.1)
    status, _, err = twin8_command("bench", "gemm")
    assert status == 1
    assert "wrong result from reference at 64x256x512, fast" in err


@pytest.mark.parametrize("shape", ["4x4", "0x4x4", "4x4x-4", "99999x99999x1"])
def test_a_wrong_shape_is_refused(twin8_command, capsys, shape):
    with pytest.raises(SystemExit, match="2"):
        twin8_command("bench", "gemm", f"--shape={shape}")
    assert re.search(r"--shape: (expected MxNxK|.* more than 2\*\*30)", capsys.readouterr().err)


@pytest.mark.parametrize(
    ("op", "names"),
    [
        ("generate", ["bf16", "fp8", "fp8, FP8 cache", "int8", "int4"]),
        ("decode-attention", ["bf16", "fp8", "sdpa"]),
    ],
)
def test_decoding_is_checked_and_then_timed(twin8_command, tmp_path, monkeypatch, op, names):
    pytest.importorskip("transformers")
    assert twin8_command("bench", op, "--json", tmp_path / "r")[0] == 0
    (row,) = json.loads((tmp_path / "r").read_text())["results"]
    assert list(row["us"]) == names

    right = decode_attention.reference
    monkeypatch.setattr(decode_attention, "reference", lambda *given: -9 * right(*given))
    status, _, err = twin8_command("bench", op)
    assert status == 1
    assert "wrong result from" in err


@pytest.mark.parametrize(("op", "rows"), [("grouped", 2), ("moe", 2)])
def test_experts_are_checked_and_then_timed(twin8_command, tmp_path, monkeypatch, op, rows):
    pytest.importorskip("transformers")
    assert twin8_command("bench", op, "--json", tmp_path / "r")[0] == 0
    assert len(json.loads((tmp_path / "r").read_text())["results"]) == rows

    right = grouped_fp8_linear.reference
    monkeypatch.setattr(grouped_fp8_linear, "reference", lambda *given: -right(*given))
    status, _, err = twin8_command("bench", op)
    assert status == 1
    assert "wrong" in err
