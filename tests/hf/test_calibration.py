"""`freeze(..., calibration=...)` on transformers' models."""

import copy

import pytest
import torch
import torch.nn.functional as F

import twin8
from tests.hf.fused.support import tiny
from tests.hf.moe.support import experts_of, tiny_moe
from tests.nn.calibration.support import assert_hessians, frozen_with_hessians, hessian_for
from tests.nn.support import assert_identical, distance
from twin8.nn.calibration import experts as stacked
from twin8.nn.selection import weights_of

SMALL = {"vocab_size": 64, "bos_token_id": 0, "eos_token_id": 0, "pad_token_id": 0}
DECODER = SMALL | {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 3}
DECODER |= {"num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 32}
FAMILIES = {
    "llama": DECODER,
    "gpt2": SMALL | {"n_embd": 32, "n_layer": 3, "n_head": 2},
    "opt": SMALL
    | {"hidden_size": 64, "word_embed_proj_dim": 32, "ffn_dim": 32, "num_hidden_layers": 2}
    | {"num_attention_heads": 2},
    "gemma3_text": DECODER
    | {"sliding_window": 4, "layer_types": ["sliding_attention", "full_attention"] * 2}
    | {"num_hidden_layers": 4},
}


def built(transformers, family):
    config = transformers.AutoConfig.for_model(family, **FAMILIES[family])
    return transformers.AutoModelForCausalLM.from_config(config)


def sequences(*lengths):
    return [torch.randint(1, 64, (1, length)) for length in lengths]


def padded(rows, value=0):
    return torch.nn.utils.rnn.pad_sequence([row[0] for row in rows], True, value)


def encoding(transformers, rows):
    ids = padded(rows)
    return transformers.BatchEncoding({"input_ids": ids, "attention_mask": (ids != 0).long()})


@pytest.mark.parametrize("family", FAMILIES)
def test_layers_see_their_own_inputs_without_the_padding(transformers, family):
    model, rows = built(transformers, family), sequences(20, 7, 13, 3, 9)
    batches = [encoding(transformers, rows[:2]), encoding(transformers, rows[2:4]), rows[4]]
    batches[0].update(labels=batches[0].input_ids, use_cache=True)
    heads = []
    hook = model.lm_head.register_forward_hook(lambda head, *_: heads.append(head))
    report, _ = assert_hessians(model, batches, rows)
    hook.remove()
    assert model.lm_head not in heads
    assert repr(report).count("calibrated on 52 tokens") == len(report.converted)
    assert model.config.use_cache


@pytest.mark.parametrize("lengths", [(9, 4), (3, 6)], ids=["as long as the input", "shorter"])
def test_an_encoder_and_a_decoder_have_their_own_padding(transformers, lengths):
    sizes = {"d_model": 32, "d_kv": 16, "d_ff": 64, "num_layers": 2, "num_heads": 2}
    config = transformers.T5Config(**sizes, vocab_size=64, decoder_start_token_id=0)
    inputs, labels = sequences(5, 9), sequences(*lengths)
    batch = {**encoding(transformers, inputs), "labels": padded(labels, -100)}
    alone = [{"input_ids": x, "labels": y} for x, y in zip(inputs, labels, strict=True)]
    assert_hessians(transformers.T5ForConditionalGeneration(config), [batch], alone)


def test_layers_that_follow_a_head_are_calibrated(transformers):
    class Scored(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.language, self.scorer = built(transformers, "gpt2"), torch.nn.Linear(64, 8)

        def forward(self, tokens):
            return self.scorer(self.language(tokens).logits)

    assert_hessians(Scored(), sequences(20, 9))


def test_a_converted_model_is_calibrated_and_fused():
    twin8.convert(model := tiny("llama", intermediate_size=64))
    report = twin8.freeze(model, "int4", calibration=sequences(20, 9))
    assert repr(report).count("calibrated on 29 tokens") == len(report.converted) > 0
    assert "model.layers.0" in report.fused


def test_an_adapter_is_left_and_takes_part(transformers):
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(target_modules=["q_proj", "up_proj"], init_lora_weights=False)
    model = peft.get_peft_model(built(transformers, "llama"), config)
    assert_hessians(model, [{"input_ids": row} for row in sequences(20, 9)])


def test_a_dispatched_model_with_an_offloaded_layer(transformers, tmp_path):
    accelerate = pytest.importorskip("accelerate")
    plain, batches = built(transformers, "llama"), sequences(20, 9)
    places = dict.fromkeys(
        ["lm_head", "model.embed_tokens", "model.norm", "model.rotary_emb"], "cpu"
    )
    places |= {"model.layers.0": "cpu", "model.layers.1": "disk", "model.layers.2": "cpu"}
    model = accelerate.dispatch_model(copy.deepcopy(plain), places, offload_dir=tmp_path)
    twin8.freeze(model, "int4", calibration=batches)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("twin8.nn.calibration.residence.spare_gpu", lambda: None)
        twin8.freeze(plain, "int4", calibration=batches, skip="model.layers.1")
    assert_identical(model.model.layers[2].state_dict(), plain.model.layers[2].state_dict())
    assert distance(model(batches[0]).logits, plain(batches[0]).logits) < 1e-4


@pytest.mark.parametrize("family", ["qwen3_moe", "gpt_oss"])
def test_each_expert_has_the_hessians_of_its_own_tokens(transformers, family, monkeypatch):
    monkeypatch.setattr(stacked, "_ELEMENTS_AT_ONCE", 20000)
    monkeypatch.setattr(stacked, "_TOKENS_AT_ONCE", 7)
    model, rows, calls = tiny_moe(family), sequences(40, 25), []
    plain = copy.deepcopy(model).eval()
    experts = experts_of(plain)[0]
    experts.register_forward_pre_hook(lambda _, args: calls.append(args[:2]))
    with torch.no_grad():
        for row in rows:
            plain(row)
    _, given = frozen_with_hessians(model, [encoding(transformers, rows)])
    (x, choices), (ups, downs) = map(torch.cat, zip(*calls, strict=True)), weights_of(experts)
    for index, (up, down) in enumerate(zip(ups, downs, strict=True)):
        own = x[(choices == index).any(1)]
        bias = experts.gate_up_proj_bias[index].detach() if experts.has_bias else None
        for real, inputs in (up, own), (down, experts._apply_gate(F.linear(own, up, bias))):
            assert distance(hessian_for(given, real), inputs.T @ inputs) < 1e-4
    frozen = experts_of(model)[0].gate_up_proj.quantized_weight
    nearest = twin8.quantize_weight(ups, 4, group_size=frozen.group_size)
    errors = [(x @ (each.dequantize() - ups).mT).norm() for each in (frozen, nearest)]
    assert frozen.zero is None
    assert errors[0] < errors[1]


def test_an_expert_that_saw_no_token_is_rounded_to_nearest():
    model = tiny_moe()
    twin8.freeze(rounded := copy.deepcopy(model), "int4")
    with pytest.warns(UserWarning, match=r"reached model\.layers\.0\.mlp\.experts"):
        report = twin8.freeze(model, "int4", calibration=sequences(1))
    assert "3 of 5 saw none, and were rounded to nearest" in repr(report)
    ours, theirs = (experts_of(each)[0].down_proj.quantized_weight for each in (model, rounded))
    assert (ours.dequantize() == theirs.dequantize()).flatten(1).all(1).sum() == 3
    assert model(*sequences(9)).logits.isfinite().all()


def test_a_calibrated_model_is_saved_and_loaded(transformers, tmp_path):
    model, batches = built(transformers, "llama").eval(), sequences(30)
    twin8.freeze(model, "int4", group_size=32, calibration=batches)
    twin8.save(model, tmp_path)
    assert_identical(twin8.load(tmp_path)(*batches).logits, model(*batches).logits)


@pytest.mark.gpu
@pytest.mark.parametrize("home", ["cpu", "cuda"])
def test_a_model_is_calibrated_on_the_gpu_and_ends_where_it_was(transformers, home):
    model, rows, seen = built(transformers, "gemma3_text").to(home), sequences(90, 41), set()
    mlp = model.model.layers[1].mlp
    mlp.register_forward_pre_hook(lambda own, args: seen.add((own is mlp, args[0].device.type)))
    unpadded = [row.to(home) for row in rows]
    assert_hessians(model, [encoding(transformers, rows)], unpadded, error=1e-3)
    assert {device for is_calibrated, device in seen if is_calibrated} == {"cuda"}
    assert {each.device.type for each in (*model.parameters(), *model.buffers())} == {home}


@pytest.mark.gpu
def test_experts_on_the_cpu_get_from_the_gpu_what_the_cpu_would_give(transformers, monkeypatch):
    plain, rows = tiny_moe().eval(), sequences(200, 150)
    batches = [encoding(transformers, rows)]
    twin8.freeze(rounded := copy.deepcopy(plain), "int4")
    twin8.freeze(model := copy.deepcopy(plain), "int4", calibration=batches)
    monkeypatch.setattr("twin8.nn.calibration.residence.spare_gpu", lambda: None)
    twin8.freeze(plain, "int4", calibration=batches)
    for name in ("gate_up_proj", "down_proj"):
        stacks = (getattr(experts_of(each)[0], name) for each in (model, plain, rounded))
        of_gpu, of_cpu, nearest = (each.quantized_weight.dequantize() for each in stacks)
        assert distance(of_gpu, of_cpu) < 0.5 * distance(nearest, of_cpu)  # ties may differ
    assert model(rows[0]).logits.isfinite().all()
