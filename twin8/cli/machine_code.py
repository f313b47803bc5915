"""Counts what one wave does in one iteration of an AMD kernel's main loop."""

import re
from collections import deque
from collections.abc import Sequence
from typing import NamedTuple

from twin8.cli.control_flow import Block, Cycle, Score, cycles_in
from twin8.cli.disassembly import Instruction, disassemble, instructions_in
from twin8.common.errors import KernelError

_MFMA_CYCLES = {
    r"16x16x32_\w+|16x16x16_b?f16": 16,
    r"32x32x16_\w+|32x32x8_b?f16": 32,
    r"4x4x4_16b_b?f16": 8,
    r"16x16x16(f16|bf16_1k)": 32,  # gfx90a, which has its own spelling and half the rate
    r"32x32x8(f16|bf16_1k)": 64,
}
_GLOBAL = ("global_", "buffer_", "flat_")
_LOAD_BYTES = {"byte": 1, "short": 2, "dword": 4}
_MOST_IN_FLIGHT = 63  # what vmcnt can count


class Loop(NamedTuple):
    """Bytes are those of one lane."""

    mfmas: float
    mfma_cycles: float
    valu: float  # with the accumulator moves, and without the MFMAs
    skipped_valu: float  # in the loop, but behind a branch that the counted iteration skips
    lds_reads: float
    lds_bytes_read: float
    lds_bytes_written: float
    accumulator_moves: float  # also those that the counted iteration skips
    loads: float  # from global memory
    streaming_loads: float  # those of them that are 16-byte and non-temporal
    barriers: float
    full_waits: float  # for vmcnt(0)
    overlap: float  # the share of the MFMAs that issue while a load is in flight
    wide_overlap: float  # the same for 16-byte loads, so that a scale's load does not count
    bytes_in_flight: int  # at most

    @property
    def lds_bytes_per_16_cycles(self) -> float:
        return 16 * self.lds_bytes_read / self.mfma_cycles

    @property
    def valu_per_16_cycles(self) -> float:
        return 16 * self.valu / self.mfma_cycles

    def per_step(self, steps: int) -> "Loop":
        """Of a loop that is unrolled over so many steps."""
        return Loop._make(count / steps for count in self)._replace(
            overlap=self.overlap,
            wide_overlap=self.wide_overlap,
            bytes_in_flight=self.bytes_in_flight,
        )


def main_loop(binary: bytes) -> Loop | None:
    """Of the one kernel in a code object, or None if it has no loop with MFMAs."""
    return main_loop_in(disassemble(binary))


def main_loop_in(listing: str) -> Loop | None:
    """The loop with the most MFMA cycles, but never one around another loop with MFMAs."""
    code = instructions_in(listing)
    if not any(map(_mfma_cycles, code)):
        return None
    cycles = [each for each in cycles_in(code) if any(map(_mfma_cycles, each.instructions()))]
    innermost = (
        cycle
        for cycle in cycles
        if not any(other is not cycle and other.header in cycle.blocks for other in cycles)
    )
    return max(map(_counted, innermost), key=lambda loop: loop.mfma_cycles, default=None)


def _steady_state(block: Block, successor: int) -> Score:
    """Scores the ways round a loop, so that the best is that of a usual iteration.

    It multiplies and fetches all that it can, and has active lanes. It skips what else a uniform
    branch lets it skip, such as a mask.
    """
    code = block.instructions
    return (
        sum(map(_mfma_cycles, code)),
        sum(
            bool(_loaded_bytes(each)) or each.name.startswith(("ds_read", "ds_write", "s_barrier"))
            for each in code
        ),
        -(successor == block.when_idle),
        -sum(map(_is_valu, code)),
        len(code),  # so that a wait behind a branch is counted
    )


