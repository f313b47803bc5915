"""Keeps a new sequence length cheap for a fused layer that uses transformers' SDPA attention.

cuDNN builds a plan for every shape that it meets, which takes about as long as a whole step of a
small model. Padding the sequence at its end leaves it only a few shapes, and changes no result.
"""

import functools
import sys
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F

from twin8.common.torch_compat import is_cudnn_chosen

Tensor = torch.Tensor

_TILE = 128  # cuDNN's kernels work on whole tiles anyway
_LENGTHS_AN_OCTAVE = 8


def with_few_lengths(function: Any) -> Any:
    """Any other function is returned as it is."""
    module = sys.modules.get("transformers.integrations.sdpa_attention")
    is_sdpa = function is getattr(module, "sdpa_attention_forward", None)
    return functools.partial(_attend, function) if is_sdpa else function


def _attend(sdpa: Callable[..., Any], module: Any, *args: Any, **options: Any) -> Any:
    # Reentrant checkpointing's first pass has no gradients, but must draw the same dropout masks.
    trains = torch.is_grad_enabled() or getattr(module, "training", False)
    if not trains or len(args) != 4 or not (extra := _padding(module, *args, **options)):
        return sdpa(module, *args, **options)
    *heads, mask = args
    padded = (F.pad(x.transpose(1, 2), (0, 0, 0, 0, 0, extra)).transpose(1, 2) for x in heads)
    if mask is not None:  # the new keys are hidden. The new queries see all, or they would be NaN
        hidden, seen = (False, True) if mask.dtype == torch.bool else (-torch.inf, 0)
        mask = F.pad(F.pad(mask, (0, extra), value=hidden), (0, 0, 0, extra), value=seen)
    output, weights = sdpa(module, *padded, mask, **options)
    return output[:, :-extra], weights


def _padding(module: Any, q: Tensor, k: Tensor, v: Tensor, mask: Any, /, **options: Any) -> int:
    length = q.shape[2]
    extra = -length % max(_TILE, 2 ** (length.bit_length() - 1) // _LENGTHS_AN_OCTAVE)
    if not extra or length == 1 or k.shape[2] != length or options.get("position_bias") is not None:
        return 0
    if mask is None:
        is_causal = options.get("is_causal")
        hides_padding = getattr(module, "is_causal", True) if is_causal is None else is_causal
    else:
        hides_padding = mask.shape[-2:] == (length, length)
    dropout = options.get("dropout", 0.0)
    return extra if hides_padding and is_cudnn_chosen(q, mask, dropout) else 0
