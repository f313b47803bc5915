"""FSDP2: `python -m tests.distributed.parallel.fsdp cpu FOLDER 2`, or 4.

Where one process's result is the reference, only the first rank computes it.
"""

import copy
import functools
import itertools
import warnings

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import (
    get_state_dict,
    set_state_dict,
)
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import Shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from transformers.pytorch_utils import Conv1D

import twin8
from tests.distributed.launch import Scenarios
from tests.distributed.parallel.support import (
    Traffic,
    causal_lm,
    gradient_gap,
    gradients,
    loss_gap,
    mesh_of,
    tell,
    tokens,
    train,
    whole,
)
from tests.distributed.parallel.tensor import parallelized, watched
from tests.nn.support import assert_identical, distance, plain_model, rounded, states_of
from twin8.common.torch_compat import local_part
from twin8.distributed import shard_batch
from twin8.distributed.fsdp import GatheredWeight

scenario = Scenarios()

IN_BF16 = MixedPrecisionPolicy(torch.bfloat16, torch.float32)
FP8_ERROR = 0.2  # of a gradient that has passed through a decoder layer


def layers_of(model):
    return [each for each in model.modules() if type(each).__name__.endswith("DecoderLayer")]


def sharded(model, mesh, **options):
    for module in (*layers_of(model), model):
        fully_shard(module, mesh=mesh, **options)
    return model


def loss_of(model, ids, ring=None):
    """On a GPU, the ring's attention takes 16 bits."""
    batch = {"input_ids": ids, "labels": ids}
    with torch.autocast("cuda", torch.bfloat16, enabled=ids.is_cuda):
        return model(**batch if ring is None else shard_batch(batch, ring)).loss


def train_alone(model, device, steps=20):
    return train(model, lambda step: loss_of(model, tokens(step, device)), steps)


def train_on_shares(model, device, rank, ranks, steps=20, ring=None):
    """Each of `ranks` takes its own rows of a batch. The losses are the means over all ranks."""
    losses, first = train(
        model,
        lambda step: loss_of(model, tokens(step, device).chunk(ranks)[rank], ring),
        steps,
        dist.group.WORLD,
    )
    dist.all_reduce(total := torch.tensor(losses, device=device))
    return (total / dist.get_world_size()).tolist(), first


def assert_trains(device, inner, shape, recipe, fp8_all_gather, steps):
    """`inner` is what the mesh's second axis does. Nothing divides the width of 101."""
    sizes = {"intermediate_size": 101} | ({"head_dim": 64} if inner == "context" else {})
    model, mesh = causal_lm(device, **sizes), mesh_of(device, *shape)
    ring = mesh.get_group("inner") if inner == "context" else None
    convert = functools.partial(twin8.convert, model, recipe, fp8_all_gather=fp8_all_gather)
    if inner == "tensor":
        parallelized(model, mesh["inner"])
    convert(context_parallel=ring)
    if inner == "sequence":
        parallelized(model, mesh["inner"], "local")
    unfused, is_split = watched(model), inner in ("tensor", "sequence")
    sharded(model, mesh["outer"] if is_split else mesh, reshard_after_forward=inner != "context")
    share = (
        (dist.get_rank(), mesh.size()) if inner == "data" else (mesh.get_local_rank(0), shape[0])
    )
    losses, first = train_on_shares(model, device, *share, steps, ring)
    assert set(unfused) == {False}
    (layer,) = layers_of(model)
    layer.unshard()
    assert isinstance(local_part(layer.mlp.up_proj.weight), GatheredWeight) == fp8_all_gather
    if dist.get_rank() == 0:
        plain, alone = (causal_lm(device, **sizes) for _ in range(2))
        twin8.convert(alone, recipe)
        loss_of(plain, tokens(0, device)).backward()
        expected, its_first = train_alone(alone, device, steps)
        gap = loss_gap(losses, expected) if steps > 10 else abs(losses[-1] / expected[-1] - 1)
        errors = [gradient_gap(each, gradients(plain)) for each in (first, its_first)]
        case = f"{inner} {shape} {recipe} {fp8_all_gather=} {steps=}"
        tell(f"{case}; loss, gradients, one rank's:", gap, *errors)
        assert gap < 0.01
        assert errors[0] < FP8_ERROR


