"""Pickles name modules and classes, so those names must resolve in every later release."""

import pickle

import pytest
import torch

import twin8
from tests.nn.support import assert_identical
from tests.support import SAMPLES, python

# Converted Conv1Ds, a frozen model with its guard against `save_pretrained`, and their outputs.
SAMPLE = SAMPLES / "hf-models-v1.pt"


@pytest.mark.parametrize("name", ["delayed", "fp8_all_gather", "frozen"])
def test_a_pickled_model_gives_the_output_that_it_gave(name):
    saved = torch.load(SAMPLE, weights_only=False)
    model, expected = saved[name]
    torch.testing.assert_close(model(saved["x"]), expected)


def test_a_pickled_frozen_model_still_refuses_save_pretrained(tmp_path):
    model, _ = torch.load(SAMPLE, weights_only=False)["frozen"]
    with pytest.raises(TypeError, match=r"use twin8\.save"):
        model.save_pretrained(tmp_path)


@pytest.mark.parametrize("name", ["nn.conv1d\nConv1D", "nn.frozen.save_guard\nrefuse"])
def test_a_name_resolves_before_twin8_is_imported(name):
    stream = f"ctwin8.{name}\n.".encode()
    script = (
        f"import pickle; x = pickle.loads({stream}); print(x.__module__, x.__name__, sep='\\n')"
    )
    assert python("-c", script).stdout == f"twin8.{name}\n"


def test_a_new_pickle_has_the_same_names(transformers):
    twin8.convert(layer := transformers.pytorch_utils.Conv1D(16, 8))
    stream, x = pickle.dumps(layer), torch.randn(4, 8)
    assert b"twin8.nn.conv1d" in stream
    assert b"twin8.hf" not in stream
    assert_identical(pickle.loads(stream)(x), layer(x))
