"""`freeze(..., calibration=...)` on plain modules."""

import copy
import itertools
import json
import random

import pytest
import torch
from torch import nn

import twin8
from tests.nn.calibration.support import assert_hessians, correlated, frozen_with_hessians
from tests.nn.support import Mlp, assert_identical, distance
from twin8.nn.calibration import batches as reading
from twin8.nn.calibration import replay, residence
from twin8.nn.calibration.tensors import moved, tensors_in


def mlp():
    layers = nn.Linear(64, 32), nn.ReLU(True), nn.BatchNorm1d(32), nn.Dropout(), Mlp(32, 64)
    return nn.Sequential(*layers, nn.Sequential(nn.Linear(32, 32), nn.Tanh(), nn.Linear(32, 7)))


def data(width=64):
    return [correlated(tokens, width, tokens) for tokens in (90, 1, 150)]


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(32, 32)

    def forward(self, x, other=0, notes=None, read=None):
        y = self.linear(x + other + (notes[read] if read else 0)).tanh()
        if notes is not None and not notes:
            notes["first"] = y * 2
        return y


class Wired(nn.Module):
    """Each wiring passes values between its blocks in a way of its own."""

    def __init__(self, wiring, count=5):
        super().__init__()
        self.wiring, self.last = wiring, nn.Linear(32, 8)
        self.blocks = nn.ModuleList(Block() for _ in range(count))

    def forward(self, x):
        return self.last(self.wiring(self.blocks, x))


def chain(blocks, x):
    for block in blocks:
        x = block(x.to(x.device))
    return x


def residual(blocks, x):
    for block in blocks:
        x = block(x).add_(x)
    return x


def running_sum(blocks, x):
    total = 0
    for block in blocks:
        total = total + (x := block(x))
    return total


def long_skip(blocks, x):
    early = blocks[0](x)
    return blocks[4](chain(blocks[1:4], early), other=early)


def through_a_dict(blocks, x):
    notes, x = {}, blocks[0](x)
    for block in blocks[1:4]:
        x = block(x, notes=notes)
    return blocks[4](x, notes=notes, read="first")


def backwards(blocks, x):
    return chain(blocks[::-1], x)


def around_the_blocks(blocks, x):
    return chain([block.linear for block in blocks], x)


def by_batch(blocks, x):
    return chain(blocks[2:] if len(x) == 90 else blocks, x)


@pytest.fixture(params=["in place", "moved"])
def placement(request, monkeypatch):
    """The CPU stands in for a GPU that the blocks visit."""
    spare = torch.device("cpu") if request.param == "moved" else None
    monkeypatch.setattr(residence, "spare_gpu", lambda: spare)


@pytest.mark.parametrize(
    "wiring",
    [chain, residual, running_sum, long_skip, through_a_dict, backwards, around_the_blocks],
)
def test_a_block_sees_the_quantized_outputs_of_those_before_it(wiring, placement):
    assert_hessians(Wired(wiring), data(32))


def test_a_plain_mlp_has_one_hessian_for_gate_and_up_and_beats_rounding(placement):
    model = mlp().eval()
    plain, rounded, x = copy.deepcopy(model), copy.deepcopy(model), correlated(200, 64, 7)
    report = twin8.freeze(model, "int4", calibration=data())
    twin8.freeze(rounded, "int4")
    assert distance(model(x), plain(x)) < 0.8 * distance(rounded(x), plain(x))
    assert "frozen, calibrated on 241 tokens\n" in repr(report)
    _, given = frozen_with_hessians(plain, data())
    assert [len(real) for real, _ in given] == [32, 2 * 64, 32, 32, 7]


def test_a_block_that_is_called_twice_counts_both_calls():
    model = Wired(lambda blocks, x: chain([*blocks, *blocks], x), count=2)
    report = twin8.freeze(model, "int4", calibration=data(32))
    assert repr(report).count("calibrated on 482 tokens") == 2


def test_blocks_that_only_later_batches_call_are_calibrated():
    report = repr(twin8.freeze(Wired(by_batch), "int4", calibration=data(32)))
    assert (report.count("on 151 tokens"), report.count("on 241 tokens")) == (2, 4)


