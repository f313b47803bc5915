"""Tiny frozen models that generate, and the check of each step against a pass with no cache."""

import inspect

import torch

import twin8
from tests.hf.fused.support import tiny

WIDER = {"head_dim": 64, "hidden_size": 128, "intermediate_size": 256}
PROMPT = torch.randint(3, 64, (2, 7), generator=torch.Generator().manual_seed(1))
PADDING = torch.tensor([[1] * 7, [0] * 3 + [1] * 4])


def frozen(family="llama", scheme="int8", where="cpu", dtype=None, kv_cache=None, **changes):
    """In fp32 on a CPU, where only a mistake would show, and in bf16 on a GPU."""
    dtype = dtype or (torch.float32 if str(where) == "cpu" else torch.bfloat16)
    model = tiny(family, **WIDER | changes).to(where, dtype).eval()
    twin8.freeze(model, scheme, kv_cache=kv_cache)
    return model


def cache_keyword(model):
    parameters = inspect.signature(type(model.get_decoder()).forward).parameters
    return "cache" if "cache" in parameters else "past_key_values"


def cache_in(outputs):
    return outputs["cache" if "cache" in outputs else "past_key_values"]


def generate(model, prompt=PROMPT, mask=None, new=8, cache=None, **options):
    mask = torch.ones_like(prompt) if mask is None else mask
    options |= {} if cache is None else {cache_keyword(model): cache}
    options |= {"max_new_tokens": new, "return_dict_in_generate": True, "output_logits": True}
    inputs = {"input_ids": prompt.to(model.device), "attention_mask": mask.to(model.device)}
    return model.generate(**inputs, **options)


def error_of(model, made, mask=None):
    """The largest of any step, against each row alone. With gradients on, no layer is fused."""
    steps, errors = torch.stack(made.logits, 1), []
    for row, tokens in enumerate(made.sequences[:, :-1]):
        seen = torch.ones_like(tokens, dtype=torch.bool)
        if mask is not None:
            seen[: mask.shape[1]] = mask[row].bool()
        with torch.enable_grad():
            logits = model(input_ids=tokens[seen][None], use_cache=False).logits
        expected = logits[0, -steps.shape[1] :].detach().float()
        errors.append(((steps[row] - expected).norm(dim=1) / expected.norm(dim=1)).max())
    return torch.stack(errors).max().item()


def assert_right(model, made, mask=None, most=None):
    assert error_of(model, made, mask) <= (most or (1e-4 if model.dtype == torch.float32 else 0.04))