def moved(traffic):
    """An all-reduce moves its bytes twice."""
    return traffic.bytes("allgather") + 2 * traffic.bytes("allreduce")


@scenario
def a_gathered_weight_has_the_codes_of_the_whole(device, folder):
    """Shards are uneven, empty, of columns, within a block, across blocks, and whole blocks."""
    cases = [(1, 40, 0), (301, 136, 0), (512, 24, 0), (130, 296, 1), (8, 512, 1)]
    for recipe, (rows, cols, dim), kind in itertools.product(
        ("rowwise", "blockwise", "tensorwise"), cases, (torch.nn.Linear, Conv1D)
    ):
        torch.manual_seed(rows)
        model = torch.nn.Sequential(kind(cols, rows)).to(device)
        real = (torch.randn(rows, cols) * torch.randn(rows, 1).exp()).to(device)
        model[0].weight.data = real.clone()
        twin8.convert(model, recipe, fp8_all_gather=True)
        placement = {model[0].weight: Shard(dim)}.get
        fully_shard(model, mesh=mesh_of(device), shard_placement_fn=placement).unshard()
        got = model[0].weight.detach()
        got, real = (got.t(), real.t()) if kind is Conv1D else (got, real)
        assert distance(got, rounded(real, recipe, "weight")) < 1e-6, (recipe, rows, kind)


@scenario.on(2)
def lone_layers_compute_as_if_they_had_cast_the_weight(device, folder):
    for recipe, kind in itertools.product(("rowwise", "blockwise"), (torch.nn.Linear, Conv1D)):
        torch.manual_seed(0)
        plain = torch.nn.Sequential(kind(200, 301) if kind is not Conv1D else kind(301, 200))
        torch.nn.init.normal_(plain.to(device)[0].weight)
        x, grad = (torch.randn(32, width).to(device) for width in (200, 301))
        alone, model = copy.deepcopy(plain), copy.deepcopy(plain)
        twin8.convert(alone, recipe)
        twin8.convert(model, recipe, fp8_all_gather=True)
        fully_shard(model, mesh=mesh_of(device), reshard_after_forward=True)
        results = []
        for each in (model, alone, plain):
            (y := each(own := x.clone().requires_grad_())).backward(grad)
            results.append((y, own.grad))
        assert_identical(results[0][0], results[1][0])
        errors = [distance(own[1], results[2][1]) for own in results[:2]]
        tell(f"dgrad's error, {recipe} {kind.__name__}; gathered, cast:", *errors)
        if recipe == "blockwise":
            assert_identical(results[0][1], results[1][1])
        assert errors[0] < 1.3 * errors[1]  # rowwise rounds three times for two


@scenario.on(2)
def whole_blocks_of_joined_weights_change_no_bit(device, folder):
    results = []
    for fp8_all_gather in (True, False):
        model = causal_lm(device, head_dim=32)
        twin8.convert(model, "blockwise", fp8_all_gather=fp8_all_gather)
        loss_of(sharded(model, mesh_of(device), mp_policy=IN_BF16), tokens(0, device)).backward()
        results.append([each.grad.to_local() for each in layers_of(model)[0].parameters()])
    assert_identical(*results)


@scenario.on(2)
def gathers_move_half_of_bf16s_bytes(device, folder):
    sizes = {"hidden_size": 128, "intermediate_size": 250, "vocab_size": 8}
    ids, sent = tokens(0, device, 1, 4) % 8, {}
    for recipe in (None, "rowwise", "blockwise", "delayed"):
        model = causal_lm(device, **sizes)
        twin8.convert(model, recipe or "rowwise", fp8_all_gather=recipe is not None)
        sharded(model, mesh_of(device), mp_policy=IN_BF16)
        with Traffic() as in_step:
            loss_of(model, ids).backward()
        with Traffic() as of_layer:
            layers_of(model)[0].unshard()
        sent[recipe] = moved(of_layer), moved(in_step)
        shares = [a / b for a, b in zip(sent[recipe], sent[None], strict=True)]
        if recipe:
            tell(f"bytes, {recipe}; a gather, a step:", *shares)
            assert 0.5 <= min(shares) <= max(shares) <= 0.55


