"""Decisions are tested on given times. Only `twin8 bench autotune` judges real ones."""

import copy
import gc
import random
import weakref

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import twin8
from tests.nn.support import Mlp, assert_identical, plain_model, step, unemulated
from tests.support import SAMPLES, python
from twin8.nn import autotune, casts, fusing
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
    monkeypatch.setattr(store, "_GENERATION", 1)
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
        (torch.autograd, "backward"),
    ]:
        spy(owner, name)
    monkeypatch.setattr(trials, "wall_times", run_each)
    model = nn.Sequential(nn.LayerNorm(8), nn.Linear(8, 8)).train(training)
    twin8.convert(model, autotune=torch.randn(4096, 8))
    expected = {"own_forward": "layer_norm linear", "fp8_forward": "layer_norm weight fprop"}
    if training:
        expected["own_step"] = "layer_norm linear backward"
        expected["fp8_step"] = "layer_norm weight fprop backward dgrad wgrad"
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


TOKENS = torch.arange(48).view(2, 24)


def decoder(family="Llama", **options):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 32, "intermediate_size": 48, "head_dim": 16, "vocab_size": 64}
    counts = {"num_attention_heads": 2, "num_key_value_heads": 1, "num_hidden_layers": 3}
    config = getattr(transformers, f"{family}Config")(**sizes | counts | options)
    return getattr(transformers, f"{family}ForCausalLM")(config)


def with_lora(model, **options):
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(target_modules=["q_proj", "up_proj"], lora_dropout=0.1, **options)
    return peft.get_peft_model(model, config)


def checkpointed(model, reentrant):
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    return model


@pytest.fixture
def fused_calls(monkeypatch):
    """For each call of a decoder layer that runs fused, the layer and what its trace found."""
    calls, run_layer = [], fusing.run_layer

    def spy(found, objects, arguments):
        calls.append((objects[0], found))  # first, since a recomputation stops before the end
        result = run_layer(found, objects, arguments)
        assert result is not None
        return result

    monkeypatch.setattr(fusing, "run_layer", spy)
    return calls


@pytest.fixture
def on_each_run(monkeypatch):
    """Trials really run, and win. The fixture sets what is done in place of timing a run."""

    def install(action):
        def wall_times(runs, *_, **__):
            for name, run in runs.items():
                action(name, run)
            return {name: 3e7 if name == "own_step" else 100 for name in runs}

        monkeypatch.setattr(trials, "wall_times", wall_times)

    return install


@pytest.mark.parametrize("wins", [True, False])
def test_a_decoder_layer_wins_or_loses_as_one(wins, monkeypatch):
    whole, part = (WIN, LOSS) if wins else (LOSS, WIN)
    monkeypatch.setattr(Trial, "measure", lambda trial: whole if len(trial.layers) == 7 else part)
    model = decoder()
    classes = [type(each) for each in model.modules()]
    report = twin8.convert(model, autotune=TOKENS)
    assert list(report.times.values()) == [(*whole[:2], None)] * 21
    if wins:
        assert "fused decoder layers: 3 of 3" in str(report)
        assert (len(report.converted), report.fused) == (21, twin8.convert(decoder()).fused)
    else:
        assert (report.converted, report.fused) == ([], [])
        assert [type(each) for each in model.modules()] == classes


def test_a_decoder_layer_that_would_not_fuse_is_judged_in_parts(measured):
    model = decoder()
    model.model.layers[1].input_layernorm.register_forward_hook(lambda *_: None)
    report = twin8.convert(model, skip="*.0.self_attn.q_proj", autotune=TOKENS)
    narrow = [f"model.layers.{i}.self_attn.{name}_proj" for i in (0, 1) for name in "kv"]
    assert [name for name, why in report.skipped.items() if "not faster" in why] == narrow
    assert [name for name in report.fused if "mlp" not in name] == ["model.layers.2"]
    for tune in (lambda *a, **k: twin8.convert(*a, fuse=False, **k), twin8.freeze):
        measured.clear()
        tune(decoder(), autotune=TOKENS[:, :5])
        assert {len(trial.layers) for trial in measured} == {1}


