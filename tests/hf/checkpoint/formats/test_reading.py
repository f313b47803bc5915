"""Each format loads to the values of its definition, generates, and survives a save."""

import warnings

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import twin8
from tests.hf.checkpoint.formats.writers import FORMATS, awq, gptq, write_llama
from tests.hf.checkpoint.support import TOKENS, UP, in_one_process, llama, logits, real_weights
from tests.hf.checkpoint.test_experts import stacks_of, write
from tests.nn.support import assert_identical, distance

pytestmark = [in_one_process, pytest.mark.filterwarnings("ignore::UserWarning")]

GPU = pytest.param("cuda", marks=pytest.mark.gpu)
SMALL_EXPERTS = {"hidden_size": 64, "moe_intermediate_size": 64, "intermediate_size": 64}


def assert_runs_like(model, plain, name):
    rounding = 1e-2 if model.device.type == "cuda" else 1e-3  # a GPU's experts compute in bf16
    assert distance(logits(model), logits(plain)) < (0.2 if "fp8" in name else rounding)
    options = {"max_new_tokens": 2, "min_new_tokens": 2, "do_sample": False, "pad_token_id": 0}
    made = model.generate(TOKENS.to(model.device), **options).cpu()
    assert made.shape == (2, 14)
    if "fp8" not in name:  # whose inputs are rounded
        assert_identical(made, plain.generate(TOKENS, **options))


def assert_survives_a_save(model, folder, name):
    twin8.save(model, folder)
    again = twin8.load(folder)
    assert [type(each) for each in again.modules()] == [type(each) for each in model.modules()]
    # Its outer scale is written as a reciprocal.
    rtol = 2**-21 if name == "modelopt nvfp4" else 0
    torch.testing.assert_close(real_weights(again), real_weights(model), rtol=rtol, atol=0)


@pytest.mark.parametrize("device", ["cpu", GPU])
@pytest.mark.parametrize("name", FORMATS)
def test_linear_layers(name, device, tmp_path):
    real = write_llama(tmp_path, *FORMATS[name])
    with warnings.catch_warnings(record=True) as told:
        warnings.simplefilter("always")
        model = twin8.load(tmp_path, device)
    said = ["activation quantization is not applied" in str(each.message) for each in told]
    assert said == [True] * ("fp4" in name)
    assert sum(isinstance(each, twin8.nn.FrozenLinear) for each in model.modules()) == 7
    assert_identical(real_weights(model), real)
    if "fp4" in name:
        assert model.get_submodule(UP).quantized_weight.bits == 4
    (plain := llama(num_hidden_layers=1)).load_state_dict(real)
    assert_runs_like(model, plain, name)
    assert_survives_a_save(model, tmp_path / "again", name)


@pytest.mark.parametrize("device", ["cpu", GPU])
@pytest.mark.parametrize(
    ("family", "name"),
    [("qwen3_moe", name) for name in ("gptq reordered", "quark fp8", "modelopt nvfp4")]
    + [("mixtral", name) for name in ("awq", "compressed mxfp4", "compressed nvfp4")],
)
def test_experts(family, name, device, tmp_path):
    plain = write(tmp_path, *FORMATS[name], family, num_local_experts=3, **SMALL_EXPERTS)
    model = twin8.load(tmp_path, device)
    assert len(stacks_of(model)) == 2
    assert_identical(real_weights(model), real_weights(plain))
    assert_runs_like(model, plain, name)
    assert_survives_a_save(model, tmp_path / "again", name)


SIZES = st.sampled_from([-1, 32, 64, 96, 128, 256])  # some leave a partial last group


@settings(max_examples=20)
@given(
    st.builds(
        gptq,
        st.sampled_from([4, 8]),
        SIZES,
        st.booleans(),
        st.booleans(),
        st.sampled_from(["autogptq", "gptqmodel", "v2"]),
    )
    | st.builds(awq, SIZES, st.booleans())
)
def test_any_settings_of_gptq_and_awq(tmp_path_factory, form):
    real = write_llama(folder := tmp_path_factory.mktemp("any"), *form, intermediate_size=328)
    assert_identical(real_weights(twin8.load(folder)), real)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("name", ["gptq", "modelopt fp8", "compressed nvfp4"])
def test_dtype_changes_all_but_the_quantized_weights(name, dtype, tmp_path):
    real = write_llama(tmp_path, *FORMATS[name])
    model = twin8.load(tmp_path, dtype=dtype)
    assert model.config.dtype == logits(model).dtype == dtype
    assert {each.dtype for each in model.parameters()} == {dtype}
    expected = {key: t if "_proj" in key else t.to(dtype).float() for key, t in real.items()}
    assert_identical(real_weights(model), expected)


def test_a_wrong_dtype(tmp_path):
    with pytest.raises(ValueError, match=r"dtype must be .* got torch\.int8"):
        twin8.load(tmp_path, dtype=torch.int8)
    with pytest.raises(TypeError, match=r"dtype must be .* got 'auto'"):
        twin8.load(tmp_path, dtype="auto")
