"""Launches in a row, with no Python for each argument: one call packs those of all."""

import operator
import threading
from collections.abc import Callable, Iterable, Sequence

import torch

from twin8.backends.arguments import HIGHEST_ALIGNMENT, TENSOR_MAP, Arguments, Param
from twin8.backends.launcher import Launcher


class Chain(threading.local):
    """Each launcher comes with its count of pointers, and all are on one device."""

    def __init__(self, links: Sequence[tuple[Launcher, int]]) -> None:
        pointer_count = sum(count for _, count in links)
        params, order, first = list[Param](), list[int](), 0
        self._maps, self._constants = list[tuple[Callable[[int], bytes], int]](), list[bytes]()
        for launcher, count in links:
            constants = launcher.constants(count)
            fields = f"{TENSOR_MAP.fields * len(launcher.maps)}{count}Q{len(constants)}s"
            params.append(Param(fields, HIGHEST_ALIGNMENT))
            # A call lists every pointer, then every map, then the constants from last to first.
            for encode, pointer in launcher.maps:
                order.append(pointer_count + len(self._maps))
                self._maps.append((encode, first + pointer))
            self._constants.insert(0, constants)
            order += (*range(first, first + count), -len(self._constants))
            first += count

        self._in_order, self._arguments = operator.itemgetter(*order), Arguments(params)
        self._launch = links[0][0].runtime.launch
        self._launches = [
            launcher.reading(self._arguments.address + offset)
            for (launcher, _), offset in zip(links, self._arguments.offsets, strict=True)
        ]

    def __call__(self, pointers: Iterable[int], tensors: Sequence[torch.Tensor | None]) -> None:
        fields: list[int | bytes] = [*pointers]
        for encode, pointer in self._maps:
            fields.append(encode(fields[pointer]))  # type: ignore[arg-type]
        self._arguments.pack(*self._in_order(fields + self._constants))
        self._launch(self._launches, tensors)
