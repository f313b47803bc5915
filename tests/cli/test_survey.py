"""`twin8 survey`, with made-up steps in place of a GPU's."""

import ctypes
import getpass
import json
import signal
import socket
import time
from functools import partial
from pathlib import Path

import pytest
import torch
from torch.nn.attention import SDPBackend

import twin8
from tests.support import SAMPLES, keep_cases
from twin8.backends.emulator.runtime import TARGETS
from twin8.cli import selftest, survey, tune, tune_gemm
from twin8.cli.bench import attention, gemm, int_gemm
from twin8.cli.gemms import RandomGemm, Shape
from twin8.cli.int_gemms import RandomIntGemm
from twin8.cli.survey import calls, plan, runner
from twin8.cli.survey.plan import Step
from twin8.cli.survey.worker import Worker
from twin8.common.errors import KernelError
from twin8.common.target import Target
from twin8.ops import tuning
from twin8.ops.families import own_families
from twin8.ops.tuning.table import Entry, GemmEntry, read_entries
from twin8.runtime.op import every_case

TARGET, CPU = TARGETS["gfx942"], torch.device("cpu")
CRASH, HANG = partial(ctypes.string_at, 0), partial(time.sleep, 60)
TIMING = partial(dict, us={"twin8": 1.0})


class QuickWorker(Worker):
    """A child would spend seconds importing PyTorch, so only partials are sent to one."""

    def call(self, function, seconds):
        inner = getattr(function, "func", function)
        if getattr(inner, "__name__", "") != "<lambda>":
            return super().call(function, seconds)
        result = function()
        return super().call(int, seconds)._replace(result=result)


def checking(family, *faults, name=""):
    failed = [{"case": "a case", "fault": fault} for fault in faults]
    return Step("selftest", family, name, partial(dict, kernels=family, passed=2, failed=failed))


def tuning_of(m, needs="linear, portable"):
    entry = GemmEntry("fast", m, m, 32, 32, "portable", "a test")
    return Step("tune", "gemm", f"{m}", lambda: [entry], (needs,))


def timing(op, call=TIMING, name="", needs=()):
    return Step("bench", op, name, call, needs)


def statuses(report):
    return [step["status"] for step in report["steps"][1:]]


@pytest.fixture(autouse=True)
def few_copies(monkeypatch):
    monkeypatch.setattr("twin8.cli.timing._MOST_COPIES", 2)


@pytest.fixture
def surveyed(twin8_command, tuning_folder, tmp_path, monkeypatch):
    """Surveys some steps, and gives the exit status, the report and what was printed."""
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(survey, "Worker", QuickWorker)

    def run(*steps, minutes=1, identify=lambda: ({"device": "made up"}, TARGET)):
        monkeypatch.setattr(plan, "IDENTIFY", plan.IDENTIFY._replace(call=identify))
        monkeypatch.setattr(plan, "steps_for", lambda _: list(steps))
        status, out, _ = twin8_command("survey", "--minutes", minutes, "--out", tmp_path / "r")
        return status, json.loads((tmp_path / "r").read_text()), out

    return run


def test_an_error_a_crash_or_a_hang_costs_only_its_own_stage(surveyed, monkeypatch):
    monkeypatch.setattr(runner, "_STEP_SECONDS", (2, 2))
    status, report, out = surveyed(
        timing("raises", partial(int, "nonsense")),
        timing("crashes", CRASH),
        Step("selftest", "hangs", "first", HANG),
        checking("hangs", name="second"),
        timing("of what hangs", needs=("hangs",)),
        timing("crashes", name="another shape"),
    )
    assert (status, report["ending"]) == (1, "finished")
    assert statuses(report) == ["failed"] * 3 + ["skipped"] * 2 + ["done"]
    raised, crashed, hung = report["steps"][1:4]
    assert "ValueError: invalid literal" in raised["reason"]
    assert "in string_at" in crashed["output"]
    assert hung["reason"] == "it did not end within 2 s"
    assert "FAILED bench crashes: The process ended by a signal: Segmentation fault" in out


