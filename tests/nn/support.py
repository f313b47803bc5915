"""The layers' recipes written out in float64, with ml_dtypes for the rounding, and small models."""

import re
from itertools import product
from pydoc_data.topics import topics

import ml_dtypes
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import twin8
from tests.support import unavailable

RECIPES = ["rowwise", "tensorwise", "delayed", "blockwise"]
FORMATS = {"e4m3": (ml_dtypes.float8_e4m3fn, 448), "e5m2": (ml_dtypes.float8_e5m2, 57344)}

GPU = pytest.param("gpu", marks=pytest.mark.gpu)
each_recipe = pytest.mark.parametrize("recipe", RECIPES)
with_kernels = pytest.mark.parametrize("backend", ["reference", "gfx942", GPU], indirect=True)
unemulated = pytest.mark.parametrize("backend", ["reference", GPU], indirect=True)


def peaks(magnitudes, recipe, is_weight):
    """For each element, the largest of those that share its scale. K runs along the rows."""
    if recipe != "blockwise":
        return magnitudes.max(axis=1 if recipe == "rowwise" else None, keepdims=True, initial=0)
    found, height = np.empty_like(magnitudes), 128 if is_weight else 1
    for top, left in product(range(0, len(found), height), range(0, found.shape[1], 128)):
        block = np.s_[top : top + height, left : left + 128]
        found[block] = magnitudes[block].max()
    return found


def rounded(matrix, recipe, role="input"):
    """`role` is "input", "weight" or "gradient"."""
    is_wide = role == "gradient" and recipe in ("tensorwise", "delayed")
    dtype, largest = FORMATS["e5m2" if is_wide else "e4m3"]
    values = matrix.detach().float().cpu().numpy()
    peak = peaks(np.abs(values), recipe, role == "weight")
    scale = np.maximum(peak, np.float32(2**-100)) / np.float32(largest)
    codes = (values * (np.float32(1) / scale)).clip(-largest, largest).astype(dtype)
    return torch.from_numpy(codes.astype(np.float64) * scale)


class RoundedGemm(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight, recipe):
        ctx.saved = x, weight, recipe
        return rounded(x, recipe) @ rounded(weight, recipe, "weight").T

    @staticmethod
    def backward(ctx, grad):
        x, weight, recipe = ctx.saved
        of_x = rounded(grad, recipe, "gradient") @ rounded(weight.T, recipe, "weight").T
        return of_x, rounded(grad.T, recipe, "gradient") @ rounded(x.T, recipe).T, None


def in_float64(layer, x, grad):
    """What `step` should give for a twin8 layer whose scales are measured."""
    named = {"x": x, **dict(layer.named_parameters())}
    t = {name: each.detach().double().cpu().requires_grad_() for name, each in named.items()}
    rows = t["x"].reshape(-1, x.shape[-1])
    if isinstance(layer, twin8.nn.GatedMLP):
        recipe = layer.up_proj.recipe
        joined = torch.cat([t["gate_proj.weight"], t["up_proj.weight"]])  # they share their scales
        gate, up = RoundedGemm.apply(rows, joined, recipe).chunk(2, 1)
        act = {"gelu": lambda x: F.gelu(x, approximate="tanh"), "silu": F.silu, "relu": F.relu}
        y = RoundedGemm.apply(act[layer._twin8_act](gate) * up, t["down_proj.weight"], recipe)
    else:
        if "norm_weight" in t:
            norm = F.rms_norm if layer.norm == "rms" else F.layer_norm
            rows = norm(rows, x.shape[-1:], t["norm_weight"], eps=layer.eps) + t.get("norm_bias", 0)
        y = RoundedGemm.apply(rows, t["weight"], layer.recipe) + t.get("bias", 0)
    y = y.view(grad.shape)
    return [y.detach(), *torch.autograd.grad(y, list(t.values()), grad.double().cpu())]


def step(model, x, grad=None, call=None):
    """The output, and the gradients of x and of each parameter that has one."""
    model.zero_grad()
    x = x.detach().requires_grad_()
    y = model(x) if call is None else call(x)
    y.backward(y.detach().sin() if grad is None else grad)
    return [y.detach(), x.grad, *(p.grad for p in model.parameters() if p.requires_grad)]


def distance(got, expected):
    got, expected = got.detach().double().cpu(), expected.detach().double().cpu()
    return ((got - expected).norm() / expected.norm().clamp(min=1e-300)).item()


def assert_near(got, expected, most):
    for i, (a, b) in enumerate(zip(got, expected, strict=True)):
        assert a.shape == b.shape, i
        assert distance(a, b) <= most, i


def assert_identical(got, expected):
    torch.testing.assert_close(got, expected, rtol=0, atol=0)


class Mlp(nn.Module):
    def __init__(self, hidden=32, intermediate=48, act=None, bias=False):
        super().__init__()
        self.gate_proj = nn.Linear(hidden, intermediate, bias)
        self.up_proj = nn.Linear(hidden, intermediate, bias)
        self.down_proj = nn.Linear(intermediate, hidden)
        self.act_fn = act or nn.SiLU()

    def forward(self, hidden_state):
        gated = self.act_fn(self.gate_proj(hidden_state)) * self.up_proj(hidden_state)
        return self.down_proj(gated)


def plain_model(seed=0, inputs=32):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(inputs, 32), nn.LayerNorm(32), Mlp(), nn.Linear(32, 15))


def every_layer(recipe, device, seed=0):
    model = plain_model(seed)
    twin8.convert(model, recipe)
    return model.append(twin8.nn.NormLinear(15, 16, recipe=recipe)).to(device)


def states_of(model):
    return [each for each in model.modules() if isinstance(each, twin8.DelayedScaling)]


def model_and_english(transformers, name="openai-community/gpt2"):
    """A pretrained model in fp32, and 512 tokens of Python's language reference."""
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(name)
        model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    except OSError as error:
        unavailable(f"{name} could not be fetched: {str(error)[:100]}")
    english = re.sub(r"\s+", " ", topics["objects"])
    return model, tokenizer(english, return_tensors="pt").input_ids[:, :512]