def test_a_decoder_layer_is_in_parts_if_it_is_on_another_rank(measured, monkeypatch):
    def from_every_rank(own):
        return [own, ["model.layers.0.mlp"] if isinstance(own, list) else own]

    monkeypatch.setattr(autotune, "from_every_rank", from_every_rank)
    report = twin8.convert(decoder(), autotune=TOKENS)
    assert [name for name in report.fused if "mlp" not in name] == [
        "model.layers.1",
        "model.layers.2",
    ]


def test_only_equal_decoder_layers_share_their_times(measured):
    def count_trials(model, tokens=TOKENS, **options):
        measured.clear()
        twin8.convert(model, autotune={"input_ids": tokens, **options})
        assert all(len(trial.layers) == 7 for trial in measured)
        return len(measured)

    assert [count_trials(decoder()), count_trials(decoder())] == [1, 0]
    assert count_trials(decoder(), TOKENS.view(1, -1)) == 1
    assert count_trials(decoder(), use_cache=False) == 1
    assert count_trials(decoder(attn_implementation="eager")) == 1
    assert count_trials(decoder("Qwen3")) == 1
    assert [count_trials(checkpointed(decoder(), each)) for each in (True, False)] == [1, 1]
    # The input of the first layer needs no gradient.
    assert [count_trials(with_lora(decoder(), r=rank)) for rank in (4, 8, 8)] == [2, 2, 0]
    assert count_trials(decoder("Gemma2", sliding_window=8)) == 2


@pytest.mark.heavy
def test_a_decoder_layers_times_serve_another_process(measured):
    twin8.convert(with_lora(checkpointed(decoder(), False)), autotune=TOKENS)
    script = """
from tests.nn.test_autotune import *
Trial.measure = None
print(len(twin8.convert(with_lora(checkpointed(decoder(), False)), autotune=TOKENS).times))
"""
    assert python("-c", script).stdout.split() == ["21"]


@unemulated
@pytest.mark.parametrize(
    ("recipe", "setting"),
    [
        ("rowwise", "plain"),
        ("blockwise", "autocast"),
        ("tensorwise", "lora"),
        ("delayed", "reentrant"),
        ("rowwise", "checkpointed"),
    ],
)
def test_a_decoder_layers_trial_runs_both_passes_and_leaves_no_trace(
    backend, recipe, setting, fused_calls, on_each_run, monkeypatch
):
    model, device, seen, grads = decoder(attention_dropout=0.1), backend.device, {}, []
    if setting in ("reentrant", "checkpointed"):
        checkpointed(model, setting == "reentrant")
    model = with_lora(model) if setting == "lora" else model
    model.to(device, torch.float32 if setting == "autocast" else torch.bfloat16).train()
    example = dict.fromkeys(("input_ids", "labels"), TOKENS.to(device))
    model(**example).loss.backward()
    learning = [each for each in model.parameters() if each.requires_grad]
    for each in learning:
        each.register_hook(grads.append)

    dgrads, dgrad = [], casts.Casts.dgrad
    monkeypatch.setattr(casts.Casts, "dgrad", lambda *a: dgrads.append(a[0]) or dgrad(*a))

    def count_calls(name, run):
        fused_calls.clear()
        run()
        seen[name] = len(fused_calls)

    def everything():
        on_gpu = [torch.cuda.get_rng_state()] if device.type == "cuda" else []
        weights = list(model.parameters())
        return copy.deepcopy([weights, [p.grad for p in learning], torch.get_rng_state(), on_gpu])

    on_each_run(count_calls)
    before = everything()
    with torch.autocast(device.type, torch.bfloat16, enabled=setting == "autocast"):
        report = twin8.convert(model, recipe, autotune=example)
    assert_identical(everything(), before)
    assert not grads
    passes = 2 if setting in ("reentrant", "checkpointed") else 1
    assert seen == {"own_forward": 0, "own_step": 0, "fp8_forward": 1, "fp8_step": passes}
    assert set(dgrads) == {casts.CASTS[recipe][torch.bfloat16]}
    assert bool(fused_calls[0][1].before.qkv.adapters) == (setting == "lora")
    assert len(report.converted) == len(report.times) == 21


