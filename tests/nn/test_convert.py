import copy
import pickle

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import twin8
from tests.nn.support import Mlp, assert_identical, assert_near, each_recipe, plain_model, step
from tests.support import SAMPLES
from twin8.nn import GatedMLP, Linear
from twin8.nn.fusing import Fused

NAMES = ["0", "2.gate_proj", "2.up_proj", "2.down_proj", "3"]


@pytest.fixture
def fused_calls(monkeypatch):
    calls, fused = [], GatedMLP._fused
    monkeypatch.setattr(GatedMLP, "_fused", lambda *a: calls.append(a) or fused(*a))
    return calls


@each_recipe
@pytest.mark.parametrize("training", [True, False])
def test_everything_about_a_model_survives(recipe, training):
    model, calls = plain_model().train(training), []
    model[3].bias.requires_grad_(False)
    model[0].register_forward_hook(lambda *_: calls.append("forward"))
    model[0].weight.register_hook(lambda _: calls.append("gradient"))
    modules, parameters = dict(model.named_modules()), dict(model.named_parameters())
    optimizer, before = torch.optim.SGD(model.parameters(), 0.1), copy.deepcopy(model.state_dict())

    report = twin8.convert(model, recipe)
    assert (report.converted, report.skipped, report.fused) == (NAMES, {}, ["2"])
    assert all(type(model.get_submodule(name)) is Linear for name in NAMES)
    assert all(model.get_submodule(name) is module for name, module in modules.items())
    assert [(n, id(p)) for n, p in model.named_parameters()] == [
        (n, id(p)) for n, p in parameters.items()
    ]
    assert {module.training for module in model.modules()} == {training}
    assert isinstance(model[2], GatedMLP)
    assert isinstance(model[2], Mlp)
    step(model, torch.randn(4, 32))
    optimizer.step()
    assert calls == ["forward", "gradient"]
    assert [n for n, p in parameters.items() if torch.equal(p, before[n])] == ["3.bias"]


def test_a_bare_layer_and_a_layer_used_twice():
    layer = nn.Linear(8, 8)
    assert twin8.convert(nn.Sequential(layer, layer)).converted == ["0"]
    assert "(the model)  converted" in str(twin8.convert(nn.Linear(8, 8)))
    assert twin8.convert(Mlp()).fused == [""]


class Doubled(nn.Linear):
    def forward(self, x):
        return 2 * super().forward(x)


