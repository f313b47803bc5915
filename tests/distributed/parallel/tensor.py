"""Tensor and sequence parallelism: `python -m tests.distributed.parallel.tensor cpu FOLDER 2`."""

import contextlib
import copy
import itertools
import shutil

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    PrepareModuleInput,
    RowwiseParallel,
    SequenceParallel,
    parallelize_module,
)
from transformers.distributed import DistributedConfig
from transformers.models.qwen3 import modeling_qwen3  # noqa: F401  before the ranks are forked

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
from tests.nn.decoder import RECIPES
from tests.nn.support import Mlp, assert_identical, distance, states_of
from tests.ops.cast.support import layer_arguments
from twin8.ops.cast.op import layer_cast

scenario = Scenarios()

FP8_ERROR = {"rowwise": 0.12, "blockwise": 0.12, "tensorwise": 0.17, "delayed": 0.17}
# From one rank's, with the same scales. A GPU's other order of sums changes some roundings.
AGREED = {"cpu": 0.005, "cuda": 0.035}


def parallelized(model, mesh, stream=None):
    """`stream` is None, or for sequence parallelism "dtensor" or "local"."""
    is_local = stream != "dtensor"
    rows = RowwiseParallel(output_layouts=Shard(1) if stream else None, use_local_output=is_local)
    plan = {f"self_attn.{each}_proj": ColwiseParallel() for each in "qkv"}
    plan |= {f"mlp.{each}_proj": ColwiseParallel() for each in ("gate", "up")}
    plan |= {"self_attn.o_proj": rows, "mlp.down_proj": rows}
    if stream:
        plan |= {f"{each}_layernorm": SequenceParallel() for each in ("input", "post_attention")}
        plan["mlp"] = PrepareModuleInput(input_layouts=Shard(1), desired_input_layouts=Replicate())
        plan["self_attn"] = PrepareModuleInput(
            input_kwarg_layouts={"hidden_states": Shard(1)},
            desired_input_kwarg_layouts={"hidden_states": Replicate()},
        )
    for layer in model.model.layers:
        parallelize_module(layer, mesh, plan)
    if stream:
        share = {"input_layouts": Replicate(), "desired_input_layouts": Shard(1)}
        gather = {"input_layouts": Shard(1), "desired_input_layouts": Replicate()}
        ends = {"layers.0": PrepareModuleInput(**share, use_local_output=is_local)}
        ends["norm"] = PrepareModuleInput(**gather, use_local_output=True)
        parallelize_module(model.model, mesh, ends)
    return model


def watched(model):
    """Notes for each call of a decoder layer whether it missed the fused path."""
    unfused = []
    for layer in model.model.layers:
        layer.register_forward_hook(lambda _, __, y: unfused.append(not is_fused(y)), prepend=True)
    return unfused


def is_fused(y):
    node = y.grad_fn
    while type(node).__name__ in ("_FromTorchTensorBackward", "SliceBackward0"):
        node = node.next_functions[0][0]
    return type(node).__name__ == "_NodeBackward"


def trained(model, device, steps=20, length=16):
    def loss_at(step):
        return model(ids := tokens(step, device, length=length), labels=ids).loss

    return train(model, loss_at, steps)


def on_one_rank(device, recipe, steps=20, length=16, **sizes):
    """The converted model's losses and first gradients, and the plain model's gradients."""
    twin8.convert(model := causal_lm(device, **sizes), recipe)
    exact = trained(causal_lm(device, **sizes), device, 1, length)[1]
    return *trained(model, device, steps, length), exact


def assert_trains(model, device, recipe, name, steps=20, length=16, **sizes):
    unfused = watched(model)
    losses, first = trained(model, device, steps, length)
    expected, alone, exact = on_one_rank(device, recipe, steps, length, **sizes)
    assert set(unfused) == {False}
    gap = loss_gap(losses, expected) if steps > 10 else abs(losses[-1] / expected[-1] - 1)
    errors = gradient_gap(first, exact), gradient_gap(alone, exact), gradient_gap(first, alone)
    tell(
        name,
        recipe,
        f"loss {gap:.4f}",
        "gradients {:.3f}, alone {:.3f}, apart {:.3f}".format(*errors),
    )
    assert gap < 0.01
    assert errors[0] < FP8_ERROR[recipe]
    return errors[2]