def test_a_stage_that_keeps_failing_is_given_up(surveyed):
    work = [CRASH, TIMING, CRASH, CRASH, CRASH, TIMING]
    _, report, _ = surveyed(*(timing("gemm", each, str(i)) for i, each in enumerate(work)))
    assert statuses(report) == ["failed", "done", "failed", "failed", "failed", "skipped"]


def test_the_time_limit_holds_and_finished_tuning_stays(surveyed, tmp_path):
    table, sample = tuning.user_file(TARGET), (SAMPLES / "tuning-v2.json").read_bytes()
    table.write_bytes(sample)
    before, start = read_entries(table, TARGET), time.monotonic()
    steps = checking("linear, portable"), tuning_of(1), tuning_of(2), timing("slow", HANG)
    status, report, out = surveyed(*steps, tuning_of(3), minutes=0.04)
    assert time.monotonic() - start < 10
    assert (status, report["ending"]) == (0, "out of time")
    assert statuses(report) == ["done"] * 3 + ["left out"] * 2
    after = read_entries(table, TARGET)
    assert [entry.max_m for entry in after if entry not in before] == [1, 2]
    assert [entry["max_m"] for entry in report["tuning"]] == [1, 2]
    assert set(before) < set(after)
    assert Path(f"{table}.bak").read_bytes() == sample
    assert str(table) in out.splitlines()[-2]
    assert str(tmp_path / "r") in out.splitlines()[-1]


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_an_interrupted_survey_writes_its_report_and_leaves_no_process(surveyed, number, request):
    # A shell starts a background job with SIGINT ignored, and the survey leaves it so.
    request.addfinalizer(partial(signal.signal, number, signal.signal(number, signal.SIG_DFL)))
    script = f"import os, time; print(os.getpid()); os.kill(os.getppid(), {number:d}); "
    interrupting = timing("b", partial(exec, script + "time.sleep(60)", {}))
    status, report, _ = surveyed(timing("a"), interrupting, timing("c"))
    assert (status, report["ending"], list(report["timings"])) == (130, "interrupted", ["a"])
    assert statuses(report) == ["done", "left out", "left out"]
    assert not Path("/proc", report["steps"][2]["output"], "stat").exists()


def test_only_families_that_passed_every_case_are_tuned(surveyed):
    given = []
    among = Step("tune", "gemm", "", lambda passed: given.append(passed) or [], ("good",), True)
    status, report, _ = surveyed(
        checking("good"),
        checking("wrong", name="first"),
        checking("wrong", "3 elements differ", name="second"),
        Step("selftest", "crashes", "", CRASH),
        among,
        tuning_of(1, needs="wrong"),
        tuning_of(2, needs="crashes"),
    )
    assert (status, given, statuses(report)[-2:]) == (1, [{"good"}], ["skipped"] * 2)
    assert [(row["passed"], len(row["failed"])) for row in report["selftest"]] == [(2, 0), (4, 1)]
    assert not tuning.user_file(TARGET).exists()


def test_the_tuner_is_told_which_families_did_not_pass(emulator, no_gpu, monkeypatch):
    monkeypatch.setattr(tune_gemm, "measure", lambda *given: given[-1])
    with twin8.emulate("gfx942"):
        without = calls.tune_linear(Shape(8, 32, 32), "int4", {"dequantize_ints"})
        assert ("portable" in without, "dequantize" in without) == (True, False)
        without = calls.tune_linear(Shape(8, 32, 32), "fast", {"linear, portable"})
        assert ("portable" in without, "vendor" in without) == (False, True)


@pytest.mark.parametrize(
    ("make", "mode", "candidates"),
    [(RandomGemm, "fast", tune_gemm.candidates), (RandomIntGemm, "int4", tune_gemm.int_candidates)],
)
def test_the_tuner_leaves_out_those_families(make, mode, candidates):
    problem = make(Shape(128, 256, 256), mode, CPU).problem(Target("sm_90"))
    without = {"hopper", "vendor", "dequantize"}
    assert len(without & {each.family.name for each in candidates(problem)}) == 2
    assert without.isdisjoint(each.family.name for each in candidates(problem, without))
    with pytest.raises(KernelError, match="none of twin8's kernels is left"):
        candidates(
            problem, [each.name for each in own_families(problem.options.op, problem.target)]
        )


