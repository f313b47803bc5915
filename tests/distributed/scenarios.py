"""What each of two ranks does. `python -m tests.distributed.scenarios DEVICE FOLDER 2` starts both.

Each prints the name of every scenario that it passes, and stops at the first that fails.
"""

import contextlib
import copy
import itertools
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.fsdp._fully_shard import _fsdp_param_group
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

import twin8
from tests.distributed.launch import Scenarios
from tests.nn.support import RECIPES, assert_identical, assert_near, plain_model, states_of
from twin8.nn.autotune.trial import Costs, Trial

scenario = Scenarios()

# By `fuse`. Gathered, gate and up keep their own scales, which a fused MLP otherwise shares.
GATHERED_AGAINST_PLAIN = {False: 1e-3, True: 0.15}


def converted(device, recipe, seed=0, **options):
    model = plain_model(seed).to(device)
    twin8.convert(model, recipe, **options)
    return model


def sharded(model, device, **options):
    """Its last layer has 15 rows, which two ranks cannot share evenly."""
    mesh = init_device_mesh(device, (2,))
    for module in (model[0], model[2], model):
        fully_shard(module, mesh=mesh, **options)
    return model


def batch(device, step, rank):
    seeded = torch.Generator().manual_seed(2 * step + rank)
    return ((1 + rank) * torch.randn(16, 32, generator=seeded)).to(device)


def train(model, device, steps, ranks=None, optimizer=None):
    """Given both `ranks`, one process accumulates their batches."""
    optimizer = optimizer or torch.optim.SGD(model.parameters(), 0.05 if ranks else 0.1)
    for step in steps:
        for rank in ranks or [dist.get_rank()]:
            model(batch(device, step, rank)).float().sin().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
        twin8.update_scales(model, None if ranks else dist.group.WORLD)
    return model


def weights(model):
    return [getattr(p.detach(), "full_tensor", p.detach)() for p in model.parameters()]


def assert_matches_one_rank(model, device, recipe, most=1e-3, **options):
    start, alone = weights(plain_model().to(device)), converted(device, recipe, **options)
    train(model, device, range(3))
    train(alone, device, range(3), ranks=(0, 1))
    moves = ([a - b for a, b in zip(weights(m), start, strict=True)] for m in (model, alone))
    assert_near(*moves, most)
    assert_near(*([state.history for state in states_of(m)] for m in (model, alone)), 1e-5)


@scenario
def ddp_matches_one_rank(device, folder):
    for recipe in RECIPES:
        assert_matches_one_rank(DistributedDataParallel(converted(device, recipe)), device, recipe)


@scenario
def ddp_keeps_an_amax_that_one_rank_saw(device, folder):
    model = DistributedDataParallel(converted(device, "delayed"))
    for size in (8.0 if dist.get_rank() == 1 else 1.0, 1.0):
        model(torch.full((4, 32), size, device=device)).sum().backward()
    twin8.update_scales(model, dist.group.WORLD)
    assert model.module[0].input_scaling.history[0] == 8


@scenario
def a_layer_that_one_rank_or_none_ran(device, folder):
    layers = [twin8.nn.Linear(8, 8, recipe="delayed", device=device) for _ in range(3)]
    rank = dist.get_rank()
    layers[rank](torch.full((2, 8), 448.0 * (2 + rank), device=device))
    twin8.update_scales(layers, dist.group.WORLD)
    assert [layer.input_scaling.scale.item() for layer in layers] == [2, 3, 1]


@scenario
def fsdp_matches_one_rank(device, folder):
    for recipe in RECIPES:
        assert_matches_one_rank(sharded(converted(device, recipe), device), device, recipe)
    for fuse, most in GATHERED_AGAINST_PLAIN.items():
        model = converted(device, "tensorwise", fp8_all_gather=True, fuse=fuse)
        assert_matches_one_rank(sharded(model, device), device, "tensorwise", most, fuse=fuse)


@contextlib.contextmanager
def bytes_gathered():
    sizes, gather = [], _fsdp_param_group.foreach_all_gather

    def counted(*arguments):
        result = gather(*arguments)
        sizes.append(result.all_gather_output.nbytes)
        return result

    with mock.patch.object(_fsdp_param_group, "foreach_all_gather", counted):
        yield sizes


@scenario
def fsdp_keeps_no_whole_weight_for_the_backward_pass(device, folder):
    def saved_codes(model):
        saved = []
        with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
            model(torch.ones(7, model[0].in_features, device=device)).sum().backward()
        return {t.shape[-1] for t in saved if t.itemsize == 1}

    tokens = 128  # the 7, padded as the K of wgrad
    assert saved_codes(converted(device, "rowwise")) > {tokens}
    assert saved_codes(sharded(converted(device, "rowwise"), device)) == {tokens}


