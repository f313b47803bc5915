"""A frozen base under FSDP2: `python -m tests.distributed.parallel.frozen_fsdp cpu FOLDER 2`."""

import copy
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
    set_model_state_dict,
)
from torch.distributed.fsdp import fully_shard

import twin8
from tests.distributed.launch import Scenarios
from tests.distributed.parallel.fsdp import (
    IN_BF16,
    layers_of,
    loss_of,
    moved,
    sharded,
    train_alone,
    train_on_shares,
)
from tests.distributed.parallel.support import (
    Traffic,
    causal_lm,
    gradient_gap,
    gradients,
    loss_gap,
    mesh_of,
    tell,
    tokens,
    whole,
)
from tests.hf.checkpoint.formats.writers import FORMATS, write_llama
from tests.nn.support import assert_identical, distance, plain_model

scenario = Scenarios()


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


@scenario.on(2)
def adapters_on_a_sharded_base_train_like_one_rank(device, folder, scheme="fp8"):
    ranks, sizes = dist.get_world_size(), {"intermediate_size": 96, "initializer_range": 0.1}
    model, alone = (with_lora(frozen_lm(device, scheme, **sizes)) for _ in range(2))
    sharded(model, mesh_of(device))
    losses, first = train_on_shares(model, device, dist.get_rank(), ranks)
    if dist.get_rank() == 0:
        expected, its_first = train_alone(alone, device)
        gaps = loss_gap(losses, expected), gradient_gap(first, its_first)
        tell(f"LoRA on {scheme}; loss, gradients:", *gaps)
        assert gaps[0] < 0.01
        assert gaps[1] < (1e-3 if device == "cpu" else 0.1)


@scenario.on(2)
def no_cast_changes_a_sharded_base(device, folder):
    x = torch.randn(4, 32, generator=torch.Generator().manual_seed(0)).to(device).bfloat16()
    twin8.freeze(alone := plain_model().to(device), "int8")
    under_policy, cast_later = copy.deepcopy(alone), copy.deepcopy(alone)
    fully_shard(under_policy, mesh=mesh_of(device), mp_policy=IN_BF16)
    fully_shard(cast_later, mesh=mesh_of(device)).bfloat16()
    alone.bfloat16()
    with torch.inference_mode():
        assert_identical([under_policy(x), cast_later(x)], [alone(x)] * 2)


@scenario.on(2)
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


@scenario.on(2)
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


if __name__ == "__main__":
    scenario.run_on_every_rank()
