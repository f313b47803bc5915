"""The one way from a kernel's description to its launch, on any backend."""

import ctypes
import functools
import struct
from collections.abc import Callable
from typing import Any, NamedTuple

from twin8.backends import cache, signature
from twin8.backends.interface import (
    ARGUMENTS_AT,
    CodeObject,
    Compiler,
    Function,
    KernelSpec,
    Runtime,
)
from twin8.backends.source import kernel_source
from twin8.common.target import Target


class Built(NamedTuple):
    code: CodeObject
    parameters: tuple[signature.Field, ...]


def build(spec: KernelSpec, target: Target, compiler: Compiler) -> Built:
    source = kernel_source(spec, target)
    if spec.user_text:
        label = spec.name.rpartition(":")[2]
        code = cache.compile_cached(compiler, label, source + signature.user_table_source())
        members = signature.user_members(code, spec.user_text, spec.name)
    else:
        members = signature.in_order(source, spec.name, spec.members)
        code = cache.compile_cached(compiler, spec.name, source + signature.table_source(members))
    return Built(code, signature.read_table(code, spec.name, members))


class Loaded(NamedTuple):
    function: Function
    parameters: tuple[signature.Field, ...]


class Device:
    """A runtime, the compiler that feeds it and the kernels loaded so far."""

    def __init__(self, runtime: Runtime, compiler: Compiler) -> None:
        self.runtime, self.compiler, self.target = runtime, compiler, runtime.target
        self._loaded: dict[KernelSpec, Loaded] = {}

    def load(self, spec: KernelSpec) -> Loaded:
        # No lock, which a fork could inherit held: threads that race just load the kernel twice.
        if spec not in self._loaded:
            code, parameters = build(spec, self.target, self.compiler)
            may_be_mangled = spec.user_text and not self.target.emulated
            symbol = signature.symbol_of(code, spec.name) if may_be_mangled else spec.name
            function = self.runtime.load(code, spec._replace(name=symbol))
            self._loaded[spec] = Loaded(function, parameters)
        return self._loaded[spec]

    def new_record(self, kernel: Loaded, layout: struct.Struct) -> tuple[Callable[..., Any], ...]:
        """What packs a launch's record in this layout, and what then launches it.

        A record serves one thread, since a launch releases the GIL.
        """
        function, parameters = kernel
        memory = ctypes.create_string_buffer(layout.size + ARGUMENTS_AT)
        start = -ctypes.addressof(memory) % ARGUMENTS_AT
        offsets, size = [each.offset for each in parameters], signature.size_of(parameters)
        launch = self.runtime.launcher(function, ctypes.addressof(memory) + start, offsets, size)
        return functools.partial(layout.pack_into, memory, start), launch
