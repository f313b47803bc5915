"""The loops of an AMD kernel. They come from its branches, since blocks may lie in any order."""

import itertools
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from twin8.cli.disassembly import Instruction
from twin8.common.errors import KernelError

Score = tuple[int, ...]


class Block(NamedTuple):
    instructions: Sequence[Instruction]
    successors: tuple[int, ...]  # their addresses
    when_idle: int | None  # the successor that a wave goes to only if no lane is active


class Cycle(NamedTuple):
    """A loop. Its blocks start with its header, and each comes before those that it leads to."""

    blocks: dict[int, Block]  # by address

    @property
    def header(self) -> int:
        return next(iter(self.blocks))

    def instructions(self) -> list[Instruction]:
        return [each for block in self.blocks.values() for each in block.instructions]

    def best_path(self, score: Callable[[Block, int], Score]) -> list[Instruction]:
        """Once round, by the blocks whose `score(block, its successor)` has the greatest sum."""
        onward: dict[int, tuple[Score, list[Instruction]]] = {}  # from a block back to the header
        for address, block in reversed(self.blocks.items()):
            ways = []
            for to in block.successors:
                if to == self.header:
                    ways.append((score(block, to), [*block.instructions]))
                elif to in onward:  # which leaves out the way back in an inner loop
                    total = tuple(map(operator.add, score(block, to), onward[to][0]))
                    ways.append((total, [*block.instructions, *onward[to][1]]))
            onward[address] = max(ways, key=operator.itemgetter(0))
        return onward[self.header][1]


def cycles_in(code: Sequence[Instruction]) -> Iterator[Cycle]:
    blocks = _blocks(code)
    order = _forward_order(blocks, code[0].address)
    for rank, header in enumerate(order):
        reached = {header}
        for address in order[rank:]:
            if address in reached:
                reached.update(blocks[address].successors)
        returning: list[int] = []
        for address in filter(reached.__contains__, reversed(order[rank:])):
            if any(to == header or to in returning for to in blocks[address].successors):
                returning.append(address)
        if returning:
            yield Cycle({address: blocks[address] for address in reversed(returning)})


def _target(instruction: Instruction) -> int | None:
    if instruction.name.startswith(("s_setpc", "s_swappc")):
        raise KernelError(f"cannot follow {instruction.name}, a call or a branch beyond 128 KiB")
    if not instruction.name.startswith(("s_branch", "s_cbranch")):
        return None
    words = (int(instruction.operands) + 2**15) % 2**16 - 2**15  # listed without its sign
    return instruction.address + 4 + 4 * words


def _blocks(code: Sequence[Instruction]) -> dict[int, Block]:
    targets = set(map(_target, code))
    starts = [
        i
        for i, each in enumerate(code)
        if i == 0
        or each.address in targets
        or code[i - 1].name.startswith(("s_branch", "s_cbranch", "s_endpgm"))
    ]
    blocks = {}
    for start, end in itertools.pairwise([*starts, len(code)]):
        last = code[end - 1]
        goes_on = end < len(code) and last.name not in ("s_branch", "s_endpgm")
        following, target = code[end].address if goes_on else None, _target(last)
        successors = tuple(to for to in (following, target) if to is not None)
        when_idle = {"s_cbranch_execz": target, "s_cbranch_execnz": following}.get(last.name)
        blocks[code[start].address] = Block(code[start:end], successors, when_idle)
    return blocks


def _forward_order(blocks: dict[int, Block], entry: int) -> list[int]:
    """Reverse postorder, in which only a branch that closes a loop leads backward."""
    finished, seen, stack = [], {entry}, [entry]
    while stack:
        unseen = [to for to in blocks[stack[-1]].successors if to not in seen]
        if unseen:
            seen.add(unseen[0])
            stack.append(unseen[0])
        else:
            finished.append(stack.pop())
    return finished[::-1]
