"""Layers with Llama's names compute what their code says, and are fused only if that is Llama's."""

import copy
import types

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import twin8
from tests.nn.decoder import (
    HEAD,
    WIDTH,
    Attention,
    Layer,
    Norm,
    assert_layers_agree,
    converted,
    disturbed,
    inputs,
    noise,
    ran_fused,
)
from tests.nn.support import Mlp

VARIANTS = []


def variant(owner, method, reason=None):
    """The function replaces a method. `reason` is a part of the report's, if it is not fused."""

    def add(function):
        VARIANTS.append(pytest.param(owner, method, function, reason, id=function.__name__))
        return function

    return add


def layer_with(owner, method, function):
    layer, kind = Layer(), type(owner.__name__, (owner,), {method: function})
    for module in layer.modules():
        if type(module) is owner:
            module.__class__ = kind
    return disturbed(layer)


@variant(Layer, "add")
def branch_first(self, x, branch):
    return torch.add(branch, F.dropout(x, 0.0))


@variant(Layer, "add", "a multiplier, a dropout")
def residual_multiplier(self, x, branch):
    return x + branch * 0.22


@variant(Layer, "add", "residual connections")
def residual_alpha(self, x, branch):
    return torch.add(x, branch, alpha=0.22)


@variant(Layer, "add", "a multiplier, a dropout")
def residual_dropout(self, x, branch):
    return x + F.dropout(branch, 0.5, self.training)


@variant(Layer, "add", "changes dtype")
def fp32_residual(self, x, branch):
    return x.float() + branch


@variant(Layer, "add", "in place")
def residual_in_place(self, x, branch):
    branch += x
    return branch


@variant(Layer, "add", "computes more")
def branch_changed_in_place(self, x, branch):
    branch.mul_(0.5)
    return x + branch


@variant(Layer, "add", "dtype")
def dtype_by_identity(self, x, branch):
    return x + 2 * branch if x.dtype is torch.float32 else x + branch


@variant(Layer, "forward", "residual connections")
def parallel_branches(self, x, angles):
    attended = self.self_attn(self.input_layernorm(x), angles)
    return x + attended + self.mlp(self.post_attention_layernorm(x))


@variant(Layer, "forward", "residual connections do not start")
def normed_residual(self, x, angles):
    x = self.input_layernorm(x)
    x = x + self.self_attn(x, angles)
    return x + self.mlp(self.post_attention_layernorm(x))


@variant(Layer, "forward")
def one_norm_for_both(self, x, angles):
    x = x + self.self_attn(self.input_layernorm(x), angles)
    return x + self.mlp(self.input_layernorm(x))


@variant(Layer, "forward")
def cos_and_sin_swapped(self, x, angles):
    return Layer.forward(self, x, (angles[1], angles[0]))


@variant(Layer, "forward", "not among its arguments")
def scaled_angles(self, x, angles):
    return Layer.forward(self, x, (angles[0] * 2, angles[1] * 2))


@variant(Norm, "forward")
def one_plus_weight(self, x):
    return self.unit(x) * (1.0 + self.weight)


@variant(Norm, "forward", "RMSNorm")
def two_plus_weight(self, x):
    return self.unit(x) * (2 + self.weight)


@variant(Norm, "unit", "RMSNorm")
def eps_outside_the_root(self, x):
    return x * (torch.rsqrt(x.pow(2).mean(-1, keepdim=True)) + self.eps)


@variant(Norm, "unit", "RMSNorm")
def mean_over_tokens(self, x):
    return x * torch.rsqrt(x.pow(2).mean(-2, keepdim=True) + self.eps)


@variant(Norm, "unit", "calls layer_norm, in input_layernorm")
def layer_norm(self, x):
    return F.layer_norm(x, (x.shape[-1],))


@variant(Norm, "forward")
def torchs_rms_norm(self, x):
    return F.rms_norm(x, (x.shape[-1],), self.weight, self.eps)


@variant(Attention, "rope", "calls stack, in self_attn")
def interleaved_rope(self, x, cos, sin):
    turned = torch.stack((-x[..., 1::2], x[..., ::2]), -1).flatten(-2)
    return x * cos.unsqueeze(1) + turned * sin.unsqueeze(1)


