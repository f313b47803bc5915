"""The loss of a converted model against transformers' own."""

import copy
import functools
import pickle
import weakref

import pytest
import torch
import torch.nn.functional as F

import twin8
from tests.nn.support import unemulated

pytestmark = pytest.mark.xdist_group("transformers")

VOCABULARY = 67
TOKENS = torch.randint(VOCABULARY, (2, 6), generator=torch.Generator().manual_seed(0))
MASKED = TOKENS.masked_fill(TOKENS % 3 == 0, -100)
IGNORED = torch.full_like(TOKENS, -100)


@pytest.fixture
def loss_utils(transformers):
    return pytest.importorskip("transformers.loss.loss_utils")


@pytest.fixture
def plain(transformers):
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=VOCABULARY, num_hidden_layers=1, **sizes)
    return transformers.LlamaForCausalLM(config).bfloat16()


@pytest.fixture
def model(plain):
    twin8.convert(converted := copy.deepcopy(plain))
    return converted


def saves_fp32_logits(model):
    """Whether the backward pass keeps what transformers' function does."""
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t.detach()), lambda _: 0):
        model(input_ids=TOKENS, labels=TOKENS)
    return any(t.dtype == torch.float32 and t.shape[-1:] == (VOCABULARY,) for t in saved)


def step(function, logits, **arguments):
    logits = logits.detach().requires_grad_()
    loss = function(logits, vocab_size=VOCABULARY, **arguments)
    return loss, *torch.autograd.grad(loss, logits)


def assert_agree(got, expected):
    torch.testing.assert_close(got[0], expected[0], equal_nan=True)
    torch.testing.assert_close(got[1], expected[1], rtol=2**-7, atol=1e-7)


CALLS = {
    "mean": {"labels": MASKED},
    "int count": {"labels": MASKED, "num_items_in_batch": 23, "other": None},
    "tensor count": {"labels": MASKED, "num_items_in_batch": torch.tensor([23])},
    "ignore_index": {"labels": TOKENS, "ignore_index": int(TOKENS[0, 2])},
    "shift_labels": {"labels": None, "shift_labels": MASKED.flatten()},
    "both": {"labels": TOKENS, "shift_labels": MASKED},
    "flat": {"labels": MASKED.flatten()},
    "column-major": {"labels": MASKED.T.contiguous().T},
    "bytes": {"labels": None, "shift_labels": TOKENS.byte()},
    "all ignored": {"labels": IGNORED},
    "all ignored, of some": {"labels": IGNORED, "num_items_in_batch": 5},
    "all ignored, of none": {"labels": IGNORED, "num_items_in_batch": torch.tensor(0)},
    "no tokens": {"labels": TOKENS[:, :0]},
    "no sequences": {"labels": TOKENS[:0], "num_items_in_batch": 5},
}


def test_it_equals_transformers_function(backend, model, loss_utils):
    """The labels stay on the CPU."""
    for name, arguments in CALLS.items():
        shape = arguments["labels"].shape if name.startswith("no ") else TOKENS.shape
        logits = backend.randn(*shape, VOCABULARY)
        functions = model.loss_function, loss_utils.ForCausalLMLoss
        assert_agree(*(step(each, logits, **arguments) for each in functions))


@pytest.mark.parametrize("labels", [TOKENS.int(), TOKENS.float(), TOKENS[:, 1:]])
def test_wrong_labels_get_transformers_error(model, plain, labels):
    with pytest.raises((RuntimeError, ValueError)) as expected:
        plain(TOKENS, labels=labels)
    with pytest.raises(expected.type) as got:
        model(TOKENS, labels=labels)
    assert str(got.value) == str(expected.value)


@unemulated
@pytest.mark.parametrize("autocast", [False, True])
def test_a_second_loss_sees_the_logits_and_adds_its_gradient(backend, model, loss_utils, autocast):
    def both_losses():
        with torch.autocast(backend.device.type, torch.bfloat16, autocast):
            out = model(tokens, labels=MASKED)
        total = out.loss + out.logits.float().logsumexp(-1).square().mean() / 8
        return total, *torch.autograd.grad(total, out.logits), out.logits

    tokens = TOKENS.to(backend.device)
    model.to(backend.device, torch.float32 if autocast else torch.bfloat16)
    *got, logits = both_losses()
    model.loss_function = loss_utils.ForCausalLMLoss
    *expected, true_logits = both_losses()
    assert logits.dtype == torch.bfloat16
    assert torch.equal(logits, true_logits)
    assert_agree(got, expected)


def test_only_a_model_converted_with_fuse_gets_it(model, plain, monkeypatch):
    assert not saves_fp32_logits(model)
    assert saves_fp32_logits(plain)
    twin8.convert(unfused := copy.deepcopy(plain), fuse=False)
    assert saves_fp32_logits(unfused)
    all_lose = lambda _, __, units, *___: ({n: "slower" for u in units for n in u.layers}, {})  # noqa: E731
    monkeypatch.setattr(twin8.nn.autotune, "compare", all_lose)
    assert not twin8.convert(plain, autotune=TOKENS).converted
    assert saves_fp32_logits(plain)


