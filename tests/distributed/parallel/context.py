"""Context parallelism: `python -m tests.distributed.parallel.context cpu FOLDER 2`."""

import copy
import io
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
import transformers
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import Replicate
from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel

import twin8
from tests.distributed.launch import Scenarios
from tests.distributed.parallel import support
from tests.distributed.parallel.support import (
    gradient_gap,
    gradients,
    loss_gap,
    mesh_of,
    tell,
    tokens,
    train,
)
from tests.distributed.parallel.tensor import loaded
from tests.nn.decoder import ran_fused
from tests.nn.support import distance
from twin8.distributed import shard_batch, shard_sequence, unshard_sequence

scenario = Scenarios()

FP8_ERROR = 0.15  # of a gradient, relative to the plain model's
ONLY_RING = {"skip": "*"}  # so that a wrong mask or position stands out from FP8's error


def causal_lm(device, family="llama", **sizes):
    heads = {"head_dim": 64, "num_attention_heads": 2, "num_key_value_heads": 1}
    return support.causal_lm(device, family, **heads | {"use_cache": True} | sizes)


def in_ring(model, group=None, **options):
    twin8.convert(model, context_parallel=group or dist.group.WORLD, **options)
    return model


def call(model, **batch):
    """A GPU's attention takes 16 bits."""
    with torch.autocast("cuda", torch.bfloat16, enabled=batch["input_ids"].is_cuda):
        return model(**batch)


def on_share(model, batch, group=None, **options):
    return call(model, **shard_batch(batch, group or dist.group.WORLD, **options))


def batch_at(step, device, length=21):
    """Its length does not divide. Prompts and padding leave the ranks unequal shares of labels."""
    ids = tokens(step, device, 2, length)
    places = torch.arange(length, device=device)
    seen = places < torch.tensor([[length], [11]], device=device)
    labels = ids.where(seen & (places >= 7), -100)
    return {"input_ids": ids, "attention_mask": seen.long(), "labels": labels}


def plain_step(device, batch):
    model = causal_lm(device)
    (loss := call(model, **batch).loss).backward()
    return loss.item(), gradients(model)


def reduced(x, op=dist.ReduceOp.SUM):
    dist.all_reduce(x := x.detach().clone(), op)
    return x


def mean(x):
    return reduced(x) / dist.get_world_size()


def within(what, gap, limit):
    tell(f"{what}: {gap:.4f}")
    assert gap <= limit, what


def watched(model):
    ran = []
    for layer in model.model.layers:
        layer.register_forward_hook(lambda _, __, y: ran.append(ran_fused(y)), prepend=True)
    return ran


@scenario
def trains_as_one_rank_does_under_ddp(device, folder):
    alone, model = causal_lm(device), in_ring(causal_lm(device))
    ran, ddp = watched(model), DistributedDataParallel(model)
    losses, first = train(model, lambda step: on_share(ddp, batch_at(step, device)).loss)
    assert ran == [True] * 20
    _, plain = plain_step(device, batch_at(0, device))
    within("gradients under DDP", gradient_gap(first, plain), FP8_ERROR)
    assert len(set(map(tuple, twin8.distributed.ranks.from_every_rank(losses)))) == 1
    if dist.get_rank() == 0:
        twin8.convert(alone)
        expected, _ = train(alone, lambda step: call(alone, **batch_at(step, device)).loss)
        within("loss over 20 steps", loss_gap(losses, expected), 0.01)