@scenario
def tensor_parallelism_trains_as_one_rank_does(device, _):
    for recipe, steps in zip(RECIPES, (20, 2, 2, 2), strict=True):
        model = parallelized(causal_lm(device, attention_bias=True), mesh_of(device))
        report = twin8.convert(model, recipe)
        assert "model.layers.0" in report.fused
        apart = assert_trains(model, device, recipe, "tensor", steps, attention_bias=True)
        # The other recipes' scales agree from the first step.
        assert apart < AGREED[device] or recipe in ("blockwise", "delayed")


@scenario
def sequence_parallelism_trains_as_one_rank_does(device, _):
    """With `convert` first, and with tokens and features that the ranks do not divide."""
    for recipe, steps in zip(RECIPES, (20, 2, 2, 2), strict=True):
        for stream, length, width in ("dtensor", 13, 101), ("local", 16, 128):
            twin8.convert(model := causal_lm(device, intermediate_size=width), recipe)
            parallelized(model, mesh_of(device), stream)
            name, own_steps = f"sequence ({stream})", steps if stream == "dtensor" else 2
            assert_trains(model, device, recipe, name, own_steps, length, intermediate_size=width)
            for state in states_of(model):
                assert_same_on_all_ranks(state.history)


def assert_same_on_all_ranks(tensor):
    dist.broadcast(first := tensor.clone(), 0)
    assert_identical(tensor, first)


def loaded(device, folder, name, model, plan=None, **options):
    """By transformers, with its own tensor parallelism."""
    model.save_pretrained(path := f"{folder}/{name}")  # only rank 0 writes
    dist.barrier()
    config = DistributedConfig(tp_size=dist.get_world_size(), tp_plan=plan)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("LOCAL_RANK", str(torch.cuda.current_device() if device == "cuda" else 0))
        return type(model).from_pretrained(path, distributed_config=config, **options)


@scenario
def the_plans_of_transformers_train_as_one_rank_does(device, folder):
    model = loaded(device, folder, "qwen", causal_lm(device, "qwen3")).train()
    twin8.convert(model)
    assert assert_trains(model, device, "rowwise", "transformers", family="qwen3") < AGREED[device]
    assert_same_on_all_ranks(whole(model.model.layers[0].self_attn.q_norm.weight.detach()))


@scenario
def qk_norms_sum_their_gradients_with_a_style(device, _):
    model = parallelized(causal_lm(device, "qwen3"), mesh_of(device))
    heads = SequenceParallel(sequence_dim=2, use_local_output=True)
    parallelize_module(model, mesh_of(device), {"model.layers.*.self_attn.[qk]_norm": heads})
    twin8.convert(model)
    assert assert_trains(model, device, "rowwise", "QK-norms", 2, family="qwen3") < AGREED[device]


def mlp_plan(first, second, tokens=None):
    columns = {name: ColwiseParallel(input_layouts=tokens) for name in first}
    return columns | {second: RowwiseParallel(output_layouts=tokens, use_local_output=False)}


def lone_modules(device):
    """Each with its column-parallel layers and its row-parallel one."""
    torch.manual_seed(0)
    yield nn.Sequential(nn.Linear(128, 50), nn.GELU(), nn.Linear(50, 128)).to(device), ["0"], "2"
    yield Mlp(128, 50).to(device), ["gate_proj", "up_proj"], "down_proj"


def passes(module, x):
    y = whole(module(x := x.detach().requires_grad_()))
    y.float().sin().sum().backward()
    return {"y": y, "x": whole(x.grad), **gradients(module)}


@scenario
def lone_layers_and_mlps_match(device, _):
    mesh = mesh_of(device)
    for (plain, *names), (recipe, dim) in itertools.product(
        lone_modules(device), zip(RECIPES, (1, None, 0, 1), strict=True)
    ):
        x = torch.randn(5, 7, 128, generator=torch.Generator().manual_seed(1)).to(device)
        twin8.convert(module := copy.deepcopy(plain), recipe)
        placement = Replicate() if dim is None else Shard(dim)
        parallelize_module(module, mesh, mlp_plan(*names, placement))
        got = passes(module, distribute_tensor(x, mesh, [placement]))
        assert gradient_gap(got, passes(copy.deepcopy(plain), x)) < FP8_ERROR[recipe], recipe


