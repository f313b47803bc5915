"""The private layout of integer weights: an array of `Block` in int_weights.cuh."""

import functools
from collections.abc import Iterator
from typing import NamedTuple

import torch
import torch.nn.functional as F

from twin8.common.tensor import ceil_div

Tensor = torch.Tensor

BLOCK_CHANNELS, BLOCK_K = 64, 128
_STRIPS, _SLICES, _PIECE_WORDS = 4, 8, 4
_ELEMENTS_AT_ONCE, _ON_A_CPU = 2**24, 2**18  # these bound the temporaries

# By the lanes of the wave that reads the codes. Programs from torch.export hold these numbers, so
# a changed order needs a new one. Those of earlier releases may hold 64, which is repacked.
ORDERS = {32: 32, 64: 65}

# Where NVIDIA's order puts each bit of the four FP4 codes in 16 bits, lowest first: see fp4.cuh.
_FP4_BIT_PLACES = (6, 7, 8, 15, 3, 4, 5, 12, 0, 1, 2, 9, 13, 14, 10, 11)


class Layout(NamedTuple):
    channels: int
    k: int
    bits: int
    group: int  # the codes that share a scale, or 0 for a whole channel
    has_zeros: int
    order: int  # of the codes in a block: see ORDERS
    fp4_block: int = 0  # if the codes are e2m1, how many share a byte of scale; `group` is then 0
    is_reordered: int = 0  # the columns are sorted by group: see ordering.py

    @property
    def steps(self) -> int:
        return ceil_div(self.k, BLOCK_K)

    @property
    def groups(self) -> int:
        """The scales of a channel, which for FP4 are those of its blocks."""
        size = self.group or self.fp4_block
        return ceil_div(self.k, size) if size else 1

    @property
    def groups_per_step(self) -> int:
        return BLOCK_K // (self.group or self.fp4_block or BLOCK_K)

    @property
    def sections(self) -> list[int]:
        """The bytes of a block's codes, scales and zero points."""
        terms = BLOCK_CHANNELS * self.groups_per_step
        codes = BLOCK_CHANNELS * BLOCK_K * self.bits // 8
        scale_bytes = 4 if self.group else 1 if self.fp4_block else 0
        return [codes, terms * scale_bytes, terms * self.has_zeros]

    @property
    def shape(self) -> tuple[int, int, int]:
        """Of the bytes."""
        return ceil_div(self.channels, BLOCK_CHANNELS), self.steps, sum(self.sections)

    @property
    def bias(self) -> int:
        """What is added to a code to store it."""
        return 1 << self.bits - 1