@scenario
def alone_the_models_gradients_average_and_a_loss_of_own_tokens_sums(device, folder):
    batch = batch_at(0, device)
    batch["labels"][:, 13:] = -100  # rank 0 is left with none
    (expected, plain), model = plain_step(device, batch), in_ring(causal_lm(device), **ONLY_RING)
    share = shard_batch(batch, dist.group.WORLD)
    count, labels = share.pop("num_items_in_batch"), share["shift_labels"]
    assert dist.get_rank() or (labels == -100).all()
    (loss := call(model, **share, labels=labels, return_dict=False)[0]).backward()
    assert loss.item() == pytest.approx(expected, 1e-3)
    averaged = {name: mean(each) for name, each in gradients(model).items()}
    within("gradients with only the ring in FP8", gradient_gap(averaged, plain), 0.08)

    model.zero_grad()
    logits = call(model, **share).logits.float()
    (F.cross_entropy(logits.mT, labels, reduction="sum") / count).backward()
    summed = {name: reduced(each) for name, each in gradients(model).items()}
    assert gradient_gap(summed, averaged) < 0.02
    accumulated = on_share(model, batch | {"num_items_in_batch": torch.tensor(3 * count)}).loss
    assert accumulated.item() == pytest.approx(expected / 3, 1e-3)


