"""A decoder layer with Llama's names, whose parts a subclass can change, and checks of models."""

import copy

import torch
import torch.nn.functional as F
from torch import nn

import twin8
from tests.nn.support import Mlp, distance
from tests.nn.unrounded import no_rounding
from twin8.nn.fusion.blocks import AfterAttention

RECIPES = ["rowwise", "tensorwise", "delayed", "blockwise"]
WIDTH, HEAD = 32, 8


class Norm(nn.Module):
    def __init__(self, *shape):
        super().__init__()
        self.weight, self.eps = nn.Parameter(torch.ones(shape)), 0.01

    def unit(self, x):
        wide = x.float()
        return (wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + self.eps)).to(x.dtype)

    def forward(self, x):
        return self.weight * self.unit(x)


class Kernels:
    """A trace does not look into a plain object's methods."""

    def attend(self, q, k, v, scale=None):
        return F.scaled_dot_product_attention(q, k, v, None, 0, True, scale=scale, enable_gqa=True)

    def nothing(self):
        return None


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.q_proj, self.o_proj = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH)
        self.k_proj, self.v_proj = nn.Linear(WIDTH, 2 * HEAD, False), nn.Linear(WIDTH, 2 * HEAD)
        self.q_norm, self.k_norm, self.kernels = Norm(HEAD), Norm(HEAD), Kernels()

    def heads(self, x, layer):
        return layer(x).view(*x.shape[:-1], -1, HEAD).transpose(1, 2)

    def rope(self, x, cos, sin):
        half = x.shape[-1] // 2
        turned = torch.cat((-x[..., half:], x[..., :half]), dim=-1)
        return x * cos.unsqueeze(1) + turned * sin.unsqueeze(1)

    def attend(self, q, k, v, **extras):
        return self.kernels.attend(q, k, v)

    def forward(self, x, angles, **extras):
        cos, sin = angles
        v = self.heads(x, self.v_proj)
        q = self.rope(self.q_norm(self.heads(x, self.q_proj)), cos, sin)
        k = self.rope(self.k_norm(self.heads(x, self.k_proj)), cos, sin)
        attended = self.attend(q, k, v, **extras).transpose(1, 2)
        return self.o_proj(attended.reshape(*x.shape[:-1], -1))


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.input_layernorm, self.self_attn = Norm(WIDTH), Attention()
        self.post_attention_layernorm, self.mlp = Norm(WIDTH), Mlp(WIDTH, 48)

    def add(self, x, branch):
        return x + branch

    def forward(self, x, angles, **extras):
        x = self.add(x, self.self_attn(self.input_layernorm(x), angles, **extras))
        return self.add(x, self.mlp(self.post_attention_layernorm(x)))


def noise(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def disturbed(model):
    """No norm weight stays 1 and no bias 0, and each branch is as large as the residual stream."""
    for i, p in enumerate(model.parameters()):
        values = noise(*p.shape, seed=i)
        p.data = (values / p.shape[-1] ** 0.5 if p.ndim > 1 else p.data + values / 4).to(p)
    return model


def converted(plain, *recipe, **options):
    twin8.convert(model := copy.deepcopy(plain), *recipe, **options)
    return model


def inputs(batch=2, length=5, dtype=torch.float32, device="cpu"):
    x, angles = noise(batch, length, WIDTH), noise(2, batch, length, HEAD, seed=1)
    return x.to(device, dtype), tuple(angles.to(device, dtype))


def ran_fused(output):
    """A layer with experts adds their output to the node's."""
    node = output.grad_fn
    if type(node).__name__ == "AddBackward0":
        node = node.next_functions[0][0]
        return type(node).__name__ == "_NodeBackward" and isinstance(node.block, AfterAttention)
    return type(node).__name__ == "_NodeBackward"


def gradients(model, output):
    """By name, with the output, of a loss in which each of its elements has its own weight."""
    model.zero_grad()
    output.backward(noise(*output.shape, seed=2).to(output))
    grads = {name: p.grad for name, p in model.named_parameters() if p.grad is not None}
    return {"output": output.detach(), **grads}


def assert_agree(got, expected, most=1e-4):
    assert got.keys() == expected.keys()
    assert {name: got[name].dtype for name in got} == {name: expected[name].dtype for name in got}
    distances = {name: distance(got[name], expected[name]) for name in got}
    assert all(each <= most for each in distances.values()), distances


@no_rounding()
def assert_layers_agree(layer, plain, fused, *arguments, most=1e-4, **extras):
    results = []
    for each in (plain, layer):
        x, angles = copy.deepcopy(arguments) or inputs()
        torch.manual_seed(0)
        output = each(x.requires_grad_().clone(), angles, **extras)
        results.append({**gradients(each, output), "x": x.grad})
    assert ran_fused(output) == fused, output.grad_fn
    assert_agree(*reversed(results), most)