@variant(Attention, "rope", "RoPE")
def rope_of_even_and_odd(self, x, cos, sin):
    turned = torch.cat((-x[..., 1::2], x[..., ::2]), -1)
    return x * cos.unsqueeze(1) + turned * sin.unsqueeze(1)


@variant(Attention, "rope", "RoPE")
def partial_rope(self, x, cos, sin):
    turned = Attention.rope(self, x[..., :4], cos[..., :4], sin[..., :4])
    return torch.cat((turned, x[..., 4:]), -1)


@variant(Attention, "rope", "RoPE")
def rope_the_other_way(self, x, cos, sin):
    half = x.shape[-1] // 2
    return x * cos.unsqueeze(1) + torch.cat((x[..., half:], -x[..., :half]), -1) * sin.unsqueeze(1)


@variant(Attention, "heads", "three projections")
def clamped_projections(self, x, layer):
    return layer(x).clamp(-1, 1).view(*x.shape[:-1], -1, HEAD).transpose(1, 2)


@variant(Attention, "heads", "computes more")
def projections_clamped_in_place(self, x, layer):
    (y := layer(x)).clamp_(-1, 1)
    return y.view(*x.shape[:-1], -1, HEAD).transpose(1, 2)


@variant(Attention, "heads", "three projections")
def heads_without_a_transpose(self, x, layer):
    return layer(x).view(x.shape[0], -1, x.shape[1], HEAD)


@variant(Attention, "heads")
def sizes_by_a_call(self, x, layer):
    batch, length, _ = x.size()
    return layer(x).view(batch, length, -1, HEAD).transpose(1, 2)


@variant(Attention, "attend")
def more_after_rope(self, q, k, v):
    return self.kernels.attend(q.mul_(3), k.clamp(-1, 1), v.mul_(self.k_norm.weight)).tanh()


@variant(Attention, "attend", "None")
def result_is_none(self, q, k, v):
    scale = self.kernels.nothing()
    return self.kernels.attend(q, k, 2 * v if scale is None else v, scale)


@variant(Attention, "attend", "computes more")
def unused_result_is_none(self, q, k, v):
    return self.kernels.attend(q, k, 2 * v if self.kernels.nothing() is None else v)


@variant(Attention, "attend", "retains_grad")
def attribute_is_false(self, q, k, v):
    return self.kernels.attend(q, k, 2 * v if q.retains_grad is False else v)


@variant(Attention, "attend", "may differ from call to call")
def branch_on_the_length(self, q, k, v):
    return self.kernels.attend(q, k, 2 * v if q.shape[2] > 4 else v)


@variant(Mlp, "forward", "its MLP is not just")
def clamped_gate(self, x):
    return self.down_proj(F.silu(self.gate_proj(x).clamp(max=0.5)) * self.up_proj(x))


@variant(Mlp, "forward")
def mlp_in_place(self, x):
    gated = F.silu(self.up_proj(x), inplace=True)
    gated *= self.gate_proj(x)
    return self.down_proj(gated)


@pytest.mark.parametrize(("owner", "method", "function", "reason"), VARIANTS)
def test_a_variant_is_right_and_the_report_says_why(owner, method, function, reason):
    layer = copy.deepcopy(plain := layer_with(owner, method, function))
    fate = str(twin8.convert(layer)).splitlines()[1].split(maxsplit=2)[2]
    assert_layers_agree(layer, plain, fused=reason is None)
    if reason is None:
        assert fate == "fused as one layer"
    else:
        assert fate.startswith("not fused as one layer: ")
        assert reason in fate


def per_head_weights(attention):
    attention.q_norm, attention.k_norm = Norm(4, 1, HEAD), Norm(2, 1, HEAD)


@pytest.mark.parametrize(
    ("change", "fused"),
    [
        (per_head_weights, False),
        (lambda attention: setattr(attention, "k_norm", Norm(1)), False),
        (lambda attention: setattr(attention, "k_norm", nn.Identity()), False),
        (lambda attention: setattr(attention.k_norm, "eps", 0.5), False),
        (lambda attention: setattr(attention, "k_norm", attention.q_norm), True),
        (lambda attention: setattr(attention, "k_proj", attention.v_proj), True),
        (lambda attention: setattr(attention, "q_norm", nn.RMSNorm(HEAD, 0.01)), True),
        (lambda attention: setattr(attention, "q_norm", nn.RMSNorm(HEAD)), False),
    ],
)
def test_other_children(change, fused):
    change((plain := Layer()).self_attn)
    assert_layers_agree(converted(disturbed(plain)), plain, fused)