@scenario
def fsdp2_shards_over_the_same_ranks_and_over_a_mesh_with_data_parallelism(device, folder):
    batch, ranks = batch_at(0, device), dist.get_world_size()
    expected, plain = plain_step(device, batch)
    for replicas in range(1, ranks // 2 + 1):
        mesh = init_device_mesh(device, (replicas, ranks // replicas), mesh_dim_names=("dp", "cp"))
        model = in_ring(causal_lm(device), group := mesh.get_group("cp"))
        ran, policy = watched(model), MixedPrecisionPolicy(torch.bfloat16, torch.float32)
        for module in *model.model.layers, model:
            fully_shard(module, mesh=mesh_of(device), mp_policy=policy)
        own = {name: x.chunk(replicas)[mesh.get_local_rank("dp")] for name, x in batch.items()}
        (loss := on_share(model, own, group, data_parallel=mesh.get_group("dp")).loss).backward()
        assert ran == [True]
        assert mean(loss).item() == pytest.approx(expected, 5e-3)
        what = f"gradients under FSDP2, on a mesh of {tuple(mesh.shape)}"
        within(what, gradient_gap(gradients(model), plain), FP8_ERROR)


@scenario
def checkpointing_and_copies_change_nothing(device, folder):
    if dist.get_world_size() > 2:
        return
    model, batch = in_ring(causal_lm(device)), batch_at(0, device)
    copies = {reentrant: copy.deepcopy(model) for reentrant in (False, True)}
    on_share(model, batch).loss.backward()
    expected = gradients(model)
    for reentrant, twin in copies.items():
        twin.gradient_checkpointing_enable({"use_reentrant": reentrant})
        on_share(twin, batch).loss.backward()
        assert gradient_gap(gradients(twin), expected) < 0.01
    assert gradient_gap(gradients(model), expected) == 0
    with pytest.raises(TypeError, match="save its state_dict"):
        torch.save(model, io.BytesIO())


@scenario
def a_frozen_model_takes_the_ring_and_its_forward_may_be_called_as_peft_does(device, folder):
    model, batch = causal_lm(device, hidden_size=128).bfloat16(), batch_at(0, device)
    twin8.freeze(model, "fp8")
    with torch.no_grad():
        expected = call(model, **batch).loss.item()
        assert on_share(in_ring(model).forward, batch).loss.item() == pytest.approx(expected, 3e-3)


@scenario
def a_share_of_tokens_gives_that_share_of_the_logits(device, folder):
    """The window spans several chunks, and only rank 0 has the positions that rescale RoPE."""
    factors = {"short_factor": [1.0] * 32, "long_factor": [4.0] * 32, "factor": 2.0}
    longrope = {"rope_type": "longrope", "original_max_position_embeddings": 22, **factors}
    dynamic = {"rope_type": "dynamic", "factor": 64.0}
    capped = {"attn_logit_softcapping": 2.0, "query_pre_attn_scalar": 16, "num_hidden_layers": 2}
    experts = {"num_local_experts": 2, "num_experts_per_tok": 2}
    group, ids = dist.group.WORLD, tokens(0, device, batch=1, length=24)
    whole = {"input_ids": ids, "position_ids": torch.arange(24, device=device)[None]}
    for family, sizes in (
        ("llama", {"rope_parameters": longrope, "max_position_embeddings": 44}),
        ("llama", {"rope_parameters": dynamic, "max_position_embeddings": 22}),
        ("gemma2", {"sliding_window": 14, **capped}),
        ("gpt_oss", {"sliding_window": 5, **experts}),  # it has sinks
        ("gpt2", {"bos_token_id": 0, "eos_token_id": 0}),
    ):
        model = causal_lm(device, family, initializer_range=0.15, **sizes).eval()
        model.to(torch.bfloat16 if device == "cuda" else torch.float32)
        model.set_attn_implementation("eager")
        model.set_experts_implementation("eager")
        ring = in_ring(copy.deepcopy(model), **ONLY_RING)
        with torch.no_grad():
            own = call(ring, **{name: shard_sequence(x, group, 1) for name, x in whole.items()})
            gap = distance(unshard_sequence(own.logits, group, 1), call(model, **whole).logits)
        within(f"logits of {family}", gap, 0.08)


@scenario
def the_ring_sends_about_half_of_bf16s_bytes(device, folder):
    ranks, length = dist.get_world_size(), 256
    model, ids = in_ring(causal_lm(device).bfloat16()), tokens(0, device, 1, length * ranks)
    with mock.patch.object(dist, "batch_isend_irecv", wraps=dist.batch_isend_irecv) as batches:
        on_share(model, {"input_ids": ids})
    ops = [op for each in batches.call_args_list for op in each.args[0] if op.op is dist.isend]
    in_bf16 = (ranks - 1) * 2 * length * 64 * torch.bfloat16.itemsize
    assert len(ops) == ranks - 1
    within("bytes over bf16's", sum(op.tensor.nbytes for op in ops) / in_bf16, 0.55)


@scenario
def a_fault_in_one_ranks_call_raises_on_every_rank(device, folder):
    model, group = in_ring(causal_lm(device)), dist.group.WORLD
    ids = tokens(0, device, length=16)
    share = shard_batch({"input_ids": ids, "labels": ids}, group)
    own, is_last = share["input_ids"], dist.get_rank() == dist.get_world_size() - 1
    hole = torch.ones_like(own).index_fill(1, own.new_zeros(1), 0)
    share["attention_mask"] = torch.ones_like(own)
    for message, fault in {
        "share of position_ids": {"position_ids": None},
        "shifted before": {"labels": own, "shift_labels": None},
        "packed documents": {"position_ids": share["position_ids"] * 0},
        "packed documents .got cu_seq": {"cu_seq_lens_q": own[0]},
        "on the right": {"attention_mask": hole, "shift_labels": own.where(hole > 0, -100)},
        "labels of padding": {"attention_mask": hole},
        "tokens' shape": {"attention_mask": hole[:, None, None]},
        "KV cache": {"past_key_values": transformers.DynamicCache()},
        "got use_cache": {"use_cache": True},
        "load-balancing": {"output_router_logits": True},
        "input_ids must be from 0 to 63": {"input_ids": own + 64},
        "shift_labels must be from 0 to 63": {"shift_labels": own + 64},
        "like arguments": {"shift_labels": None},
    }.items():
        with pytest.raises(ValueError, match=message):
            call(model, **share | (fault if is_last else {}))
    with pytest.raises(ValueError, match="only its share"):
        call(model.model, input_ids=ids, position_ids=torch.arange(16, device=device)[None])
    for use_cache in (True, False):
        with pytest.raises(ValueError, match="generate"):
            model.generate(ids, attention_mask=ids >= 0, max_new_tokens=1, use_cache=use_cache)
    learnt = in_ring(causal_lm(device, "gpt2", n_positions=15, bos_token_id=0, eos_token_id=0))
    with pytest.raises(ValueError, match="position_ids must be from 0 to 14"):
        call(learnt, **share)
    with pytest.raises(ValueError, match="checksum"):
        shard_batch({"input_ids": ids + is_last}, group)
    with pytest.raises(ValueError, match="pixel_values"):
        shard_batch({"input_ids": ids, "pixel_values": ids if is_last else None}, group)
    model.model.layers[0].self_attn.attention_dropout = 0.1 * is_last
    with pytest.raises(ValueError, match="attention dropout"):
        call(model, **share)
    assert call(model.eval(), **share).loss.isfinite()
    if is_last:
        model.set_attn_implementation("sdpa")
    with pytest.raises(ValueError, match='it is now "sdpa"'):
        call(model, **share)


@scenario
def tensor_parallelism_needs_other_ranks_than_the_ring(device, folder):
    mesh = init_device_mesh(device, (2, dist.get_world_size() // 2), mesh_dim_names=("cp", "tp"))
    group, ids = mesh["cp"].get_group(), tokens(0, device)
    share = shard_batch({"input_ids": ids, "labels": ids}, group)

    def loss_with(axis):
        model = in_ring(causal_lm(device), group)
        columns = ColwiseParallel(output_layouts=Replicate())
        parallelize_module(model.model.layers[0].mlp.up_proj, mesh[axis], columns)
        return call(model, **share).loss.item()

    expected = causal_lm(device)(ids, labels=ids).loss.item()
    assert loss_with("tp") == pytest.approx(expected, rel=0.01)
    with pytest.raises(ValueError, match="and tensor parallelism both span the ranks"):
        loss_with("cp")


@scenario.on(2)
def the_ring_also_refuses_a_packed_style_over_its_ranks(device, folder):
    plain, group = causal_lm(device), dist.group.WORLD
    # Every layer gets it, since transformers would give any other an ordinary style.
    layers = [name for name, each in plain.named_modules() if isinstance(each, torch.nn.Linear)]
    plan = {name.replace(".0.", ".*."): "packed_colwise" for name in layers}
    model = in_ring(loaded(device, folder, "packed ring", plain, plan), group)
    with pytest.raises(ValueError, match="and tensor parallelism both span the ranks"):
        call(model, **shard_batch({"input_ids": tokens(0, device)}, group))


@scenario
def other_models_are_refused_and_left_as_they_were(device, folder):
    convolving = causal_lm(device)
    if dist.get_rank() == 1:
        convolving.model.layers[0].mixer = torch.nn.Conv1d(4, 4, 3)
    config = causal_lm(device).config
    for message, model in {
        "Conv1d at model.layers.0.mixer": convolving,
        "layers of the type conv": causal_lm(device, "lfm2", layer_types=["conv"]),
        "AttentionInterface": causal_lm(device, "bloom"),
        "a head that": transformers.LlamaForSequenceClassification(config),
        "model of transformers": torch.nn.Sequential(torch.nn.Linear(16, 16)),
        "earlier tokens": causal_lm(device, "roberta", is_decoder=True),
        "recipe": causal_lm(device),
    }.items():
        before = [(type(each), dict(vars(each))) for each in model.modules()]
        with pytest.raises(ValueError, match=message):
            in_ring(model, recipe="none" if message == "recipe" else "rowwise")
        assert before == [(type(each), vars(each)) for each in model.modules()]


@scenario
def a_model_that_shares_the_config_keeps_its_attention(device, folder):
    first, ids = causal_lm(device), tokens(0, device)
    second = type(first)(first.config).to(device)
    expected = second(ids).logits
    in_ring(first)
    assert torch.equal(second(ids).logits, expected)
    with pytest.raises(ValueError, match="built from the config"):
        type(first)(first.config).to(device)(ids)


if __name__ == "__main__":
    scenario.run_on_every_rank()
