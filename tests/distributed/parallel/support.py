"""A mesh, a tiny Llama, its training, and a count of what collectives move."""

import functools
import math
from typing import NamedTuple

import torch
import torch.distributed as dist
import transformers
from torch.distributed.device_mesh import init_device_mesh
from torch.utils._python_dispatch import TorchDispatchMode
from transformers.models.llama import modeling_llama  # noqa: F401  before the ranks are forked

import twin8
from tests.nn.support import distance

VOCABULARY = 64
SIZES = {
    **{"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 1, "head_dim": 16},
    **{"num_attention_heads": 4, "num_key_value_heads": 4, "vocab_size": VOCABULARY},
}


@functools.cache
def mesh_of(device, *shape):
    if len(shape) < 2:
        return init_device_mesh(device, (dist.get_world_size(),))
    return init_device_mesh(device, shape, mesh_dim_names=("outer", "inner"))


def tell(what, *figures):
    if dist.get_rank() == 0:
        shown = (f"{each:.4g}" if isinstance(each, float) else each for each in figures)
        print(f"{dist.get_world_size()} ranks: {what}", *shown, flush=True)


def causal_lm(device, family="llama", **sizes):
    """The same on every rank."""
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, **SIZES | {"use_cache": False} | sizes)
    return transformers.AutoModelForCausalLM.from_config(config).to(device)


def tokens(step, device, batch=4, length=16):
    """Counting from a random start, which a tiny model learns in a few steps."""
    starts = torch.randint(VOCABULARY, (batch, 1), generator=torch.Generator().manual_seed(step))
    return ((starts + torch.arange(length)) % VOCABULARY).to(device)


def whole(tensor):
    placements = getattr(tensor, "placements", ())
    if len(placements) == 1 and (count := getattr(placements[0], "split_factor", None)):
        # PyTorch 2.11 cannot gather transformers' packed [gate | up].
        own, dim = tensor.to_local().contiguous(), placements[0].dim
        parts = [torch.empty_like(own) for _ in range(tensor.device_mesh.size())]
        dist.all_gather(parts, own, tensor.device_mesh.get_group())
        return torch.cat([each.chunk(count, dim)[i] for i in range(count) for each in parts], dim)
    return tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor


def gradients(model):
    return {n: whole(p.grad).clone() for n, p in model.named_parameters() if p.grad is not None}


def train(model, loss_at, steps=20, group=None):
    """Gives each step's loss, and the first step's gradients. `loss_at(step)` runs the model."""
    optimizer, losses = torch.optim.Adam(model.parameters(), 2e-3, foreach=False), []
    for step in range(steps):
        (loss := loss_at(step)).backward()
        if step == 0:
            first = gradients(model)
        optimizer.step()
        optimizer.zero_grad()
        twin8.update_scales(model, group)
        losses.append(whole(loss).item())
    return losses, first


def loss_gap(losses, expected):
    assert expected[-1] < 0.9 * expected[0], "nothing was learnt"
    return max(abs(a / b - 1) for a, b in zip(losses, expected, strict=True))


def gradient_gap(got, expected):
    assert got.keys() == expected.keys()
    return max(distance(got[name], expected[name]) for name in expected)


class Collective(NamedTuple):
    name: str
    dtype: torch.dtype
    bytes: int


class Traffic(TorchDispatchMode):
    """Notes each collective, with the bytes of its largest argument: what a gather receives."""

    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if any(hasattr(each, "full_tensor") for each in types):
            return NotImplemented  # so that DTensor's own collectives come back here
        result = op(*args, **kwargs or {})
        if "c10d" in op.namespace and "wait" not in op.__name__ and "wrap" not in op.__name__:
            tensors = [torch.utils._pytree.tree_leaves(each) for each in (*args, result)]
            tensors = [[t for t in each if isinstance(t, torch.Tensor)] for each in tensors]
            if largest := max(tensors, key=_bytes):
                name = op.__name__.replace("_", "")
                self.seen.append(Collective(name, largest[0].dtype, _bytes(largest)))
        return result

    def bytes(self, name):
        """`name` is such as "allgather", "allreduce" or "alltoall"."""
        return sum(each.bytes for each in self.seen if name in each.name)


def _bytes(tensors):
    return sum(math.prod(each.shape) * each.itemsize for each in tensors)
