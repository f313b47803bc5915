"""Build each kernel family for a target into the cache, with no device, and show its resources."""

import argparse
import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path

from twin8.backends import amdgpu, cache, rocm
from twin8.backends.devices import compiler_for
from twin8.backends.interface import GpuCompiler, KernelSpec
from twin8.cli import compile_report
from twin8.cli.console import UsageError, build_all, check_writable, format_table, writing
from twin8.common.errors import SetupError
from twin8.common.files import write_atomically
from twin8.common.target import Target
from twin8.runtime.conformance import kernels_of
from twin8.runtime.op import every_case

# How a kernel's parameters appear in its name. A flag appears only when it has the given value.
_LABELS = {
    **dict.fromkeys(
        ("ROUTINE", "PROLOGUE", "SCALING", "TASK", "INPUT", "ENCODING", "OUTPUT", "ACTIVATION"),
        "{}",
    ),
    "BITS": "int{}",
    "GROUP": "group{}",
    "ROW_DIMS": "dims{}",
    "LOAD_BYTES": "load{}",
    "STORE_BYTES": "store{}",
    "WAVES": "waves{}",
    "X_MANTISSA": "xm{}",
    "W_MANTISSA": "wm{}",
    "TILE_ROWS": "rows{}",
    "TILE_COLS": "cols{}",
    "CLUSTER_ROWS": "down{}",
    "CLUSTER_COLS": "across{}",
    "LANES": "lanes{}",
    "CHUNKS": "chunks{}",
    "BLOCKS_PER_SM": "blocks{}",
    "MOST_STATES": "states{}",
}
_FLAGS = {
    ("COLUMN_SUMS", 1): "sums",
    ("RESIDENT", 0): "long",
    ("ONE_SCALE_PER_CHUNK", 0): "narrow",
    ("EXACT", 0): "general",
    ("ZEROS", 1): "zeros",
    ("FP4_BLOCK", 16): "nvfp4",
    ("FP4_BLOCK", 32): "mxfp4",
    ("PINGPONG", 1): "pingpong",
    ("PRECISE", 0): "fast",
    ("W_BLOCKS", 1): "blockscaled",
    ("PARTIAL", 1): "split",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--target", required=True, help="gfx942, gfx950, gfx90a, sm_80, sm_90, ...")
    parser.add_argument("--out", type=Path, metavar="DIR", help="also write each code object here")
    parser.add_argument(
        "--only", default="", metavar="TEXT", help="kernels with this in their name"
    )
    parser.add_argument(
        "--compiler", choices=("hiprtc", "clang"), help="for AMD; by default as for a launch"
    )
    parser.add_argument(
        "--report", action="store_true", help="add occupancy, bank conflicts and loop counts"
    )


def run(options: argparse.Namespace) -> int:
    target = Target(options.target.partition(":")[0])  # ROCm prints gfx942:sramecc+:xnack-
    if target.is_amd:
        rocm.require("msgpack")  # only the table of resources needs it, after every compile
    compiler = chosen_compiler(target, options.compiler)
    names = {s: name for s, name in labels(every_kernel(target)).items() if options.only in name}
    if not names:
        raise UsageError(f"no kernel for {target.arch} has {options.only!r} in its name")
    if options.report:
        compile_report.require_tools(names, target)
    if options.out:
        check_writable(options.out / "kernel")
    codes = build_all(sorted(names, key=names.__getitem__), target, compiler)
    kernels = {names[spec]: (spec, code) for spec, code in codes.items()}
    if options.out:
        for name, (_, code) in kernels.items():
            with writing(path := options.out / f"{name}.{target.arch}.{compiler.suffix}"):
                write_atomically(path, code.binary)
    if options.report:
        print(compile_report.report(kernels, target, compiler))
    else:
        rows = [(name, *compiler.resources(code)) for name, (_, code) in kernels.items()]
        print(format_table(("kernel", "registers", "shared bytes", "spill bytes"), rows))
    print(
        f"\n{len(names)} kernels for {target.arch} by {compiler.name}; cache: {cache.directory()}"
    )
    return 0


def chosen_compiler(target: Target, name: str | None) -> GpuCompiler:
    """Without a name, the one that a launch would use."""
    if name and not target.is_amd:
        raise UsageError(f"--compiler is for AMD targets; NVRTC compiles for {target.arch}")
    if name == "clang":
        if not (program := amdgpu.find_clang()):
            raise SetupError("clang 20 or later is not on PATH. Install it, with lld.")
        return amdgpu.Clang(target, program)
    compiler = compiler_for(target)
    if name and not isinstance(compiler, amdgpu.Hiprtc):
        raise SetupError(f"this hipRTC is too old for {target.arch}; use --compiler clang")
    return compiler


def every_kernel(target: Target) -> list[KernelSpec]:
    return list(dict.fromkeys(spec for c in every_case(target) for spec in kernels_of(*c, target)))


def labels(specs: Sequence[KernelSpec]) -> dict[KernelSpec, str]:
    """Kernels that would share a label also get the constants in which they differ."""
    alike = defaultdict(list)
    for spec in specs:
        alike[label(spec)].append(spec)
    return {
        spec: label(
            spec, [each for each in spec.defines if any(each not in s.defines for s in group)]
        )
        for group in alike.values()
        for spec in group
    }


def label(spec: KernelSpec, further: Iterable[tuple[str, object]] = ()) -> str:
    defines = dict(spec.defines)
    parts = [form.format(defines[name]) for name, form in _LABELS.items() if name in defines]
    parts += [word for flag, word in _FLAGS.items() if flag in spec.defines]
    parts += [f"{name}_{value}" for name, value in further]
    return "-".join(re.findall(r"\w+", " ".join([spec.name, *parts]).lower()))
