"""Expert parallelism: `python -m tests.distributed.parallel.expert cpu FOLDER 2`."""

import copy
import os

import pytest
import torch
import torch.distributed as dist
import transformers
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import parallelize_module
from torch.utils.checkpoint import checkpoint
from transformers.distributed import DistributedConfig
from transformers.models.gpt_oss.modeling_gpt_oss import GptOssExperts
from transformers.models.qwen3_moe.modeling_qwen3_moe import Qwen3MoeExperts

import twin8
from tests.distributed.launch import Scenarios
from tests.distributed.parallel import support
from tests.distributed.parallel.support import (
    Traffic,
    gradient_gap,
    gradients,
    loss_gap,
    mesh_of,
    tell,
    train,
)
from tests.nn.support import distance
from twin8.distributed import ExpertParallel

scenario = Scenarios()

WIDTH, EXPERTS = 160, 7  # no block divides the one, and no number of ranks the other
NAME = "model.layers.0.mlp.experts"
ONLY_EXPERTS = {"skip": "*.self_attn"}
DISPATCHES = hasattr(DistributedConfig, "ep_size")  # 5.17 masks other ranks' experts instead


def experts_on(device, kind=Qwen3MoeExperts, count=EXPERTS):
    torch.manual_seed(0)
    sizes = {"hidden_size": WIDTH, "intermediate_size": 32, "moe_intermediate_size": 32}
    config = transformers.Qwen3MoeConfig(**sizes, num_experts=count)
    config.swiglu_limit, config.swiglu_alpha = 7.0, 1.702
    config._experts_implementation = "eager"
    experts = kind(config)
    for each in experts.parameters():
        torch.nn.init.normal_(each, std=0.08)
    return experts.to(device)


def split(experts, device):
    return parallelize_module(experts, mesh_of(device), ExpertParallel())


def batches(device, counts, among=EXPERTS, dtype=torch.float32):
    """For each rank: tokens, two choices of the first experts, their weights and a gradient."""
    seeded, made = torch.Generator().manual_seed(1), []
    for count in counts[: dist.get_world_size()]:
        x, grad = torch.randn(2, count, WIDTH, generator=seeded).to(device, dtype)
        weights, choices = torch.rand(count, among, generator=seeded).topk(2)
        made.append((x, choices.to(device), weights.to(device, dtype), grad))
    return made


def passes(experts, x, choices, weights, grad):
    """The output, and the gradients of the tokens and of their weights."""
    x, weights = x.clone().requires_grad_(), weights.clone().requires_grad_()
    (y := experts(x, choices, weights)).backward(grad)
    return y.detach(), x.grad, weights.grad


def on_one_rank(experts, every):
    """This rank's rows of `passes` over all tokens, and the mean of the ranks' gradients."""
    results = passes(experts, *map(torch.cat, zip(*every, strict=True)))
    own = [each.split([len(x) for x, *_ in every])[dist.get_rank()] for each in results]
    return own, {name: each / len(every) for name, each in gradients(experts).items()}


def gap_of(got, expected):
    assert [each.shape for each in got] == [each.shape for each in expected]
    return max(map(distance, got, expected)) if len(expected[0]) else 0


@scenario
def every_recipe_gives_the_plain_gradients_and_sends_fp8(device, _):
    every = batches(device, (37, 20, 5, 29))
    own = every[dist.get_rank()]
    cases = [(Qwen3MoeExperts, recipe) for recipe in ("rowwise", "tensorwise", "delayed")]
    for turn, (kind, recipe) in enumerate([*cases, (GptOssExperts, "blockwise")]):
        expected, of_weights = on_one_rank(experts_on(device, kind), every)
        experts = experts_on(device, kind)
        steps = [
            lambda e=experts, r=recipe: twin8.convert(e, r),
            lambda e=experts: split(e, device),
        ]
        for step in reversed(steps) if turn % 2 else steps:
            step()
        with Traffic() as traffic, torch.autocast(device, torch.bfloat16):
            got = passes(experts, *own)
        gaps = gap_of(got, expected), gradient_gap(gradients(experts), of_weights)
        assert max(gaps) < (0.1 if recipe.endswith(("rowwise", "blockwise")) else 0.14), gaps
        # Counts; then tokens, their scales and results; then the same of the gradients.
        counts, *moved = (each.bytes for each in traffic.seen)
        assert len(moved) == 6
        ratios = [(counts + moved[0] + moved[1]) / moved[2], (moved[3] + moved[4]) / moved[5]]
        assert max(ratios) <= 0.55
        assert {traffic.seen[i].dtype for i in (3, 6)} == {torch.bfloat16}
        tell(f"{recipe}: gradients within {max(gaps):.3f}, {max(ratios):.3f} of bf16's bytes")