def test_gpt2_whose_loss_type_is_the_default(transformers):
    config = transformers.GPT2Config(vocab_size=VOCABULARY, n_embd=16, n_layer=1, n_head=1)
    twin8.convert(model := transformers.GPT2LMHeadModel(config).bfloat16())
    assert not saves_fp32_logits(model)


@pytest.mark.parametrize("converted_first", [True, False])
@pytest.mark.parametrize(
    "change", ["function", "type", "mapping", "fixed_cross_entropy", "cross_entropy"]
)
def test_another_loss_takes_effect(plain, loss_utils, monkeypatch, converted_first, change):
    def other(*_, **__):
        return torch.tensor(42.0)

    if converted_first:
        twin8.convert(plain)
    if change == "function":
        plain.loss_function = other
    elif change in ("type", "mapping"):
        plain.loss_type = "Other" if change == "type" else plain.loss_type
        wrapper = functools.wraps(loss_utils.ForCausalLMLoss)(other)
        monkeypatch.setitem(loss_utils.LOSS_MAPPING, plain.loss_type, wrapper)
    else:
        owner = F if change == "cross_entropy" else loss_utils
        monkeypatch.setattr(owner, change, functools.wraps(getattr(owner, change))(other))
    if not converted_first:
        twin8.convert(plain)
    assert plain(TOKENS, labels=TOKENS).loss == 42


def test_a_tensor_subclass_goes_to_transformers_function(model):
    seen = []

    class Spy(torch.Tensor):
        @classmethod
        def __torch_function__(cls, function, *others, **named):
            seen.append(function)
            return super().__torch_function__(function, *others, **named)

    model.loss_function(torch.randn(2, 6, VOCABULARY).as_subclass(Spy), TOKENS, VOCABULARY)
    assert F.cross_entropy in seen


@pytest.mark.parametrize("converted_first", [True, False])
def test_lora(plain, model, converted_first):
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(target_modules=["q_proj"], task_type="CAUSAL_LM")
    adapted = peft.get_peft_model(model if converted_first else plain, config)
    if not converted_first:
        twin8.convert(adapted)
    assert not saves_fp32_logits(adapted)


def test_copies_keep_it_and_checkpoints_do_not(plain, model, tmp_path):
    for made in (copy.copy(model), copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert not saves_fp32_logits(made)
    assert model.state_dict().keys() == plain.state_dict().keys()
    model.save_pretrained(tmp_path)
    assert saves_fp32_logits(type(model).from_pretrained(tmp_path))


def test_a_model_is_freed_without_the_garbage_collector(plain):
    twin8.convert(model := copy.deepcopy(plain))
    reference = weakref.ref(model)
    del model
    assert reference() is None


def test_a_process_that_only_unpickles_a_model_gets_it(model, transformers, monkeypatch):
    stream = pickle.dumps(model, 0)
    assert b"ctwin8.hf.loss\nMark\n" in stream
    assert b"_twin8_loss\n" in stream
    base = transformers.PreTrainedModel
    as_imported = base.loss_function.getter(base.loss_function.fget.__wrapped__)
    monkeypatch.setattr(base, "loss_function", as_imported)
    twin8.hf.loss._wrap_property.cache_clear()
    assert saves_fp32_logits(model)
    assert not saves_fp32_logits(pickle.loads(stream))


@pytest.mark.heavy
@unemulated
def test_it_compiles_as_one_graph_and_notices_a_patch(backend, model, loss_utils, monkeypatch):
    def loss(logits, **arguments):
        return model.loss_function(logits, **arguments)

    def compiler(graph, inputs):
        graphs.append(graph.print_readable(False))
        name = "inductor" if backend.name == "gpu" else "aot_eager"
        return torch._dynamo.lookup_backend(name)(graph, inputs)

    torch.compiler.reset()
    graphs, compiled = [], torch.compile(loss, fullgraph=True, dynamic=True, backend=compiler)
    for tokens in (6, 4):
        logits, labels = backend.randn(2, tokens, VOCABULARY), MASKED[:, :tokens].clone()
        arguments = {"labels": labels.to(backend.device), "num_items_in_batch": 5 * tokens}
        functions = compiled, loss_utils.ForCausalLMLoss
        assert_agree(*(step(each, logits, **arguments) for each in functions))
    assert ["twin8.cross_entropy_gradient" in each for each in graphs] == [True]
    monkeypatch.setattr(loss_utils, "fixed_cross_entropy", lambda x, *_: x.sum() * 0 + 42)
    assert step(compiled, logits, **arguments)[0] == 42