def test_time_and_memory_do_not_grow_with_depth(monkeypatch, placement):
    runs, kept, held, forward = [], [], [], Block.forward
    run_through = replay.Replay.run_through

    def measured(self, *arguments):
        run_through(self, *arguments)
        leaves = [leaf for calls in self._calls for call in calls for leaf in call.output[0]]
        kept.append(sum(each.tensor.untyped_storage().nbytes() > 4 for each in leaves))
        held.append(len(self.residence._held))

    monkeypatch.setattr(replay.Replay, "run_through", measured)
    monkeypatch.setattr(Block, "forward", lambda *args: runs.append(1) or forward(*args))
    twin8.freeze(Wired(chain, 12), "int4", calibration=data(32), skip="blocks.[345]")
    assert (len(runs), max(kept), max(held)) == (12 * (1 + 2 * 3), 3, 2)


def test_a_container_that_a_block_may_write_to_is_not_copied():
    notes, meta = {}, torch.device("meta")
    result = moved({"notes": notes, "pair": (GOOD, [GOOD, 3])}, meta)
    assert result["notes"] is notes
    assert [each.device for each in tensors_in(result)] == [meta, meta]


def test_every_kind_of_iterable_and_batch_gives_the_same_weights():
    def reusing_a_buffer():
        buffer = torch.empty(40, 32)
        with torch.inference_mode():
            yield from (buffer.copy_(each) for each in x.split(40))

    x, plain, states = correlated(120, 32), Wired(chain, 1), []
    loader = torch.utils.data.DataLoader(torch.utils.data.TensorDataset(x), 40)
    by_name, tuples = ({"x": each} for each in x.split(40)), zip(x.split(40), strict=True)
    for batches in (x.clone().requires_grad_().split(40), loader, by_name, tuples):
        twin8.freeze(model := copy.deepcopy(plain), "int4", calibration=batches)
        states.append(model.state_dict())
    twin8.freeze(plain, "int4", calibration=reusing_a_buffer())
    assert_identical(states, [plain.state_dict()] * 4)


@pytest.mark.parametrize(("scheme", "size"), [("int4", 32), ("int8", None), ("int8", 64)])
def test_a_lone_layer_takes_a_scheme_and_a_group_size(scheme, size):
    plain, x = nn.Linear(128, 24, False), correlated(400, 128)
    twin8.freeze(rounded := copy.deepcopy(plain), scheme, group_size=size)
    with torch.inference_mode(), torch.autocast("cpu"):
        twin8.freeze(layer := copy.deepcopy(plain), scheme, group_size=size, calibration=[x])
    for each in (rounded, layer):
        weight = each.quantized_weight
        assert (weight.bits, weight.group_size) == (int(scheme[3]), size)
    assert distance(layer(x), plain(x)) < 0.7 * distance(rounded(x), plain(x))
    layer(x.requires_grad_()).sum().backward()
    assert x.grad.any()


def test_a_layer_that_the_group_size_does_not_divide_is_left():
    report = twin8.freeze(mlp(), "int4", group_size=64, calibration=data())
    assert report.converted == ["0", "4.down_proj"]
    assert report.skipped["5.0"] == "group_size=64 does not divide its width of 32"


def test_hooks_modes_buffers_and_random_states_survive(placement, capsys):
    model, calls = mlp(), []
    model[5].eval()
    model[4].up_proj.register_forward_hook(lambda *_: calls.append(random.random()))
    modes, norm = [each.training for each in model.modules()], copy.deepcopy(model[2].state_dict())
    bias, batches, states = model[0].bias, data(), (random.getstate(), torch.get_rng_state())
    twin8.freeze(model, "int4", calibration=batches)
    assert "calibrating" in capsys.readouterr().err
    assert random.getstate() == states[0]
    assert torch.equal(torch.get_rng_state(), states[1])
    assert [each.training for each in model.modules()] == modes
    assert not any("forward" in vars(each) for each in model.modules())
    assert model[0].bias is bias
    assert_identical(model[2].state_dict(), norm)
    calls.clear()
    model(batches[0])
    assert len(calls) == 1


def test_a_layer_that_saw_no_token_is_rounded_to_nearest():
    model = Wired(lambda blocks, x: blocks[1](x), count=2)
    twin8.freeze(rounded := copy.deepcopy(model), "int4")
    with pytest.warns(UserWarning, match=r"reached blocks\.0\.linear") as caught:
        report = repr(twin8.freeze(model, "int4", calibration=[correlated(5, 32)]))
    assert caught[0].filename == __file__
    assert "blocks.0.linear  frozen, rounded to nearest: it saw no calibration token" in report
    assert "calibrated on 5 tokens (fewer than its width of 32" in report
    assert_identical(model.blocks[0].state_dict(), rounded.blocks[0].state_dict())