def _counted(cycle: Cycle) -> Loop:
    path, whole = cycle.best_path(_steady_state), cycle.instructions()
    mfmas, valu = sum(bool(_mfma_cycles(each)) for each in path), sum(map(_is_valu, path))
    reads = [_lds_bytes(each) for each in path if each.name.startswith("ds_read")]
    writes = [_lds_bytes(each) for each in path if each.name.startswith("ds_write")]
    loads = [each for each in path if _loaded_bytes(each)]
    direct = [each for each in loads if "_lds_" in each.name or "lds" in each.operands.split()]
    beside_mfmas, bytes_in_flight = _in_flight(path)
    return Loop(
        mfmas=mfmas,
        mfma_cycles=sum(map(_mfma_cycles, path)),
        valu=valu,
        skipped_valu=sum(map(_is_valu, whole)) - valu,
        lds_reads=len(reads),
        lds_bytes_read=sum(reads),
        lds_bytes_written=sum(writes) + sum(map(_loaded_bytes, direct)),
        accumulator_moves=sum(each.name.startswith("v_accvgpr_") for each in whole),
        loads=len(loads),
        streaming_loads=sum(_loaded_bytes(each) == 16 and _is_non_temporal(each) for each in loads),
        barriers=sum(each.name == "s_barrier" for each in path),
        full_waits=sum(_vmcnt(each) == 0 for each in path),
        overlap=sum(size > 0 for size in beside_mfmas) / mfmas,
        wide_overlap=beside_mfmas.count(16) / mfmas,
        bytes_in_flight=bytes_in_flight,
    )


def _in_flight(path: Sequence[Instruction]) -> tuple[list[int], int]:
    """The size of the widest load in flight at each MFMA, and the most bytes in flight.

    Accesses end in order, and as late as the waits allow. An iteration inherits those of the one
    before, so it goes round until it leaves what it found.
    """
    queue: deque[int] = deque(maxlen=_MOST_IN_FLIGHT)
    while True:
        inherited, widest, most = [*queue], [], 0
        for each in path:
            if re.match(r"(global|buffer|flat|scratch)_(load|store|atomic)", each.name):
                queue.append(_loaded_bytes(each))  # vmcnt counts stores and scratch too
                most = max(most, sum(queue))
            elif (allowed := _vmcnt(each)) is not None:
                while len(queue) > allowed:
                    queue.popleft()
            elif _mfma_cycles(each):
                widest.append(max(queue, default=0))
        if [*queue] == inherited:
            return widest, most


def _mfma_cycles(instruction: Instruction) -> int:
    if not instruction.name.startswith(("v_mfma_", "v_smfmac_")):
        return 0
    for shape, cycles in _MFMA_CYCLES.items():
        if re.fullmatch(rf"v_mfma_[fi]32_(?:{shape})", instruction.name):
            return cycles
    raise KernelError(f"the cycles of {instruction.name} are not known")


def _is_valu(instruction: Instruction) -> bool:
    return instruction.name.startswith("v_") and not _mfma_cycles(instruction)


def _lds_bytes(instruction: Instruction) -> int:
    form = re.match(r"ds_(?:read|write)(2?)\w*?_[biu](\d+)", instruction.name)
    if not form:
        raise KernelError(f"the size of {instruction.name} is not known")
    return int(form[1] or 1) * int(form[2]) // 8


def _loaded_bytes(instruction: Instruction) -> int:
    """From global memory."""
    if not (instruction.name.startswith(_GLOBAL) and "_load_" in instruction.name):
        return 0
    form = re.search(r"(byte|short|dword)(?:x(\d))?", instruction.name)
    if not form:
        raise KernelError(f"the size of {instruction.name} is not known")
    return _LOAD_BYTES[form[1]] * int(form[2] or 1)


def _is_non_temporal(instruction: Instruction) -> bool:
    return not {"nt", "slc"}.isdisjoint(instruction.operands.split())  # slc on gfx90a


def _vmcnt(instruction: Instruction) -> int | None:
    count = re.search(r"vmcnt\((\d+)\)", instruction.operands)
    return int(count[1]) if count else None
