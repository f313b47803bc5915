"""FSDP2: `python -m tests.distributed.parallel.fsdp cpu FOLDER 2`, or 4.

Where one process's result is the reference, only the first rank computes it.
"""

import copy
import functools
import itertools
import pickle
import warnings
from pathlib import Path

import peft
import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_model_state_dict,
    get_state_dict,
    set_model_state_dict,
    set_state_dict,
)
from torch.distributed.device_mesh import init_device_mesh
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
    tokens,
    train,
    whole,
)
from tests.distributed.parallel.tensor import parallelized, watched
from tests.hf.checkpoint.formats.writers import FORMATS, write_llama
from tests.nn.support import assert_identical, distance, plain_model, rounded, states_of
from twin8.common.torch_compat import local_part
from twin8.distributed import shard_batch
from twin8.distributed.fsdp import GatheredWeight

scenario = Scenarios()

IN_BF16 = MixedPrecisionPolicy(torch.bfloat16, torch.float32)
FP8_ERROR = 0.2  # of a gradient that has passed through a decoder layer


def tell(what, *figures):
    if dist.get_rank() == 0:
        print(
            f"fsdp, {dist.get_world_size()} ranks: {what}:",
            *(f"{each:.4g}" for each in figures),
            flush=True,
        )


@functools.cache
def mesh_of(device, *shape):
    if len(shape) < 2:
        return init_device_mesh(device, (dist.get_world_size(),))
    return init_device_mesh(device, shape, mesh_dim_names=("outer", "inner"))


def layers_of(model):
    return [each for each in model.modules() if type(each).__name__.endswith("DecoderLayer")]


def sharded(model, mesh, **options):
    for module in (*layers_of(model), model):
        fully_shard(module, mesh=mesh, **options)
    return model


def on(*counts):
    """Adds a scenario for only these numbers of ranks, which saves time."""

    def add(run):
        @functools.wraps(run)
        def if_suited(device, folder):
            if dist.get_world_size() in counts:
                run(device, folder)

        return scenario(if_suited)

    return add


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
        tell(f"{case}; loss, gradients, one rank's", gap, *errors)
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


@on(2)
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
        tell(f"dgrad's error, {recipe} {kind.__name__}; gathered, cast", *errors)
        if recipe == "blockwise":
            assert_identical(results[0][1], results[1][1])
        assert errors[0] < 1.3 * errors[1]  # rowwise rounds three times for two


@on(2)
def whole_blocks_of_joined_weights_change_no_bit(device, folder):
    results = []
    for fp8_all_gather in (True, False):
        model = causal_lm(device, head_dim=32)
        twin8.convert(model, "blockwise", fp8_all_gather=fp8_all_gather)
        loss_of(sharded(model, mesh_of(device), mp_policy=IN_BF16), tokens(0, device)).backward()
        results.append([each.grad.to_local() for each in layers_of(model)[0].parameters()])
    assert_identical(*results)


@on(2)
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
            tell(f"bytes, {recipe}; a gather, a step", *shares)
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


@on(4)
def resharding_to_a_smaller_group_is_refused(device, folder):
    twin8.convert(converted := plain_model().to(device), fp8_all_gather=True)
    twin8.freeze(frozen := plain_model().to(device), "fp8")
    for model, what in ((converted, "fp8_all_gather"), (frozen, "a frozen layer")):
        fully_shard(model, mesh=mesh_of(device), reshard_after_forward=2)
        with pytest.raises(NotImplementedError, match=f"{what} .* reshard_after_forward=2"):
            model(torch.ones(2, 32, device=device))


def with_lora(model):
    """Its second matrices start at random, so that the first have gradients in the first step."""
    torch.manual_seed(1)
    config = peft.LoraConfig(r=4, target_modules="all-linear", init_lora_weights="gaussian")
    model = peft.get_peft_model(model, config)
    for name, parameter in model.named_parameters():
        if "lora_B" in name:
            torch.nn.init.normal_(parameter, std=0.01)
    return model.train()


def frozen_lm(device, scheme, folder=None, **sizes):
    """`scheme` is one of `freeze`'s, or the format of a checkpoint."""
    dtype = torch.bfloat16 if device == "cuda" else torch.float32
    if scheme not in FORMATS:
        twin8.freeze(model := causal_lm(device, **sizes).to(dtype), scheme)
        return model
    (path := Path(folder, f"{scheme} {dist.get_rank()}")).mkdir(exist_ok=True)
    torch.manual_seed(0)
    write_llama(path, *FORMATS[scheme])
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # that the inputs of FP4 layers are not rounded
        return twin8.load(path, device, dtype=dtype)


def frozen_layers(model):
    return [each for each in model.modules() if hasattr(each, "quantized_weight")]


def held_bytes(modules):
    """Of the memory that their own parameters and buffers keep."""
    storages = {}
    for tensor in (t for each in modules for t in (*each.parameters(), *each.buffers())):
        local = getattr(tensor, "_local_tensor", tensor)
        if type(plain := getattr(local, "plain", local)) in (torch.Tensor, torch.nn.Parameter):
            storages[plain.untyped_storage().data_ptr()] = plain.untyped_storage().nbytes()
    return sum(storages.values())


