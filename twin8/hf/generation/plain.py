"""Whether a model does only what transformers' own code does, so that a decode step may skip it."""

import functools
import importlib
import inspect
from typing import Any

import torch
from transformers.integrations.flash_attention import flash_attention_forward
from transformers.integrations.flex_attention import flex_attention_forward
from transformers.integrations.sdpa_attention import sdpa_attention_forward

from twin8.common import torch_compat
from twin8.hf import attention
from twin8.hf.generation.fp8_cache import use_fp8_cache
from twin8.hf.layers import records_outputs
from twin8.nn.fusion.decoding import AttentionCall, Scores
from twin8.nn.fusion.guards import interception_of

_KNOWN_PACKAGES = {"torch", "transformers", "peft", "kernels", "twin8"}
_HARMLESS_OPTIONS = {"scaling", "sliding_window", "softcap", "position_ids", "use_cache"}


def is_plain(model: Any) -> bool:
    """A replay runs no Python, so it would miss a hook, a patch or a user's own `forward`."""
    if torch_compat.has_global_hooks() or torch_compat.has_dispatch_mode():
        return False
    modules = list(model.modules())
    kinds: set[Any] = {*map(type, modules)}
    forwards = (getattr(kind, "_own_class", kind).forward for kind in kinds)
    # These two make each step's mask, which is read only when the cache grows.
    makers = model.prepare_inputs_for_generation, model._update_model_kwargs_for_generation
    return all(map(_is_known, (*forwards, *makers))) and not any(map(_is_intercepted, modules))


def _is_known(function: Any) -> bool:
    """A wrapper may copy a function's name and module, but not its globals."""
    scopes = (getattr(each, "__globals__", {}) for each in (function, inspect.unwrap(function)))
    return {scope.get("__name__", "").partition(".")[0] for scope in scopes} <= _KNOWN_PACKAGES


def _is_intercepted(module: torch.nn.Module) -> bool:
    if not (interception := interception_of(module)):
        return torch_compat.is_compiled_in_place(module)
    known = sum(map(records_outputs, torch_compat.forward_hooks_of(module).values()))
    known += sum(hook is use_fp8_cache for hook in torch_compat.pre_hooks_of(module).values())
    return interception[0] > known or torch_compat.is_compiled_in_place(module)


def scores_of(call: AttentionCall) -> Scores | None:
    """None unless the call is causal softmax attention, with at most a window and a softcap."""
    options = {name: each for name, each in call.options.items() if each is not None}
    others = (each for name, each in options.items() if name not in _HARMLESS_OPTIONS)
    is_causal = getattr(call.module, "is_causal", False) and "is_causal" not in options
    if any(isinstance(each, torch.Tensor) or each for each in others) or not is_causal:
        return None
    if "scaling" not in options or (applies_softcap := _applies_softcap(call.function)) is None:
        return None
    if "softcap" in options and not applies_softcap:
        options.pop("softcap")  # SDPA ignores it, and so must we to agree with the prefill
    return Scores(float(options["scaling"]), options.get("sliding_window"), options.get("softcap"))


@functools.lru_cache(16)
def _applies_softcap(function: Any) -> bool | None:
    """None for an unknown function. Each model has its own copy of the eager one."""
    if function is sdpa_attention_forward:
        return False
    if function in (flash_attention_forward, flex_attention_forward, attention.forward):
        return True
    for family in ("llama", "gemma2"):
        modeling = importlib.import_module(f"transformers.models.{family}.modeling_{family}")
        if _body_of(function) == _body_of(modeling.eager_attention_forward):
            return family == "gemma2"
    return None


def _body_of(function: Any) -> Any:
    code = getattr(function, "__code__", None)
    return code and (code.co_code, code.co_names, code.co_consts)
