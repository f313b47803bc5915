"""From its third call, a pass is played back from a tape. Nothing but time may show that."""

import copy
import weakref

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import twin8
from tests.nn.support import GPU, assert_identical, each_recipe, step
from tests.nn.test_layers import each_layer, random_layer
from twin8.nn import Linear, layer
from twin8.ops import playback, replay, tape
from twin8.ops.gemm import plan

pytestmark = pytest.mark.parametrize("backend", ["gfx942", GPU], indirect=True)


@pytest.fixture(autouse=True)
def played(monkeypatch):
    """Has an entry for each playback."""
    calls, play = [], playback.Playback.__call__
    monkeypatch.setattr(playback.Playback, "__call__", lambda *a: calls.append(1) or play(*a))
    replay._seen.clear()
    return calls


def unreplayed(model, x, grad=None):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(replay, "is_observed", lambda: True)
        return step(model, x, grad)


def assert_replays(model, inputs, played):
    twin = copy.deepcopy(model)
    for x in inputs:
        assert_identical(step(model, x), unreplayed(twin, x))
        assert_identical(model.state_dict(), twin.state_dict())
        twin8.update_scales([model, twin])
    assert len(played) == 2 * (len(inputs) - 2)


def batches(backend, *shape):
    return [(1 + i) * backend.randn(*shape, dtype=torch.float32, seed=i) for i in range(4)]


@each_recipe
@each_layer
@pytest.mark.parametrize("few_tokens", [0, 2048], ids=["recast", "kept"])
def test_playback_changes_no_bit(backend, played, monkeypatch, kind, recipe, few_tokens):
    monkeypatch.setattr(layer, "FEW_TOKENS", few_tokens)
    model = random_layer(kind, 32, 48, recipe, backend.device)
    assert_replays(model, batches(backend, 2, 16, 32), played)


@pytest.mark.parametrize("kind", ["linear", "gated"])
def test_products_that_pad_their_operands_are_played_back(backend, played, kind):
    model = random_layer(kind, 72, 40, "rowwise", backend.device)
    assert_replays(model, batches(backend, 33, 72), played)


@pytest.mark.parametrize("family", ["dequantize", "vendor"])
def test_products_by_pytorch_are_played_back(backend, played, monkeypatch, tuning_folder, family):
    monkeypatch.setattr(plan, "_families", lambda target: (family, "portable"))
    model = random_layer("gated", 32, 48, "tensorwise", backend.device)
    assert_replays(model, batches(backend, 32, 32), played)


def test_a_pass_that_copies_an_operand_is_not_played_back(backend, played):
    model = random_layer("layer", 32, 48, "rowwise", backend.device)
    model.norm_bias.data = torch.randn(64, device=backend.device)[::2]
    for x in batches(backend, 32, 32):
        model.norm_bias.data.add_(1)
        assert_identical(step(model, x), unreplayed(model, x))
    assert len(played) == 2  # backward


def test_a_tape_from_tied_weights_does_not_serve_others(backend, played):
    tied, apart = (random_layer("gated", 32, 48, "rowwise", backend.device) for _ in range(2))
    tied.up_proj.weight = tied.gate_proj.weight
    for model in (tied, apart, tied):
        for x in batches(backend, 32, 32):
            assert_identical(step(model, x), unreplayed(model, x))
    assert played


def test_other_layouts_get_tapes_of_their_own(backend, played):
    model = Linear(32, 32, device=backend.device)
    flat = backend.randn(1025, dtype=torch.float32)
    views = flat[:-1].view(32, 32), flat[1:].view(32, 32), flat[:-1].view(32, 32).T
    for x in views * 3:
        assert_identical(step(model, x, x), unreplayed(model, x, x))
    assert len(played) == 6


def test_a_dispatch_mode_still_sees_every_op(backend, played):
    class Listing(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            names.append(op.name())
            return op(*args, **kwargs or {})

    model, names = Linear(32, 32, device=backend.device), []
    assert_replays(model, batches(backend, 32, 32), played)
    with Listing():
        step(model, backend.randn(32, 32, dtype=torch.float32))
    assert names.count("twin8::linear") == 3


def test_playback_frees_temporaries_as_it_goes(backend, played, monkeypatch):
    alive, peaks = [], []

    def counted(shape, strides, dtype):
        made = torch.empty(shape, dtype=dtype, device=backend.device)
        alive.append((weakref.ref(made), made.nbytes))
        peaks[-1] = max(peaks[-1], sum(size for ref, size in alive if ref() is not None))
        return made

    model = random_layer("gated", 128, 256, "tensorwise", backend.device)
    step(model, batches(backend, 128, 128)[0])
    monkeypatch.setattr(playback, "_MOST_IDLE_BYTES", 1024)
    for module in (tape, playback):
        monkeypatch.setattr(module, "allocator", lambda beside: counted)
    for x in batches(backend, 128, 128)[:2]:
        peaks.append(0)
        got = [each.clone() for each in step(model, x)]
        assert_identical(got, unreplayed(model, x))
    assert played
    assert 0 < peaks[1] <= peaks[0] + 2048
