"""A model with fused decoder layers is still the user's."""

import copy
import functools
import gc
import pickle
import sys
import types
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import twin8
from tests.hf.fused.support import (
    BOTH,
    NEITHER,
    PADDING,
    TOKENS,
    assert_models_agree,
    fused_calls,
    in_one_process,
    pair,
    step,
    tiny,
)
from tests.nn.decoder import RECIPES, assert_agree, converted, gradients
from tests.nn.support import assert_identical, distance, states_of, unemulated, with_kernels
from tests.nn.unrounded import no_rounding

pytestmark = in_one_process

SECOND = [False, True]


def first_layer(model):
    return model.model.layers[0]


def warm_pair(family="qwen3"):
    model, plain = pair(family)
    for _ in range(3):
        model(TOKENS)
    return model, plain


def test_parameters_keys_and_names_stay(transformers):
    model = tiny("gemma3_text")
    parameters, keys = dict(model.named_parameters()), list(model.state_dict())
    modules, kind = dict(model.named_modules()), type(first_layer(model))
    twin8.convert(model)
    step(model, BOTH)
    assert [(n, id(p)) for n, p in model.named_parameters()] == [
        (n, id(p)) for n, p in parameters.items()
    ]
    assert (list(model.state_dict()), dict(model.named_modules())) == (keys, modules)
    assert isinstance(first_layer(model), kind)
    assert type(first_layer(model)).__name__ in model._no_split_modules
    assert type(type(first_layer(model))(model.config, 0)) is kind


def test_an_optimizer_can_use_the_gradients_of_joined_weights():
    results = []
    for model in pair("qwen3"):
        optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9, foreach=True)
        with no_rounding():
            for tokens in (TOKENS, TOKENS.flip(1)) * 2:
                model(tokens, labels=tokens).loss.backward()  # the second adds to the first
                nn.utils.clip_grad_norm_(model.parameters(), 0.5)
                optimizer.step()
        results.append(model.state_dict())
    assert_agree(*results)


def doubled(value):
    return (2 * value[0], *value[1:]) if isinstance(value, tuple) else 2 * value


def test_a_hook_on_any_module_inside_takes_effect():
    model, plain = warm_pair()
    for name, _ in list(first_layer(plain).named_modules())[1:]:
        modules = (first_layer(each).get_submodule(name) for each in (model, plain))
        hooks = [each.register_forward_hook(lambda _, __, y: doubled(y)) for each in modules]
        assert_models_agree(model, plain, SECOND)
        for hook in hooks:
            hook.remove()
    assert_models_agree(model, plain)


@pytest.mark.parametrize(
    "register",
    [
        lambda m: m.input_layernorm.register_forward_pre_hook(lambda _, x: doubled(x)),
        lambda m: m.self_attn.k_norm.register_full_backward_hook(lambda _, g, __: doubled(g)),
        lambda m: m.self_attn.v_proj.register_full_backward_pre_hook(lambda _, g: doubled(g)),
    ],
)
def test_other_kinds_of_hook(register):
    model, plain = warm_pair()
    with register(first_layer(model)), register(first_layer(plain)):
        assert_models_agree(model, plain, SECOND)
    assert_models_agree(model, plain)


def test_a_hook_for_all_modules():
    model, plain = warm_pair()
    hook = lambda module, _, y: 2 * y if "Norm" in type(module).__name__ else y  # noqa: E731
    with nn.modules.module.register_module_forward_hook(hook):
        assert_models_agree(model, plain, NEITHER)
    assert_models_agree(model, plain)


def test_hooks_on_the_layer_and_its_parameters_leave_it_fused():
    model, plain = warm_pair()
    for layer in map(first_layer, (model, plain)):
        layer.register_forward_pre_hook(lambda _, x: doubled(x))
        layer.self_attn.k_proj.weight.register_hook(doubled)
    assert_models_agree(model, plain)


class Halved(nn.Module):
    def forward(self, x):
        return x / 2


def then_halved(owner, name, patch):
    patch.setitem(owner._modules, name, nn.Sequential(getattr(owner, name), Halved()))


def bind(module, function, patch):
    """As Liger patches a model that is already built, and as `kernelize` does."""
    patch.setitem(vars(module), "forward", types.MethodType(function, module))


