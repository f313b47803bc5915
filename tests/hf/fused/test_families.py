"""Each family computes what it did before `convert`, whether or not its layers are fused."""

import copy

import pytest
import torch

import twin8
from tests.hf.fused.support import (
    BOTH,
    FAMILIES,
    SIZES,
    TOKENS,
    assert_models_agree,
    fused_calls,
    in_one_process,
    pair,
    step,
    tiny,
)
from tests.nn.decoder import RECIPES, assert_agree, converted, disturbed, noise
from tests.nn.support import GPU, assert_identical, distance
from tests.nn.unrounded import no_rounding

pytestmark = in_one_process


@pytest.mark.parametrize("recipe", RECIPES)
@pytest.mark.parametrize("family", FAMILIES)
def test_without_rounding_it_equals_the_plain_model(family, recipe):
    model, plain = pair(family, recipe)
    for _ in range(1 + (recipe == "delayed")):
        assert_models_agree(model, plain)
        twin8.update_scales(model)


def test_more_than_one_block_each_way():
    model, plain = pair("qwen3", "blockwise", hidden_size=160, intermediate_size=144, head_dim=48)
    assert_models_agree(model, plain, tokens=TOKENS.repeat(1, 10))


def assert_no_worse_than_unfused(plain, recipe, batches=1):
    """FP8's error in a tiny model is large and uneven, so the unfused layers measure it."""
    model, unfused = converted(plain, recipe), converted(plain, recipe, fuse=False)
    errors = []
    for tokens in (TOKENS.roll(shift).repeat(1, 4) for shift in range(batches)):
        expected = step(copy.deepcopy(plain).float(), None, tokens)
        for _ in range(1 + (recipe == "delayed")):
            results = step(model, BOTH, tokens), step(unfused, None, tokens)
            twin8.update_scales([model, unfused])
        errors.append([[distance(r[n], expected[n]) for n in expected] for r in results])
    got, usual = torch.tensor(errors).mean(0)
    assert 0.01 < got.mean() < 1.3 * usual.mean()
    assert got.max() < 2 * usual.max() < 1.5


@pytest.mark.parametrize("recipe", RECIPES)
@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("backend", ["reference", GPU], indirect=True)
def test_with_rounding_it_is_as_near_as_unfused_layers(backend, family, recipe):
    dtype, batches = (torch.bfloat16, 8) if backend.name == "gpu" else (torch.float32, 1)
    assert_no_worse_than_unfused(tiny(family).to(backend.device, dtype), recipe, batches)


@pytest.mark.heavy
@pytest.mark.parametrize(("family", "recipe"), [("llama", "delayed"), ("gemma3_text", "rowwise")])
@pytest.mark.parametrize("backend", ["gfx942"], indirect=True)
def test_in_the_emulator(backend, family, recipe, launches):
    assert_no_worse_than_unfused(tiny(family).bfloat16(), recipe)
    assert {"rope", "rope_gradients", "norm_gradients"} <= set(launches)


@pytest.mark.gpu
@pytest.mark.parametrize("recipe", RECIPES)
@pytest.mark.parametrize("family", FAMILIES)
def test_a_gpu_gives_what_the_reference_does(family, recipe):
    """A last bit can change a code, and that changes others, so they differ by FP8's error."""
    model = converted(tiny(family), recipe)
    on_gpu = copy.deepcopy(model).cuda()
    got, expected = step(on_gpu, BOTH), step(model, BOTH)
    assert distance(got["output"], expected["output"]) < 0.05
    errors = torch.tensor([distance(got[name], expected[name]) for name in expected])
    assert errors.median() < 0.2
    assert errors.max() < 0.6  # the terms of a key's bias nearly cancel


