"""Gives converted models twin8's cross-entropy in place of transformers' `ForCausalLMLoss`.

Setting a model's `loss_function` would hide a later change of its `loss_type`, unless the function
held the model in a reference cycle. So the model only gets a mark, and the property of the base
class, which still finds the function, swaps it for marked models.
"""

import functools
import importlib
import sys
from typing import Any

import torch

from twin8.common.formats import INPUT_KERNEL_NAMES
from twin8.ops.cross_entropy import cross_entropy
from twin8.runtime.cache import PLAIN_TYPES

Tensor = torch.Tensor

_loss_utils: Any = None  # transformers' module, from the first mark on
_unpatched: dict[str, Any] = {}  # the functions that ours stands for, by name


class Mark:
    """Pickled models name this class and hold it as `_twin8_loss`, so both names must stay."""

    def __init__(self) -> None:
        global _loss_utils
        _loss_utils = importlib.import_module("transformers.loss.loss_utils")
        _note_if_unpatched(_loss_utils, "ForCausalLMLoss")
        _note_if_unpatched(_loss_utils, "fixed_cross_entropy")
        _note_if_unpatched(torch.nn.functional, "cross_entropy")
        _wrap_property()

    def __reduce__(self) -> tuple[Any, ...]:
        return Mark, ()  # so that a process that only unpickles a model wraps the property too


def mark_models(root: torch.nn.Module) -> None:
    if modeling := sys.modules.get("transformers.modeling_utils"):
        for module in root.modules():
            if isinstance(module, modeling.PreTrainedModel):
                module._twin8_loss = Mark()


def _note_if_unpatched(module: Any, name: str) -> None:
    """A wrapper may copy a function's name and module, but not its globals."""
    function = getattr(module, name, None)
    if getattr(function, "__globals__", None) is vars(module) and function.__name__ == name:  # type: ignore[union-attr]
        _unpatched[name] = function


@functools.cache
def _wrap_property() -> None:
    base = importlib.import_module("transformers.modeling_utils").PreTrainedModel
    if not isinstance(original := base.loss_function, property):
        return  # another library has put its own loss there
    find: Any = original.fget

    @functools.wraps(find)
    def loss_function(self: Any) -> Any:
        found = find(self)
        is_ours = hasattr(self, "_twin8_loss") and not hasattr(self, "_loss_function")
        return causal_lm_loss if is_ours and _is_unpatched("ForCausalLMLoss", found) else found

    base.loss_function = original.getter(loss_function)


def _is_unpatched(name: str, function: object) -> bool:
    return name in _unpatched and function is _unpatched[name]


def causal_lm_loss(
    logits: Tensor,
    labels: Any,
    vocab_size: int,
    num_items_in_batch: Any = None,
    ignore_index: int = -100,
    shift_labels: Tensor | None = None,
    **kwargs: Any,
) -> Any:
    """As `ForCausalLMLoss`. A pickle may name it, if a user's loss function has wrapped it."""
    shift, mean = shift_labels is None, num_items_in_batch is None
    given: Any = labels if shift else shift_labels
    if not (
        _is_unpatched("fixed_cross_entropy", _loss_utils.fixed_cross_entropy)
        and _is_unpatched("cross_entropy", _loss_utils.nn.functional.cross_entropy)
        and _suits_kernels(logits, given, vocab_size, ignore_index)
    ):
        others = vocab_size, num_items_in_batch, ignore_index, shift_labels
        return _unpatched["ForCausalLMLoss"](logits, labels, *others, **kwargs)
    loss = cross_entropy(logits, given.to(logits.device), ignore_index, shift=shift, mean=mean)
    if isinstance(num_items_in_batch, Tensor):
        num_items_in_batch = num_items_in_batch.to(loss.device)
    return loss if mean else loss / num_items_in_batch


def _suits_kernels(logits: Tensor, labels: Any, vocab_size: int, ignore_index: object) -> bool:
    """Anything else gets transformers' own result, or its own error."""
    return (
        type(logits) in PLAIN_TYPES
        and type(labels) in PLAIN_TYPES
        and (logits.is_cuda or logits.is_cpu)
        and logits.dtype in INPUT_KERNEL_NAMES
        and labels.dtype == torch.int64
        and isinstance(ignore_index, int)
        and not (logits.is_nested or labels.is_nested)
        and min(logits.ndim, labels.ndim) > 0
        and logits.shape[-1] == vocab_size > 0
        and logits.numel() == labels.numel() * vocab_size
    )