class Doubling(torch.autograd.Function):
    @staticmethod
    def forward(ctx, q, k):
        return 2 * q, k.clone()

    @staticmethod
    def backward(ctx, q, k):
        return 2 * q, k


class OtherNorm(nn.RMSNorm):
    eps = None

    def forward(self, x):
        return Doubling.apply(F.rms_norm(x, x.shape[-1:], self.weight), x)[0]


def other_mlp(self, x):
    return self.down_proj(torch.mul(*Doubling.apply(F.silu(self.gate_proj(x)), self.up_proj(x))))


OF_A_LAYER = {
    "a projection": lambda m, p: then_halved(m.self_attn, "k_proj", p),
    "a norm": lambda m, p: then_halved(m, "post_attention_layernorm", p),
    "the MLP": lambda m, p: then_halved(m, "mlp", p),
    "the activation": lambda m, p: p.setitem(m.mlp._modules, "act_fn", nn.Tanh()),
    "one QK-norm's eps": lambda m, p: p.setattr(m.self_attn.q_norm, "variance_epsilon", 1.0),
    "a norm's forward": lambda m, p: bind(m.input_layernorm, OtherNorm.forward, p),
    "the MLP's forward": lambda m, p: bind(m.mlp, other_mlp, p),
    "a norm's class": lambda m, p: p.setattr(m.input_layernorm, "__class__", OtherNorm),
}


@pytest.mark.parametrize("change", OF_A_LAYER)
@pytest.mark.parametrize("when", ["before", "after"])
def test_a_change_to_one_layer_takes_effect(change, when):
    model, plain = warm_pair() if when == "after" else (tiny("qwen3"), tiny("qwen3"))
    with pytest.MonkeyPatch.context() as patch:
        for each in (model, plain):
            OF_A_LAYER[change](first_layer(each), patch)
        if when == "before":
            assert "fused decoder layers: 1 of 2" in str(twin8.convert(model))
        assert_models_agree(model, plain, SECOND)
    if when == "after":
        assert_models_agree(model, plain)


def test_a_layer_that_had_a_hook_at_convert_is_fused_once_it_has_gone():
    model, plain = tiny(), tiny()
    with first_layer(model).input_layernorm.register_forward_hook(lambda *_: None):
        assert "input_layernorm has a hook or a patched forward" in str(twin8.convert(model))
        assert_models_agree(model, plain, SECOND)
    assert_models_agree(model, plain)


def test_changes_that_leave_a_layer_fused():
    model, plain = warm_pair()
    for layer in map(first_layer, (model, plain)):
        layer.input_layernorm.variance_epsilon, layer.self_attn.scaling = 0.5, 1.0
        layer.mlp.act_fn = nn.ReLU()
        layer.self_attn.k_proj.bias = nn.Parameter(torch.linspace(-1, 1, 32))
        layer.self_attn.q_norm.weight = nn.Parameter(torch.linspace(1, 2, 16))
        nn.utils.parametrize.register_parametrization(layer.input_layernorm, "weight", Halved())
    assert_models_agree(model, plain)


def wrap(owner, name, change, patch):
    own = getattr(owner, name)
    patch.setattr(owner, name, lambda *args, **kwargs: change(own(*args, **kwargs)))


OF_THE_CODE = {
    "the layer's class": lambda m, p: wrap(m.Qwen3DecoderLayer, "forward", doubled, p),
    "attention's class": lambda m, p: wrap(m.Qwen3Attention, "forward", doubled, p),
    "the norm's class": lambda m, p: p.setattr(m.Qwen3RMSNorm, "forward", OtherNorm.forward),
    "the MLP's class": lambda m, p: p.setattr(m.Qwen3MLP, "forward", other_mlp),
    "rotate_half": lambda m, p: wrap(m, "rotate_half", doubled, p),
    "RoPE": lambda m, p: wrap(m, "apply_rotary_pos_emb", lambda y: Doubling.apply(*y), p),
    "torch": lambda _, p: wrap(torch, "rsqrt", doubled, p),
}


@pytest.mark.parametrize("change", OF_THE_CODE)
def test_a_change_to_the_code_takes_effect(change):
    (model, plain), later = warm_pair(), tiny("qwen3")
    with pytest.MonkeyPatch.context() as patch:
        OF_THE_CODE[change](sys.modules[type(plain).__module__], patch)
        assert "fused decoder layers: 0 of 2" in str(twin8.convert(later))
        assert_models_agree(model, plain, NEITHER)
        assert_models_agree(later, plain, NEITHER)
    assert_models_agree(model, plain)


