"""Tiny models, and a way to compare a converted one with its original."""

import contextlib

import pytest
import torch

from tests.nn.decoder import assert_agree, converted, disturbed, gradients, ran_fused
from tests.nn.unrounded import no_rounding
from twin8.nn import fusing

TOKENS = torch.randint(3, 64, (2, 7), generator=torch.Generator().manual_seed(0))
PADDING = torch.tensor([[1] * 7, [0] * 3 + [1] * 4])
BOTH, NEITHER = [True, True], [False, False]

SIZES = {"vocab_size": 64, "hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2}
SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 8}
SIZES |= {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": None}
_WINDOWS = {"sliding_window": 4, "layer_types": ["sliding_attention", "full_attention"]}
FAMILIES = {
    "llama": {"attention_bias": True},
    "mistral": {"sliding_window": 4},
    "qwen2": {},
    "qwen3": {"head_dim": 16},
    "gemma2": {**_WINDOWS, "query_pre_attn_scalar": 8},
    "gemma3_text": {**_WINDOWS, "query_pre_attn_scalar": 8},
}

in_one_process = pytest.mark.xdist_group("transformers")


def tiny(family="llama", attention=None, **changes):
    import transformers

    config = transformers.AutoConfig.for_model(family, **SIZES | FAMILIES.get(family, {}) | changes)
    return disturbed(
        transformers.AutoModelForCausalLM.from_config(config, attn_implementation=attention)
    )


def pair(family="llama", recipe="rowwise", **changes):
    """A converted model and its original."""
    plain = tiny(family, **changes)
    return converted(plain, recipe), plain


@contextlib.contextmanager
def fused_calls():
    """A list that gets an entry for each call of a decoder layer that ran fused."""
    calls, run = [], fusing.run_layer

    def counted(*arguments):
        if (result := run(*arguments)) is not None:
            calls.append(result)
        return result

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(fusing, "run_layer", counted)
        yield calls


def step(model, fused=None, tokens=TOKENS, **arguments):
    """The logits and every gradient. `fused` says how each decoder layer must have run."""
    ran = []
    with contextlib.ExitStack() as hooks:
        for layer in model.get_decoder().layers if fused else ():
            hook = layer.register_forward_hook(lambda _, __, y: ran.append(ran_fused(y)))
            hooks.enter_context(hook)
        torch.manual_seed(0)
        logits = model(input_ids=tokens.to(model.device), **arguments).logits
    assert ran == (fused or []), ran
    return gradients(model, logits)


@no_rounding()
def assert_models_agree(model, plain, fused=BOTH, most=1e-4, **arguments):
    assert_agree(step(model, fused, **arguments), step(plain, **arguments), most)