@scenario
def row_scales_round_a_token_only_once(device, _):
    every, whole, experts = batches(device, (9, 12, 3, 7)), experts_on(device), experts_on(device)
    twin8.convert(whole)
    twin8.convert(split(experts, device))
    (expected, *_), _ = on_one_rank(whole, every)
    assert distance(passes(experts, *every[dist.get_rank()])[0], expected) < 0.01


@scenario
def ranks_may_receive_no_token_or_send_none(device, _):
    last = dist.get_rank() == dist.get_world_size() - 1
    twin8.convert(experts := split(experts_on(device), device))
    for counts in (0, 11, 0, 6), (13, 0, 0, 0):
        every = batches(device, counts, among=2)  # both are on rank 0
        expected, of_weights = on_one_rank(experts_on(device), every)
        experts.zero_grad()
        again = lambda *given: checkpoint(experts, *given, use_reentrant=False)  # noqa: E731
        assert gap_of(passes(again, *every[dist.get_rank()]), expected) < 0.1
        assert gradient_gap(gradients(experts), of_weights) < 0.1
        assert not last or not any(each.grad.to_local().any() for each in experts.parameters())
    x, choices, weights, _ = batches(device, (4, 0, 0, 0))[dist.get_rank()]
    x = x.clone().requires_grad_(len(x) > 0)  # an idle rank's empty tensor wants no gradient
    (y := experts(x, choices.fill_(EXPERTS), weights)).sum().backward()
    assert y.shape == x.shape
    assert not y.any()
    assert not len(x) or not x.grad.any()


@scenario
def frozen_experts_split_before_or_after_freezing(device, _):
    every = batches(device, (10, 0, 3, 1), dtype=torch.bfloat16)
    own = every[dist.get_rank()]
    for kind, scheme, is_first in (
        (Qwen3MoeExperts, "fp8", True),
        (GptOssExperts, "fp8", False),
        (GptOssExperts, "int4", True),
        (Qwen3MoeExperts, "int8", False),
    ):
        whole, experts = (experts_on(device, kind).bfloat16().requires_grad_(False) for _ in "ab")
        twin8.freeze(whole, scheme)
        twin8.freeze(experts if is_first else split(experts, device), scheme)
        if is_first:
            split(experts, device)
        assert experts.down_proj.shape[0] < EXPERTS
        expected, _ = on_one_rank(whole, every)
        with Traffic() as traffic, torch.no_grad():
            y = experts(*own[:3])
        assert gap_of([y], expected[:1]) < (0.03 if scheme == "fp8" else 0.01)
        assert traffic.seen[1].dtype == (torch.uint8 if scheme == "fp8" else torch.bfloat16)
        assert gap_of(passes(experts, *own), expected) < 0.1

        state, all_of_it = experts.state_dict(), whole.state_dict()
        assert state.keys() == all_of_it.keys()
        scales = "down_proj.weight_scale"
        assert torch.equal(state[scales].full_tensor(), all_of_it[scales])
        experts.load_state_dict(copy.deepcopy(state) | {scales: all_of_it[scales] * 2})
        assert torch.equal(experts.state_dict()[scales].full_tensor(), all_of_it[scales] * 2)


def moe_lm(device, count=4):
    """Each token takes every expert, so that rounding cannot send it to another."""
    sizes = {"moe_intermediate_size": 64, "num_experts": count, "num_experts_per_tok": count}
    model = support.causal_lm(device, "qwen3_moe", **sizes)
    model.set_experts_implementation("eager")
    return model


def loss_on(model, device, parts=1, part=0):
    def loss_at(step):
        ids = support.tokens(step, device, length=8).chunk(parts)[part]
        return model(ids, labels=ids).loss

    return loss_at


