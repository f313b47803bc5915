"""Whatever a user changes in a fused MLP takes effect, as it does in the plain one."""

import copy
import functools
import pickle
import sys
import types
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import twin8
from tests.nn.support import Mlp, distance
from tests.support import SAMPLES
from twin8.nn import FrozenLinear, GatedMLP, Linear

DOUBLES = False


class Act(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner, self.negates = nn.Sequential(nn.GELU("tanh")), False
        self.function = functools.partial(chosen, negates=False)

    def forward(self, x):
        return self.function(self.signed(self.inner(x)))

    def signed(self, x):
        return -x if self.negates else x


def chosen(x, negates):
    return -x if negates else x


class Configured(Mlp):
    def __init__(self):
        super().__init__(act=Act())
        self.config = types.SimpleNamespace(text=types.SimpleNamespace(factor=1.0))

    def forward(self, x):
        gated = self.act_fn(self.gate_proj(x)) * self.up_proj(x)
        if self.config.text.factor != 1:
            gated = gated * self.config.text.factor
        if DOUBLES or getattr(self, "doubles", False):
            gated = 2 * gated
        return self.down_proj(gated)


def negated(function):
    return lambda *args, **kwargs: -function(*args, **kwargs)


def negate(patch, owner, name):
    patch.setattr(owner, name, negated(getattr(owner, name)))


def negate_each_kind_of_layer(_, patch):
    for kind in (nn.Linear, Linear, FrozenLinear):
        negate(patch, kind, "forward")


CHANGES = {
    "its class": lambda _, patch: negate(patch, Configured, "forward"),
    "the activation's class": lambda _, patch: negate(patch, Act, "forward"),
    "the activation's call": lambda _, patch: negate(patch, Act, "__call__"),
    "a nested class": lambda _, patch: negate(patch, nn.GELU, "forward"),
    "the layers' class": negate_each_kind_of_layer,
    "a class's method": lambda _, patch: negate(patch, Act, "signed"),
    "a module's method": lambda mlp, patch: negate(patch, mlp.act_fn, "signed"),
    "a function of torch": lambda _, patch: negate(patch, F, "gelu"),
    "a global": lambda _, patch: patch.setattr(sys.modules[__name__], "DOUBLES", True),
    "an attribute": lambda mlp, _: setattr(mlp.act_fn, "negates", True),
    "a new attribute": lambda mlp, _: setattr(mlp, "doubles", True),
    "a partial": lambda mlp, _: mlp.act_fn.function.keywords.update(negates=True),
    "a config": lambda mlp, _: setattr(mlp.config.text, "factor", 3.0),
    "a nested hook": lambda mlp, _: mlp.act_fn.inner[0].register_forward_hook(lambda *a: -a[2]),
    "a nested module": lambda mlp, _: mlp.act_fn.inner.__setitem__(0, nn.Tanh()),
    "one more module": lambda mlp, _: mlp.act_fn.inner.append(nn.Softmax(-1)),
}


@pytest.fixture
def fused_calls(monkeypatch):
    calls, fused = [], GatedMLP._fused
    monkeypatch.setattr(GatedMLP, "_fused", lambda *a: calls.append(a) or fused(*a))
    return calls


def plain_and_fused(make=twin8.convert):
    plain = Configured()
    plain.down_proj.bias.data.zero_()
    fused = copy.deepcopy(plain)
    assert make(fused).fused == [""]
    return plain, fused


@pytest.mark.parametrize("make", [twin8.convert, twin8.freeze])
@pytest.mark.parametrize("warm_calls", [0, 3])
@pytest.mark.parametrize("change", CHANGES)
def test_a_later_change_takes_effect(change, warm_calls, make, fused_calls):
    (plain, fused), x = plain_and_fused(make), torch.randn(8, 32)
    before = plain(x)
    for _ in range(warm_calls):
        assert distance(fused(x), before) < 0.1
    assert len(fused_calls) == warm_calls
    results = []
    for mlp in (fused, plain):
        with pytest.MonkeyPatch.context() as patch:
            CHANGES[change](mlp, patch)
            results.append(mlp(x))
    assert distance(*results) < 0.1 < distance(results[1], before)


def test_the_fused_path_returns_when_a_patch_is_undone(fused_calls):
    _, fused = plain_and_fused()
    with pytest.MonkeyPatch.context() as patch:
        negate(patch, Act, "forward")
        fused(torch.ones(32))
    assert not fused_calls
    fused(torch.ones(32))
    assert len(fused_calls) == 1


@pytest.mark.parametrize("make", [twin8.convert, twin8.freeze])
def test_a_dropped_mlp_is_freed_at_once(make):
    reference = weakref.ref(plain_and_fused(make)[1])
    assert reference() is None


def test_a_forward_with_a_side_effect_is_not_fused():
    seen, count = [], 0

    class Keeping(Mlp):
        def forward(self, x):
            seen.append(x)
            return self.down_proj(F.silu(self.gate_proj(x)) * self.up_proj(x))

    class Counting(Mlp):
        def forward(self, x):
            nonlocal count
            count += 1
            return self.down_proj(F.silu(self.gate_proj(x)) * self.up_proj(x))

    twin8.convert(model := nn.Sequential(Keeping(), Counting()))
    for _ in range(3):
        model(torch.ones(32))
    assert (len(seen), count) == (3, 3)


@pytest.mark.parametrize("copied", [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))])
def test_a_copy_is_fused_and_follows_its_own_changes(copied, fused_calls, monkeypatch):
    (plain, fused), x = plain_and_fused(), torch.randn(8, 32)
    twin = copied(fused)
    assert torch.equal(twin(x), fused(x))
    assert len(fused_calls) == 2
    twin.config.text.factor = 3.0
    assert distance(twin(x), 3 * plain(x)) < 0.1
    assert distance(fused(x), plain(x)) < 0.1
    negate(monkeypatch, Act, "forward")
    assert distance(copied(fused)(x), plain(x)) < 0.1


def test_an_mlp_pickled_by_the_first_release(fused_calls, monkeypatch):
    fused, plain = torch.load(SAMPLES / "fused-mlp-v1.pt", weights_only=False), Mlp(16, 16)
    plain.load_state_dict(fused.state_dict())
    x = 4 * torch.randn(8, 16)
    assert distance(fused(x), plain(x)) < 0.1
    assert len(fused_calls) == 1
    negate(monkeypatch, nn.SiLU, "forward")
    assert distance(fused(x), plain(x)) < 0.1


@pytest.mark.heavy
@torch.no_grad()
def test_a_compiled_mlp_is_one_graph_and_follows_changes(monkeypatch):
    torch.compiler.reset()
    (plain, fused), x = plain_and_fused(), torch.randn(8, 32)
    compiled = torch.compile(fused, fullgraph=True, backend="eager")
    assert torch.equal(compiled(x), fused(x))
    plain.config.text.factor = fused.config.text.factor = 3.0
    assert distance(compiled(x), plain(x)) < 0.1
    plain.config.text.factor = fused.config.text.factor = 1.0
    monkeypatch.setattr(Act, "forward", lambda _, x: x.tanh())
    assert distance(compiled(x), plain(x)) < 0.1
