"""Routers stay as they are, and the report tells how much of an MoE was left."""

import copy

import pytest
import torch
from torch import nn

import twin8
from tests.hf.checkpoint.support import TOKENS, in_one_process
from twin8.nn.moe import finding

pytestmark = in_one_process

SIZES = {"vocab_size": 64, "hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1}
SIZES |= {"num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 16, "pad_token_id": 0}
FOUR = {"num_experts": 4, "num_experts_per_tok": 2}
QWEN = {**FOUR, "moe_intermediate_size": 32, "shared_expert_intermediate_size": 32}

# The settings, the routers and the stacked experts of the one decoder layer.
FAMILIES = {
    "mixtral": ({}, ["mlp.gate"], ["mlp.experts"]),
    "qwen2_moe": (QWEN, ["mlp.gate", "mlp.shared_expert_gate"], ["mlp.experts"]),
    "hunyuan_v1_moe": ({"num_experts": 4}, ["mlp.gate.wg"], ["mlp.experts"]),
    "llama4_text": ({}, ["feed_forward.router"], ["feed_forward.experts"]),
    "afmoe": ({**FOUR, "num_dense_layers": 0}, ["mlp.router.gate"], ["mlp.experts"]),
    "llama": ({}, [], []),
}


def built(family):
    transformers = pytest.importorskip("transformers")
    config = transformers.AutoConfig.for_model(family, **SIZES, **FAMILIES[family][0])
    return transformers.AutoModelForCausalLM.from_config(config).eval()


@pytest.mark.parametrize("make", [twin8.convert, twin8.freeze])
@pytest.mark.parametrize("family", FAMILIES)
def test_routers_and_unknown_experts_are_left_and_named(family, make):
    with torch.device("meta"):
        model = built(family)
    routers, experts = ([f"model.layers.0.{n}" for n in names] for names in FAMILIES[family][1:])
    sizes = {name: p.numel() / model.num_parameters() for name, p in model.named_parameters()}
    layers = [name for name, module in model.named_modules() if isinstance(module, nn.Linear)]
    report = make(model)
    unknown = [name for name, why in report.skipped.items() if "stacked experts" in why]
    assert unknown == [
        name for name in experts if not hasattr(model.get_submodule(name), "has_gate")
    ]
    assert {*report.converted} == {*layers, *experts} - {*routers, *unknown, "lm_head"}
    assert all(name in str(report) for name in experts)

    weights = {name: size for name, size in sizes.items() if not name.endswith("bias")}
    done = sum(
        size for name, size in weights.items() if name.rpartition(".")[0] in report.converted
    )
    left = sum(size for name, size in sizes.items() if name.rpartition(".")[0] in unknown)
    first_line = str(report).splitlines()[0]
    assert f"of {len(layers)} linear layers" in first_line
    assert f" {done:.1%} of the parameters" in first_line
    assert (f"left {left:.1%} in stacked experts" in first_line) == bool(unknown)
    assert (finding.routers(model), finding.stacked_experts(model)) == (routers, experts)


def test_a_frozen_block_sends_tokens_to_the_same_experts():
    plain = built("hunyuan_v1_moe")
    twin8.freeze(frozen := copy.deepcopy(plain), "int4")
    x = plain.model.embed_tokens(TOKENS)
    assert torch.equal(*(each.model.layers[0].mlp.gate.wg(x) for each in (frozen, plain)))


def test_only_a_gate_beside_experts_is_a_router():
    def linears(*names):
        return nn.ModuleDict({name: nn.Linear(8, 8) for name in names})

    moe = linears("gate", "gate_proj")
    moe["experts"] = nn.ModuleList([linears("gate", "up")])
    model = nn.ModuleDict({"moe": moe, "glu": linears("gate", "up"), "router": linears("body")})
    assert twin8.convert(model).skipped == {"moe.gate": "a router"}
