"""The matrix kernels' bank conflicts, from running each one's own small case in the emulator."""

from collections.abc import Iterable
from pathlib import PurePath

from twin8.backends.devices import emulate
from twin8.backends.emulator.banks import BankCycles, count_bank_cycles
from twin8.backends.emulator.runtime import TARGETS
from twin8.backends.interface import KernelSpec
from twin8.cli.console import progress
from twin8.common.errors import KernelError
from twin8.common.target import Target
from twin8.runtime.conformance import kernels_of
from twin8.runtime.op import every_case


def is_counted(spec: KernelSpec, target: Target) -> bool:
    """Whether it is a mainloop of a GEMM or of attention, and the emulator can run it."""
    is_attention = spec.name in ("attention", "attention_backward")
    is_matrix = is_attention or spec.name.startswith(("gemm", "int_gemm"))
    is_emulated = target.arch in TARGETS and "sm90" not in PurePath(spec.path).parts
    return is_matrix and is_emulated and not spec.name.endswith("_finish")


def bank_cycles(specs: Iterable[KernelSpec], target: Target) -> dict[KernelSpec, BankCycles]:
    """Of those kernels that `is_counted`. Each must be one that a case of this target launches."""
    wanted = [spec for spec in specs if is_counted(spec, target)]
    if not wanted:
        return {}
    case_of = {spec: each for each in every_case(target) for spec in kernels_of(*each, target)}
    found = {}
    for spec in progress(wanted, "emulating"):
        if spec not in case_of or spec not in kernels_of(*case_of[spec], TARGETS[target.arch]):
            raise KernelError(f"no case launches {spec.name} with {spec.defines} in the emulator")
        op, case = case_of[spec]
        arguments = case.arguments()
        with emulate(target.arch), count_bank_cycles() as totals:
            op.running(case)(*arguments)
        found[spec] = totals[spec.name]
    return found
