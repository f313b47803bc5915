"""`generate` after `freeze`: each step's logits, whatever the model, the request or the context."""

import copy
import functools
import gc
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import twin8
from tests.hf.fused.support import FAMILIES, in_one_process, tiny
from tests.hf.generation.support import (
    PADDING,
    PROMPT,
    WIDER,
    assert_right,
    cache_in,
    error_of,
    frozen,
    generate,
)
from twin8.runtime import graphs

pytestmark = in_one_process
BF16 = torch.bfloat16


@pytest.mark.parametrize("family", FAMILIES)
def test_a_padded_row_equals_that_row_alone_as_the_cache_grows(where, counts, little_room, family):
    model = frozen(family, where=where)
    assert_right(model, generate(model, mask=PADDING, new=13), PADDING)
    assert counts == {"steps": 12, "captures": 2, "replays": 8}  # the last two steps need no graph


@pytest.mark.parametrize(("scheme", "most"), [("fp8", 0.2), ("int8", 0.04), ("int4", 0.04)])
def test_each_scheme_on_each_backend(backend, counts, scheme, most):
    model = frozen("qwen3", scheme, backend.device, torch.bfloat16, num_hidden_layers=1)
    assert_right(model, generate(model, mask=PADDING, new=6), PADDING, most)
    assert counts["steps"] == 5


def test_a_step_launches_few_kernels(emulator, launches):
    with twin8.emulate("gfx942"):
        model = frozen("llama", "fp8", dtype=torch.bfloat16, num_hidden_layers=1)
        generate(model, new=2)
    step = [name for name in launches if name != "gemm_finish"][-11:]
    attention = ["rope_into_cache", "decode_attention", "decode_merge"]
    projection = ["cast_rows", "gemm_skinny"]
    assert step == [*projection, *attention, *projection * 3]


@pytest.mark.parametrize("attention", ["eager", "sdpa"])
def test_a_softcap_applies_if_the_models_attention_applies_it(where, counts, attention):
    model = frozen("gemma2", where=where, attention="eager", attn_logit_softcapping=0.5)
    model.config._attn_implementation = attention
    try:
        made = generate(model)
    except ValueError:
        pytest.skip("this transformers refuses a softcap with SDPA")
    assert_right(model, made)
    assert counts["steps"] == 7


def test_a_window_holds_with_a_cache_that_keeps_every_token(where, counts, transformers):
    model = frozen("mistral", where=where)
    assert_right(model, generate(model, cache=transformers.DynamicCache()))
    assert counts["steps"] == 7


def test_later_calls_differ_in_every_way_and_overwrite_nothing(where, counts):
    model = frozen(where=where)
    first = generate(model, mask=PADDING)
    held = [*first.logits, *(x for k, v, _ in cache_in(first) for x in (k, v))]
    copies = [each.clone() for each in held]
    assert_right(model, generate(model, PROMPT[:1, :3]))
    for assign in (False, True):
        other = tiny(**WIDER).to(where, model.dtype)
        for each in other.parameters():
            each.data = each.data.roll(1 + assign, 0)
        twin8.freeze(other, "int8")
        model.load_state_dict(other.state_dict(), assign=assign)
        assert_right(other.eval(), generate(model, PROMPT.repeat(3, 1)))
    model.to("cpu").to(where, torch.float16)
    assert_right(model, generate(model))
    assert counts["captures"] == 5
    assert all(map(torch.equal, held, copies))


@pytest.mark.parametrize("family", ["llama", "gemma3_text"])
def test_a_cache_goes_on_to_the_next_turn(where, counts, family):
    model = frozen(family, where=where)
    first = generate(model, mask=PADDING)
    cache, before = cache_in(first), [k for k, _, _ in cache_in(first)]
    copies = [each.clone() for each in before]
    prompt = torch.cat((first.sequences.cpu(), PROMPT[:, :2]), 1)
    mask = torch.nn.functional.pad(PADDING, (0, 10), value=1)
    for each in (copy.deepcopy(cache), cache):
        assert_right(model, generate(model, prompt, mask, cache=each), mask)
        assert each.get_seq_length() == 17 + 7
    assert counts["steps"] == 21
    assert all(map(torch.equal, before, copies))