def test_no_entry_displaces_a_default_library_that_could_not_be_timed():
    device = type("Device", (), {"target": Target("sm_89")})
    assert tune_gemm.measure([(Shape(512, 256, 256), "fast")], device, CPU, "", ["vendor"]) == []


def test_tuning_one_input_type_keeps_the_others_tiles(tmp_path):
    shipped = tuning.shipped_table(TARGET).entries
    measured = Entry(2, 0, next(each.config for each in shipped if each.input_bytes == 2), "new")
    tune.save([measured], shipped, tmp_path / "table", TARGET)
    of_fp32 = [each for each in shipped if each.input_bytes == 4]
    assert read_entries(tmp_path / "table", TARGET) == (measured, *of_fp32)


@pytest.mark.parametrize("identify", [CRASH, lambda: ({"problem": "no hipRTC"}, None)])
def test_a_gpu_that_cannot_be_opened_is_reported(surveyed, identify):
    status, report, _ = surveyed(timing("a"), identify=identify)
    assert (status, report["ending"], report["target"]) == (1, "could not start", None)
    assert [step["status"] for step in report["steps"]] == ["failed"]


def test_an_unwritable_table_is_found_before_the_work(surveyed, tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("TWIN8_TUNING_DIR", str(tmp_path / "file"))
    status, report, out = surveyed(timing("a"))
    assert (status, report["timings"]) == (1, {})
    assert "cannot write" in out


def test_wrong_usage_gets_one_message_and_no_file(twin8_command, no_gpu, tmp_path, monkeypatch):
    def refusal(path):
        status, out, err = twin8_command("survey", "--out", path)
        assert (status, out, err.count("\n")) == (2, "", 1)
        return err

    (notes := tmp_path / "notes").write_text("mine")
    assert "needs kernels on a GPU" in refusal(tmp_path / "r")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    assert "it is a folder" in refusal(tmp_path)
    assert "cannot write" in refusal(notes / "r")
    assert "is not a survey's report" in refusal(notes)
    monkeypatch.setenv("TWIN8_KERNELS", "0")
    assert "turns the kernels off" in refusal(tmp_path / "r")
    assert ([*tmp_path.iterdir()], notes.read_text()) == ([notes], "mine")
    for minutes in ("0", "nan", "inf", "soon"):
        with pytest.raises(SystemExit, match="2"):
            twin8_command("survey", "--minutes", minutes)


def test_the_report_names_no_user_host_or_home(surveyed, monkeypatch):
    monkeypatch.setenv("HOME", "/people/wonder land")
    monkeypatch.setattr(getpass, "getuser", lambda: "alice")
    monkeypatch.setattr(socket, "gethostname", lambda: "node7.example.org")
    text = "-I/people/wonder land/x /tmp/cache_alice alice@node7.example.org node7:1 malice"
    _, report, _ = surveyed(
        checking("a", text),
        timing("b", partial(exec, f"raise OSError({text!r})", {})),
        timing("c", partial(dict, absent={"peer": text})),
        identify=lambda: ({"table": text}, TARGET),
    )
    cleaned = "-I~/x /tmp/cache_<user> <user>@<host> <host>:1 malice"
    assert report["machine"]["table"] == cleaned
    rest = json.dumps(report).replace(cleaned, "")
    assert [word for word in ("wonder", "alice", "node7", "example") if word in rest] == []


@pytest.mark.parametrize("arch", ["gfx942", "gfx950", "gfx90a", "sm_80", "sm_89", "sm_90"])
def test_the_plan_tests_every_case_and_each_family_before_it_is_tuned(arch):
    steps, cases = plan.steps_for(Target(arch)), every_case(Target(arch))
    families = [selftest.family_of(*each) for each in cases]
    tests = [step for step in steps if step.kind == "selftest"]
    assert len({(step.stage, step.name) for step in steps}) == len(steps)
    assert sum(len(range(families.count(s.subject))[s.call.args[1]]) for s in tests) == len(cases)
    last_test = {step.subject: i for i, step in enumerate(steps) if step.kind == "selftest"}
    for i, step in enumerate(steps):
        assert all(last_test[each] < (i if step.kind == "tune" else 1e9) for each in step.needs)
    assert any(step.subject == "attention" for step in steps) == Target(arch).multiplies_fp8


def test_peers_that_pytorch_lacks_are_recorded_as_absent(monkeypatch):
    def refuse(*_):
        raise RuntimeError("not in this build")

    monkeypatch.setattr(gemm, "scaled_mm", refuse)
    row = gemm.beside_pytorch(RandomGemm(Shape(4, 128, 128), "block", CPU), 1)
    assert (list(row["us"]), row["absent"]) == (
        ["twin8", "bf16"],
        {"_scaled_mm": "not in this build"},
    )
    monkeypatch.setattr(attention, "_peer", lambda _: SDPBackend.CUDNN_ATTENTION)
    for backward, name in ((False, "forward"), (True, "both")):
        row = attention.beside_pytorch(attention.Work(128, 2, 64), backward, CPU, 1)
        assert (list(row["us"]), list(row["absent"])) == ([name], [f"bf16 {name}"])


def test_our_kernel_is_timed_where_the_default_is_a_library(emulator, tuning_folder):
    entry = GemmEntry("int4", 1, 8, 64, 128, "dequantize", "a test")
    tune.save([entry], [], tuning.user_file(TARGET), TARGET)
    with twin8.emulate("gfx942"):
        row = int_gemm.beside_pytorch([RandomIntGemm(Shape(4, 64, 128), "int4", CPU)], 1)
    assert list(row["us"]) == ["bf16", "int4", "int4, own"]
    assert row["kernels"]["int4"] == "dequantize" != row["kernels"]["int4, own"]


def keys_of(value):
    """Nested, with a list standing for all its items."""
    if isinstance(value, list):
        return {key for item in value for key in keys_of(item)}
    items = value.items() if isinstance(value, dict) else ()
    return {(key, *inner) for key, item in items for inner in [(), *keys_of(item)]}


def test_a_report_has_the_keys_of_the_sample(surveyed, emulator, monkeypatch):
    keep_cases(monkeypatch, "quantize", 1)
    monkeypatch.setattr(calls, "best_device", lambda: CPU)
    monkeypatch.setattr(calls, "_ROUNDS", 1)
    monkeypatch.setattr(gemm, "scaled_mm", lambda *_: 1 / 0)

    def emulated(function, *arguments):
        return lambda: twin8.emulate("gfx942")(function)(*arguments)

    def by_reference(function, *arguments):
        with monkeypatch.context() as patch:
            patch.setattr(calls, "_open", lambda: (None, CPU))
            return function(*arguments)

    timings = {
        "cast-transpose": (calls.time_cast, True, (64, 64)),
        "gemm": (calls.time_gemm, Shape(4, 128, 128), "fast"),
        "int-gemm": (calls.time_int_gemm, Shape(4, 64, 128)),
        "attention": (calls.time_attention, attention.Work(128, 2, 64), False),
    }
    _, report, _ = surveyed(
        Step("selftest", "quantize", "", emulated(calls.check, "quantize", slice(1))),
        checking("made up", "3 elements differ"),
        tuning_of(1, needs="quantize"),
        *(timing(op, lambda call=call: by_reference(*call)) for op, call in timings.items()),
        identify=emulated(calls.identify),
    )
    sample = json.loads((SAMPLES / "survey-v1.json").read_text())
    assert statuses(report) == ["done", "failed", *["done"] * 5]
    assert (report["format"], report["version"]) == (sample["format"], sample["version"])
    assert keys_of(report) == keys_of(sample)


@pytest.mark.gpu
@pytest.mark.heavy
def test_a_short_survey_of_a_gpu(twin8_command, tuning_folder, tmp_path, monkeypatch):
    def first_of_each(target, every=plan.steps_for):
        steps = [step for step in every(target) if "int" in step.subject]
        first = {step.kind: step for step in reversed(steps)}
        return [*(step for step in steps if step.kind == "selftest"), first["tune"], first["bench"]]

    monkeypatch.setattr(plan, "steps_for", first_of_each)
    assert twin8_command("survey", "--out", tmp_path / "r")[0] == 0
    report = json.loads((tmp_path / "r").read_text())
    assert report["timings"]["int-gemm"][0]["kernels"]["int8"] == report["tuning"][0]["kernel"]
