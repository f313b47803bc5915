"""Plugs this folder into `twin8.nn` and into transformers, which takes seconds to import."""

import importlib

import torch

from twin8.hf import attention, layers, loss, save_guard, sdpa
from twin8.hf.imports import alias_module, when_imported
from twin8.nn import extensions


def install() -> None:
    extensions.transposed_linears["transformers.pytorch_utils", "Conv1D"] = _fp8_conv1d
    extensions.frozen_layer_hooks.append(save_guard.install)
    extensions.reads_second_output.append(layers.records_attention_weights)
    extensions.call_wrappers.append(sdpa.with_few_lengths)
    extensions.unwrappers.append(layers.unwrapped)
    extensions.fused_model_hooks.append(loss.mark_models)
    when_imported("transformers.modeling_utils", attention.register)
    # Pickled models name these, so they must always resolve.
    alias_module("twin8.nn.conv1d", "twin8.hf.conv1d", "Conv1D")
    alias_module("twin8.nn.frozen.save_guard", "twin8.hf.save_guard", "refuse")


def _fp8_conv1d() -> type[torch.nn.Module]:
    return importlib.import_module("twin8.hf.conv1d").Conv1D  # type: ignore[no-any-return]