def test_the_cache_holds_what_transformers_own_steps_leave(where):
    model = frozen("gemma3_text", where=where)
    made = generate(model)
    with torch.enable_grad():
        expected = cache_in(model(input_ids=made.sequences[:, :-1]))
    for got, want in zip(cache_in(made).layers, expected.layers, strict=True):
        assert (type(got), got.get_seq_length()) == (type(want), 14)
        torch.testing.assert_close(got.keys, want.keys, rtol=0.05, atol=0.05)


def test_a_large_limit_reserves_nothing(where):
    model = frozen(where=where)
    made = generate(
        model, new=10**7, stopping_criteria=[lambda ids, _: ids[:, 0] * 0 + ids.shape[1] > 9]
    )
    keys = cache_in(made).layers[0].keys
    assert keys.shape[2] == 9
    assert keys.untyped_storage().nbytes() <= keys.nbytes // 9 * (7 + 256)


def with_hook(name):
    def change(model, calls):
        model.get_submodule(name).register_forward_hook(lambda *a: calls.append(1) or None)

    return change


def with_own_forward(model, calls):
    class Counting(torch.nn.Embedding):
        def forward(self, tokens):
            calls.append(1)
            return super().forward(tokens)

    model.get_input_embeddings().__class__ = Counting


def test_a_mask_that_a_subclass_changes_is_followed(where, counts):
    model = frozen(where=where)

    class Forgetful(type(model)):
        @functools.wraps(type(model).prepare_inputs_for_generation)
        def prepare_inputs_for_generation(self, *args, **kwargs):
            kwargs["attention_mask"] = kwargs["attention_mask"].clone()
            kwargs["attention_mask"][:, :-8] = 0
            return super().prepare_inputs_for_generation(*args, **kwargs)

    model.__class__ = Forgetful
    assert error_of(model, generate(model, mask=PADDING), PADDING) > 0.1
    assert not counts


@pytest.mark.parametrize(
    "change",
    [*map(with_hook, ["", "lm_head", "model.layers.1", "model.layers.0.mlp"]), with_own_forward],
)
def test_a_users_code_runs_at_every_step(where, counts, change):
    model, calls = frozen(where=where), []
    generate(model)
    change(model, calls)
    made = generate(model)
    assert (len(calls), counts["steps"]) == (8, 7)
    assert_right(model, made)


HOLE = torch.tensor([[1] * 7, [1, 1, 0, 0, 1, 1, 1]])


@pytest.mark.parametrize(
    ("changes", "options", "reason"),
    [
        ({}, {"mask": HOLE}, "not all on the left"),
        ({}, {"use_cache": False}, "no cache"),
        ({}, {"cache_implementation": "static", "disable_compile": True}, "not a DynamicCache"),
        ({}, {"output_hidden_states": True}, "given output_hidden_states"),
        ({"attention": "eager"}, {"output_attentions": True}, "given output_attentions"),
        ({"head_dim": 32}, {}, "a size of 32"),
        ({"family": "olmo2"}, {}, "not fused"),
    ],
    ids=str,
)
def test_what_a_fused_step_cannot_serve_is_right(where, counts, caplog, changes, options, reason):
    model = frozen(where=where, **changes)
    with caplog.at_level("INFO", "twin8"):
        made = generate(model, **options)
    assert reason in caplog.text
    assert_right(model, made, options.get("mask"))
    assert not counts
    assert all(len(made[name]) == 8 for name in ("hidden_states", "attentions") if name in made)


def test_hooks_left_by_a_request_for_hidden_states_do_no_harm(where, counts):
    model = frozen(where=where)
    generate(model, output_hidden_states=True)
    assert_right(model, generate(model))
    assert counts["replays"] == 6


def test_a_layer_that_is_not_fused_ends_the_fused_steps_unharmed(where, counts):
    model = tiny(**WIDER).to(where, torch.bfloat16).eval()
    twin8.freeze(model, "int8", skip=["*.1.mlp.down_proj"])
    assert_right(model, generate(model, mask=PADDING), PADDING)
    assert not counts


def test_another_attention_function_is_called(where, counts, transformers):
    sdpa = transformers.AttentionInterface()["sdpa"]
    transformers.AttentionInterface.register("halved", lambda *a, **k: (sdpa(*a, **k)[0] / 2, None))
    model = frozen(where=where, attention="halved")
    assert_right(model, generate(model))
    assert not counts