def channel_runs(channels: int, k: int, device: torch.device) -> Iterator[slice]:
    """Whole blocks' worth, few enough at a time."""
    elements = _ON_A_CPU if device.type == "cpu" else _ELEMENTS_AT_ONCE
    run = BLOCK_CHANNELS * max(elements // (BLOCK_CHANNELS * max(k, 1)), 1)
    return (slice(first, first + run) for first in range(0, channels, run))


def pack(codes: Tensor, scale: Tensor, zero: Tensor | None, layout: Layout, out: Tensor) -> None:
    """Of one matrix, with scales and zero points [N, groups]. An FP4 code is its bits less 8."""
    for channels, (of_codes, of_scales, of_zeros) in _runs(out, layout):
        of_codes.copy_(_codes_as_stored(_biased(codes[channels], layout), layout))
        if layout.group:
            of_scales.view(torch.float32).copy_(_terms_as_stored(scale[channels], layout))
        if layout.fp4_block:
            of_scales.copy_(_fp4_scales_as_stored(scale[channels], layout))
        if zero is not None:
            of_zeros.copy_(_terms_as_stored(_biased(zero[channels], layout), layout))


def codes_in(blocks: Tensor, layout: Layout) -> Tensor:
    codes = blocks.new_empty((layout.channels, layout.k), dtype=torch.int8)
    for channels, (stored, _, _) in _runs(blocks, layout):
        stored = _with_fp4_bits_moved(stored, layout, back=True)
        split = torch.stack((stored & 15, stored >> 4), -1) if layout.bits == 4 else stored
        sizes, order = _order(layout, len(stored))
        matrix = split.reshape([sizes[dim] for dim in order]).permute(_inverse(order))
        matrix = matrix.reshape(len(stored) * BLOCK_CHANNELS, layout.steps * BLOCK_K)
        codes[channels] = _unbiased(matrix[: len(codes[channels]), : layout.k], layout)
    return codes


def scales_in(blocks: Tensor, layout: Layout) -> Tensor:
    """[N, groups], for a layout with groups."""
    return _terms_in(blocks.split(layout.sections, -1)[1].contiguous().view(torch.float32), layout)


def nibbles_in(blocks: Tensor, layout: Layout) -> Tensor:
    """The bits of each FP4 code."""
    return _biased(codes_in(blocks, layout), layout)


def fp4_scales_in(blocks: Tensor, layout: Layout) -> Tensor:
    stored: Tensor = blocks.split(layout.sections, -1)[1].unflatten(-1, (BLOCK_CHANNELS, -1))
    scales = stored.transpose(1, 2).flatten(2).flatten(0, 1)
    return scales[: layout.channels, : layout.groups].contiguous()


def zeros_in(blocks: Tensor, layout: Layout) -> Tensor:
    return _unbiased(_terms_in(blocks.split(layout.sections, -1)[2], layout), layout)


def repacked(blocks: Tensor, layout: Layout, order: int) -> Tensor:
    """One matrix in the order of another GPU. Only its codes move."""
    result, other = blocks.clone(), layout._replace(order=order)
    codes = codes_in(blocks, layout)
    for channels, (of_codes, _, _) in _runs(result, other):
        of_codes.copy_(_codes_as_stored(_biased(codes[channels], other), other))
    return result


def _runs(blocks: Tensor, layout: Layout) -> Iterator[tuple[slice, tuple[Tensor, ...]]]:
    for channels in channel_runs(*layout[:2], blocks.device) if blocks.numel() else ():
        run = blocks[channels.start // BLOCK_CHANNELS : channels.stop // BLOCK_CHANNELS]
        yield channels, run.split(layout.sections, -1)


def _order(layout: Layout, down: int) -> tuple[list[int], list[int]]:
    """The sizes into which a matrix's dimensions split, and the order in which they are stored.

    A lane's pairs follow one another by slice, half and line. The last few of these fill a word,
    the first elements of all in its low half.
    """
    lines = 2 if layout.order == ORDERS[32] else 1
    by_channel = {"down": down, "strip": _STRIPS, "row": 16 // lines, "line": lines}
    slice_bits = {f"slice{bit}": 2 for bit in range(_SLICES.bit_length() - 1)}
    by_k = {"step": layout.steps, **slice_bits, "half": 2, "pair": 4, "element": 2}
    if layout.order == ORDERS[64]:  # a lane's 8 elements of two slices lie together: see `own_pair`
        along_k = "step", "slice0", "slice1", "pair", "slice2", "half", "element"
        by_k = {name: by_k[name] for name in along_k}
    sizes = by_channel | by_k

    pairs = [*slice_bits, "half", *["line"] * (lines - 1)]  # each of size 2
    in_word = (16 // layout.bits).bit_length() - 1
    in_piece = in_word + _PIECE_WORDS.bit_length() - 1
    lane = ["row", "pair"] if lines == 2 else ["line", "pair", "row"]
    words = [*pairs[-in_piece:-in_word], "element", *pairs[-in_word:]]
    names = ["down", "step", "strip", *pairs[:-in_piece], *lane, *words]
    return list(sizes.values()), list(map(list(sizes).index, names))


def _inverse(order: list[int]) -> list[int]:
    return sorted(range(len(order)), key=order.__getitem__)


def _codes_as_stored(biased: Tensor, layout: Layout) -> Tensor:
    down = ceil_div(len(biased), BLOCK_CHANNELS)
    padding = 0, -layout.k % BLOCK_K, 0, -len(biased) % BLOCK_CHANNELS
    sizes, order = _order(layout, down)
    stored = F.pad(biased, padding).reshape(sizes).permute(order).reshape(down, layout.steps, -1)
    stored = stored[..., ::2] | stored[..., 1::2] << 4 if layout.bits == 4 else stored
    return _with_fp4_bits_moved(stored, layout, back=False)


def _with_fp4_bits_moved(stored: Tensor, layout: Layout, back: bool) -> Tensor:
    if not layout.fp4_block or layout.order != ORDERS[32]:
        return stored
    halves = stored.contiguous().view(torch.int16)
    return _moved_bits(back).to(stored.device)[halves.int()].view(torch.uint8)


@functools.cache
def _moved_bits(back: bool) -> Tensor:
    """For each int16, as an index from the start or, if it is negative, from the end."""
    halves = torch.arange(2**16, device="cpu")
    moves = [(to, of) if back else (of, to) for of, to in enumerate(_FP4_BIT_PLACES)]
    return torch.stack([(halves >> of & 1) << to for of, to in moves]).sum(0).short()


def _terms_as_stored(terms: Tensor, layout: Layout) -> Tensor:
    """A channel's one zero point is repeated in each step."""
    every = layout.steps * layout.groups_per_step
    terms = terms if layout.group else terms.expand(-1, every)
    terms = F.pad(terms, (0, every - terms.shape[1], 0, -len(terms) % BLOCK_CHANNELS))
    by_block = terms.unflatten(0, (-1, BLOCK_CHANNELS)).mT
    return by_block.reshape(len(by_block), layout.steps, -1)  # type: ignore[no-any-return]


def _fp4_scales_as_stored(scales: Tensor, layout: Layout) -> Tensor:
    """A channel's lie together, so that a lane reads them at once."""
    every = layout.steps * layout.groups_per_step
    scales = F.pad(scales, (0, every - scales.shape[1], 0, -len(scales) % BLOCK_CHANNELS))
    by_block = scales.reshape(-1, BLOCK_CHANNELS, layout.steps, layout.groups_per_step)
    return by_block.transpose(1, 2).flatten(2)


def _terms_in(stored: Tensor, layout: Layout) -> Tensor:
    down, every = len(stored), layout.steps * layout.groups_per_step
    terms = stored.reshape(down, every, BLOCK_CHANNELS).mT.reshape(down * BLOCK_CHANNELS, every)
    return terms[: layout.channels, : layout.groups].contiguous()


def _biased(codes: Tensor, layout: Layout) -> Tensor:
    return codes.view(torch.uint8) + layout.bias


def _unbiased(stored: Tensor, layout: Layout) -> Tensor:
    return (stored - layout.bias).view(torch.int8)