def test_a_forward_that_is_put_back_by_assignment():
    model, plain = warm_pair()
    norm, other = (layer.input_layernorm for layer in model.model.layers)
    own, norm.forward = norm.forward, other.forward
    step(model, SECOND)
    norm.forward = own
    assert_models_agree(model, plain)


def test_a_kernel_that_rope_is_routed_to_takes_effect(monkeypatch):
    model, plain = warm_pair()
    if not hasattr(first_layer(plain).self_attn, "_kernel_funcs"):
        pytest.skip("needs the kernels package")
    with monkeypatch.context() as patch:
        for each in (model, plain):
            (route,) = first_layer(each).self_attn._kernel_funcs.values()
            bind(route, lambda _, q, k, *__: Doubling.apply(q, k), patch)
        assert_models_agree(model, plain, SECOND)
    assert_models_agree(model, plain)


def test_accelerates_hooks_on_a_layer():
    hooks = pytest.importorskip("accelerate.hooks")
    model, plain = tiny(), tiny()
    hooks.add_hook_to_module(first_layer(model), hooks.AlignDevicesHook("cpu"))
    twin8.convert(model)
    assert_models_agree(model, plain)
    hooks.add_hook_to_module(first_layer(model).input_layernorm, hooks.AlignDevicesHook("cpu"))
    assert_models_agree(model, plain, SECOND)
    hooks.remove_hook_from_module(model, recurse=True)
    assert_models_agree(model, plain)


@pytest.mark.parametrize("family", ["llama", "gemma3_text"])
@pytest.mark.parametrize("name", ["hidden_states", "attentions"])
@no_rounding()
def test_recorded_outputs(family, name):
    model, plain = pair(family, attention="eager")
    with fused_calls() as calls:
        got, expected = (each(TOKENS, **{f"output_{name}": True}) for each in (model, plain))
    assert len(calls) == 2
    got, expected = (
        torch.cat([t.flatten() for t in (y.logits, *y[name])]) for y in (got, expected)
    )
    assert_agree(gradients(model, got), gradients(plain, expected))
    assert_models_agree(model, plain)


@pytest.mark.parametrize("family", ["llama", "gemma3_text"])
@pytest.mark.parametrize("cache", ["dynamic", "static"])
@no_rounding()
def test_generate(family, cache):
    options = {"max_new_tokens": 3, "do_sample": False, "cache_implementation": cache}
    options |= {"attention_mask": PADDING, "return_dict_in_generate": True, "output_logits": True}
    with fused_calls() as calls:
        got, expected = (each.eval().generate(TOKENS, **options) for each in pair(family))
    assert len(calls) == 6
    assert torch.equal(got.sequences, expected.sequences)
    assert distance(torch.stack(got.logits), torch.stack(expected.logits)) < 1e-4


@no_rounding()
def test_gradients_flow_through_a_cache():
    results = []
    with fused_calls() as calls:
        for model in pair():
            cache = model(TOKENS, use_cache=True).past_key_values
            results.append(gradients(model, model(TOKENS, past_key_values=cache).logits))
    assert len(calls) == 4
    assert_agree(*results)


def test_a_cache_can_give_attention_more_keywords(transformers):
    """The paged cache of continuous batching does."""

    class Cache(transformers.DynamicCache):
        def update(self, *args, kwargs=None):
            if kwargs is None:
                pytest.skip("this transformers does not give a cache the keywords")
            kwargs["is_causal"] = False
            return super().update(*args)

    model, plain = pair()
    with no_rounding():
        got = step(model, BOTH, past_key_values=Cache())
        assert_agree(got, step(plain, past_key_values=Cache()))
    assert distance(got["output"], step(plain)["output"]) > 0.1


@pytest.mark.parametrize("family", ["llama", "gemma3_text"])
@pytest.mark.parametrize("mask", [None, PADDING])
def test_a_change_of_attention(family, mask):
    model, plain = warm_pair(family)
    for implementation in ("eager", "sdpa"):
        for each in (model, plain):
            each.set_attn_implementation(implementation)
        assert_models_agree(model, plain, attention_mask=mask)