def test_a_converted_or_partly_frozen_model_is_calibrated(placement):
    plain, x = mlp().eval(), correlated(200, 64, 7)
    twin8.freeze(rounded := copy.deepcopy(plain), "int4")
    twin8.convert(model := copy.deepcopy(plain), "delayed")
    first = twin8.freeze(model, "int4", calibration=data(), skip=["5.*"])
    second = twin8.freeze(model, "int4", calibration=data())
    assert [repr(each).count("on 241 tokens") for each in (first, second)] == [4, 2]
    assert distance(model(x), plain(x)) < 0.8 * distance(rounded(x), plain(x))


def interrupted():
    yield correlated(3, 64)
    raise OSError("the disk is gone")


GOOD = correlated(8, 64)
WRONG = {
    "empty": ({"calibration": iter([])}, ValueError, "calibration is empty"),
    "no tokens": ({"calibration": [GOOD[:0]]}, ValueError, "no token of the calibration"),
    "a number": ({"calibration": 128}, TypeError, "iterable of model inputs"),
    "one tensor": ({"calibration": GOOD}, TypeError, r"pass \[batch\]"),
    "one mapping": ({"calibration": {"input": GOOD}}, TypeError, r"pass \[batch\]"),
    "text": ({"calibration": ["Once upon a time"]}, TypeError, "tokenize"),
    "endless": ({"calibration": itertools.repeat(GOOD)}, ValueError, "more than 9 batches"),
    "interrupted": ({"calibration": interrupted()}, OSError, "the disk is gone"),
    "width": ({"calibration": [GOOD, GOOD[:, :3]]}, ValueError, "batch 1, and is unchanged"),
    "keyword": ({"calibration": [{"y": GOOD}]}, ValueError, "batch 0.*'y'"),
    "NaN": ({"calibration": [GOOD, GOOD * torch.nan]}, ValueError, "gives 0 inputs that are NaN"),
    "fp8": ({"calibration": [GOOD], "scheme": "fp8"}, ValueError, '"fp8" needs none'),
    "fp8 in groups": ({"group_size": 32, "scheme": "fp8"}, ValueError, "a scale for each row"),
    "group": ({"calibration": [GOOD], "group_size": 48}, ValueError, "32, 64, 128 or None"),
    "float group": ({"group_size": 32.0}, ValueError, "32, 64, 128 or None"),
}


def assert_refused(model, options, error, message):
    def facts():
        return [(type(each), each.training, [*vars(each)]) for each in model.modules()]

    state, parameters, before = copy.deepcopy(model.state_dict()), [*model.parameters()], facts()
    with pytest.raises(error, match=message):
        twin8.freeze(model, **{"scheme": "int4"} | options)
    assert facts() == before
    assert all(a is b for a, b in zip(model.parameters(), parameters, strict=True))
    assert_identical(model.state_dict(), state)


@pytest.mark.parametrize("case", WRONG)
def test_wrong_input_changes_nothing(case, monkeypatch):
    monkeypatch.setattr(reading, "MOST_BATCHES", 9)
    assert_refused(mlp(), *WRONG[case])


def test_an_overflow_in_the_last_layer_changes_nothing(placement):
    model = mlp()
    model[5][1].register_forward_hook(lambda _, args, y: y / 0)
    assert_refused(model, {"calibration": data()}, ValueError, r"gives 5\.2 inputs that are NaN")


def test_a_model_without_weights_is_refused():
    with pytest.raises(ValueError, match="needs real weights"):
        twin8.freeze(mlp().to("meta"), "int4", calibration=data())


def test_the_benchmark_says_that_it_scales(twin8_command, no_gpu, tmp_path):
    pytest.importorskip("transformers")
    status, out, _ = twin8_command("bench", "calibration", "--json", tmp_path / "out.json")
    [row] = json.loads((tmp_path / "out.json").read_text())["results"]
    assert status == 0
    assert "scaled, not measured" in out
    assert row["scaled_seconds"] == pytest.approx([16 * row["seconds"], 32 * row["seconds"]])