@scenario
def a_frozen_base_is_sharded_and_gathered_as_it_is_stored(device, folder):
    ranks, ids = dist.get_world_size(), tokens(0, device, 1, 8)
    schemes = {2: ["int8", "gptq reordered", "quark fp8", "modelopt nvfp4"], 4: ["int4"]}
    for scheme in schemes[ranks]:
        alone = with_lora(frozen_lm(device, scheme, folder))
        model, stored = copy.deepcopy(alone), held_bytes(frozen_layers(alone))
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", FutureWarning)  # 5.17 lacks its new name
            model.gradient_checkpointing_enable({"use_reentrant": scheme == "int8"})
        model.enable_input_require_grads()
        sharded(model, mesh_of(device))
        for each in (model, alone):
            loss_of(each, ids).backward()
        assert gradient_gap(gradients(model), gradients(alone)) < (
            1e-5 if device == "cpu" else 0.02
        )
        with torch.no_grad():
            assert distance(*(each.eval()(ids).logits for each in (model, alone))) < 0.02
        assert held_bytes(frozen_layers(model)) < 1.02 * stored / ranks

        (layer,), (own,) = layers_of(model), layers_of(alone)
        with Traffic() as traffic:
            layer.unshard()
        assert stored < moved(traffic) < 1.05 * held_bytes([own]), scheme
        assert model.get_nb_trainable_parameters() == alone.get_nb_trainable_parameters()


@on(2)
def adapters_on_a_sharded_base_train_like_one_rank(device, folder, scheme="fp8"):
    ranks, sizes = dist.get_world_size(), {"intermediate_size": 96, "initializer_range": 0.1}
    model, alone = (with_lora(frozen_lm(device, scheme, **sizes)) for _ in range(2))
    sharded(model, mesh_of(device))
    losses, first = train_on_shares(model, device, dist.get_rank(), ranks)
    if dist.get_rank() == 0:
        expected, its_first = train_alone(alone, device)
        gaps = loss_gap(losses, expected), gradient_gap(first, its_first)
        tell(f"LoRA on {scheme}; loss, gradients", *gaps)
        assert gaps[0] < 0.01
        assert gaps[1] < (1e-3 if device == "cpu" else 0.1)


@on(2)
def no_cast_changes_a_sharded_base(device, folder):
    x = torch.randn(4, 32, generator=torch.Generator().manual_seed(0)).to(device).bfloat16()
    twin8.freeze(alone := plain_model().to(device), "int8")
    under_policy, cast_later = copy.deepcopy(alone), copy.deepcopy(alone)
    fully_shard(under_policy, mesh=mesh_of(device), mp_policy=IN_BF16)
    fully_shard(cast_later, mesh=mesh_of(device)).bfloat16()
    alone.bfloat16()
    with torch.inference_mode():
        assert_identical([under_policy(x), cast_later(x)], [alone(x)] * 2)


@on(2)
def a_sharded_base_is_saved_portably_or_refuses(device, folder):
    model, alone = frozen_lm(device, "int4"), frozen_lm(device, "int4")
    with pytest.raises(ValueError, match="reshard_after_forward"):
        fully_shard(model, mesh=mesh_of(device), reshard_after_forward=3)
    assert_identical(model.state_dict(), alone.state_dict())  # a failed call changes nothing
    model = frozen_lm(device, "int4")
    layer = frozen_layers(sharded(model, mesh_of(device)))[0]
    for refused in (
        lambda: layer(torch.ones(2, 64, device=device, dtype=model.dtype)),
        lambda: layer.weight + 0,
        lambda: pickle.dumps(layer),
    ):
        with pytest.raises(RuntimeError, match="sharded by fully_shard"):
            refused()
    with pytest.raises(ValueError, match="is sharded"):
        twin8.save(model, f"{folder}/refused")
    assert not Path(folder, "refused").exists()
    assert_identical(*(each.num_parameters() for each in (model, alone)))

    dcp.save(get_model_state_dict(model), checkpoint_id=f"{folder}/base")
    other = sharded(frozen_lm(device, "int4"), mesh_of(device, 2, 1))
    other.to_empty(device=device).model.rotary_emb = model.model.rotary_emb
    for each in (state := get_model_state_dict(other)).values():
        each.zero_()
    dcp.load(state, checkpoint_id=f"{folder}/base")
    other.load_state_dict(state)
    model.load_state_dict(copy.deepcopy(model.state_dict()), assign=True)
    with torch.no_grad():
        assert_identical(*(each(tokens(0, device)).logits for each in (other, model)))

    adapted = sharded(with_lora(alone), mesh_of(device))
    trained = get_model_state_dict(adapted, options=StateDictOptions(ignore_frozen_params=True))
    assert len(trained) == len(peft.get_peft_model_state_dict(adapted)) == 14


def in_bytes(state):
    return {name: whole(each).cpu().flatten().view(torch.uint8) for name, each in state.items()}


@on(2)
def a_sharded_base_has_the_state_dict_of_a_whole_one(device, folder):
    for scheme in "fp8", "gptq reordered", "modelopt nvfp4", "experts":
        if scheme == "experts":
            model = frozen_lm(device, "int4", family="mixtral", num_local_experts=2)
        else:
            model = frozen_lm(device, scheme, folder)
        alone = copy.deepcopy(model)
        expected = in_bytes(get_model_state_dict(alone))
        assert_identical(in_bytes(sharded(model, mesh_of(device)).state_dict()), expected)

        for parameter in model.parameters():
            getattr(local := parameter.detach().to_local(), "plain", local).zero_()
        full = StateDictOptions(full_state_dict=True)
        set_model_state_dict(model, alone.state_dict(), options=full)
        assert_identical(in_bytes(get_model_state_dict(model, options=full)), expected)
        with torch.no_grad():
            assert distance(*(each(tokens(0, device)).logits for each in (model, alone))) < 0.02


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
