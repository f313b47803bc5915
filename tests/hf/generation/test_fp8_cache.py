"""`kv_cache="fp8"`."""

import copy
import io

import pytest
import torch

import twin8
from tests.hf.fused.support import in_one_process, tiny
from tests.hf.generation.support import (
    PADDING,
    PROMPT,
    WIDER,
    assert_right,
    cache_in,
    cache_keyword,
    error_of,
    frozen,
    generate,
)
from tests.support import SAMPLES

pytestmark = in_one_process


def rounded(x):
    scale = x.float().abs().amax(-1, keepdim=True) / 448
    return ((x * (1 / scale)).to(torch.float8_e4m3fn).float() * scale).to(x.dtype)


def bytes_in(layer):
    if not hasattr(layer, "codes"):
        return layer.keys.nbytes + layer.values.nbytes
    return bytes_in(layer.codes) + bytes_in(layer.scales)


@pytest.mark.parametrize("family", ["llama", "gemma3_text"])
def test_steps_differ_only_by_the_caches_rounding(where, counts, little_room, family):
    model = frozen(family, where=where, kv_cache="fp8")
    made = generate(model, mask=PADDING, new=13)
    assert 1e-3 < error_of(model, made, PADDING) < 0.1
    assert counts["steps"] == 12
    assert {layer.codes.keys.itemsize for layer in cache_in(made).layers} == {1}


@torch.no_grad()
def test_it_holds_the_rounded_values_in_half_the_memory(backend):
    plain, model = (
        frozen(where=backend.device, dtype=torch.bfloat16, head_dim=128, kv_cache=each)
        for each in (None, "fp8")
    )
    expected, got = (each(PROMPT.to(backend.device)) for each in (plain, model))
    assert torch.equal(got.logits, expected.logits)
    for own, wide in zip(cache_in(got).layers, cache_in(expected).layers, strict=True):
        assert torch.equal(own.keys.cpu(), rounded(wide.keys.cpu()))
        assert torch.equal(own.values.cpu(), rounded(wide.values.cpu()))
        assert bytes_in(own) / bytes_in(wide) == 132 / 256


@pytest.mark.parametrize("options", [{"num_beams": 2}, {"prompt_lookup_num_tokens": 2}], ids=str)
@pytest.mark.parametrize("family", ["mistral", "olmo2"])
def test_other_searches_and_families_use_it(family, options):
    model = frozen(family, kv_cache="fp8")
    made = generate(model, PROMPT[:1].repeat(1, 2), **options)
    assert {type(each).__name__ for each in cache_in(made).layers} == {"Fp8Layer"}
    if "num_beams" not in options:
        assert_right(model, made, most=0.1)


@torch.no_grad()
def test_its_layers_are_reordered_and_cropped_as_plain_ones_are(transformers):
    caches = [cache_in(frozen(kv_cache=each)(PROMPT)) for each in (None, "fp8")]
    for cache in caches:
        cache.batch_repeat_interleave(2)
        cache.reorder_cache(torch.tensor([3, 0, 1, 2]))
        cache.batch_select_indices(torch.tensor([0, 1, 3]))
        cache.crop(-2)
    assert caches[1].get_seq_length() == 5
    assert torch.equal(caches[1].layers[1].keys, rounded(caches[0].layers[1].keys))


def test_a_users_cache_is_converted_with_its_contents(where, transformers):
    plain, model = (frozen(where=where, kv_cache=each) for each in (None, "fp8"))
    with torch.no_grad():
        filled = cache_in(plain(PROMPT[:, :4].to(where)))
    for cache in (filled, transformers.DynamicCache()):
        assert_right(model, generate(model, cache=cache), most=0.1)
        assert [layer.codes.keys.shape[2] for layer in cache.layers] == [14, 14]


def test_another_kind_of_cache_gets_a_warning():
    with pytest.warns(UserWarning, match="leaves a StaticCache alone"):
        generate(frozen(kv_cache="fp8"), cache_implementation="static")


