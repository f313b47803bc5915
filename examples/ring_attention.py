"""Trains a small model on one sequence that the ranks share, with attention in FP8.

    torchrun --standalone --nproc-per-node 2 examples/ring_attention.py

Each rank takes a GPU of either vendor. With too few GPUs, all use the CPU.
"""

import argparse
import os

import torch
import torch.distributed as dist

# PyTorch would import this later, and its default arguments would then keep the group alive.
# Gloo's threads can abort the process if they are still running when Python exits.
import torch.distributed.nn
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import twin8
from twin8.distributed import shard_sequence

VOCABULARY, WIDTH, HEAD_SIZE, PERIOD = 64, 256, 64, 37


class Model(nn.Module):
    def __init__(self, tokens: int, group: dist.ProcessGroup) -> None:
        super().__init__()
        self.group = group
        self.words, self.places = nn.Embedding(VOCABULARY, WIDTH), nn.Embedding(tokens, WIDTH)
        self.qkv, self.head = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, VOCABULARY)

    def forward(self, tokens: torch.Tensor, positions: torch.Tensor) -> torch.Tensor:
        x = self.words(tokens) + self.places(positions)
        q, k, v = self.qkv(x).unflatten(2, (3, -1, HEAD_SIZE)).permute(2, 0, 3, 1, 4)
        mixed = twin8.attention(q, k, v, is_causal=True, group=self.group)  # sees every rank's keys
        return self.head(x + mixed.transpose(1, 2).flatten(2))


def train(length: int, steps: int, device: torch.device, group: dist.ProcessGroup) -> None:
    torch.manual_seed(0)
    model = DistributedDataParallel(Model(length, group).to(device))
    optimizer = torch.optim.AdamW(model.parameters(), lr=2e-3)

    # Positions and next tokens are those of the whole sequence, so they are found before sharding.
    positions = torch.arange(length + 1)[None]
    text = torch.randint(VOCABULARY, (PERIOD,))[positions % PERIOD]
    tokens, targets, positions = (
        shard_sequence(each, group, dim=1).to(device)
        for each in (text[:, :-1], text[:, 1:], positions[:, :-1])
    )
    if dist.get_rank() == 0:
        print(f"{length} tokens over {group.size()} ranks, on {device.type}")
    for step in range(steps):
        with torch.autocast(device.type, torch.bfloat16):
            loss = F.cross_entropy(model(tokens, positions)[0], targets[0])
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        dist.all_reduce(total := loss.detach())
        if dist.get_rank() == 0 and (step % 5 == 0 or step == steps - 1):
            print(f"step {step}: loss {total.item() / group.size():.3f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--tokens", type=int, default=2048, help="a multiple of twice the ranks")
    parser.add_argument("--steps", type=int, default=30)
    options = parser.parse_args()
    if "LOCAL_RANK" not in os.environ:
        parser.error("start it with: torchrun --standalone --nproc-per-node 2")

    device = torch.device("cpu")
    if torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"]):
        torch.cuda.set_device(device := torch.device("cuda", int(os.environ["LOCAL_RANK"])))
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
    train(options.tokens, options.steps, device, dist.group.WORLD)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