@scenario
def it_trains_like_one_rank_alone_and_on_a_mesh(device, folder):
    cases = {
        2: [
            ("data", (1, 2), "rowwise", True, 20),
            ("tensor", (1, 2), "blockwise", True, 1),
            ("tensor", (2, 1), "rowwise", False, 1),
            ("sequence", (2, 1), "delayed", True, 2),
            ("context", (1, 2), "blockwise", True, 1),
            ("context", (2, 1), "rowwise", False, 1),
        ],
        4: [
            ("tensor", (2, 2), "rowwise", True, 20),
            ("sequence", (2, 2), "blockwise", False, 1),
            ("context", (2, 2), "delayed", True, 1),
        ],
    }
    for case in cases[dist.get_world_size()]:
        assert_trains(device, *case)


@scenario.on(4)
def resharding_to_a_smaller_group_is_refused(device, folder):
    twin8.convert(converted := plain_model().to(device), fp8_all_gather=True)
    twin8.freeze(frozen := plain_model().to(device), "fp8")
    for model, what in ((converted, "fp8_all_gather"), (frozen, "a frozen layer")):
        fully_shard(model, mesh=mesh_of(device), reshard_after_forward=2)
        with pytest.raises(NotImplementedError, match=f"{what} .* reshard_after_forward=2"):
            model(torch.ones(2, 32, device=device))


def states(model, optimizer):
    return dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True))


def resume(model, optimizer, path, **options):
    dcp.load(state := states(model, optimizer), checkpoint_id=path, **options)
    set_state_dict(
        model, optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"]
    )


def snapshot(model, optimizer):
    """Whole copies of all that training has changed."""
    state = states(model, optimizer)
    of_optimizer = state["optimizer"]["state"].items()
    tensors = state["model"] | {f"{n}.{k}": t for n, own in of_optimizer for k, t in own.items()}
    return {name: whole(tensor).clone() for name, tensor in tensors.items()}


@scenario
def checkpoints_resume_on_another_number_of_ranks(device, folder):
    """From all ranks to half of them, to a mesh with tensor parallelism, and to one process."""

    def start(seed, mesh):
        twin8.convert(model := plain_model(seed).to(device), "delayed", fp8_all_gather=True)
        if mesh is not None and mesh.ndim == 2:
            plan = {f"{each}_proj": ColwiseParallel() for each in ("gate", "up")}
            parallelize_module(model[2], mesh["inner"], plan | {"down_proj": RowwiseParallel()})
            mesh = mesh["outer"]
        for module in () if mesh is None else (model[2], model):
            fully_shard(module, mesh=mesh)
        return model, torch.optim.AdamW(model.parameters(), 0.01)

    def advance(model, optimizer, step):
        x = torch.randn(16, 32, generator=torch.Generator().manual_seed(step)) * (1 + step)
        (loss := model(x.to(device)).sin().mean()).backward()
        optimizer.step()
        optimizer.zero_grad()
        twin8.update_scales(model, dist.group.WORLD)
        return loss.item()

    grid = mesh_of(device, dist.get_world_size() // 2, 2)
    unbroken, moving = start(0, None), start(0, mesh_of(device))
    for step, mesh in enumerate([grid["outer"], grid, None]):
        assert advance(*moving, step) == pytest.approx(advance(*unbroken, step), 0.01, 1e-3)
        dcp.save(states(*moving), checkpoint_id=(path := f"{folder}/step{step}"))
        saved, moving = snapshot(*moving), start(1 + step, mesh)
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "torch.distributed is disabled")
            resume(*moving, path, no_dist=mesh is None)
        assert_identical(snapshot(*moving), saved)
    assert all(each.history[:3].all() for each in states_of(moving[0])[2:])
    assert advance(*moving, 3) == pytest.approx(advance(*unbroken, 3), 0.01, 1e-3)


if __name__ == "__main__":
    scenario.run_on_every_rank()
