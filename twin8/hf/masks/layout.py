"""Chooses how the kernels serve a mask, from a few counts that the host may or may not read."""

from typing import NamedTuple

import torch

from twin8.common.torch_compat import assert_async, is_capturing
from twin8.hf.masks import documents, sequences
from twin8.hf.masks.compact import Mask
from twin8.hf.masks.documents import BOUNDS, POSITIONS, Packing
from twin8.hf.masks.sequences import Sequences

Tensor = torch.Tensor

_HOLES = "a sliding window across padding that lies between tokens"
_IN_A_GRAPH = "in a compiled or captured graph"


class Layout(NamedTuple):
    """With no field set, the rows are whole and `attention` serves."""

    sequences: Sequences | None = None
    last_query: Sequences | None = None  # if it is padding in some row
    obstacle: str | None = None


class Counts(NamedTuple):
    starts: int
    hidden: int
    most_runs: int  # of real tokens in a row
    padded_ends: int


class Tokens(NamedTuple):
    """`[batch, tokens]` each, or None if no token stands out."""

    asks: Tensor | None  # a query that is not padding
    seen: Tensor | None
    starts: Tensor | None


def can_read(device: torch.device) -> bool:
    return not (torch.compiler.is_compiling() or device.type == "meta" or is_capturing(device))


def wants_counts(mask: Mask, packing: Packing | None) -> bool:
    """Whether a sync would pay. Otherwise only keys are gathered, or the lengths are given."""
    if mask.rows == 1:
        return False
    if packing is not None and packing.keyword == BOUNDS:
        return mask.is_padded and mask.window is not None
    return packing is not None or mask.starts is not None or (mask.is_padded and mask.is_causal)


def tokens_of(mask: Mask, packing: Packing | None) -> Tokens:
    asks, seen, starts = None, _seen_by(mask, mask.rows == 1), mask.starts
    if seen is not None and mask.is_causal and mask.rows > 1:
        own = torch.arange(mask.rows, device=mask.device) + mask.past
        asks = seen[:, own.clamp(max=seen.shape[1] - 1)]
    # transformers has already parted the documents wherever the positions could.
    if packing is not None and (starts is None or packing.keyword != POSITIONS):
        own_starts = documents.starts_in(packing, mask.batch, mask.rows, asks).to(mask.device)
        starts = own_starts if starts is None or packing.keyword == BOUNDS else starts | own_starts
    return Tokens(asks, seen, starts)


def _seen_by(mask: Mask, is_last_query: bool) -> Tensor | None:
    """The keys that are neither padding nor a cache's room. For one query, a window counts too."""
    if not mask.is_padded:
        return None
    keys, end = mask.used_keys, mask.past + mask.rows
    seen = None if mask.seen is None else mask.seen[:, :keys]
    if mask.is_causal:
        key = torch.arange(keys, device=mask.device)
        is_near = key < end
        if is_last_query and mask.window is not None:
            is_near = is_near & (key >= end - mask.window)
        seen = is_near.expand(mask.batch, keys) if seen is None else seen & is_near
    return seen


def counts_in(tokens: Tokens, device: torch.device) -> Tensor:
    """As in `Counts`, on the device."""
    asks, seen, starts = tokens
    zero = torch.zeros((), dtype=torch.int64, device=device)
    counts = (
        zero if starts is None else starts.sum(),
        zero if seen is None else (~seen).sum(),
        zero if seen is None else _most_runs(seen),
        zero if asks is None else (~asks[:, -1]).sum(),
    )
    return torch.stack(counts)


def _most_runs(seen: Tensor) -> Tensor:
    return ((seen[:, 1:] & ~seen[:, :-1]).sum(1) + seen[:, 0]).amax()


def layout_of(mask: Mask, packing: Packing | None, read: tuple[Tokens, Counts] | None) -> Layout:
    """`read` is None if the counts are not wanted, or cannot be read."""
    batch, rows, keys = mask.batch, mask.rows, mask.used_keys
    most_starts = None
    if packing is not None and packing.keyword == BOUNDS:
        has_past = mask.past != 0 if mask.is_causal else rows != keys
        documents.check_bounds(packing, batch * rows, has_past)
        if not mask.is_padded:
            return Layout(sequences.stated(packing.tensor.to(mask.device), batch, rows))
        most_starts = len(packing.tensor) - 2
    if read is not None:
        return _counted(mask, *read, is_stated=most_starts is not None)

    asks, seen, starts = tokens_of(mask, packing)
    if asks is not None and seen is not None and mask.window is not None:
        fault = f"twin8's attention cannot apply {_HOLES} {_IN_A_GRAPH}"
        assert_async(_most_runs(seen) <= 1, fault)
    if starts is None:
        most_starts = 0
    elif most_starts is None:
        most_starts = _room_for(starts, mask, packing)
    if seen is None and not most_starts:
        return Layout()
    sizes = batch, rows, keys
    return Layout(
        sequences.gathered(sizes, mask.device, asks, seen, starts, most_starts, mask.past)
    )


def _counted(mask: Mask, tokens: Tokens, counts: Counts, is_stated: bool) -> Layout:
    batch, rows, keys = sizes = mask.batch, mask.rows, mask.used_keys
    asks, seen = (tokens.asks, tokens.seen) if counts.hidden else (None, None)
    if counts.most_runs > 1 and mask.window is not None:
        return Layout(obstacle=_HOLES)  # they take up some of the window, and gathering drops them
    if counts.starts:
        if counts.starts > 256 + batch * rows // 16 and not is_stated:  # each takes a tile of keys
            return Layout(obstacle="so many documents of only a few tokens")
        if not mask.is_padded and keys != mask.past + rows:
            return Layout(obstacle="packed documents whose queries and keys do not line up")
        packed = tokens.starts, counts.starts, mask.past
        return Layout(sequences.gathered(sizes, mask.device, asks, seen, *packed))
    if seen is None:
        return Layout()
    if asks is None or counts.most_runs > 1:
        every = sequences.gathered(sizes, mask.device, asks, seen)
    else:
        every = sequences.in_place(asks, seen)
    if not counts.padded_ends or (seen := _seen_by(mask, True)) is None:
        return Layout(every)
    if counts.most_runs > 1:
        return Layout(every, sequences.gathered((batch, 1, keys), mask.device, None, seen))
    return Layout(every, sequences.in_place(seen.new_ones((batch, 1)), seen))


def _room_for(starts: Tensor, mask: Mask, packing: Packing | None) -> int:
    """A graph has a fixed number of sequences, and each takes a tile of keys even if empty."""
    is_implied = mask.starts is None and packing is not None and packing.keyword == POSITIONS
    if (
        is_implied and not mask.is_padded
    ):  # almost every model gives positions, so they cost nothing
        room, fault = 0, "cannot find packed documents by position_ids"
        remedy = "give cu_seq_lens_q, or use_cache=False"
    elif mask.start_count is not None and (packing is None or packing.keyword == POSITIONS):
        return mask.start_count
    else:
        room, fault = 32 + mask.batch * mask.rows // 128, "has no room for so many documents"
        remedy = "give cu_seq_lens_q"
    assert_async(starts.sum() <= room, f"twin8's attention {fault} {_IN_A_GRAPH}; {remedy}")
    return room