def test_copies_and_loaded_models_have_it(tmp_path):
    model, stream = frozen(kv_cache="fp8"), io.BytesIO()
    twin8.save(model, tmp_path)
    torch.save(model, stream)
    unpickled = torch.load(io.BytesIO(stream.getvalue()), weights_only=False)
    expected = generate(model).logits
    for each in (copy.deepcopy(model), unpickled, twin8.load(tmp_path, kv_cache="fp8")):
        assert all(map(torch.equal, generate(each).logits, expected))
    assert not torch.equal(generate(twin8.load(tmp_path)).logits[-1], expected[-1])


def test_a_cache_from_the_other_vendor_goes_on(emulator):
    model = frozen(dtype=torch.bfloat16, kv_cache="fp8", num_hidden_layers=1)
    with twin8.emulate("gfx942"), torch.no_grad():
        cache = cache_in(copy.deepcopy(model)(PROMPT[:, :4]))
    assert cache.layers[0].encoding == torch.float8_e4m3fnuz
    with twin8.emulate("sm_90"):
        assert_right(model, generate(model, new=3, cache=cache), most=0.1)


@torch.no_grad()
def test_the_stored_sample_opens():
    saved = torch.load(SAMPLES / "fp8-kv-cache-v1.pt", weights_only=False)
    layer = saved["layer"]
    assert torch.equal(layer.keys, rounded(saved["keys"]))
    assert layer.update(saved["keys"], saved["keys"])[0].shape[2] == 6
    model = frozen()
    model.get_decoder().register_forward_pre_hook(saved["hook"], with_kwargs=True)
    assert type(cache_in(model(PROMPT)).layers[0]) is type(layer)
    with pytest.raises(ValueError, match="version 2"):
        layer.__setstate__({"version": 2})


@torch.no_grad()
def test_training_gets_no_cache_made_for_it():
    model = frozen(kv_cache="fp8").train()
    assert not hasattr(cache_in(model(PROMPT)).layers[0], "codes")


def test_gradients_flow_through_a_cache_that_is_filled_with_them_on(transformers):
    def gradient(kv_cache):
        model, cache = frozen(kv_cache=kv_cache).requires_grad_(False), transformers.DynamicCache()
        first = model.get_input_embeddings()(PROMPT).detach().requires_grad_()
        model(inputs_embeds=first, **{cache_keyword(model): cache})
        model(PROMPT, **{cache_keyword(model): cache}).logits.sum().backward()
        return first.grad

    assert gradient(None).any()
    assert torch.equal(gradient("fp8"), gradient(None))


def test_gradients_into_a_cache_that_is_in_fp8_get_a_warning():
    model = frozen(kv_cache="fp8")
    cache = cache_in(generate(model))
    with pytest.warns(UserWarning, match="no gradient flows back"):
        model(PROMPT, **{cache_keyword(model): cache})


def test_a_layer_of_another_kind_gets_a_warning(transformers):
    model = frozen(kv_cache="fp8")
    cache = transformers.DynamicCache(config=model.config)
    cache.layers[1].__class__ = type("OddLayer", (type(cache.layers[1]),), {})
    with pytest.warns(UserWarning, match="leaves this model's OddLayer alone"):
        generate(model, cache=cache)


def test_both_parts_of_a_layer_record_their_past_or_neither():
    layer = cache_in(generate(frozen("mistral", kv_cache="fp8"))).layers[0]
    for value in (True, False):
        layer.record_past = value
        assert layer.codes.record_past is layer.scales.record_past is value


def test_a_wrong_request_changes_nothing(transformers):
    config = transformers.T5Config(vocab_size=8, d_model=32, d_ff=32, num_layers=1, num_heads=1)
    for model, kv_cache, message in [
        (tiny(**WIDER), "int8", 'kv_cache must be "fp8" or None'),
        (tiny(**WIDER), True, 'kv_cache must be "fp8" or None'),
        (torch.nn.Sequential(torch.nn.Linear(8, 8)), "fp8", "transformers model"),
        (transformers.T5ForConditionalGeneration(config), "fp8", "decoder-only"),
    ]:
        with pytest.raises(ValueError, match=message):
            twin8.freeze(model, kv_cache=kv_cache)
        assert not any(isinstance(each, twin8.nn.FrozenLinear) for each in model.modules())
    with pytest.raises(ValueError, match="kv_cache must be"):
        twin8.load("no such folder", kv_cache="fp16")
