"""The host's C++ compiler, and the executor that is built with it."""

import functools
import hashlib
import importlib
import importlib.util
import os
import platform
import shlex
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, TypeVar

from twin8.backends import cache, source
from twin8.backends.emulator import instrumented
from twin8.backends.interface import CodeObject
from twin8.backends.source import USER_KERNEL_MARK
from twin8.common.errors import KernelError, SetupError

MACHINE_VERSION = 3  # kMachineVersion in machine.h

Loaded = TypeVar("Loaded")


class HostCompiler:
    """Builds a shared library from one source text."""

    def __init__(self, *flags: str) -> None:
        self._command, self.name = _find_compiler(os.environ.get("CXX"))
        self.build = f"{platform.machine()} {platform.libc_ver()} {self._command[1:]}"
        self.flags = ("-std=c++17", "-O1", "-shared", "-fPIC", "-fvisibility=hidden", "-w", *flags)

    def compile(self, source: str) -> CodeObject:
        return self._run(source, self.flags)

    def _run(self, text: str, flags: Sequence[str], object_file: bytes = b"") -> CodeObject:
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "source.cpp").write_text(text, encoding="utf-8")
            Path(folder, "object.o").write_bytes(object_file)
            inputs = ["source.cpp", "object.o"] if object_file else ["source.cpp"]
            command = [*self._command, *flags, *inputs, "-o", "output"]
            done = subprocess.run(
                command, cwd=folder, capture_output=True, errors="replace", check=False
            )
            if done.returncode:
                raise KernelError(f"{self.name} failed:\n{done.stderr}")
            return CodeObject(Path(folder, "output").read_bytes(), done.stderr)


class HostKernelCompiler(HostCompiler):
    def __init__(self) -> None:
        super().__init__("-DTWIN8_HOST", "-ffp-contract=off", "-fno-strict-aliasing")
        # banks.h knows an access by its chain of calls, so no call may be copied for some lanes.
        self.flags += ("-fno-omit-frame-pointer",)
        if "clang" not in self.name:  # which threads no jumps at -O1
            self.flags += ("-fno-thread-jumps",)
        self._hooks = instrumented.hooks_source()
        hooking = repr((instrumented.COMPILE_FLAGS, instrumented.LINK_FLAGS, self._hooks))
        self.build += f" {hashlib.sha256(hooking.encode()).hexdigest()[:16]}"

    def compile(self, source: str) -> CodeObject:
        source += "TWIN8_EXPORT_KERNEL(TWIN8_ENTRY)\n"
        if not source.startswith(USER_KERNEL_MARK):
            return super().compile(source)
        # In two steps, or the compiler would link the sanitizers' own libraries.
        flags = [flag for flag in self.flags if flag not in ("-shared", "-w")]
        if "clang" not in self.name:  # g++ would call a null initializer of an extern array
            flags.append("-fno-extern-tls-init")
        kernel = self._run(source, [*flags, *instrumented.COMPILE_FLAGS, "-c"])
        mark, aliases = (
            source.partition("\n")[0],
            instrumented.dynamic_shared_aliases(kernel.binary),
        )
        link = [*self.flags, *instrumented.LINK_FLAGS]
        return self._run(f"{mark}\n{self._hooks}{aliases}", link, kernel.binary)


def load_library(code: CodeObject, load: Callable[[str], Loaded]) -> Loaded:
    with tempfile.NamedTemporaryFile(suffix=".so") as file:
        file.write(code.binary)
        file.flush()
        return load(file.name)


@functools.cache
def executor() -> Any:
    """The module that setup.py built. A bare checkout builds it here, once, into the cache."""
    try:
        built = importlib.import_module("twin8.backends.emulator._executor")
    except ImportError:
        return _build_executor()
    return built if built.machine_version == MACHINE_VERSION else _build_executor()


def _build_executor() -> Any:
    try:
        pybind11 = importlib.import_module("pybind11")
    except ImportError as error:
        raise SetupError(
            "the emulator's executor was not built with this copy of twin8. Install a C++ "
            "compiler, then run: pip install pybind11"
        ) from error
    compiler = HostCompiler(
        "-O2", f"-I{pybind11.get_include()}", f"-I{sysconfig.get_path('include')}"
    )
    compiler.build += f" {sys.version} pybind11 {pybind11.__version__}"
    text = source.joined(*(Path(__file__).with_name(f"{n}.cpp") for n in ("executor", "module")))
    return load_library(cache.compile_cached(compiler, "executor", text), _import_executor)


def _import_executor(path: str) -> Any:
    spec = importlib.util.spec_from_file_location("_executor", path)
    assert spec is not None
    assert spec.loader is not None
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


@functools.cache
def _find_compiler(chosen: str | None) -> tuple[list[str], str]:
    if sys.platform != "linux":
        raise SetupError("the emulator runs on Linux only")
    for command in [shlex.split(chosen)] if chosen else (["c++"], ["g++"], ["clang++"]):
        if shutil.which(command[0]):
            done = subprocess.run(
                [*command, "--version"], capture_output=True, text=True, check=False
            )
            return command, done.stdout.partition("\n")[0]
    missing = f"CXX={chosen} was not found" if chosen else "none is on PATH"
    raise SetupError(
        f"the emulator needs a C++ compiler, and {missing}. Install g++ 11 or clang 14, or later."
    )
