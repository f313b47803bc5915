"""Fused decoder layers on two ranks: `python -m tests.distributed.fused_scenarios cpu FOLDER 2`."""

import copy

import torch
import torch.distributed as dist
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.nn.parallel import DistributedDataParallel

import twin8
from tests.distributed.launch import Scenarios
from tests.distributed.scenarios import weights
from tests.nn.decoder import RECIPES, Layer, converted, disturbed, inputs, noise, ran_fused
from tests.nn.support import assert_identical, assert_near, states_of

scenario = Scenarios()


class Stack(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = torch.nn.ModuleList([Layer(), Layer()])

    def forward(self, x, angles):
        for layer in self.layers:
            x = layer(x, angles)
        return x


def plain_stack(device):
    torch.manual_seed(0)
    return disturbed(Stack()).to(device)


def watched(model):
    """Notes how each call of a layer ran, before FSDP's hooks can wrap its output."""
    ran = []
    for layer in (each for each in model.modules() if isinstance(each, Layer)):
        layer.register_forward_hook(lambda _, __, y: ran.append(ran_fused(y)), prepend=True)
    return ran


def sharded(model, device, inner=(), **options):
    mesh = init_device_mesh(device, (2,))
    for module in (*inner, *model.layers, model):
        fully_shard(module, mesh=mesh, **options)
    return model


def moves(model, device, ranks=None, fused=True):
    """Of the weights, in two steps. Given both `ranks`, one process accumulates their batches."""
    start, ran = copy.deepcopy(weights(model)), watched(model)
    optimizer = torch.optim.SGD(model.parameters(), 0.01 if ranks else 0.02)
    for step in range(2):
        for rank in ranks or [dist.get_rank()]:
            x = (1 + rank) * noise(2, 5, 32, seed=2 * step + rank)
            model(x.to(device), inputs(device=device)[1]).float().sin().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
        twin8.update_scales(model, None if ranks else dist.group.WORLD)
    assert set(ran) == {fused}, ran
    return [after - before for after, before in zip(weights(model), start, strict=True)]


def assert_matches_one_rank(model, device, recipe):
    alone = converted(plain_stack(device), recipe)
    assert_near(moves(model, device), moves(alone, device, (0, 1)), 1e-2)
    assert_near(*([state.history for state in states_of(m)] for m in (model, alone)), 1e-4)


@scenario
def ddp_matches_one_rank(device, folder):
    for recipe in RECIPES:
        model = DistributedDataParallel(converted(plain_stack(device), recipe))
        assert_matches_one_rank(model, device, recipe)


@scenario
def fsdp_matches_one_rank(device, folder):
    for recipe in RECIPES:
        model = sharded(converted(plain_stack(device), recipe), device)
        assert_matches_one_rank(model, device, recipe)


@scenario
def converting_after_sharding(device, folder):
    twin8.convert(model := sharded(plain_stack(device), device))
    assert_matches_one_rank(model, device, "rowwise")


@scenario
def recomputing_under_fsdp_changes_no_bit(device, folder):
    usual, model = (converted(plain_stack(device), "delayed") for _ in range(2))
    model.layers = torch.nn.ModuleList(map(checkpoint_wrapper, model.layers))
    assert_identical(*(moves(sharded(each, device), device) for each in (model, usual)))


@scenario
def gathering_fp8(device, folder):
    """Each gathered weight keeps its own scale, so the results differ by FP8's error."""
    for dtype in (None, torch.bfloat16):
        policy, results = MixedPrecisionPolicy(dtype, torch.float32), []
        for fp8_all_gather in (True, False):
            model = plain_stack(device)
            model.layers[0].self_attn.k_proj.weight.data *= 8  # a wrong scale would show
            model.layers[0].mlp.up_proj.weight.data /= 4
            twin8.convert(model, "tensorwise", fp8_all_gather=fp8_all_gather)
            results.append(moves(sharded(model, device, mp_policy=policy), device))
        assert_near(*results, 0.4)


@scenario
def a_part_that_is_sharded_alone_is_gathered(device, folder):
    model, alone = (converted(plain_stack(device)) for _ in range(2))
    for layer in alone.layers:
        layer.mlp.register_forward_hook(lambda *_: None)
    sharded(model, device, [layer.mlp for layer in model.layers])
    assert_near(moves(model, device, fused=False), moves(alone, device, (0, 1), False), 1e-2)


if __name__ == "__main__":
    scenario.run_on_every_rank()