class Assorted(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.attention = nn.Embedding(8, 8), nn.MultiheadAttention(8, 2)
        for name in ("body", "out", "lm_head", "tied", "lora_A", "patched"):
            self.add_module(name, nn.Linear(8, 8))
        self.doubled, self.wide, self.done = Doubled(8, 8), nn.Linear(8, 8).double(), Linear(8, 8)
        self.tied.weight = self.embedding.weight
        self.patched.forward = torch.neg

    def get_output_embeddings(self):
        return self.out


def test_the_report_gives_each_layers_fate():
    model = nn.ModuleDict({"m": Assorted()})
    report = twin8.convert(model)
    reasons = {
        "m.attention.out_proj": "never calls it",
        "m.out": "output head",
        "m.lm_head": "output head",
        "m.tied": "tied to m.embedding.weight",
        "m.lora_A": "adapter",
        "m.patched": "forward has been replaced",
        "m.doubled": "Doubled is a subclass",
        "m.wide": "float64",
        "m.done": "already",
    }
    assert (report.converted, list(report.skipped)) == (["m.body"], list(reasons))
    lines = {line.split()[0]: line for line in str(report).splitlines()}
    assert "1 of 10" in lines["twin8"]
    assert all(why in report.skipped[name] in lines[name] for name, why in reasons.items())
    assert model.m.tied.weight is model.m.embedding.weight
    assert type(model.m.out) is nn.Linear


@pytest.mark.parametrize(
    ("options", "left"),
    [
        ({"skip": "*.down_proj"}, ["2.down_proj"]),
        ({"skip": ["2", "0"]}, NAMES[:4]),
        ({"skip": lambda name, layer: layer.out_features == 15}, ["3"]),
        ({"min_features": 32}, ["3"]),
    ],
)
def test_skipping(options, left):
    model = plain_model()
    report = twin8.convert(model, **options)
    assert list(report.skipped) == left
    assert [name for name in NAMES if type(model.get_submodule(name)) is nn.Linear] == left
    assert report.fused == ([] if "2.down_proj" in left else ["2"])


def test_a_pattern_that_matches_nothing_is_pointed_out():
    with pytest.warns(UserWarning, match=r'matches no module.*"\*.down_proj"') as warned:
        twin8.convert(plain_model(), skip=["down_proj"])
    assert warned[0].filename == __file__


@pytest.mark.parametrize(
    ("options", "error", "words"),
    [
        ({"recipe": "fp4"}, ValueError, "recipe must be"),
        ({"skip": 3}, TypeError, "skip must be"),
        ({"skip": [nn.Linear]}, TypeError, "skip must be"),
        ({"skip": "*"}, ValueError, "no layer to convert: 5 skipped"),
        ({"min_features": 1000}, ValueError, "no layer to convert.*min_features=1000"),
        ({"min_features": 1.5}, TypeError, "min_features must be"),
        ({"fuse": "no"}, TypeError, "fuse must be True or False"),
        ({"autotune": ()}, ValueError, "it is empty"),
        ({"autotune": True}, TypeError, "autotune must be example inputs"),
        ({"autotune": (torch.ones(3),)}, RuntimeError, "shapes"),
    ],
)
def test_an_error_leaves_the_model_as_it_was(options, error, words):
    model = plain_model()
    with pytest.raises(error, match=words):
        twin8.convert(model, **options)
    assert [type(m) for m in model.modules()] == [type(m) for m in plain_model().modules()]
    assert not any(m._forward_hooks or m._forward_pre_hooks for m in model.modules())


def test_what_is_no_model_or_has_no_layer():
    with pytest.raises(ValueError, match=r"no nn\.Linear"):
        twin8.convert(nn.ReLU())
    with pytest.raises(TypeError, match="model must be"):
        twin8.convert(nn.Linear(4, 4).state_dict())


class Variant(Mlp):
    def __init__(self, formula):
        super().__init__()
        self.formula = formula

    def forward(self, x):
        return self.down_proj(self.formula(self, self.gate_proj(x), self.up_proj(x)))


def gated(_, gate, up):
    return F.silu(gate) * up


def doubled_in_training(mlp, gate, up):
    return gated(mlp, gate, 2 * up if mlp.training else up)


def keeping(mlp, gate, up):
    mlp.last_gate = gate
    return gated(mlp, gate, up)


@pytest.mark.parametrize(
    ("mlp", "fuses"),
    [
        (Mlp(act=nn.GELU("tanh")), True),
        (Mlp(act=nn.ReLU()), True),
        (Variant(lambda _, gate, up: up * F.silu(gate)), True),
        (Variant(lambda _, gate, up: F.silu(up) * gate), True),
        (Variant(doubled_in_training).eval(), True),
        (Variant(doubled_in_training), False),
        (Mlp(act=nn.GELU()), False),
        (Mlp(act=nn.Tanh()), False),
        (Mlp(bias=True), False),
        (Variant(lambda _, gate, up: F.silu(gate) + up), False),
        (Variant(lambda _, gate, up: F.silu(3 * gate) * up), False),
        (Variant(lambda _, gate, up: F.silu(gate) * up * torch.tensor(2.0)), False),
        (Variant(lambda _, gate, up: F.silu(gate) * up if len(gate) > 1 else up), False),
        (Variant(lambda _, gate, up: torch.no_grad()(F.silu)(gate) * up), False),
        (Variant(torch.autocast("cpu", enabled=False)(gated)), False),
        (Variant(keeping), False),
    ],
)
def test_only_what_computes_a_gated_mlp_is_fused(mlp, fuses, fused_calls):
    x, converted = torch.randn(64, 32), copy.deepcopy(mlp)
    report = twin8.convert(converted)
    assert_near(step(converted, x, x)[:2], step(mlp, x, x)[:2], 0.25)
    assert len(report.fused) == len(fused_calls) == fuses
    assert ("not fused" in str(report)) != fuses
    assert fuses or vars(converted).keys() == vars(mlp).keys()


def test_a_fused_mlp_follows_a_later_change_to_its_attributes(fused_calls):
    mlp = Variant(lambda m, gate, up: gated(m, gate, up if m.factor is None else m.factor * up))
    mlp.factor, x = None, torch.randn(8, 32)
    twin8.convert(mlp)
    before = mlp(x) - mlp.down_proj.bias
    mlp.factor = 4
    assert_near([mlp(x) - mlp.down_proj.bias], [4 * before], 1e-5)
    assert len(fused_calls) == 1


def test_a_fused_mlp_follows_its_mode(fused_calls):
    mlp, x = Variant(doubled_in_training).eval(), torch.randn(8, 32)
    twin8.convert(mlp)
    for training in (False, True, False):
        plain = Variant(doubled_in_training).train(training)
        plain.load_state_dict(mlp.state_dict())
        assert_near(step(mlp.train(training), x, x), step(plain, x, x), 0.2)
    assert len(fused_calls) == 2


def test_a_fused_mlps_class_builds_a_plain_one():
    mlp = Mlp()
    twin8.convert(mlp)
    assert type(type(mlp)(8, 16)) is Mlp


def test_a_model_converted_in_inference_mode_trains():
    model, expected = plain_model(), plain_model()
    twin8.convert(expected, "delayed")
    with torch.inference_mode():
        twin8.convert(model, "delayed")
    assert_identical(step(model, torch.ones(4, 32)), step(expected, torch.ones(4, 32)))


def ignore(*_):
    pass


@pytest.mark.parametrize(
    "intercept",
    [
        lambda mlp: mlp.up_proj.register_forward_hook(ignore),
        lambda mlp: mlp.gate_proj.register_forward_pre_hook(ignore),
        lambda mlp: mlp.down_proj.register_full_backward_hook(ignore),
        lambda mlp: mlp.act_fn.register_forward_hook(ignore),
        lambda mlp: nn.modules.module.register_module_forward_hook(ignore),
    ],
)
def test_a_hook_suspends_the_fused_path(intercept, fused_calls):
    x, mlp = torch.randn(8, 32), Mlp()
    unfused = copy.deepcopy(mlp)
    twin8.convert(mlp)
    assert twin8.convert(unfused, fuse=False).fused == []
    with intercept(mlp):
        assert_identical(step(mlp, x), step(unfused, x))
    assert not fused_calls
    mlp(x)
    assert len(fused_calls) == 1


@pytest.mark.parametrize("child", ["up_proj", "act_fn"])
def test_a_replaced_child_ends_the_fused_path(child, fused_calls):
    x, mlp = torch.randn(8, 32), Mlp()
    twin8.convert(mlp)
    setattr(mlp, child, nn.Sequential(getattr(mlp, child), nn.Dropout(1)))
    assert torch.equal(mlp(x), mlp.down_proj.bias.expand(8, 32))
    assert not fused_calls


def test_the_fused_path_keeps_every_delayed_state_ready_for_the_other():
    x, mlp = torch.randn(64, 32), GatedMLP(32, 48, recipe="delayed")
    fused = step(mlp, x, x)
    twin8.update_scales(mlp)
    assert_identical(
        mlp.up_proj.input_scaling.state_dict(), mlp.gate_proj.input_scaling.state_dict()
    )
    assert_identical(mlp.up_proj.grad_scaling.state_dict(), mlp.gate_proj.grad_scaling.state_dict())
    mlp.up_proj.register_forward_hook(ignore)
    assert_near(step(mlp, x, x), fused, 0.01)


def test_a_pickled_report_prints():
    old = pickle.loads((SAMPLES / "report-v1.pkl").read_bytes())
    assert str(old).splitlines() == [
        "twin8 converted 1 of 2 linear layers to rowwise FP8",
        "  0  converted",
        "  1  skipped: matches skip='1'",
    ]
    new = twin8.convert(plain_model())
    assert str(pickle.loads(pickle.dumps(new))) == str(new)


def test_fusing_hides_no_child_behind_a_public_name():
    assert {name for name in dir(Fused) if not name.startswith("_")} <= {*dir(torch.nn.Module)}