_MADE = {}


def check_training(label, model, device, parts=1, part=0, steps=20):
    """`parts` is how many different batches the ranks have."""
    if "losses" not in _MADE:
        _MADE["losses"] = [0.0] * 20
        if dist.get_rank() == 0:
            twin8.convert(one := moe_lm(device), **ONLY_EXPERTS)
            _MADE["losses"] = train(one, loss_on(one, device))[0]
        dist.broadcast_object_list(_MADE["losses"])
        _MADE["gradients"] = train(plain := moe_lm(device), loss_on(plain, device), 1)[1]
    losses, first = train(model, loss_on(model, device, parts, part), steps)
    dist.all_reduce(losses := torch.tensor(losses, device=device) / dist.get_world_size())
    expected = _MADE["losses"]
    gaps = loss_gap(losses.tolist() + expected[steps:], expected)
    gaps = gaps, gradient_gap(first, _MADE["gradients"])
    tell(f"{label}: loss within {gaps[0]:.2%} over {steps} steps, gradients within {gaps[1]:.3f}")
    assert gaps[0] < 0.01
    assert gaps[1] < 0.1


@scenario
def it_trains_beside_fsdp2(device, _):
    """On four ranks, FSDP2 also shards each half of the experts."""
    model, ranks = moe_lm(device), dist.get_world_size()
    mesh = init_device_mesh(device, (ranks // 2, 2), mesh_dim_names=("dp", "ep"))
    twin8.convert(model, **ONLY_EXPERTS)
    parallelize_module(model, mesh["ep"], {"model.layers.*.mlp.experts": ExpertParallel()})
    experts = model.get_submodule(NAME)
    if ranks > 2:
        fully_shard(experts, mesh=mesh["dp"])
    ignored = set() if ranks > 2 else set(experts.parameters())
    for module in *model.model.layers, model:
        fully_shard(module, mesh=mesh_of(device), ignored_params=ignored)
    check_training("with FSDP2", model, device, ranks, dist.get_rank())


def loaded(device, folder, dtype=torch.float32, quantization_config=None, **settings):
    if (path := f"{folder}/moe") not in _MADE:
        _MADE[path] = moe_lm("cpu").save_pretrained(path)  # only rank 0 writes
        dist.barrier()
    os.environ["LOCAL_RANK"] = str(torch.cuda.current_device() if device == "cuda" else 0)
    options = {"distributed_config": DistributedConfig(**settings), "dtype": dtype}
    options["quantization_config"] = quantization_config
    return transformers.AutoModelForCausalLM.from_pretrained(path, **options).train()


def planned(model, **settings):
    """Applies transformers' plan to a model that exists, as `from_pretrained` does."""
    os.environ["LOCAL_RANK"] = str(model.device.index or 0)
    config, _, mesh = model.prepare_distribute_model(DistributedConfig(**settings))
    return model.maybe_distribute_model(model, config, mesh)


def by_expert():
    ranks = dist.get_world_size()
    if DISPATCHES:
        return {"tp_size": ranks, "ep_size": ranks, "tp_plan": {}}
    return {"tp_size": ranks, "enable_expert_parallel": True}


@scenario
def it_trains_under_the_plans_of_transformers(device, folder):
    ranks, rank = dist.get_world_size(), dist.get_rank()
    plans = [(by_expert(), 1, 20)]
    if not DISPATCHES:
        plans.append(({"tp_size": ranks}, 1, 20))  # each rank has a part of every expert
    elif ranks == 2:
        plans.append((by_expert() | {"ep_implementation": "all_reduce"}, 1, 2))
    else:
        plans.append(({"tp_size": 2, "fsdp_size": 2, "ep_size": 4}, 2, 1))
    for settings, parts, steps in plans:
        model = loaded(device, folder, **settings)
        assert twin8.convert(model, **ONLY_EXPERTS).converted == [NAME]
        check_training(settings, model, device, parts, rank * parts // ranks, steps)
    twin8.convert(model := moe_lm(device), **ONLY_EXPERTS)
    check_training("converted first", planned(model, **by_expert()), device, steps=1)


@scenario
def the_all_to_all_of_transformers_is_fp8(device, folder):
    if not DISPATCHES:
        return
    model, moved = loaded(device, folder, torch.bfloat16, **by_expert()), []
    ids = support.tokens(0, device, batch=3, length=15)  # which the ranks cannot share evenly
    for converts in False, True:
        if converts:
            twin8.convert(model, **ONLY_EXPERTS)
        with Traffic() as traffic:
            logits = model(ids).logits
        *out, _ = (each.bytes for each in traffic.seen if "alltoall" in each.name)
        moved.append((sum(out), logits))
    tell(f"transformers' dispatch moves {moved[1][0] / moved[0][0]:.3f} of its bytes in bf16")
    assert moved[1][0] <= 0.55 * moved[0][0]
    assert distance(moved[1][1], moved[0][1]) < 0.05


@scenario
def frozen_models_generate(device, folder):
    ids, ranks = support.tokens(0, device, batch=1, length=3), dist.get_world_size()
    options = {"max_new_tokens": 2, "do_sample": False, "pad_token_id": 0, "use_cache": True}
    options |= {"output_logits": True, "return_dict_in_generate": True}

    def outputs(model):
        """The experts' output is too small a part of the logits for those alone to tell."""
        x = torch.randn(1, 5, 64, generator=torch.Generator().manual_seed(0))
        with torch.no_grad():
            y = model.model.layers[0].mlp(x.to(device, torch.bfloat16))
        return y, model.eval().generate(ids, **options).logits[0]

    twin8.freeze(whole := moe_lm(device).bfloat16(), "int8", **ONLY_EXPERTS)
    own = {"model.layers.*.mlp.experts": ExpertParallel()}
    models = [parallelize_module(copy.deepcopy(whole), mesh_of(device), own)]
    for settings in [by_expert()] + ([] if DISPATCHES else [{"tp_size": ranks}]):
        models.append(loaded(device, folder, torch.bfloat16, **settings))
        assert twin8.freeze(models[-1], "int8", **ONLY_EXPERTS).converted == [NAME]
    config = twin8.Twin8Config("int8", skip=["*.self_attn"])
    models.append(loaded(device, folder, torch.bfloat16, config, **by_expert()))
    expected = outputs(whole)
    for model in models:
        assert gap_of(outputs(model), expected) < 0.03
    assert {each.num_parameters() for each in models} == {moe_lm(device).num_parameters()}
    with pytest.raises(ValueError, match="already frozen"):
        planned(whole, **by_expert())(ids)
    with pytest.raises(ValueError, match="sharded"):
        twin8.save(models[0], f"{folder}/refused{dist.get_rank()}")


@scenario
def what_is_not_supported_raises_on_every_rank(device, _):
    mesh, is_first = mesh_of(device), dist.get_rank() == 0
    x, choices, weights, _ = batches(device, (3, 3, 3, 3))[0]
    for placement, told in (
        (Shard(1), r"Shard\(dim=1\)"),
        (Replicate(), "Replicate"),
        (Shard(0), "whole"),
    ):
        twin8.convert(experts := experts_on(device))
        down = distribute_tensor(experts.down_proj.detach(), mesh, [placement], src_data_rank=None)
        experts.down_proj = torch.nn.Parameter(down)
        with pytest.raises(ValueError, match=told):
            experts(x, choices, weights)
    with pytest.raises(ValueError, match="with none"):
        split(experts_on(device, count=mesh.size() - 1), device)
    with pytest.raises(TypeError, match="experts interface"):
        split(torch.nn.Linear(4, 4), device)
    experts = split(experts_on(device), device)
    with pytest.raises(ValueError, match="apply it once"):
        split(experts, device)
    with pytest.raises(TypeError, match="converted or frozen"):
        experts(x, choices, weights)
    twin8.convert(experts)
    with pytest.raises(ValueError, match="hidden_states must be"):
        experts(x[:, :32] if is_first else x, choices, weights)
    with pytest.raises(ValueError, match="gradients off"), torch.set_grad_enabled(is_first):
        experts(x, choices, weights)
    with pytest.raises(ValueError, match="bfloat16"):
        experts(x.bfloat16() if is_first else x, choices, weights)
    assert experts(x, choices, weights).isfinite().all()  # the ranks are still in step


if __name__ == "__main__":
    scenario.run_on_every_rank()
