"""`from_pretrained` with a `Twin8Config`, against `from_pretrained` and then `freeze`."""

import copy
import itertools
import json
import pickle
import weakref

import pytest
import torch
from safetensors.torch import load_file, save_file

import twin8
from tests.hf.checkpoint.support import TOKENS, UP, each_scheme, in_one_process, llama, of_family
from tests.hf.test_freeze import lora, trainer_of
from tests.nn.support import assert_identical
from twin8.nn.frozen import making

pytestmark = in_one_process


def loaded(folder, scheme=None, loading=None, **options):
    import transformers

    config = {"quantization_config": twin8.Twin8Config(scheme, **options)} if scheme else {}
    torch.manual_seed(0)
    return transformers.AutoModelForCausalLM.from_pretrained(folder, **config, **loading or {})


@torch.no_grad()
def check_equals_freeze(folder, scheme, loading=None, **options):
    model, expected = loaded(folder, scheme, loading, **options), loaded(folder, None, loading)
    count = expected.num_parameters()
    twin8.freeze(expected, scheme, **options)
    assert [*map(type, model.modules())] == [*map(type, expected.modules())]
    assert repr(model) == repr(expected)
    assert model.num_parameters() == count
    assert_identical(model.state_dict(), expected.state_dict())
    tokens = TOKENS.to(model.device)
    assert_identical(model(tokens).logits, expected(tokens).logits)
    return model, expected


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    pytest.importorskip("transformers")
    folder = tmp_path_factory.mktemp("llama")
    llama(torch.bfloat16, num_attention_heads=2).save_pretrained(folder)
    return folder


def edited(folder, destination, **tensors):
    (destination / "config.json").write_bytes((folder / "config.json").read_bytes())
    tensors = load_file(folder / "model.safetensors") | tensors
    save_file(
        {k: t for k, t in tensors.items() if t is not None}, destination / "model.safetensors"
    )
    return destination


@each_scheme
def test_it_equals_freeze_and_generates_as_fast(scheme, folder, where, counts):
    model, expected = check_equals_freeze(folder, scheme, on(where))
    options = {"max_new_tokens": 4, "do_sample": False, "eos_token_id": None}
    tokens = model.generate(TOKENS.to(where), **options)
    steps = counts["steps"]
    assert_identical(tokens, expected.generate(TOKENS.to(where), **options))
    assert counts["steps"] == 2 * steps > 0


def on(device):
    if device.type == "cpu":
        return {}
    pytest.importorskip("accelerate")
    return {"device_map": "cuda"}


@pytest.mark.parametrize(
    "options",
    [
        {"skip": ["*.down_proj"], "group_size": 32, "kv_cache": "fp8"},
        {"skip": lambda name, _: "layers.1" in name, "min_features": 64},
        {"calibration": [TOKENS], "skip": "*.layers.1"},
    ],
)
def test_options_hold_in_the_model_and_its_copies(options, folder):
    model, expected = check_equals_freeze(folder, "int4", {"dtype": torch.float32}, **options)
    told = json.loads(model.config.to_json_string())["quantization_config"]
    assert twin8.Twin8Config.from_dict(told).to_dict() == model.config.quantization_config.to_dict()
    expected = expected.to(torch.bfloat16)(TOKENS).logits
    for each in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert_identical(each.to("cpu", torch.bfloat16)(TOKENS).logits, expected)


@pytest.mark.parametrize(
    ("family", "scheme"), [("mixtral", "int4"), ("gpt_oss", "fp8"), ("nemotron_h", "int8")]
)
def test_experts_are_frozen_as_they_are_assembled(family, scheme, tmp_path):
    of_family(family).save_pretrained(tmp_path)
    assert "FrozenStack" in repr(check_equals_freeze(tmp_path, scheme)[0])


def test_conv1d_and_ties(tmp_path, transformers, monkeypatch):
    kind, layer = transformers.GPT2LMHeadModel, "transformer.h.{}.attn.c_proj.weight".format
    ties = kind._tied_weights_keys | {layer(1): layer(0)}
    monkeypatch.setattr(kind, "_tied_weights_keys", ties)
    config = transformers.GPT2Config(vocab_size=64, n_embd=32, n_layer=2, n_head=2)
    kind(config).save_pretrained(tmp_path)
    model, _ = check_equals_freeze(tmp_path, "int4")
    assert model.get_parameter(layer(1)) is model.get_parameter(layer(0))
    assert model.lm_head.weight is model.transformer.wte.weight
    edited(tmp_path, tmp_path, **{layer(1): torch.randn(32, 32)})  # which undoes the tie
    model, _ = check_equals_freeze(tmp_path, "int4")
    assert type(model.transformer.h[1].attn.c_proj) is twin8.nn.FrozenLinear


def test_one_weight_at_a_time_is_in_floats(folder, monkeypatch):
    seen, quantized = [], making.quantized

    def spy(real, *args, **kwargs):
        assert not any(each() for each in seen)
        seen.append(weakref.ref(real.untyped_storage()))
        return quantized(real, *args, **kwargs)

    monkeypatch.setattr(making, "quantized", spy)
    loaded(folder, "int8", {"dtype": torch.float32})
    assert len(seen) == 14


def test_the_hooks_of_several_devices_come_before_the_layers_are_frozen(folder, monkeypatch):
    accelerate = pytest.importorskip("accelerate")
    from twin8.hf.quantizer import Twin8Quantizer

    expected, finish = loaded(folder), Twin8Quantizer.postprocess_model
    places = dict.fromkeys(dict(expected.named_children()), "cpu")

    def hooked(model):
        return accelerate.dispatch_model(model, places, force_hooks=True)

    monkeypatch.setattr(Twin8Quantizer, "postprocess_model", lambda q, m: finish(q, hooked(m)))
    twin8.freeze(hooked(expected), "int4")
    assert_identical(loaded(folder, "int4")(TOKENS).logits, expected(TOKENS).logits)


