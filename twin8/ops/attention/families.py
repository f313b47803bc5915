"""Attention's families of kernels: their threads, their shared memory and their parts."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import torch

from twin8.common.target import Target
from twin8.common.tensor import ceil_div
from twin8.ops.attention.tiles import CHUNK, ROW_BYTES, TOKENS, padded_key_size, padded_value_size
from twin8.ops.cast import launches as cast_launches
from twin8.ops.cast.problem import Operands as CastOperands
from twin8.ops.families import Family, own_families
from twin8.runtime.plan import Launch, launch

Defines = Mapping[str, int | str]

QUERY_TILE = 64  # of the backward pass
_PART = 128  # the channels of a result that a block has the registers for
_HOPPER_SHARED_BYTES = 227 * 1024


class Sizes(NamedTuple):
    """The head sizes that the kernels are compiled for. Missing channels are zeros."""

    keys: int
    values: int

    @staticmethod
    def of(key_size: int, value_size: int) -> "Sizes":
        return Sizes(padded_key_size(key_size), padded_value_size(value_size))

    @property
    def value_parts(self) -> int:
        return ceil_div(self.values, _PART)

    def parts(self, width: int) -> Iterator[dict[str, int]]:
        """Each launch of the backward pass finds the gradients of some channels."""
        count = ceil_div(max(self), width)
        keys, values = (ceil_div(size, count * CHUNK) * CHUNK for size in self)
        for i in range(count):
            yield {
                **{"FIRST_KEY": i * keys, "KEY_PART": min(max(self.keys - i * keys, 0), keys)},
                "FIRST_VALUE": i * values,
                "VALUE_PART": min(max(self.values - i * values, 0), values),
            }


class Portable(Family):
    op, name, rank = "attention", "portable", 1

    def forward(self, target: Target, sizes: Sizes, defines: Defines, a: Any) -> Iterator[Launch]:
        # Either vendor's 256 threads have the registers for 128 queries: 32 a wave on AMD.
        defines = {**defines, "WAVES_PER_SIMD": 2 if sizes.keys <= _PART else 1}
        yield launch(target, "attention/attention.cu", a["items"], 256, defines, {"a": a})

    def backward(
        self, target: Target, sizes: Sizes, defines: Defines, blocks: int, arguments: Any
    ) -> Iterator[Launch]:
        for part in sizes.parts(_PART if max(sizes) <= _PART else _PART // 2):
            path, every = "attention/attention_backward.cu", {**defines, **part}
            yield launch(target, path, blocks, 256, every | {"WAVES_PER_SIMD": 1}, arguments)


class Hopper(Family):
    op, name, rank, only_on = "attention", "hopper", 0, "sm_90"

    def forward(self, target: Target, sizes: Sizes, defines: Defines, a: Any) -> Iterator[Launch]:
        taken = a["lse"].new_empty((1,), dtype=torch.float32)  # zero bits are an integer too
        yield cast_launches.clear(taken, CastOperands(taken), target)
        keys, copies = 2 * TOKENS * sizes.keys, 1 + (sizes.keys <= _PART)  # of the queries
        stage = keys + TOKENS * (min(sizes.values, _PART) + 8)
        blocks, arguments = min(a["items"], target.multiprocessors), {"a": a, "taken": taken}
        defines = {**defines, "QUERY_COPIES": copies}
        fixed = copies * keys + 512  # with where each item's results go
        yield self._launch(target, "attention", blocks, defines, fixed, stage, arguments)

    def backward(
        self, target: Target, sizes: Sizes, defines: Defines, blocks: int, arguments: Any
    ) -> Iterator[Launch]:
        codes, score_gradients, ones = max(sizes.values, ROW_BYTES), 2 * 2 * QUERY_TILE, 16
        fixed = TOKENS * (2 * sizes.keys + codes + score_gradients + ones + 4 * CHUNK)
        for part in sizes.parts(_PART):
            stage = QUERY_TILE * (2 * sizes.keys + 2 * max(part["VALUE_PART"], CHUNK) + codes + 8)
            name, every = "attention_backward", {**defines, **part}
            yield self._launch(target, name, blocks, every, fixed, stage, arguments)

    def _launch(
        self,
        target: Target,
        name: str,
        blocks: int,
        defines: Defines,
        fixed_bytes: int,
        stage_bytes: int,
        arguments: Any,
    ) -> Launch:
        fixed_bytes += 512  # for barriers and notes
        stages = min((_HOPPER_SHARED_BYTES - fixed_bytes) // stage_bytes, 4)
        shared = ceil_div(fixed_bytes + stages * stage_bytes, 1024) * 1024
        defines = {**defines, "STAGES": stages, "SHARED_BYTES": shared, "BLOCKS_PER_SM": 1}
        path, threads = f"attention/sm90/{name}_hopper.cu", 3 * 4 * target.wave  # warpgroups
        return launch(
            target, path, blocks, threads, defines, arguments, dynamic_shared_bytes=shared
        )


def chosen_family(target: Target, name: str | None) -> Any:
    return next(each for each in own_families("attention", target) if name in (None, each.name))
