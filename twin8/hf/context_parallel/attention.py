"""The attention implementation "twin8_ring". Unlike "twin8", it has nothing to fall back on."""

import importlib
from typing import Any, NoReturn

import torch
import torch.distributed as dist

from twin8.common.torch_compat import never_compiled
from twin8.distributed.ranks import check_on_every_rank
from twin8.hf.attention import padded, sinks_in, unhonoured_in
from twin8.hf.masks.compact import Mask
from twin8.hf.masks.rules import rule_of
from twin8.nn.attention import attention

Tensor = torch.Tensor

NAME = "twin8_ring"


class HeldGroup:
    """A model's process group. A deep copy of the model shares it."""

    def __init__(self, group: "dist.ProcessGroup") -> None:
        self.group = group

    def __deepcopy__(self, _: object) -> "HeldGroup":
        return self

    def __reduce__(self) -> NoReturn:
        raise TypeError(
            "a model with context_parallel cannot be pickled, since it holds a process group; "
            "save its state_dict, or use save_pretrained"
        )


def register() -> None:
    transformers = importlib.import_module("transformers")
    transformers.AttentionMaskInterface.register(NAME, _make_mask)
    transformers.AttentionInterface.register(NAME, _forward)


def _make_mask(
    *,
    batch_size: int,
    q_length: int,
    mask_function: Any,
    device: torch.device | str = "cpu",
    use_vmap: bool = False,
    **_: Any,
) -> Mask | None:
    """None if the ring cannot apply it. The window counts in the whole sequence."""
    rule = None if use_vmap else rule_of(mask_function)
    if rule is None or not rule.is_causal or rule.documents is not None:
        return None
    return Mask((batch_size, q_length, q_length), torch.device(device), True, 0, rule.window)


@never_compiled
def _forward(
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Any,
    dropout: float = 0.0,
    scaling: float | None = None,
    **others: Any,
) -> tuple[Tensor, None]:
    if (ring := vars(module).get("_twin8_ring")) is None:
        raise ValueError(
            "this model was built from the config of one with context_parallel; convert it with "
            "context_parallel too, or give it another attn_implementation"
        )
    if obstacle := _obstacle(query, key, attention_mask, dropout, others):
        # A rank that has found nothing wrong meets this check with the one in `attention`.
        check_on_every_rank(lambda: _refuse(obstacle), ring.group)
    out = attention(
        *map(padded, (query, key, value)),
        is_causal=True,
        scale=query.shape[3] ** -0.5 if scaling is None else scaling,
        window=attention_mask.window,
        softcap=others.get("softcap"),
        sinks=sinks_in(others),
        group=ring.group,
    )
    return out[..., : value.shape[3]].transpose(1, 2).contiguous(), None


def _obstacle(q: Tensor, k: Tensor, mask: Any, dropout: float, others: Any) -> str | None:
    if dropout:
        return "attention dropout; set it to 0 in the model's config"
    if not isinstance(mask, Mask) or mask.exposed is not None or others.get("is_causal") is False:
        return "a mask other than a causal one, with or without a window"
    if not q.shape[2] == k.shape[2] == mask.rows:
        return "attention to keys other than the tokens' own"
    return unhonoured_in(others)


def _refuse(obstacle: str) -> NoReturn:
    raise ValueError(f"context_parallel cannot apply {obstacle}")
