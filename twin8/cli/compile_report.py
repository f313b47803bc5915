"""The tables of `twin8 compile --report`."""

from collections.abc import Iterable, Mapping

from twin8.backends.emulator import host
from twin8.backends.emulator.runtime import TARGETS
from twin8.backends.interface import CodeObject, GpuCompiler, KernelSpec
from twin8.cli.bank_conflicts import bank_cycles, is_counted
from twin8.cli.console import format_table
from twin8.cli.disassembly import find_objdump
from twin8.cli.machine_code import Loop, main_loop
from twin8.cli.occupancy import occupancy, require_known
from twin8.common.target import Target

_STEP_K = 128

_LOOP_LEGEND = """\
Main loops, for one wave and one K step. They are counted in the machine code, and not timed.
Bytes are a lane's. /16: for each 16 MFMA cycles. skipped: further VALU behind uniform branches.
moves: of accumulators. nt16: 16-byte non-temporal loads. overlap: the MFMAs that issue while a
load is in flight, and wide: a 16-byte load. in flight: the most bytes of all such loads."""
_CONFLICT_LEGEND = """\
Bank conflicts: the cycles of shared memory over those without a conflict, in the emulator. They
cover a whole small case, and assume that the compiler keeps each access as it is written."""

Kernels = Mapping[str, tuple[KernelSpec, CodeObject]]  # by label


def require_tools(specs: Iterable[KernelSpec], target: Target) -> None:
    require_known(target)
    if target.is_amd:
        find_objdump()
    if any(is_counted(spec, target) for spec in specs):
        host.HostCompiler()


def report(kernels: Kernels, target: Target, compiler: GpuCompiler) -> str:
    loops = _loops(kernels) if target.is_amd else "Main loops are counted for AMD targets only."
    return "\n\n".join((_resources(kernels, target, compiler), loops, _conflicts(kernels, target)))


def step_counts(spec: KernelSpec, code: CodeObject) -> Loop | None:
    """Those of one K step. A kernel whose loop takes several says how many in `RING`."""
    loop = main_loop(code.binary)
    return loop and loop.per_step(int(dict(spec.defines).get("RING", 1)))


def valu_per_weight(spec: KernelSpec, step: Loop) -> float | None:
    """For a kernel with integer weights."""
    defines = dict(spec.defines)
    if "BITS" not in defines:
        return None
    return step.valu / (int(defines["TILE_COLS"]) * _STEP_K / spec.threads)


def _resources(kernels: Kernels, target: Target, compiler: GpuCompiler) -> str:
    rows = []
    for name, (spec, code) in kernels.items():
        used = compiler.resources(code)
        blocks, waves = occupancy(spec, used, target)
        shared = used.shared_bytes + spec.dynamic_shared_bytes
        rows.append((name, used.registers, shared, used.spill_bytes, blocks, f"{waves:g}"))
    shared_name, unit = ("LDS", "CU") if target.is_amd else ("shared", "SM")
    header = "kernel", "registers", f"{shared_name} bytes", "scratch bytes"
    return format_table((*header, f"blocks/{unit}", "waves/SIMD"), rows)


def _loops(kernels: Kernels) -> str:
    found = {
        name: _loop_cells(spec, step)
        for name, (spec, code) in kernels.items()
        if (step := step_counts(spec, code))
    }
    if not found:
        return "None of these kernels has a loop with MFMAs."
    header = "kernel", *next(iter(found.values()))
    rows = [(name, *cells.values()) for name, cells in found.items()]
    return f"{_LOOP_LEGEND}\n\n{format_table(header, rows)}"


def _loop_cells(spec: KernelSpec, step: Loop) -> dict[str, str]:
    figures = {
        "MFMAs": step.mfmas,
        "cycles": step.mfma_cycles,
        "VALU": step.valu,
        "VALU/16": step.valu_per_16_cycles,
        "VALU/weight": valu_per_weight(spec, step),
        "skipped": step.skipped_valu,
        "LDS read": step.lds_bytes_read,
        "read/16": step.lds_bytes_per_16_cycles,
        "written": step.lds_bytes_written,
        "moves": step.accumulator_moves,
        "loads": step.loads,
        "nt16": step.streaming_loads,
        "barriers": step.barriers,
        "vmcnt(0)": step.full_waits,
    }
    cells = {name: "-" if n is None else f"{round(n, 2):g}" for name, n in figures.items()}
    shares = {"overlap": f"{step.overlap:.0%}", "wide": f"{step.wide_overlap:.0%}"}
    return cells | shares | {"in flight": str(step.bytes_in_flight)}


def _conflicts(kernels: Kernels, target: Target) -> str:
    found = bank_cycles((spec for spec, _ in kernels.values()), target)
    rows = [
        (name, *(f"{ratio:.2f}" for ratio in (each.ratio, each.read_ratio, each.write_ratio)))
        for name, (spec, _) in kernels.items()
        if (each := found.get(spec))
    ]
    if not rows:
        targets = " and ".join(TARGETS)
        return f"Bank conflicts are counted only for the portable matrix kernels on {targets}."
    return f"{_CONFLICT_LEGEND}\n\n{format_table(('kernel', 'all', 'reads', 'writes'), rows)}"
