"""`freeze` on mixtures of experts, against the plain model with the dequantized weights."""

import copy
import io
import pickle

import pytest
import torch
from safetensors.torch import load, save

import twin8
from tests.hf.fused.support import TOKENS, in_one_process
from tests.hf.generation.support import PADDING, WIDER, assert_right, generate
from tests.hf.moe.support import (
    MOE_FAMILIES,
    WITH_FUSED_ATTENTION,
    experts_of,
    routed_tokens,
    tiny_moe,
    with_real_weights,
)
from tests.hf.moe.test_convert import UNEVEN, experts_step
from tests.nn.support import assert_near, distance
from tests.nn.unrounded import no_rounding
from tests.support import SAMPLES
from twin8.nn.frozen.making import SCHEMES

pytestmark = in_one_process


def frozen_pair(plain, scheme):
    twin8.freeze(model := copy.deepcopy(plain), scheme)
    return model, with_real_weights(plain, model)


@torch.no_grad()
@pytest.mark.parametrize("scheme", SCHEMES)
@pytest.mark.parametrize("family", MOE_FAMILIES)
def test_each_family_and_scheme(family, scheme):
    model, plain = frozen_pair(tiny_moe(family).eval(), scheme)
    assert all(each.ndim < 3 for each in model.parameters())
    with no_rounding() if scheme == "fp8" else torch.no_grad():
        got = [experts_of(model)[0](*routed_tokens(experts_of(plain)[0], [3, 0, 9, 1, 2]))]
    assert_near(
        got, [experts_of(plain)[0](*routed_tokens(experts_of(plain)[0], [3, 0, 9, 1, 2]))], 1e-5
    )
    if scheme != "fp8":  # whose rounded inputs may choose other experts
        assert distance(model(TOKENS).logits, plain(TOKENS).logits) < 1e-4


@pytest.mark.parametrize("sizes", [UNEVEN, [0, 0, 0, 1, 0]], ids=["uneven", "one token"])
@pytest.mark.parametrize(("scheme", "most"), [("fp8", 0.08), ("int8", 0.015), ("int4", 0.015)])
@pytest.mark.parametrize("family", ["qwen3_moe", "gpt_oss"])
def test_the_kernels(backend, family, scheme, most, sizes):
    plain = experts_of(tiny_moe(family, hidden_size=128))[0].to(backend.device)
    experts, plain = frozen_pair(plain.requires_grad_(False), scheme)
    x, choices, weights = routed_tokens(plain, sizes, backend.device, torch.bfloat16)
    want = plain(x.float(), choices, weights.float())
    assert distance(experts.bfloat16()(x, choices, weights), want) < most


@pytest.mark.parametrize("scheme", ["fp8", "int4"])
@pytest.mark.parametrize("family", ["mixtral", "gpt_oss"])
def test_gradients_reach_the_input_the_routing_weights_and_biases(backend, family, scheme):
    experts, plain = frozen_pair(experts_of(tiny_moe(family))[0].to(backend.device), scheme)
    for each in (plain.gate_up_proj, plain.down_proj):
        each.requires_grad_(False)
    tokens = routed_tokens(plain, [30, 0, 9, 1, 20], backend.device)
    vars(experts).pop("_twin8_watch").end()  # this is no fine-tune
    assert_near(experts_step(experts, *tokens), experts_step(plain, *tokens), 0.25)


@torch.no_grad()
@pytest.mark.parametrize("scheme", SCHEMES)
def test_it_is_stored_and_moved_whole(emulator, scheme):
    model = frozen_pair(plain := tiny_moe("gpt_oss").eval(), scheme)[0]
    expected, state = model(TOKENS).logits, load(save(model.state_dict()))
    for each in plain.parameters():
        each.mul_(2)
    with twin8.emulate("gfx942"):  # which has another encoding and another order
        loaded = frozen_pair(plain, scheme)[0]
        loaded.load_state_dict(state)
        torch.save(loaded, stream := io.BytesIO())
    unpickled = torch.load(io.BytesIO(stream.getvalue()), weights_only=False)
    for each in (unpickled, loaded.cpu(), copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert torch.equal(each(TOKENS).logits, expected)


@torch.no_grad()
@pytest.mark.parametrize("scheme", SCHEMES)
def test_the_stored_sample_opens(scheme):
    sample = torch.load(SAMPLES / "frozen-experts-v1.pt", weights_only=False)
    own, experts = sample[scheme], experts_of(tiny_moe(num_experts=2))[0]
    twin8.freeze(experts, scheme)
    experts.load_state_dict(own["state_dict"])
    for stack in (experts.down_proj, own["stack"]):
        assert torch.equal(stack.quantized_weight.dequantize(), own["real"])
    assert type(sample["new"](experts._own_class)) is type(experts)
    assert type(sample["layer"]) is twin8.nn.GroupedLinear


def test_a_state_dict_of_other_experts_is_refused():
    model, other = (frozen_pair(tiny_moe(num_experts=n), "fp8")[0] for n in (5, 4))
    with pytest.raises(RuntimeError, match=r"gate_up_proj\.weight must be a stack of 5"):
        model.load_state_dict(other.state_dict())


@torch.no_grad()
@pytest.mark.parametrize("family", ["mixtral", "gpt_oss"])
def test_a_state_dict_from_before_experts_were_frozen_opens_whole(family):
    twin8.freeze(earlier := tiny_moe(family), skip="*.experts")
    twin8.freeze(model := tiny_moe(family))
    with pytest.warns(UserWarning, match="no longer frozen"):
        model.load_state_dict(earlier.state_dict())
    assert torch.equal(model(TOKENS).logits, earlier(TOKENS).logits)
    assert len(twin8.freeze(model).converted) == 2


def test_what_cannot_be_frozen_is_named(tmp_path):
    model = tiny_moe(moe_intermediate_size=48)
    reason = twin8.freeze(model, "int4").skipped["model.layers.0.mlp.experts"]
    assert reason == "no group of 128, 64 or 32 divides its width of 48"
    experts_of(model)[1].down_proj.data[2, 0, 0] = torch.nan
    with pytest.raises(ValueError, match=r"layers\.1\.mlp\.experts has a NaN"):
        twin8.freeze(model, "int8")


def test_a_converted_model_can_be_frozen_and_not_saved_as_a_plain_one(tmp_path):
    model = tiny_moe()
    twin8.convert(model, "blockwise")
    assert len(twin8.freeze(model, skip="*self_attn*").converted) == 2
    assert (
        twin8.freeze(copy.deepcopy(model)).skipped["model.layers.0.mlp.experts"] == "already frozen"
    )
    model.save_pretrained(tmp_path)
    assert '"compressed-tensors"' in (tmp_path / "config.json").read_text()


@pytest.mark.parametrize("family", WITH_FUSED_ATTENTION)
def test_generate_keeps_its_graph(where, counts, little_room, family):
    """Each token takes every expert, so that no rounding can change its choice."""
    dtype = torch.float32 if where.type == "cpu" else torch.bfloat16
    model = tiny_moe(family, **WIDER, num_experts_per_tok=5).to(where, dtype).eval()
    twin8.freeze(model, "int8")
    assert_right(model, generate(model, mask=PADDING, new=13), PADDING)
    assert counts == {"steps": 12, "captures": 2, "replays": 8}
