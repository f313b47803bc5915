"""Show the device, backend, compiler, encoding, table and cache in use, or what is missing."""

import argparse
import os
import platform
from collections.abc import Callable

import torch

import twin8
from twin8.backends import cache
from twin8.backends.devices import compiler_for, device_for
from twin8.backends.emulator.host import HostCompiler
from twin8.common.errors import KernelError, SetupError
from twin8.common.formats import ENCODINGS, PORTABLE_FORMATS, dtype_name
from twin8.common.target import Target
from twin8.ops import tuning

Facts = list[tuple[str, str]]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    pass


def run(options: argparse.Namespace) -> int:
    gpus = [torch.device("cuda", index) for index in range(torch.cuda.device_count())]
    sections = [software_facts(), *(device_facts(where) for where in gpus or [torch.device("cpu")])]
    if not gpus:
        sections.append(_facts_without_a_gpu())
    print("\n\n".join(map(format_facts, sections)))
    return int(any(name == "problem" for facts in sections for name, _ in facts))


def format_facts(facts: Facts) -> str:
    return "\n".join(f"{name:<11} {value}" for name, value in facts)


def machine_facts(where: torch.device) -> dict[str, str]:
    """For a file of results."""
    return {name: fact for name, fact in software_facts() + device_facts(where) if name != "cache"}


def software_facts() -> Facts:
    build = f"ROCm {torch.version.hip}" if torch.version.hip else f"CUDA {torch.version.cuda}"
    if not (torch.version.hip or torch.version.cuda):
        build = "CPU only"
    writable = "" if cache.is_writable() else " (not writable: set TWIN8_CACHE_DIR)"
    return [
        ("twin8", twin8.__version__),
        ("PyTorch", f"{torch.__version__} ({build})"),
        ("Python", f"{platform.python_version()} on {platform.system()} {platform.machine()}"),
        ("cache", f"{cache.directory()}{writable}"),
    ]


def device_facts(where: torch.device) -> Facts:
    name = f"{where}, {torch.cuda.get_device_name(where)}" if where.type == "cuda" else "cpu"
    formats = ((name, twin8.get_format(name, where)) for name in PORTABLE_FORMATS)
    encoding = ", ".join(f"{n} is {dtype_name(f.dtype)} up to {f.max:g}" for n, f in formats)
    facts = [("device", name), ("encoding", encoding)]
    try:
        device = device_for(where)
        if device is None:
            reason = "TWIN8_KERNELS=0" if where.type == "cuda" else "CPU tensors run no kernels"
            return [
                *facts,
                ("backend", f"the PyTorch reference ({reason})"),
                ("conversion", "PyTorch's own"),
                ("table", "none"),
            ]
        target = device.target
        untested = "; not yet tested on hardware, so checked at first use" * target.is_unproven
        size = f"{target.multiprocessors} {'CUs' if target.is_amd else 'SMs'}"
        facts += [
            ("target", f"{target.arch}, {size}, waves of {target.wave}{untested}"),
            ("backend", device.runtime.name),
            ("compiler", f"{device.compiler.name} (build {device.compiler.build})"),
            ("conversion", _conversion(target)),
        ]
        facts.append(("table", tuning.table_for(target).description))
    except (SetupError, KernelError) as error:
        facts.append(("problem", str(error)))
    return facts


def _conversion(target: Target) -> str:
    routines: dict[str, list[str]] = {}
    for dtype in ENCODINGS:
        routine = "hardware" if target.converts_natively(dtype) else "software"
        routines.setdefault(routine, []).append(dtype_name(dtype))
    return "; ".join(f"{routine} for {', '.join(names)}" for routine, names in routines.items())


def _facts_without_a_gpu() -> Facts:
    if torch.version.cuda or torch.version.hip:
        advice = "none found; check the driver and the *_VISIBLE_DEVICES variables"
    else:
        advice = "this PyTorch cannot use one; install a CUDA or ROCm build of PyTorch"
    if not torch.version.hip and os.path.exists("/dev/kfd"):
        advice = "an AMD driver is present; install a ROCm build of PyTorch to use it"
    return [
        ("GPU", advice),
        ("for sm_90", _found(lambda: compiler_for(Target("sm_90")).name)),
        ("for gfx942", _found(lambda: compiler_for(Target("gfx942")).name)),
        ("emulator", _found(lambda: HostCompiler().name)),
    ]


def _found(compiler_name: Callable[[], str]) -> str:
    try:
        return compiler_name()
    except (SetupError, KernelError) as error:
        return f"missing: {error}"