def test_a_registered_attention_function(transformers, monkeypatch):
    def attend(module, q, k, v, mask, gain, **kwargs):
        seen.append((module, gain, sorted(kwargs)))
        return sdpa(module, gain * q, k, v, mask, **kwargs)

    functions, seen = transformers.AttentionInterface._global_mapping, []
    (model, plain), sdpa = warm_pair(), functions["sdpa"]
    monkeypatch.setitem(functions, "sdpa", attend)
    for gain in (2, 3):
        assert_models_agree(model, plain, gain=gain)
    assert seen[4] == (first_layer(model).self_attn, 3, seen[6][2])


@unemulated
def test_fp8_attention(backend):
    plain = tiny(head_dim=64, attention="twin8").to(backend.device, torch.bfloat16)
    got, expected = step(converted(plain), BOTH), step(plain)
    assert distance(got["output"], expected["output"]) < 0.2
    assert_agree(got, expected, 0.6)


@pytest.mark.parametrize("family", ["llama", "gemma3_text"])
@pytest.mark.parametrize(
    ("parameters", "autocast"),
    [
        (torch.float32, torch.bfloat16),
        (torch.float32, torch.float16),
        (torch.bfloat16, torch.bfloat16),
        (torch.bfloat16, None),
        (torch.float16, None),
    ],
)
def test_dtypes(family, parameters, autocast):
    plain = tiny(family).to(parameters)
    most = 16 * torch.finfo(autocast or parameters).eps
    with torch.autocast("cpu", autocast, enabled=autocast is not None):
        assert_models_agree(converted(plain), plain, most=most)


@pytest.mark.parametrize("family", ["qwen3", "qwen2"])  # Qwen2 has biases to join
def test_a_stream_that_autocast_would_promote_is_not_fused(family):
    plain = tiny(family).half()
    with torch.autocast("cpu", torch.bfloat16):  # the second layer gets fp32
        assert_models_agree(converted(plain), plain, SECOND, most=0.1)


@pytest.mark.heavy
@with_kernels
def test_some_parameters_in_fp32(backend):
    plain = tiny("qwen3").to(backend.device, torch.bfloat16)
    for layer in plain.model.layers:
        for module in (layer.self_attn.k_proj, layer.self_attn.q_norm, layer.mlp.up_proj):
            module.float()
    with torch.autocast(backend.device.type, torch.bfloat16):
        got, expected = step(converted(plain), BOTH), step(plain)
    assert distance(got["output"], expected["output"]) < 0.2
    assert_agree(got, expected, 0.6)


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize(
    ("recipe", "when"), [("delayed", "before"), ("delayed", "after"), ("rowwise", "after")]
)
@unemulated
def test_recomputation_changes_no_bit(backend, recipe, reentrant, when):
    plain = tiny("gemma3_text", attention_dropout=0.3, attention="eager")
    usual, model = converted(plain.to(backend.device), recipe), copy.deepcopy(plain)
    enable = functools.partial(model.gradient_checkpointing_enable, {"use_reentrant": reentrant})
    actions = [enable, functools.partial(twin8.convert, model, recipe)]
    for action in actions if when == "before" else actions[::-1]:
        action()
    for tokens in (TOKENS, TOKENS.flip(1)):
        with fused_calls() as calls, torch.utils.checkpoint.set_checkpoint_early_stop(False):
            got = step(model, tokens=tokens)
        assert len(calls) == 4
        assert_identical(got, step(usual, BOTH, tokens))
        assert_identical(step(model, tokens=tokens), got)
        twin8.update_scales([model, usual])
        assert_identical(model.state_dict(), usual.state_dict())


@pytest.mark.heavy
@unemulated
def test_compiles_as_one_graph(backend):
    torch.compiler.reset()
    model = converted(tiny("qwen3", num_hidden_layers=1).to(backend.device))
    before = step(model, [True], use_cache=False)
    compiler = "inductor" if backend.name == "gpu" else "aot_eager"
    compiled = torch.compile(model, fullgraph=True, backend=compiler)
    got = step(compiled, use_cache=False)
    assert_agree({name.removeprefix("_orig_mod."): got[name] for name in got}, before, 0.25)
    assert_identical(step(model, [True], use_cache=False), before)


@pytest.mark.parametrize("copied", [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))])
def test_a_copy_is_fused_and_has_its_own_parameters(copied):
    model, plain = warm_pair()
    twin = copied(model)
    for p in model.parameters():
        p.data.zero_()
    assert_models_agree(twin, plain)