def test_the_whole_model_is_tried_with_its_layers_fused(measured, fused_calls, monkeypatch):
    def clock(forward, *_, **__):
        fused_calls.clear()
        forward()
        return 2e8 if [layer for layer, _ in fused_calls] == [*model.model.layers] else 100

    monkeypatch.setattr(autotune, "wall_time", clock)
    model = decoder()
    before = [(type(each), list(vars(each))) for each in model.modules()]
    report = twin8.convert(model, "delayed", autotune=TOKENS)
    assert report.skipped["model.layers.0.mlp.up_proj"].startswith("faster alone")
    assert [(type(each), list(vars(each))) for each in model.modules()] == before


@unemulated
@pytest.mark.parametrize("recipe", ["rowwise", "blockwise", "delayed"])
@pytest.mark.parametrize("static", [False, True])
def test_each_run_of_a_decoder_layer_attends_to_the_same_past(
    backend, recipe, static, on_each_run, monkeypatch
):
    model, tokens = decoder().to(backend.device).eval(), TOKENS.to(backend.device)
    transformers = pytest.importorskip("transformers")
    kind = transformers.StaticCache if static else transformers.DynamicCache
    cache = kind(config=model.config, **{"max_cache_len": 26} if static else {})
    with torch.no_grad():
        model(tokens, past_key_values=cache)
    before = [each.keys.clone() for each in cache.layers]

    lengths, attend, runs = set(), F.scaled_dot_product_attention, []

    def spy(q, k, *args, **kwargs):
        lengths.add(k.shape[-2])
        return attend(q, k, *args, **kwargs)

    monkeypatch.setattr(F, "scaled_dot_product_attention", spy)
    on_each_run(lambda name, run: runs.append(name) or run())
    twin8.convert(model, recipe, autotune={"input_ids": tokens[:, :2], "past_key_values": cache})
    assert runs == ["own_forward", "fp8_forward", "cast_once_forward"]
    assert (lengths, cache.get_seq_length()) == ({26}, 24)
    assert_identical([each.keys for each in cache.layers], before)


def test_a_trial_holds_one_layers_weights_and_input(on_each_run):
    model, inputs, counts = decoder(intermediate_size=56).eval(), [], set()
    for layer in model.model.layers:
        layer.register_forward_pre_hook(lambda _, args: inputs.append(weakref.ref(args[0])))

    def count(*_):
        gc.collect()
        weights = [each for each in gc.get_objects() if type(each) is nn.Parameter]
        downs = {each.data_ptr() for each in weights if each.shape == (32, 56)}
        counts.add((len(downs), sum(each() is not None for each in inputs)))

    on_each_run(count)
    twin8.convert(model, autotune=TOKENS)
    assert counts == {(3 + 1, 1)}


@pytest.mark.gpu
@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("recipe", ["rowwise", "blockwise"])
def test_a_decoder_layer_is_really_timed_on_a_gpu(recipe, training, fused_calls, tmp_path):
    sizes = {"hidden_size": 1024, "intermediate_size": 2816, "head_dim": 128}
    model = decoder(**sizes, num_attention_heads=8, num_key_value_heads=2)
    model.to("cuda", torch.bfloat16).train(training)
    report = twin8.convert(model, recipe, autotune=torch.randint(64, (1, 1024), device="cuda"))
    assert fused_calls
    assert (len(report.times), len(set(report.times.values()))) == (21, 1)
    assert (len(report.converted), len(report.fused)) in [(0, 0), (21, 6)]
    assert len([*tmp_path.glob("autotune-*.json")]) == 1
