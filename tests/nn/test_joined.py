"""Layers that serving engines join into one GEMM are frozen or left as one."""

import pytest
import torch
from torch import nn

import twin8
from twin8.nn import autotune
from twin8.nn.autotune.trial import Costs, Trial
from twin8.nn.joined import joined_sets

QKV = ["q_proj", "k_proj", "v_proj"]


class Heads(nn.ModuleDict):
    """The first layer is wide and the others are narrow, as in GQA."""

    def __init__(self, names=QKV):
        super().__init__({name: nn.Linear(64, 16 if i else 64) for i, name in enumerate(names)})
        self["out"] = nn.Linear(64, 64)

    def forward(self, x):
        return [layer(x) for layer in self.values()]


@pytest.mark.parametrize(
    "names",
    [
        QKV,
        ["query", "key", "value"],
        ["q_proj", "k_proj"],
        ["gate_proj", "up_proj"],
        ["w1", "w3"],
        ["q_a_proj", "kv_a_proj_with_mqa"],
        ["in_proj_qkv", "in_proj_z"],
    ],
)
def test_min_features_leaves_a_set_whole(names):
    model = nn.Sequential(Heads(names))
    report = twin8.freeze(model, min_features=32)
    assert report.converted == ["0.out"]
    assert f"join it with {names[1]}: a side of 16" in report.skipped[f"0.{names[0]}"]
    twin8.freeze(model, "int8")
    assert joined_sets(model) == [[f"0.{name}" for name in names]]


def test_so_does_any_other_obstacle_and_under_an_adapter_too():
    model = Heads()
    model["v_proj"].forward = torch.neg
    model["q_proj"] = nn.ModuleDict({"base_layer": model["q_proj"]})
    assert twin8.freeze(model).converted == ["out"]
    assert twin8.freeze(model, skip="v_proj").converted == ["q_proj.base_layer", "k_proj"]


def test_the_user_may_split_a_set_and_training_needs_none():
    model = Heads()
    assert twin8.freeze(model, skip="[kv]_proj", min_features=32).converted == ["q_proj", "out"]
    assert twin8.freeze(model, "int8").converted == QKV[1:]
    assert twin8.convert(Heads(), min_features=32).converted == ["q_proj", "out"]


@pytest.mark.parametrize(("narrow", "frozen"), [(110, QKV), (200, [])])
def test_autotuning_goes_by_a_sets_whole_time(narrow, frozen, monkeypatch, tmp_path):
    def measure(trial):
        return Costs(100, 50 if trial.layers[0].outputs == 64 else narrow, 0, 0, 0)

    monkeypatch.setenv("TWIN8_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(Trial, "measure", measure)
    monkeypatch.setattr(autotune, "_pays", lambda *_: True)
    report = twin8.freeze(Heads(), autotune=torch.ones(2, 64))
    assert report.converted == [*frozen, "out"]
    assert report.times["k_proj"].fp8 == narrow