def test_a_dropped_model_is_freed_at_once():
    gc.disable()
    try:
        for family in ("qwen3", "cohere"):
            twin8.convert(model := tiny(family))
            cache = model(TOKENS, use_cache=True).past_key_values
            step(model)
            alive = [weakref.ref(each) for each in (cache, *model.modules(), *model.parameters())]
            del model, cache
            assert not [each() for each in alive if each() is not None]
    finally:
        gc.enable()


@pytest.mark.parametrize("recipe", ["rowwise", "delayed"])
def test_freeze_and_save_after_convert(recipe, tmp_path):
    model, plain = pair("qwen3", recipe)
    step(model, BOTH)
    model.save_pretrained(tmp_path / "trained")
    loaded = type(plain).from_pretrained(tmp_path / "trained")
    assert_identical(loaded.state_dict(), plain.state_dict())
    reports = [str(twin8.freeze(each.eval())) for each in (model, plain)]
    assert reports[0] == reports[1]
    twin8.save(model, tmp_path / "frozen")
    with fused_calls() as calls:
        for each in (model, twin8.load(tmp_path / "frozen")):
            assert_identical(each(TOKENS).logits, plain(TOKENS).logits)
    assert not calls


def test_a_new_token_count_is_not_traced_again(monkeypatch):
    model, plain = warm_pair()
    monkeypatch.setattr(twin8.nn.fusing, "formula_of", None)
    for batch, length in [(1, 1), (1, 2), (3, 5), (2, 67)]:
        tokens = TOKENS.repeat(2, 10)[:batch, :length]
        with no_rounding():
            got, expected = step(model, BOTH, tokens), step(plain, None, tokens)
        torch.testing.assert_close(got, expected, rtol=1e-3, atol=1e-3)


def test_the_report():
    report = twin8.convert(tiny(), skip="*.1.self_attn.v_proj")
    summary, *lines = str(report).splitlines()
    fates = dict(line.split(maxsplit=1) for line in lines)
    assert summary.endswith("; fused MLPs: 2; fused decoder layers: 1 of 2")
    assert report.fused == ["model.layers.0", "model.layers.0.mlp", "model.layers.1.mlp"]
    assert fates["model.layers.0"] == "fused as one layer"
    assert fates["model.layers.1"] == (
        "not fused as one layer: model.layers.1.self_attn.v_proj is not converted, or has another "
        "recipe"
    )
    assert "fused" not in str(twin8.convert(tiny(), fuse=False))


@pytest.mark.parametrize("skipped", ["*.0.self_attn.q_proj", "*.0.mlp.down_proj"])
@pytest.mark.parametrize("recipe", ["rowwise", "tensorwise"])
def test_a_second_convert_fuses_layers_of_one_recipe(skipped, recipe):
    model = converted(plain := tiny(), skip=skipped)
    assert_models_agree(model, plain, SECOND)
    twin8.convert(model, recipe)
    assert_models_agree(model, plain, [recipe == "rowwise", True])


def test_history_and_margin():
    usual, model = converted(tiny(), "delayed"), converted(tiny(), "delayed", history=2, margin=3)
    for each in (usual, model):
        step(each, BOTH)
        twin8.update_scales(each)
    assert len(states_of(model)) == 28
    for state, its_usual in zip(states_of(model), states_of(usual), strict=True):
        assert state.history.tolist() == [its_usual.history[0], 0]
        assert state.scale == 8 * its_usual.scale != 8


@pytest.mark.parametrize(
    ("options", "error", "words"),
    [
        ({"history": 0}, ValueError, "history must be from 1"),
        ({"history": 16.0}, TypeError, "history must be an integer"),
        ({"margin": 33}, ValueError, "margin must be from -8 to 32"),
        ({"margin": True}, TypeError, "margin must be an integer"),
        *(
            ({"recipe": recipe, name: 1}, ValueError, 'are for recipe="delayed"')
            for recipe, name in zip(RECIPES[:2], ("history", "margin"), strict=True)
        ),
    ],
)
def test_a_wrong_history_or_margin_changes_nothing(options, error, words):
    model = tiny()
    kinds = [type(each) for each in model.modules()]
    with pytest.raises(error, match=words):
        twin8.convert(model, **{"recipe": "delayed"} | options)
    assert [type(each) for each in model.modules()] == kinds
