"""Trains a small transformers model in FP8 on several ranks.

    torchrun --standalone --nproc-per-node 2 examples/parallel.py --tensor 2

FSDP2 takes the ranks that --tensor and --context leave. Each rank uses a GPU of either vendor. With
too few GPUs, all use the CPU.
"""

import argparse
import os
from typing import Any

import torch
import torch.distributed as dist

# PyTorch would import this later, and its default arguments would then keep the group alive.
# Gloo's threads can abort the process if they are still running when Python exits.
import torch.distributed.nn
import transformers
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import twin8

VOCABULARY = 64


def tiny_model(experts: int) -> Any:
    sizes = {"hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 2, "head_dim": 32}
    sizes |= {"num_attention_heads": 4, "num_key_value_heads": 4, "vocab_size": VOCABULARY}
    sizes |= {"num_local_experts": experts} if experts else {}
    config = transformers.AutoConfig.for_model("mixtral" if experts else "llama", **sizes)
    config.use_cache = False
    torch.manual_seed(0)
    return transformers.AutoModelForCausalLM.from_config(config)


def parallelize(model: Any, mesh: DeviceMesh, experts: int) -> None:
    """The mesh has the axes data, context and tensor."""
    context = mesh["context"].get_group() if mesh["context"].size() > 1 else None
    twin8.convert(model, fp8_all_gather=True, context_parallel=context)

    # The ranks of a context have different tokens too, so FSDP2 shards over both axes.
    sizes = mesh.size(0) * mesh.size(1), mesh.size(2)
    weights = init_device_mesh(mesh.device_type, sizes, mesh_dim_names=("fsdp", "tensor"))
    columns = "self_attn.[qkv]_proj", "mlp.gate_proj", "mlp.up_proj"
    plan: dict[str, Any] = dict.fromkeys(columns, ColwiseParallel())
    plan |= dict.fromkeys(("self_attn.o_proj", "mlp.down_proj"), RowwiseParallel())
    policy, split = MixedPrecisionPolicy(torch.bfloat16, torch.float32), set()
    for layer in model.model.layers:
        if experts:
            parallelize_module(
                layer.mlp.experts, weights["fsdp"], twin8.distributed.ExpertParallel()
            )
            split |= set(layer.mlp.experts.to(torch.bfloat16).parameters())
        elif weights["tensor"].size() > 1:
            parallelize_module(layer, weights["tensor"], plan)
    for module in *model.model.layers, model:
        fully_shard(module, mesh=weights["fsdp"], mp_policy=policy, ignored_params=split)


def train(options: argparse.Namespace, device: torch.device) -> None:
    sizes = (
        dist.get_world_size() // (options.context * options.tensor),
        options.context,
        options.tensor,
    )
    mesh = init_device_mesh(device.type, sizes, mesh_dim_names=("data", "context", "tensor"))
    parallelize(model := tiny_model(options.experts).to(device), mesh, options.experts)
    # PyTorch's foreach kernels take no mix of meshes.
    optimizer = torch.optim.AdamW(model.parameters(), lr=2e-3, foreach=False)
    if dist.get_rank() == 0:
        print("{} data x {} context x {} tensor ranks, on {}".format(*sizes, device.type))

    seeded = torch.Generator().manual_seed(mesh["data"].get_local_rank())
    for step in range(options.steps):
        starts = torch.randint(VOCABULARY, (2, 1), generator=seeded)
        text = ((starts + torch.arange(options.tokens)) % VOCABULARY).to(device)  # it counts
        batch: dict[str, Any] = {"input_ids": text, "labels": text}
        if options.context > 1:
            batch = twin8.distributed.shard_batch(batch, mesh["context"].get_group())
        (loss := model(**batch).loss).backward()
        optimizer.step()
        optimizer.zero_grad()
        if dist.get_rank() == 0 and (step % 5 == 0 or step == options.steps - 1):
            print(f"step {step}: loss {loss.item():.3f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--tensor", type=int, default=1, choices=(1, 2, 4), help="ranks of a layer")
    parser.add_argument("--context", type=int, default=1, help="ranks of a sequence")
    parser.add_argument("--experts", type=int, default=0, help="experts to split among all ranks")
    parser.add_argument("--tokens", type=int, default=128)
    parser.add_argument("--steps", type=int, default=20)
    options = parser.parse_args()
    if "LOCAL_RANK" not in os.environ:
        parser.error("start it with: torchrun --standalone --nproc-per-node 2")
    if options.context < 1 or int(os.environ["WORLD_SIZE"]) % (options.tensor * options.context):
        parser.error("--tensor times --context must divide the number of ranks")
    if options.experts and options.tensor > 1:
        parser.error("this example does not combine --experts with --tensor")

    device = torch.device("cpu")
    if torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"]):
        torch.cuda.set_device(device := torch.device("cuda", int(os.environ["LOCAL_RANK"])))
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
    train(options, device)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