def test_beam_search_and_assisted_decoding_match_the_plain_model():
    model, plain = frozen(), tiny(**WIDER).eval()
    for name, layer in model.named_modules():
        if isinstance(layer, twin8.nn.FrozenLinear):
            plain.get_submodule(name).weight.data = layer.weight.dequantize()
    beams = [generate(each, mask=PADDING, num_beams=3).sequences for each in (model, plain)]
    assert torch.equal(*beams)
    helped = generate(plain, PROMPT[:1], assistant_model=model)
    assert torch.equal(helped.sequences, generate(plain, PROMPT[:1]).sequences)


def test_adapters_are_followed(where, counts):
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(r=4, target_modules="all-linear", init_lora_weights=False)
    base = frozen(where=where)
    before = generate(base)
    model = peft.get_peft_model(base, config).eval()
    assert error_of(model, before) > 0.1
    assert_right(model, generate(model, mask=PADDING), PADDING)
    with model.disable_adapter():
        assert_right(model, before)
        assert_right(model, generate(model))
    assert counts["captures"] == 3


@pytest.mark.parametrize("context", [torch.inference_mode, lambda: torch.device("cpu")])
def test_within_a_context(where, counts, context):
    model = frozen(where=where)
    with context():
        made = generate(model)
    made.sequences = made.sequences.clone()
    assert_right(model, made)
    assert counts["replays"] == 6


def test_under_autocast(where, counts):
    model = frozen(where=where, dtype=torch.float32)
    with torch.autocast(where.type, torch.bfloat16):
        made = generate(model)
    assert_right(model, made, most=0.04)
    assert counts["replays"] == 6


@pytest.mark.gpu
def test_a_graph_reads_no_cast_that_autocast_has_cached():
    def clear(ids, scores):
        torch.clear_autocast_cache()  # as when another thread leaves autocast
        for stream in (torch.cuda.current_stream(), *streams):
            with torch.cuda.stream(stream):
                held.extend(scores.new_full(size, torch.nan, dtype=BF16) for _ in range(64))
        torch.cuda.current_stream().wait_stream(stream)
        return scores

    model, held = frozen(where="cuda", dtype=torch.float32), []
    with torch.autocast("cuda", BF16):
        generate(model)
        size, streams = model.lm_head.weight.shape, [*graphs._idle_streams[model.device]]
        late = [lambda ids, scores: clear(ids, scores) if ids.shape[1] > 9 else scores]
        made = generate(model, logits_processor=late)
    assert_right(model, made, most=0.04)


def test_threads_sample_at_once(where, counts, little_room):
    model, together = frozen(where=where), threading.Barrier(3, timeout=120)

    def run(row):
        together.wait()
        prompt = PROMPT.roll(row, 1)[: 1 + row % 2]
        return [generate(model, prompt, new=16, do_sample=True) for _ in range(3)]

    with ThreadPoolExecutor(3) as pool:
        results = [made for own in pool.map(run, range(3)) for made in own]
    for made in results:
        assert_right(model, made)
    assert counts["captures"] == 27


def test_a_model_is_freed_without_the_garbage_collector(where):
    model = frozen(where=where)
    made, reference = generate(model), weakref.ref(model)
    gc.disable()
    try:
        del model
        assert reference() is None
    finally:
        gc.enable()
    assert cache_in(made).get_seq_length() == 14


@pytest.mark.gpu
def test_calls_leave_no_memory_behind():
    def memory():
        gc.collect()
        torch.cuda.empty_cache()
        return torch.cuda.memory_allocated(), torch.cuda.memory_reserved()

    generate(frozen(where="cuda"))  # cuBLAS keeps a workspace for each stream
    before, model = memory(), frozen(where="cuda")
    generate(model)
    after_one = memory()
    for _ in range(20):
        generate(model)
    assert memory() == after_one
    del model
    assert memory() == before


@pytest.mark.gpu
def test_a_step_that_waits_for_the_gpu_warns_and_is_right(counts):
    rope = {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}
    model = frozen(where="cuda", rope_parameters=rope)
    with pytest.warns(UserWarning, match="without a graph"):
        assert_right(model, generate(model))
    assert counts == {"steps": 7}
    assert_right(other := frozen(where="cuda"), generate(other))
    assert counts["replays"] == 6


@pytest.mark.gpu
def test_on_a_users_stream(counts):
    model = frozen(where="cuda")
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        assert_right(model, generate(model))
    assert counts["replays"] == 6
