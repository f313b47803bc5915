"""Decisions are tested on given times. Only `twin8 bench autotune` judges real ones."""

import copy
import random

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import twin8
from tests.nn.support import Mlp, assert_identical, plain_model, step, unemulated
from tests.support import SAMPLES
from twin8.nn import autotune, casts
from twin8.nn.autotune import store
from twin8.nn.autotune import trial as trials
from twin8.nn.autotune.trial import Costs, Trial

WIN, LOSS = Costs(3e7, 1.5e7, 100, 100, 50), Costs(300, 299, 100, 100, 50)


@pytest.fixture(autouse=True)
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("TWIN8_CACHE_DIR", str(tmp_path))


@pytest.fixture
def measured(monkeypatch):
    """The trials that were run. FP8 wins where a layer has 32 outputs."""
    seen = []

    def measure(trial):
        seen.append(trial)
        return WIN if trial.layers[-1].outputs == 32 else LOSS

    monkeypatch.setattr(Trial, "measure", measure)
    return seen


def test_only_winners_are_replaced(measured):
    model = plain_model()
    model[0].unused = nn.Linear(32, 32)
    report = twin8.convert(model, autotune=(torch.randn(2, 5, 32),))
    assert report.converted == ["0", "2.gate_proj", "2.up_proj", "2.down_proj"]
    assert report.skipped == {
        "0.unused": "the example inputs never call it",
        "3": "not faster in FP8",
    }
    assert [type(model[i]) for i in (0, 3)] == [twin8.nn.Linear, nn.Linear]
    assert (report.fused, report.times["3"]) == (["2"], (300, 299, None))
    assert "skipped: not faster in FP8 (300 us before, 299 us in FP8)" in str(report)


def test_finding_no_winner_is_no_error(measured):
    report = twin8.convert(nn.Linear(8, 8).eval(), autotune={"input": torch.ones(8)})
    assert report.converted == []
    assert "50 us without the weight cast" in str(report)


def test_winners_are_left_if_the_whole_model_would_lose(measured, monkeypatch):
    def clock(forward, *_, **__):
        return 2e7 if isinstance(forward.__self__.model, twin8.nn.Linear) else 100

    monkeypatch.setattr(autotune, "wall_time", clock)
    layer = nn.Linear(8, 32)
    report = twin8.convert(layer, "delayed", autotune=torch.ones(8))
    assert report.skipped == {"": "faster alone, but the whole model is not"}
    assert (type(layer), list(layer.state_dict())) == (nn.Linear, ["weight", "bias"])


class OwnRMSNorm(nn.Module):
    def forward(self, x):
        return x * x.square().mean(-1, keepdim=True).rsqrt()


class Varied(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(8, 8) for _ in range(6))
        self.norm, self.rms, self.mlp = nn.LayerNorm(8), OwnRMSNorm(), Mlp(8, 16)

    def forward(self, x):
        x = self.layers[0](x)
        x = self.layers[2](self.norm(self.layers[1](self.norm(x))))
        x = self.layers[3](F.gelu(x))
        with torch.autocast("cpu", torch.bfloat16):
            self.layers[4](x + 1)
        return self.layers[5](x[:, -1]), self.mlp(self.rms(x))


def test_each_distinct_use_is_timed_once_as_the_model_has_it(measured):
    twin8.convert(Varied(), autotune=(torch.randn(3, 7, 8),))
    seen = [
        (t.act, t.use.tokens, t.use.follows, t.use.autocast, t.use.input_gradient) for t in measured
    ]
    assert seen == [
        ("silu", 21, "rmsnorm", None, True),
        (None, 21, None, None, False),
        (None, 21, "layernorm", None, True),
        (None, 21, "gelu", None, True),
        (None, 21, None, torch.bfloat16, True),
        (None, 3, None, None, True),
    ]
    measured.clear()
    twin8.convert(Varied(), autotune=(torch.randn(3, 7, 8),), fuse=False)
    assert [(t.act, t.use.follows) for t in measured] == [(None, "rmsnorm"), (None, None)]