@pytest.mark.gpu
@pytest.mark.heavy
@pytest.mark.parametrize("recipe", RECIPES)
@pytest.mark.parametrize("family", ["llama", "gemma3_text"])
def test_a_whole_step_replays_in_a_graph(family, recipe):
    def train(model, tokens):
        loss = model(tokens, mask, labels=tokens, use_cache=False).loss
        grads = torch.autograd.grad(loss, list(model.parameters()))
        with torch.no_grad():
            for p, grad in zip(model.parameters(), grads, strict=True):
                p -= 0.1 * grad
        twin8.update_scales(model)
        return loss.detach()

    # Without a mask, transformers builds one only under capture, and then sums in another order.
    batch, length = TOKENS.shape
    mask = torch.ones(batch, 1, length, length, dtype=torch.bool, device="cuda").tril()
    plain = tiny(family, attention="sdpa").to("cuda", torch.bfloat16)
    eager, captured, warm = (converted(plain, recipe) for _ in range(3))
    static, graph, stream = TOKENS.cuda(), torch.cuda.CUDAGraph(), torch.cuda.Stream()
    math = torch.nn.attention.SDPBackend.MATH  # it has no atomics, so it repeats bit for bit
    with torch.nn.attention.sdpa_kernel(math), fused_calls() as calls:
        torch.cuda.synchronize()
        with torch.cuda.stream(stream):
            train(warm, static)
        torch.cuda.synchronize()
        with torch.cuda.graph(graph, stream=stream):
            loss = train(captured, static)
        assert len(calls) == 4
        for shift in range(3):
            static.copy_(TOKENS.roll(shift))
            graph.replay()
            assert_identical(loss, train(eager, static))
    assert_identical(captured.state_dict(), eager.state_dict())


@pytest.mark.parametrize("recipe", RECIPES)
def test_inside_the_multimodal_gemma_3(transformers, recipe):
    vision = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
    vision |= {"num_attention_heads": 2, "image_size": 8, "patch_size": 4, "vision_use_head": False}
    config = transformers.Gemma3Config(
        text_config=SIZES | FAMILIES["gemma3_text"],
        vision_config=vision,
        mm_tokens_per_image=4,
        image_token_index=2,
    )
    plain = disturbed(transformers.Gemma3ForConditionalGeneration(config))
    for name, p in plain.named_parameters():
        p.requires_grad_(not name.endswith("k_proj.bias"))  # without RoPE, its gradient is 0
    tokens = TOKENS.index_fill(1, torch.arange(1, 5), 2)
    images = {"pixel_values": noise(2, 3, 8, 8), "token_type_ids": (tokens == 2).long()}
    assert_models_agree(converted(plain, recipe), plain, tokens=tokens, **images)


_EXPERTS = {"num_local_experts": 3, "num_experts_per_tok": 2}
OTHERS = [  # with a part of the reason why a layer is not fused
    ("gemma", {}, None),
    ("smollm3", {"no_rope_layers": [1, 1]}, None),
    ("smollm3", {"no_rope_layers": [0, 0]}, "its RoPE is missing"),
    ("llama", {"attention_dropout": 0.5}, None),
    ("llama", {"hidden_act": "relu", "num_key_value_heads": 1, "head_dim": 6}, None),
    ("llama", {"hidden_act": "gelu"}, "its MLP is not just"),
    ("llama", {"mlp_bias": True}, "gate_proj or up_proj has a bias"),
    ("granite", {"residual_multiplier": 0.3}, "a multiplier"),
    ("cohere", {"use_qk_norm": True}, "calls stack, in self_attn"),
    ("olmo", {"clip_qkv": 0.5}, "calls layer_norm, in input_layernorm"),
    ("olmo2", {}, "its MLP's input is not a plain RMSNorm"),
    ("glm4", {}, "calls stack, in self_attn"),
    ("phi3", {}, "its MLP is not just"),
    ("stablelm", {}, "calls layer_norm, in input_layernorm"),
    ("mixtral", _EXPERTS, None),
    ("gpt2", {}, "calls layer_norm, in ln_1"),
]


@pytest.mark.parametrize(("family", "changes", "reason"), OTHERS)
def test_other_families(family, changes, reason):
    model = copy.deepcopy(plain := tiny(family, **changes))
    summary, *lines = str(twin8.convert(model)).splitlines()
    with no_rounding(), fused_calls() as calls:
        assert_agree(step(model), step(plain))
    assert len(calls) == (0 if reason else 2)
    assert summary.endswith(f"fused decoder layers: {len(calls)} of 2")
    fates = [line for line in lines if "one layer" in line]
    assert [(reason or "  fused as one layer") in each for each in fates] == BOTH