@scenario
def scales_agree_when_one_rank_has_an_outlier(device, _):
    """With a scale of its own, any other rank would round differently."""
    for recipe, count in itertools.product(("rowwise", "tensorwise"), (8, 2050)):
        (alone, *names), _ = lone_modules(device)
        with torch.no_grad():
            alone[0].weight[0] *= 37
            alone[2].weight[:, -1] *= 53
        twin8.convert(alone, recipe)
        module = parallelize_module(copy.deepcopy(alone), mesh_of(device), mlp_plan(*names))
        x = torch.randn(count, 128, generator=torch.Generator().manual_seed(1)).to(device)
        assert gradient_gap(passes(module, x), passes(alone, x)) < AGREED[device], (recipe, count)


def with_an_outlier(model):
    with torch.no_grad():
        next(model.model.layers[0].mlp.parameters())[0] *= 37
    return model


@scenario
def scales_agree_when_transformers_gives_a_layer_plain_shards(device, folder):
    """It does so without gradients. A hook keeps the layers from being fused."""
    for recipe in "rowwise", "tensorwise":
        alone = with_an_outlier(causal_lm(device))
        model, outputs = loaded(device, folder, recipe, alone), []
        for each in model, alone:
            twin8.convert(each, recipe)
            down = each.model.layers[0].mlp.down_proj
            down.register_forward_hook(lambda _, __, y, seen=outputs: seen.append(y))
        with torch.no_grad():
            with pytest.warns(UserWarning, match="down_proj has a hook.* needs the same hooks"):
                model(tokens(0, device))
            alone(tokens(0, device))
        assert distance(*outputs) < AGREED[device], recipe


@scenario.on(2)
def scales_agree_with_a_packed_style(device, folder):
    """transformers unwraps such a weight in training too."""
    plan = {"model.layers.*.mlp.gate_up_proj": "packed_colwise"}
    plan["model.layers.*.mlp.down_proj"] = "rowwise"
    for recipe in "tensorwise", "delayed":
        alone = with_an_outlier(causal_lm(device, "phi3", pad_token_id=0, eos_token_id=1))
        model = loaded(device, folder, f"packed-{recipe}", alone, plan).train()
        for each in model, alone:
            twin8.convert(each, recipe)
        got, expected = (trained(each, device, 1)[1] for each in (model, alone))
        assert recipe == "delayed" or gradient_gap(got, expected) < AGREED[device]
        for state in states_of(model.model.layers[0].mlp):
            assert_same_on_all_ranks(state.history)


@scenario.on(2)
def a_layer_with_plain_shards_compiles_as_one_graph(device, folder):
    alone = with_an_outlier(causal_lm(device))
    model, x = loaded(device, folder, "compiled", alone), torch.ones(3, 64, device=device).tril()
    for each in model, alone:
        twin8.convert(each, "tensorwise")
    layer, expected = (each.model.layers[0].mlp.gate_proj for each in (model, alone))
    with torch.no_grad():
        y = torch.compile(layer, backend="eager", fullgraph=True)(x)
        assert distance(y, expected(x).chunk(2, 1)[dist.get_rank()]) < 1e-3


@scenario
def the_cast_kernels_agree_on_their_maxima(device, _):
    """A rank's codes and scales are its part of those of the whole matrix."""
    x = torch.randn(72, 136, generator=torch.Generator().manual_seed(2)).to(device)
    x[3, 130] = torch.nan
    rank, count, group = dist.get_rank(), dist.get_world_size(), dist.group.WORLD.group_name
    if device == "cpu" and (count > 2 or not shutil.which("c++")):
        return
    for block, dim, is_flipped in ((1, 0), 0, 0), ((1, 0), 1, 0), ((1, 0), 1, 1), ((), 1, 0):
        matrix = x if block else x.nan_to_num()
        q, q_scale, qt, qt_scale, *_ = layer_cast(
            *layer_arguments(matrix, block=block, transpose=True)
        )
        own = matrix.chunk(count, dim)[rank].contiguous()
        own = own.t().contiguous().t() if is_flipped else own
        options = {"block": block, "transpose": True, "group": group, "sharded_dim": dim}
        with twin8.emulate("sm_90") if device == "cpu" else contextlib.nullcontext():
            got = layer_cast(*layer_arguments(own, **options))
        codes, scale = got[:2] if dim else got[2:4]
        assert_identical(
            codes.view(torch.uint8), (q if dim else qt).view(torch.uint8).chunk(count, 1)[rank]
        )
        torch.testing.assert_close(
            scale, q_scale if dim else qt_scale, rtol=0, atol=0, equal_nan=True
        )