def test_an_argument_that_is_none_chooses_the_branch():
    def attend(self, q, k, v, gain=None, flag=False):
        return self.kernels.attend(q, -k if flag is True else k, v if gain is None else gain * v)

    layer = converted(plain := layer_with(Attention, "attend", attend))
    for extras in 2 * [
        {},
        {"gain": 2},
        {"gain": None},
        {"gain": 3},
        {"flag": True},
        {"flag": False},
    ]:
        assert_layers_agree(layer, plain, True, **extras)


def test_an_item_of_an_argument_is_none():
    def attend(self, q, k, v, options=None):
        return self.kernels.attend(
            q, k, 2 * v if options is not None and options["scale"] is None else v
        )

    layer = converted(plain := layer_with(Attention, "attend", attend))
    assert_layers_agree(layer, plain, True)
    assert_layers_agree(layer, plain, False, options={"scale": None})


class PagedCache:
    def update(self, k, kwargs):
        kwargs["scale"] = kwargs.pop("scales")[1]
        return k


def test_a_cache_changes_the_keywords_that_attention_gets():
    def attend(self, q, k, v, cache=None, drops=False, **kwargs):
        if cache is not None:
            k = cache.update(k, kwargs)
        if drops:
            del kwargs["scale"]
        return self.kernels.attend(q, k, v, **kwargs)

    layer = converted(plain := layer_with(Attention, "attend", attend))
    assert_layers_agree(layer, plain, True, cache=PagedCache(), scales=(1, 2))
    assert_layers_agree(layer, plain, False, cache=PagedCache(), scales=(1, 2), drops=True)


def test_a_list_equals_a_list():
    def add(self, x, branch):
        return x + 2 * branch if self.kinds == ["doubled"] else x + branch

    plain = layer_with(Layer, "add", add)
    plain.kinds = []
    layer = converted(plain)
    assert_layers_agree(layer, plain, True)
    for each in (layer, plain):
        each.kinds.append("doubled")
    assert_layers_agree(layer, plain, False)


def test_a_forward_that_keeps_a_record_still_does():
    def add(self, x, branch):
        self.record.append(1)
        return x + branch

    plain = layer_with(Layer, "add", add)
    plain.record = []
    layer = converted(plain)
    assert_layers_agree(layer, plain, False)
    assert layer.record == [1, 1]


def test_a_function_whose_code_is_reloaded():
    add = types.FunctionType(Layer.add.__code__, globals())
    layer = converted(plain := layer_with(Layer, "add", add))
    assert_layers_agree(layer, plain, True)
    add.__code__ = residual_multiplier.__code__
    assert_layers_agree(layer, plain, False)


def test_an_fp32_stream_with_bf16_weights():
    def forward(self, x):
        return self.weight * self.unit(x).to(self.weight.dtype)

    plain = layer_with(Norm, "forward", forward).bfloat16()
    layer, (x, angles) = converted(plain), inputs(dtype=torch.bfloat16)
    assert_layers_agree(layer, plain, True, x, angles, most=0.05)
    assert_layers_agree(layer, plain, False, x.float(), angles, most=0.05)


@pytest.mark.parametrize(
    ("change", "fused"),
    [
        (lambda x, angles: (x, [each[:1] for each in angles]), True),
        (lambda x, angles: (x.mT.contiguous().mT, [a.mT.contiguous().mT for a in angles]), True),
        (lambda x, angles: (x, [each[:, :1] for each in angles]), False),
        (lambda x, angles: (x, torch.stack(angles)), False),
        (lambda x, angles: (x, [each.requires_grad_() for each in angles]), False),
    ],
)
def test_arguments_of_other_kinds(change, fused):
    plain = disturbed(Layer())
    assert_layers_agree(converted(plain), plain, fused, *change(*inputs()))


def test_an_input_of_the_wrong_width_is_an_error():
    layer, (_, angles) = converted(Layer()), inputs()
    with pytest.raises(ValueError, match="a norm's weight"):
        layer(noise(2, 5, WIDTH + 8), angles)
    assert ran_fused(layer(*inputs()))
