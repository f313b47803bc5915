"""The user's calibration data, and which of its positions are padding."""

import inspect
import itertools
import re
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import torch

from twin8.common.tensor import describe
from twin8.common.torch_compat import tree_map_only

Tensor = torch.Tensor

MOST_BATCHES = 2**16

_INPUTS = "a tensor, a tuple of arguments or a mapping such as a tokenizer returns"
_EXTRA_OUTPUTS = ("use_cache", "output_hidden_states", "output_attentions")
_IGNORED_LABEL = -100
_IN_DECODER = re.compile(r"(^|\.)decoder\.")
_READS_ENCODER = re.compile(
    r"(EncDecAttention|encoder_attn|cross_?att).*\.(k|v|k_proj|v_proj|key|value|c_attn)(\.|$)"
)


class Batch(NamedTuple):
    """Its tensors are copies, on the CPU. A mask is `[sequences, length]`, or None."""

    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    mask: Tensor | None
    decoder_mask: Tensor | None  # in a model without an encoder, the same

    def tokens_in(self, x: Tensor, layer: str) -> Tensor | None:
        """Which rows of the named layer's input are not padding, or None for all of them."""
        in_decoder = _IN_DECODER.search(layer) and not _READS_ENCODER.search(layer)
        mask = self.decoder_mask if in_decoder else self.mask
        if mask is None or not (x.shape[:-1] == (mask.numel(),) or x.shape[:-1] == mask.shape):
            return None
        return mask.flatten().nonzero()[:, 0].to(x.device)


@torch.inference_mode(False)
def read_batches(model: torch.nn.Module, calibration: object) -> list[Batch]:
    """It iterates once."""
    if isinstance(calibration, Tensor | Mapping):
        raise TypeError(
            f"calibration must be an iterable of batches, but got one {type(calibration).__name__}"
            "; pass [batch], or tokens.split(1) for a batch of each sequence"
        )
    try:
        items = iter(calibration)  # type: ignore[call-overload]
    except TypeError:
        raise TypeError(
            f"calibration must be an iterable of model inputs, got {describe(calibration)}"
        ) from None
    batches = [_batch(model, each) for each in itertools.islice(items, MOST_BATCHES + 1)]
    if not batches:
        raise ValueError("calibration is empty; if it is a generator, it may have been used up")
    if len(batches) > MOST_BATCHES:
        raise ValueError(f"calibration has more than {MOST_BATCHES} batches; a few hundred do")
    return batches


def _batch(model: torch.nn.Module, given: object) -> Batch:
    if isinstance(given, Batch):
        return given
    if not isinstance(given, Tensor | tuple | list | Mapping):
        hint = "; tokenize text first" * isinstance(given, str)
        raise TypeError(f"each batch of calibration must be {_INPUTS}, got {describe(given)}{hint}")
    args: Iterable[Any] = (given,) if isinstance(given, Tensor) else given
    kwargs = {}
    if isinstance(given, Mapping):
        args, kwargs = (), {key: given[key] for key in given if key not in _EXTRA_OUTPUTS}
    args, kwargs = tree_map_only(Tensor, _copy, (tuple(args), kwargs))

    named = dict(zip(inspect.signature(model.forward).parameters, args, strict=False)) | kwargs
    mask = decoder_mask = _padding(named.get("attention_mask"))
    if getattr(getattr(model, "config", None), "is_encoder_decoder", False):
        labels = named.get("labels")
        counted = labels != _IGNORED_LABEL if isinstance(labels, Tensor) else None
        decoder_mask = _padding(named.get("decoder_attention_mask", counted))
    return Batch(tuple(args), kwargs, mask, decoder_mask)


def _copy(tensor: Tensor) -> Tensor:
    return tensor.detach().to("cpu", copy=True)


def _padding(mask: object) -> Tensor | None:
    """None unless it is a padding mask that hides something. An additive one is negative."""
    if not isinstance(mask, Tensor) or mask.ndim != 2 or mask.all():
        return None
    return None if mask.is_floating_point() and mask.sum() <= 0 else mask != 0