def gathered_bytes(module, x, *arguments, **options):
    with Traffic() as traffic:
        y = module(x.detach().requires_grad_(), *arguments, **options)
        y.backward(torch.ones_like(y))
    return traffic.bytes("allgather")


@scenario
def activations_are_gathered_as_fp8(device, _):
    mesh, shares = mesh_of(device), []
    x = distribute_tensor(torch.randn(2, 8, 128, device=device).bfloat16(), mesh, [Shard(1)])
    model = parallelized(causal_lm(device, hidden_size=128).bfloat16(), mesh, "dtensor")
    angles = model.model.rotary_emb(x, torch.arange(8, device=device)[None])
    own = twin8.nn.GatedMLP(128, 64, device=device, dtype=torch.bfloat16)
    prepare = {"input_layouts": Shard(1), "desired_input_layouts": Replicate()}
    parallelize_module(own, mesh, mlp_plan(["gate_proj", "up_proj"], "down_proj", Shard(1)))
    whole_bytes = 2 * 8 * 128 * 2
    assert gathered_bytes(own, x) <= 0.55 * 2 * whole_bytes
    for recipe in RECIPES:
        twin8.convert(lm := causal_lm(device, hidden_size=128).bfloat16(), recipe)
        layer = parallelized(lm, mesh, "dtensor").model.layers[0]
        layer._forward_pre_hooks.clear()
        moved = [gathered_bytes(layer, x, position_embeddings=angles) / 4]
        for module, *names in lone_modules(device):
            twin8.convert(module.bfloat16(), recipe)
            parallelize_module(module, mesh, mlp_plan(*names, Shard(1)))
            if isinstance(module, Mlp):
                parallelize_module(module, mesh, PrepareModuleInput(**prepare))
            moved.append(gathered_bytes(module, x) / 2)
        shares.append(max(moved) / whole_bytes)
        assert min(moved) >= whole_bytes / 2
    model.model.layers[0]._forward_pre_hooks.clear()
    assert gathered_bytes(model.model.layers[0], x, position_embeddings=angles) == 4 * whole_bytes
    tell(
        "gathered over bf16:", *(f"{name} {s:.3f}" for name, s in zip(RECIPES, shares, strict=True))
    )
    assert max(shares) <= 0.55


@scenario
def what_is_not_supported_raises_on_every_rank(device, _):
    mesh, ids = mesh_of(device), tokens(0, device)
    model = parallelized(causal_lm(device, num_key_value_heads=1), mesh)
    with pytest.raises(NotImplementedError, match="autotune does not support tensor"):
        twin8.convert(model, autotune=(ids,))
    with pytest.raises(NotImplementedError, match="calibration needs whole weights"):
        twin8.freeze(model, "int8", calibration=[ids])
    twin8.convert(model)
    with pytest.raises(ValueError, match="cannot share 1 heads among"):
        model(ids)

    twin8.convert(model := parallelized(causal_lm(device), mesh, "local"))
    (layer := model.model.layers[0])._forward_pre_hooks.clear()
    x = torch.zeros(1, 4, 64, device=device)
    angles = model.model.rotary_emb(x, torch.arange(4 * mesh.size() - 1, device=device)[None])
    with pytest.raises(ValueError, match="should have 3 of the"):  # only the last rank can tell
        layer(x, position_embeddings=angles)

    layer = twin8.nn.Linear(16, 16, False, device)
    layer.weight = nn.Parameter(distribute_tensor(layer.weight, mesh, [Shard(0)]))
    with pytest.raises(TypeError, match="the input must be one on the same mesh"):
        layer(x[..., :16])
    square = init_device_mesh(device, (1, mesh.size()))
    layer.weight = nn.Parameter(distribute_tensor(x.new_ones(16, 16), square, [Shard(0), Shard(1)]))
    with pytest.raises(NotImplementedError, match=r"placements \(Shard\(dim=0\), Shard\(dim=1\)\)"):
        layer(distribute_tensor(x[..., :16], square, [Replicate()] * 2))


if __name__ == "__main__":
    scenario.run_on_every_rank()
