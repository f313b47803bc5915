"""Checks of a model's arguments. Whichever rank holds the fault, every rank raises."""

from collections.abc import Mapping
from typing import Any

import torch
import torch.distributed as dist

from twin8.common.torch_compat import never_compiled
from twin8.distributed.batch import COUNT, IGNORED, check_by_token
from twin8.distributed.ranks import check_on_every_rank
from twin8.distributed.sequence import unshard_sequence
from twin8.distributed.styles import tensor_parallel_mesh
from twin8.hf.context_parallel.attention import NAME
from twin8.hf.masks.documents import BOUNDS, INDICES

Tensor = torch.Tensor

_REMEDY = "call model(**twin8.distributed.shard_batch(batch, group))"
_NO_CACHE = "a KV cache or generate; load the weights into a model without it"
_REFUSED = {
    **dict.fromkeys(("past_key_values", "cache", "use_cache"), _NO_CACHE),
    **dict.fromkeys((BOUNDS, INDICES), "packed documents"),
    "logits_to_keep": "generate, or keeping only some logits",
    "output_router_logits": "a load-balancing loss, which each rank would take over its own share",
    "output_attentions": "attention weights",
}


@never_compiled
def check(model: Any, given: Mapping[str, Any], group: "dist.ProcessGroup") -> None:
    check_on_every_rank(lambda: _described(model, given, group), group)
    positions, seen = given["position_ids"].expand(_tokens(given).shape[:2]), _seen(given)
    whole = unshard_sequence(torch.stack((positions.long(), seen.long())), group, 2)
    positions, seen = whole[0], whole[1].bool()
    if (seen[:, 1:] & ~seen[:, :-1]).any():
        raise ValueError(
            "context_parallel needs any padding to be on the right, but attention_mask hides a "
            "token before one that it shows"
        )
    if ((positions.diff() != 1) & seen[:, 1:]).any():
        raise ValueError(
            "context_parallel needs position_ids that count up by one over the whole sequence: it "
            f"does not support packed documents, and each rank must give only its share; {_REMEDY}"
        )


def _tokens(given: Mapping[str, Any]) -> Any:
    return given.get("inputs_embeds") if given.get("input_ids") is None else given["input_ids"]


def _seen(given: Mapping[str, Any]) -> Tensor:
    tokens, mask = _tokens(given), given.get("attention_mask")
    return tokens.new_ones(tokens.shape[:2], dtype=torch.bool) if mask is None else mask != 0  # type: ignore[no-any-return]


def _described(model: Any, given: Mapping[str, Any], group: "dist.ProcessGroup") -> str:
    """All that the ranks must agree on, once this rank's own arguments have passed."""
    given = {name: x for name, x in given.items() if x is not None}
    _check_options(model.config, given)
    _check_tensor_parallelism(model, group)
    if not (isinstance(tokens := _tokens(given), Tensor) and tokens.ndim >= 2 and tokens.numel()):
        raise ValueError("context_parallel needs input_ids of [batch, tokens], or inputs_embeds")
    if "position_ids" not in given:
        raise ValueError(f"context_parallel needs this rank's share of position_ids; {_REMEDY}")
    if "labels" in given and "shift_labels" not in given:
        raise ValueError(
            f"with context_parallel, labels must be shifted before they are sharded; {_REMEDY}"
        )
    for name in sorted(given.keys() & {"position_ids", "attention_mask", "shift_labels"}):
        check_by_token(name, given[name], tokens)
    if tokens.shape[1] % 2:
        raise ValueError(f"a rank's {tokens.shape[1]} tokens are not two equal chunks; {_REMEDY}")
    _check_values(model, given)
    count = float(given[COUNT]) if COUNT in given else None
    return (
        f"{sorted(given)} for {list(tokens.shape[:2])} tokens, {COUNT}={count}, "
        f"training={model.training}, gradients={torch.is_grad_enabled()}"
    )


def _check_options(config: Any, given: Mapping[str, Any]) -> None:
    if config._attn_implementation != NAME:
        raise ValueError(
            f'context_parallel needs the attention implementation "{NAME}", which convert set, '
            f'but it is now "{config._attn_implementation}"'
        )
    for name, what in _REFUSED.items():
        value = given.get(name, None if name == "use_cache" else getattr(config, name, None))
        if not (value is None or (isinstance(value, int) and not value)):
            raise ValueError(f"context_parallel does not support {what} (got {name})")


def _check_tensor_parallelism(model: Any, group: "dist.ProcessGroup") -> None:
    """It may be applied after `convert`. Over the ring's ranks, it would sum different tokens."""
    layers = (each for each in model.modules() if isinstance(each, torch.nn.Linear))
    ring = set(dist.get_process_group_ranks(group))
    for mesh in set(map(tensor_parallel_mesh, layers)) - {None}:
        if len(both := ring.intersection(mesh.mesh.flatten().tolist())) > 1:
            raise ValueError(
                f"context_parallel and tensor parallelism both span the ranks {sorted(both)}; give "
                "each its own axis of a mesh"
            )


def _check_values(model: Any, given: Mapping[str, Any]) -> None:
    """An index out of range would stop only the rank that holds it."""
    words, config = model.get_input_embeddings(), model.config
    indices, limits = dict(given), dict.fromkeys(("input_ids", "shift_labels"), config.vocab_size)
    tables = (each for each in model.modules() if isinstance(each, torch.nn.Embedding))
    if not hasattr(config, "rope_parameters") and any(each is not words for each in tables):
        limits["position_ids"] = config.max_position_embeddings
    limits["input_ids"] = getattr(words, "num_embeddings", config.vocab_size)
    if (labels := given.get("shift_labels")) is not None:
        counts = labels != given.get("ignore_index", IGNORED)
        indices["shift_labels"] = labels.where(counts, 0)
        if (counts & ~_seen(given)).any():
            raise ValueError(f"with context_parallel, the labels of padding must be {IGNORED}")
    for name, limit in limits.items():
        if name in indices and ((indices[name] < 0) | (indices[name] >= limit)).any():
            raise ValueError(f"{name} must be from 0 to {limit - 1}")
