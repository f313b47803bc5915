"""Check every kernel family against the reference, and print a report for a bug tracker."""

import argparse
import contextlib
from collections import Counter
from collections.abc import Iterable

import torch

import twin8
from twin8.backends.devices import device_for
from twin8.backends.emulator.runtime import TARGETS
from twin8.backends.launcher import Device
from twin8.cli import info
from twin8.cli.console import UsageError, best_device, build_all, format_table, progress
from twin8.common.errors import REFERENCE_HINT, KernelError
from twin8.runtime import conformance
from twin8.runtime.conformance import Case
from twin8.runtime.op import Op, every_case

_MOST_FAULTS_SHOWN = 10


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--emulate", choices=list(TARGETS), help="run on the CPU as this target")


def run(options: argparse.Namespace) -> int:
    where = torch.device("cpu") if options.emulate else best_device()
    with twin8.emulate(options.emulate) if options.emulate else contextlib.nullcontext():
        if where.type == "cpu" and not options.emulate:
            raise UsageError("no GPU was found; `--emulate gfx942` runs the kernels on the CPU")
        print(info.format_facts(info.software_facts() + info.device_facts(where)), flush=True)
        device = device_for(where)
        if device is None:
            raise UsageError("TWIN8_KERNELS=0 turns the kernels off; unset it to test them")
        return _check(device, where)


def family_of(op: Op, case: Case) -> str:
    return case.family or op.name


def build_cases(cases: Iterable[tuple[Op, Case]], device: Device) -> None:
    specs = (spec for each in cases for spec in conformance.kernels_of(*each, device.target))
    with contextlib.suppress(KernelError):  # its own case reports a kernel that does not compile
        build_all(specs, device.target, device.compiler)


def fault_of(op: Op, case: Case, device: Device, where: torch.device) -> str | None:
    try:
        return conformance.mismatch(op, case, device, where)
    except RuntimeError as error:  # ours, or torch's after a kernel has faulted
        return str(error).strip()


def _check(device: Device, where: torch.device) -> int:
    target, cases = device.target, every_case(device.target)
    build_cases(cases, device)
    faults = {
        each: fault
        for each in progress(cases, "checking")
        if (fault := fault_of(*each, device, where))
    }

    total, failed = (Counter(family_of(*each) for each in group) for group in (cases, faults))
    rows = [(family, count - failed[family], failed[family]) for family, count in total.items()]
    print("\n" + format_table(("kernels", "passed", "failed"), rows) + "\n")
    for (op, case), fault in list(faults.items())[:_MOST_FAULTS_SHOWN]:
        print(f"FAILED {op.name}, {case.arguments}: {fault}")
    if faults:
        print(
            f"{len(faults)} of {len(cases)} cases failed.", REFERENCE_HINT * (not target.emulated)
        )
        return 1
    print(f"All {len(cases)} cases equal the reference.")
    return 0