@scenario
def gathering_fp8_sends_half_and_changes_no_bit(device, folder):
    results, sent = [], []
    for fp8_all_gather in (False, True):
        model = converted(device, "tensorwise", fp8_all_gather=fp8_all_gather, fuse=False)
        model[0].weight.data[-1, -1] = 9  # on the last rank's shard
        sharded(model, device, mp_policy=MixedPrecisionPolicy(torch.bfloat16, torch.float32))
        optimizer = torch.optim.AdamW(model.parameters(), 0.01, fused=True)
        with bytes_gathered() as sizes:
            results.append(weights(train(model, device, range(3), optimizer=optimizer)))
        sent.append(sum(sizes))
    assert_identical(*results)
    assert 0.5 < sent[1] / sent[0] < 0.52


@scenario
def gathering_fp8_from_the_meta_device_with_recomputation(device, folder):
    source = sharded(converted(device, "tensorwise"), device)
    for assign, (fuse, most) in itertools.product((False, True), GATHERED_AGAINST_PLAIN.items()):
        with torch.device("meta"):
            model = sharded(converted("meta", "tensorwise", fp8_all_gather=True, fuse=fuse), device)
        model = model if assign else model.to_empty(device=device)
        model.load_state_dict(copy.deepcopy(source.state_dict()), assign=assign)
        model[2].forward = lambda x, own=model[2].forward: checkpoint(own, x, use_reentrant=False)
        with bytes_gathered() as sizes:
            assert_matches_one_rank(model, device, "tensorwise", most, fuse=fuse)
        assert max(sizes) < 1.1 * sum(p.numel() for p in model[2].parameters())


@scenario
def checkpoints_are_plain_and_resume_exactly(device, folder):
    def start(seed, recipe):
        model = converted(device, recipe, seed, fp8_all_gather=recipe == "tensorwise")
        return sharded(model, device), torch.optim.AdamW(model.parameters(), 0.01)

    for recipe in ("delayed", "tensorwise"):
        (whole, optimizer), (resumed, fresh) = start(0, recipe), start(1, recipe)
        train(whole, device, range(2), optimizer=optimizer)
        saved, path = dict(enumerate(get_state_dict(whole, optimizer))), f"{folder}/{recipe}"
        assert {type(getattr(t, "_local_tensor", t)) for t in saved[0].values()} == {torch.Tensor}
        dcp.save({"model": saved[0], "optimizer": saved[1]}, checkpoint_id=path)
        plain = plain_model(2).to(device)
        dcp.load({"model": plain.state_dict()}, checkpoint_id=path)
        assert_identical(weights(plain), weights(whole))

        model_state, optimizer_state = get_state_dict(resumed, fresh)
        dcp.load({"model": model_state, "optimizer": optimizer_state}, checkpoint_id=path)
        set_state_dict(
            resumed, fresh, model_state_dict=model_state, optim_state_dict=optimizer_state
        )
        for model, its_optimizer in ((whole, optimizer), (resumed, fresh)):
            train(model, device, range(2, 4), optimizer=its_optimizer)
        assert_identical(weights(resumed), weights(whole))


@scenario
def autotuning_agrees_where_the_times_do_not(device, folder):
    def measure(trial):
        loses = trial.layers[0].outputs == 15 and dist.get_rank() == 1
        return Costs(3e7, 4e7 if loses else 1e7, 100, 100, 0)

    example = batch(device, 0, 0)[: 5 + dist.get_rank()]
    with mock.patch.object(Trial, "measure", measure):
        report = twin8.convert(plain_model().to(device), autotune=example)
    assert (report.skipped, report.times["3"].fp8) == ({"3": "not faster in FP8"}, 4e7)


@scenario
def converting_after_sharding(device, folder):
    model = plain_model().to(device)
    fully_shard(model, mesh=init_device_mesh(device, (2,)))
    with pytest.raises(ValueError, match="must come before fully_shard"):
        twin8.convert(model, "tensorwise", fp8_all_gather=True)
    with pytest.raises(ValueError, match="autotune must come before"):
        twin8.convert(model, autotune=batch(device, 0, 0))
    assert len(twin8.convert(model).converted) == 5
    assert_matches_one_rank(model, device, "rowwise")


if __name__ == "__main__":
    scenario.run_on_every_rank()