def test_times_are_kept_by_device_and_measured_again_if_damaged(measured, tmp_path, monkeypatch):
    def count_trials(**options):
        measured.clear()
        twin8.convert(nn.Linear(8, 8), autotune=torch.ones(8), **options)
        return len(measured)

    assert [count_trials(), count_trials(), count_trials(recipe="tensorwise")] == [1, 0, 1]
    for damage in (b"", b"[]", b"\xff", b'{"version": 2}'):
        for entry in tmp_path.glob("autotune-*.json"):
            entry.write_bytes(damage)
        assert [count_trials(), count_trials()] == [1, 0]
    monkeypatch.setattr(store, "_processor", lambda: "another")
    assert count_trials() == 1


def test_an_entry_of_the_first_version_is_read():
    assert store.read(SAMPLES / "autotune-v1.json") == (1500, 1000, 500, 400, 0)


@pytest.mark.parametrize("training", [True, False])
def test_each_run_has_just_the_costs_that_it_stands_for(training, monkeypatch):
    events, contents = [], {}

    def spy(owner, name):
        real = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *a, **k: events.append(name) or real(*a, **k))

    def run_each(runs, *_, **__):
        for name, run in runs.items():
            events.clear()
            run()
            contents[name] = " ".join(events)
        return dict.fromkeys(runs, 1.0)

    for owner, name in [
        (F, "layer_norm"),
        (F, "linear"),
        (casts.Casts, "weight"),
        (casts.Casts, "fprop"),
        (casts.Casts, "dgrad"),
        (casts.Casts, "wgrad"),
        (torch.autograd, "grad"),
    ]:
        spy(owner, name)
    monkeypatch.setattr(trials, "wall_times", run_each)
    model = nn.Sequential(nn.LayerNorm(8), nn.Linear(8, 8)).train(training)
    twin8.convert(model, autotune=torch.randn(4096, 8))
    expected = {"own_forward": "layer_norm linear", "fp8_forward": "layer_norm weight fprop"}
    if training:
        expected["own_step"] = "layer_norm linear grad"
        expected["fp8_step"] = "layer_norm weight fprop grad weight dgrad wgrad"
    else:
        expected["cast_once_forward"] = "layer_norm fprop"
    assert contents == expected


class Restless(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("latest", torch.zeros(()))
        self.calls = 0

    def forward(self, x):
        self.calls, self.latest = self.calls + 1, x.detach().sum()
        return F.dropout(x.mul_(1 + random.random() + np.random.rand()))


@unemulated
@pytest.mark.parametrize("training", [True, False])
def test_trials_leave_no_trace(backend, training, monkeypatch):
    monkeypatch.setattr(autotune, "_LEAST_GAIN", 0)  # so that the whole model is tried too
    model = nn.Sequential(Restless(), nn.BatchNorm1d(32), twin8.nn.Linear(32, 32, recipe="delayed"))
    model = model.append(Mlp()).to(backend.device).train(training)
    x = backend.randn(6, 32, dtype=torch.float32)
    step(model, x, call=lambda x: model(x + 0))

    def everything():
        on_gpu = [torch.cuda.get_rng_state()] if x.is_cuda else []
        others = [random.getstate()[1], np.random.get_state()[1:3], model[0].calls]
        own = {name: each for name, each in model.state_dict().items() if "_proj." not in name}
        gradients = [p.grad for p in model.parameters()]
        return copy.deepcopy([x, own, gradients, torch.get_rng_state(), on_gpu, others])

    before = everything()
    report = twin8.convert(model, "delayed", autotune=(x,))
    assert_identical(everything(), before)
    assert len(report.times) == 3
    assert all(0 < time < 1e7 for each in report.times.values() for time in each[:2])


def test_a_model_that_cannot_run_is_refused():
    with pytest.raises(ValueError, match="meta device"):
        twin8.convert(nn.Linear(4, 4, device="meta"), autotune=torch.ones(4))
    with pytest.raises(ValueError, match="lazy modules"):
        twin8.convert(nn.Sequential(nn.LazyLinear(4), nn.Linear(4, 4)), autotune=torch.ones(4))
