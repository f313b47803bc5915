"""From a causal language model's batch to one rank's share of it."""

import hashlib
from collections.abc import Mapping
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F

from twin8.common.tensor import describe
from twin8.distributed.ranks import check_group, check_on_every_rank, device_for
from twin8.distributed.sequence import shard_sequence

Tensor = torch.Tensor

IGNORED = -100
COUNT = "num_items_in_batch"
_BY_TOKEN = "input_ids", "labels", "attention_mask", "position_ids"


def shard_batch(
    batch: Mapping[str, Any],
    group: "dist.ProcessGroup",
    *,
    data_parallel: "dist.ProcessGroup | None" = None,
) -> dict[str, Any]:
    """This rank's keywords for a model that was converted with `context_parallel=group`.

    It shifts the labels, pads the rows to a multiple of twice the ranks, and shards them. Every
    rank of the group must call it with the same batch.

    Args:
        batch: as for the unsharded model: `input_ids`, and any of `labels`, `attention_mask`,
            `position_ids` and `num_items_in_batch`.
        data_parallel: ranks with other batches, which all make the call too. The mean of their
            losses then weighs every label alike, however many each batch ignores.
    """
    check_group(group)
    check_on_every_rank(lambda: _described(batch, data_parallel), group)
    ids, labels, seen, positions = map(batch.get, _BY_TOKEN)
    assert ids is not None
    length = ids.shape[1]
    extra, places = -length % (2 * group.size()), torch.arange(length, device=ids.device)
    # Padding repeats the last token and position, so it is valid, and leaves dynamic RoPE alone.
    padded = F.pad(places, (0, extra), value=length - 1)
    whole = {
        "input_ids": ids[:, padded],
        "position_ids": (places[None] if positions is None else positions)[:, padded],
    }
    if extra or seen is not None:
        whole["attention_mask"] = F.pad(torch.ones_like(ids) if seen is None else seen, (0, extra))
    if labels is not None:
        whole["shift_labels"] = F.pad(labels[:, 1:], (0, extra + 1), value=IGNORED)
    share: dict[str, Any] = {name: shard_sequence(x, group, 1) for name, x in whole.items()}
    if labels is not None:
        count = (labels[:, 1:] != IGNORED).sum() if batch.get(COUNT) is None else batch[COUNT]
        # A number, since FSDP2 would round a floating-point tensor to its `param_dtype`.
        share[COUNT] = float(count) if data_parallel is None else _mean(count, data_parallel)
    return share


def _mean(count: Any, group: "dist.ProcessGroup") -> float:
    total = torch.tensor(float(count), dtype=torch.float64, device=device_for(group))
    dist.all_reduce(total, group=group)
    return total.item() / group.size()


def _described(batch: Mapping[str, Any], data_parallel: object) -> str:
    if data_parallel is not None:
        check_group(data_parallel)
    if not isinstance(batch, Mapping):
        raise TypeError(f"batch must be a mapping with input_ids, got {describe(batch)}")
    given = {name: x for name, x in batch.items() if x is not None}
    count, ids = given.pop(COUNT, None), given.get("input_ids")
    if unknown := [name for name in given if name not in _BY_TOKEN]:
        raise ValueError(f"shard_batch takes {', '.join(_BY_TOKEN)} and {COUNT}, got {unknown}")
    if not (isinstance(ids, Tensor) and ids.ndim == 2 and ids.numel()):
        raise ValueError(f"input_ids must be a tensor of [batch, tokens], got {describe(ids)}")
    digest = hashlib.sha256()
    for name, x in sorted(given.items()):
        check_by_token(name, x, ids)
        digest.update(x.long().cpu().numpy().tobytes())
    return (
        f"a batch of {sorted(given)} with the shape {list(ids.shape)} and the checksum "
        f"{digest.hexdigest()[:8]}, {COUNT}={count if count is None else float(count)} and "
        f"{'no' if data_parallel is None else 'a'} data_parallel group"
    )


def check_by_token(name: str, x: Any, tokens: Tensor) -> None:
    """That it has an entry for each token. One row of positions may serve the whole batch."""
    if not isinstance(x, Tensor):
        raise TypeError(f"{name} must be a tensor, got {describe(x)}")
    shape = tokens.shape[:2]
    if x.shape != shape and not (name == "position_ids" and x.shape == (1, shape[1])):
        raise ValueError(f"{name} must have the tokens' shape, {list(shape)}; got {list(x.shape)}")
    if x.device != tokens.device:
        raise ValueError(f"{name} is on {x.device}, but the tokens are on {tokens.device}")