def test_device_maps(folder, tmp_path):
    pytest.importorskip("accelerate")
    for device_map in ("cpu", {"model": "cpu", "lm_head": "cpu"}):
        check_equals_freeze(folder, "int4", {"device_map": device_map})
    room = {"device_map": "auto", "max_memory": {"cpu": 300_000}}  # bf16 would take twice that
    assert loaded(folder, "int4", room).get_memory_footprint() < 300_000
    room["max_memory"]["cpu"] //= 3
    for loading in (room, {"device_map": {"model": 0, "lm_head": "cpu"}}):
        with pytest.raises(ValueError, match="cannot offload"):
            loaded(folder, "int4", loading | {"offload_folder": tmp_path})


def test_a_missing_weight_is_initialized_and_a_bad_one_is_named(folder, tmp_path):
    key = f"{UP}.weight"
    check_equals_freeze(edited(folder, tmp_path, **{key: None}), "fp8")
    with pytest.raises(ValueError, match=f"{UP} has a NaN"):
        loaded(edited(folder, tmp_path, **{key: torch.full((192, 128), torch.nan)}), "fp8")
    with pytest.raises(ValueError, match=rf"{key} has the shape \[8, 128\]"):
        loaded(edited(folder, tmp_path, **{key: torch.ones(8, 128)}), "fp8")


@pytest.mark.parametrize("method", ["compressed-tensors", "unknown to transformers"])
def test_a_quantized_checkpoint_is_refused(method, folder, tmp_path):
    loaded(folder, "fp8").save_pretrained(tmp_path)
    config = tmp_path / "config.json"
    config.write_text(config.read_text().replace("compressed-tensors", method))
    with pytest.raises(ValueError, match=r"already quantized .* twin8\.load"):
        loaded(tmp_path, "int4")


def test_no_folder_claims_the_method(folder, tmp_path, transformers):
    config = loaded(folder, "fp8").config
    transformers.LlamaForCausalLM(config).save_pretrained(tmp_path)
    assert "quant" not in (tmp_path / "config.json").read_text()
    assert config.quantization_config.scheme == "fp8"


@pytest.mark.parametrize(
    "options",
    [
        {"scheme": "int3"},
        {"group_size": 32},
        {"calibration": [TOKENS]},
        {"kv_cache": "int8"},
        {"autotune": TOKENS},
    ],
)
def test_a_wrong_option_is_refused_at_once(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        twin8.Twin8Config(**options)


@pytest.mark.parametrize(
    ("calibration", "cause"),
    [
        (TOKENS, "iterable of batches"),
        (["some text"], "tokenize text first"),
        ([], "is empty"),
        (itertools.repeat(TOKENS), "more than 3 batches"),
    ],
)
def test_bad_calibration_is_refused_before_any_weight_is_read(
    calibration, cause, folder, transformers, monkeypatch
):
    monkeypatch.delattr(transformers.PreTrainedModel, "_load_pretrained_model")
    monkeypatch.setattr("twin8.nn.calibration.batches.MOST_BATCHES", 3)
    with pytest.raises((TypeError, ValueError), match=cause):
        loaded(folder, "int4", calibration=calibration)


def test_a_generator_of_batches_serves_two_loads(folder, transformers):
    config = twin8.Twin8Config("int4", skip="*.layers.1", calibration=iter([TOKENS]))
    load = transformers.AutoModelForCausalLM.from_pretrained
    assert_identical(*(load(folder, quantization_config=config).state_dict() for _ in range(2)))


def test_a_pipeline_takes_it(folder, transformers):
    from tokenizers import Tokenizer, models

    words = Tokenizer(models.WordLevel({str(i): i for i in range(64)}, "0"))
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words)
    options = {"model_kwargs": {"quantization_config": twin8.Twin8Config()}, "device": "cpu"}
    generator = transformers.pipeline(
        "text-generation", str(folder), tokenizer=tokenizer, **options
    )
    assert type(generator.model.get_submodule(UP)) is twin8.nn.FrozenLinear
    (result,) = generator("7", max_new_tokens=2, min_new_tokens=2, return_tensors=True)
    assert len(result["generated_token_ids"]) == 3


def test_trainer_trains_an_adapter_that_loads_with_its_base(folder, tmp_path, transformers):
    peft = pytest.importorskip("peft")
    model = peft.prepare_model_for_kbit_training(loaded(folder, "int4", {"dtype": torch.float32}))
    before, model = model(TOKENS).logits, peft.get_peft_model(model, lora(peft))
    trainer_of(model, tmp_path, transformers).train()
    restored = loaded(tmp_path / "checkpoint-2", "int4", {"dtype": torch.float32})
    assert_identical(restored(TOKENS).logits, model.eval()(TOKENS).logits)
    assert not torch.equal(restored(TOKENS).logits, before)


def test_a_models_config_quantizes_another_load_alike(folder):
    model = loaded(folder, "int4", group_size=32)
    again = loaded(folder, None, {"config": model.config})
    assert_identical(again.state_dict(), model.state_dict())


def test_its_dtype_is_changed_by_to(folder):
    model = loaded(folder, "int8")
    with pytest.raises(ValueError, match="not supported for quantized"):
        model.float()
    assert model.to(torch.float32)(TOKENS).logits.dtype == torch.float32
