"""Lays out a batch as the sequences of `varlen_attention`. Nothing here syncs."""

from typing import NamedTuple

import torch
import torch.nn.functional as F

Tensor = torch.Tensor


class Side(NamedTuple):
    """The queries or the keys, with the batch's rows one after another."""

    bounds: Tensor
    order: Tensor | None = None  # of the tokens, if they must be gathered
    places: Tensor | None = None  # its inverse

    def flattened(self, x: Tensor) -> Tensor:
        """From `[batch, heads, tokens, size]`. It is a view of what a layer's projection gave."""
        x = x.transpose(1, 2).flatten(0, 1)
        return x if self.order is None else x.index_select(0, self.order)

    def restored(self, x: Tensor) -> Tensor:
        return x if self.places is None else x.index_select(0, self.places)


class Sequences(NamedTuple):
    queries: Side
    keys: Side


def stated(bounds: Tensor, batch: int, rows: int) -> Sequences:
    """By cumulative lengths. No document goes on into the next row."""
    if batch > 1:
        ends = torch.arange(1, batch, device=bounds.device) * rows
        bounds = torch.cat((bounds, ends)).sort().values
    side = Side(bounds.int().contiguous().detach())
    return Sequences(side, side)


def in_place(asks: Tensor, seen: Tensor) -> Sequences:
    """For rows that have one run of real tokens. Padding becomes sequences with only one side."""
    (q_first, q_end), (k_first, k_end) = _run_in(asks), _run_in(seen)
    of_queries = torch.stack((q_first, q_end, q_first.roll(-1)), 1)
    of_keys = torch.stack((k_first, k_end, k_end), 1)
    return Sequences(Side(of_queries.flatten()[:-1].int()), Side(of_keys.flatten()[:-1].int()))


def _run_in(is_real: Tensor) -> tuple[Tensor, Tensor]:
    batch, length = is_real.shape
    first = is_real.byte().argmax(1) + torch.arange(batch, device=is_real.device) * length
    return first, first + is_real.sum(1)


def gathered(
    sizes: tuple[int, int, int],
    device: torch.device,
    asks: Tensor | None,
    seen: Tensor | None,
    starts: Tensor | None = None,
    most_starts: int = 0,
    past: int | Tensor = 0,
) -> Sequences:
    """For any padding and any documents. A side that has no padding is left where it is."""
    batch, rows, keys = sizes
    number = torch.arange(batch + most_starts + 1, device=device)
    if starts is None:
        return Sequences(_side(number * rows, asks), _side(number * keys, seen))
    is_first = F.pad(starts[:, 1:], (1, 0), value=True)
    firsts = torch.searchsorted(is_first.flatten().cumsum(0), number + 1)  # unused ones are empty
    row, column = firsts // rows, firsts % rows
    first_keys = row * keys + torch.where(column == 0, 0, column + past).clamp(max=keys)
    return Sequences(_side(firsts, asks), _side(first_keys, seen))


def _side(firsts: Tensor, is_real: Tensor | None) -> Side:
    """The padding goes after the last sequence."""
    if is_real is None:
        return Side(firsts.int())
    is_real = is_real.flatten()
    before, token = (
        F.pad(is_real.cumsum(0), (1, 0)),
        torch.arange(len(is_real), device=firsts.device),
    )
    places = torch.where(is_real, before[:-1], before[-1] + token - before[:-1])
    return Side(before[firsts].int(), torch.empty_like(token).scatter(0, places, token), places)
