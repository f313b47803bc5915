"""Plugs this folder into `twin8.nn` and into transformers, which takes seconds to import."""

import functools
import importlib
import sys
from collections.abc import Callable
from types import ModuleType

import torch

from twin8.hf import adapters, attention, expert_parallel, layers, loss, pretrained, sdpa
from twin8.hf.checkpoint import skeleton
from twin8.hf.context_parallel import attaching
from twin8.hf.generation import loop
from twin8.hf.imports import alias_module, when_imported
from twin8.nn import extensions


def install() -> None:
    extensions.transposed_linears["transformers.pytorch_utils", "Conv1D"] = _fp8_conv1d
    extensions.frozen_layer_hooks += [pretrained.install, loop.install, adapters.install]
    extensions.kv_caches["fp8"] = _fp8_cache
    extensions.reads_second_output.append(layers.records_attention_weights)
    extensions.call_wrappers.append(sdpa.with_few_lengths)
    extensions.unwrappers.append(layers.unwrapped)
    extensions.dispatches_experts.append(layers.dispatches_experts)
    extensions.fused_model_hooks.append(loss.mark_models)
    extensions.context_parallel_hooks.append(attaching.prepare)
    when_imported("transformers.modeling_utils", attention.register)
    when_imported("transformers.modeling_utils", expert_parallel.install)
    when_imported("transformers.modeling_utils", _register_quantizer)
    # Pickled models name these, so they must always resolve.
    alias_module("twin8.nn.conv1d", "twin8.hf.conv1d", "Conv1D")
    alias_module("twin8.nn.frozen.save_guard", "twin8.hf.pretrained", "refuse")


def quantization_config() -> type:
    skeleton.library()
    return importlib.import_module("twin8.hf.quantization_config").Twin8Config  # type: ignore[no-any-return]


def _register_quantizer(modeling: ModuleType) -> None:
    if hasattr(modeling, "PreTrainedConfig"):  # transformers 4 has another name for it
        importlib.import_module("twin8.hf.registration")


def _fp8_conv1d() -> type[torch.nn.Module]:
    return importlib.import_module("twin8.hf.conv1d").Conv1D  # type: ignore[no-any-return]


def _fp8_cache(model: torch.nn.Module) -> Callable[[], None]:
    if "transformers" not in sys.modules:
        raise ValueError(f'kv_cache="fp8" needs a transformers model, got {type(model).__name__}')
    fp8_cache = importlib.import_module("twin8.hf.generation.fp8_cache")
    return functools.partial(fp8_cache.attach, fp8_cache.decoder_of(model))
