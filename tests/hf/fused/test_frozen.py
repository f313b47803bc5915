"""Fused decoder layers of frozen models, and the memory that their joined weights share."""

import copy
import io
import pickle

import pytest
import torch
from safetensors.torch import load_file, save_model

import twin8
from tests.hf.fused.support import FAMILIES, fused_calls, in_one_process, tiny
from tests.hf.generation.support import PROMPT, WIDER, frozen
from tests.nn.support import distance
from twin8.nn.frozen import making
from twin8.nn.frozen.joining import gemms_of

pytestmark = in_one_process


def assert_fusing_changes_nothing(model, calls=2, most=1e-4, tokens=PROMPT):
    """With gradients on, the model's own code runs."""
    with fused_calls() as fused:
        expected = model(tokens.to(model.device)).logits
        assert not fused
        with torch.no_grad():
            got = model(tokens.to(model.device)).logits
    assert len(fused) == calls
    assert distance(got, expected) <= most


def qkv(model):
    attention = model.model.layers[0].self_attn
    return attention.q_proj, attention.k_proj, attention.v_proj


def storages(model):
    own = (each.untyped_storage() for each in model.model.layers.buffers())
    return {each.data_ptr(): each.nbytes() for each in own}


@pytest.mark.parametrize("scheme", making.SCHEMES)
@pytest.mark.parametrize("family", FAMILIES)
def test_each_family_and_scheme(family, scheme):
    model = tiny(family, **WIDER)
    assert {"model.layers.0", "model.layers.1"} <= {*twin8.freeze(model, scheme).fused}
    assert_fusing_changes_nothing(model, most=0.02 if scheme == "fp8" else 1e-4)


@pytest.mark.parametrize(("scheme", "most"), [("fp8", 0.1), ("int4", 0.02)])
@pytest.mark.parametrize("tokens", [PROMPT, PROMPT.repeat(1, 5)], ids=["few", "many"])
def test_the_kernels(backend, scheme, most, tokens):
    model = frozen("qwen2", scheme, backend.device, torch.bfloat16, num_hidden_layers=1)
    assert_fusing_changes_nothing(model, 1, most, tokens)


@pytest.mark.parametrize("scheme", making.SCHEMES)
def test_joined_weights_are_held_once_whatever_happens_to_the_model(scheme, tmp_path):
    model = frozen(scheme=scheme)
    twin8.save(model, tmp_path)
    torch.save(model, stream := io.BytesIO())
    unpickled = torch.load(io.BytesIO(stream.getvalue()), weights_only=False)
    assigned = frozen(scheme=scheme)
    assigned.load_state_dict(model.state_dict(), assign=True)
    for each in (model, copy.deepcopy(model), unpickled, twin8.load(tmp_path), assigned):
        with torch.inference_mode():
            each(PROMPT)
        assert sum(storages(each).values()) == sum(b.nbytes for b in each.model.layers.buffers())
        assert len(storages(each)) == 2 * 4 * (1 if scheme == "int4" else 2)
        assert_fusing_changes_nothing(each, most=0.02)


def test_a_pickle_holds_joined_weights_once():
    model = frozen(scheme="fp8")
    copied = pickle.loads(pickle.dumps(model))
    assert sum(storages(copied).values()) == sum(storages(model).values())


def test_shared_memory_is_kept_and_leaves_a_state_dict_whole():
    model = frozen(scheme="fp8")
    state, before = model.state_dict(), storages(model)
    held = [each.untyped_storage() for each in model.model.layers.buffers()]
    model.share_memory()
    assert {each.data_ptr() for each in held} == before.keys()  # which the state_dict points into
    assert_fusing_changes_nothing(model, most=0.02)
    assert all(each.is_shared() for each in model.buffers())
    for name, each in model.state_dict().items():
        assert torch.equal(each.view(torch.uint8), state[name].view(torch.uint8))


def test_loading_in_place_keeps_the_addresses_that_a_users_graph_reads():
    model = frozen(scheme="fp8")
    before = storages(model)
    model.load_state_dict({n: t.clone() for n, t in model.state_dict().items()})
    with torch.no_grad():
        model(PROMPT)
    assert storages(model) == before


def test_no_writer_takes_joined_weights_for_tied_ones(tmp_path):
    model = frozen(scheme="fp8")
    state = model.state_dict()
    assert len({each.untyped_storage().data_ptr() for each in state.values()}) == len(state)
    save_model(model, tmp_path / "model.safetensors")
    del model
    for name, each in load_file(tmp_path / "model.safetensors").items():
        assert torch.equal(each.float(), state.pop(name).float())
    assert not state


@pytest.mark.parametrize(
    ("scaling", "inputs", "gemms"),
    [("tensor", "tensor", 3), ("row", "static", 3), ((128, 128), "block", 1)],
)
def test_the_fp8_schemes_of_checkpoints(scaling, inputs, gemms):
    model = tiny(**WIDER)
    for i, layer in enumerate(m for m in model.model.modules() if type(m) is torch.nn.Linear):
        static = torch.tensor(0.01 * (1 + i)) if inputs == "static" else None
        making.install(
            layer, twin8.quantize(layer.weight.data, scaling=scaling), inputs, None, static
        )
    making.finish(model)
    assert len(gemms_of(qkv(model))) == gemms
    assert_fusing_changes_nothing(model, most=0.02)


def test_layers_that_cannot_be_joined_get_a_gemm_each():
    ragged, mixed = frozen(head_dim=24), tiny(**WIDER)
    twin8.freeze(mixed, "int4", skip=["*.k_proj", "*.up_proj"])
    twin8.freeze(mixed, "fp8")
    for model in (ragged, mixed):
        assert len(gemms_of(qkv(model))) == 3
        assert_fusing_changes_nothing(model, most=0.02)


def test_the_report_says_why_a_layer_is_not_fused():
    model = tiny(**WIDER)
    report = twin8.freeze(model, "int8", skip=["*.0.self_attn.o_proj"])
    assert report.fused == ["model.layers.1"]
    assert "model.layers.0.self_attn.o_proj is not frozen" in str(report)
    assert_fusing_changes_nothing(model, calls=1)


def test_a_later_hook_takes_effect():
    model = frozen()
    assert_fusing_changes_nothing(model)
    qkv(model)[1].register_forward_hook(lambda _, __, y: 3 * y)
    assert_fusing_changes_nothing(model, calls=1)


def test_a_converted_model_is_fused_again_once_it_is_frozen():
    twin8.convert(model := tiny(**WIDER))
    twin8.freeze(model, "int8")
    assert_fusing_changes_nothing(model)


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_recomputes_what_it_first_gave(reentrant):
    model = frozen(scheme="fp8", dtype=torch.bfloat16).train()
    expected = model(PROMPT).logits
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    assert torch.equal(model(PROMPT).logits, expected)
