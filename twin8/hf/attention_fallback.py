"""The calls of the implementation "twin8" that its kernels cannot serve."""

import importlib
import warnings
from typing import Any

import torch
import torch.nn.functional as F

Tensor = torch.Tensor


def attend(
    why: str,
    module: torch.nn.Module,
    operands: tuple[Tensor, Tensor, Tensor],
    mask: Tensor | None,
    sinks: Tensor | None,
    settings: dict[str, Any],
) -> Tensor:
    """The mask and the settings are as for "sdpa"."""
    is_eager = sinks is not None or settings.get("softcap") is not None  # SDPA has neither
    instead = "eager attention" if is_eager else "PyTorch's scaled_dot_product_attention"
    warnings.warn(
        f"twin8's FP8 attention cannot apply {why}. Such calls run {instead} instead, in the "
        "model's own precision.",
        stacklevel=1,
    )
    if is_eager:
        return _eager(*operands, mask, sinks, settings)
    sdpa = importlib.import_module("transformers.integrations.sdpa_attention")
    return sdpa.sdpa_attention_forward(module, *operands, mask, **settings)[0]  # type: ignore[no-any-return]


def _eager(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    sinks: Tensor | None,
    settings: dict[str, Any],
) -> Tensor:
    k, v = (x.repeat_interleave(q.shape[1] // k.shape[1], 1) for x in (k, v))
    scores, rows, keys = (q @ k.mT).float() * settings["scaling"], q.shape[2], k.shape[2]
    if softcap := settings.get("softcap"):
        scores = (scores / softcap).tanh() * softcap
    if mask is None and settings["is_causal"] and rows > 1:
        mask = q.new_ones((rows, keys), dtype=torch.bool).tril()
    if mask is not None:  # a finite least score keeps NaN out of a row that sees nothing
        least = torch.finfo(scores.dtype).min
        is_boolean = mask.dtype == torch.bool
        scores = scores.where(mask, least) if is_boolean else (scores + mask).clamp(min=least)
    if sinks is not None:
        scores = torch.cat((scores, sinks.float()[:, None, None].expand(*q.shape[:3], 1)), 3)
    weights = F.dropout(scores.softmax(3)[..., :keys].to(v.dtype), settings["dropout"])
    return (weights @ v).transpose(1, 2).contiguous()
