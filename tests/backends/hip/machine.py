"""Makes this process look like a ROCm PyTorch with two MI300s, behind the real hip-python.

Each launch is held against the metadata of the code object that hipRTC made. Then the same
argument bytes drive that kernel in the emulator, so that results can be checked too.
"""

import ctypes
import struct
import traceback
from ctypes import CFUNCTYPE, POINTER, c_char_p, c_int, c_size_t, c_uint, c_void_p
from types import SimpleNamespace

import torch

from twin8.backends import amdgpu, launcher
from twin8.backends.emulator import host
from twin8.backends.emulator.runtime import TARGETS, EmulatorRuntime
from twin8.backends.interface import ARGUMENTS_AT, HEADER
from twin8.backends.signature import Kind

STREAMS = [0, 0x7000_0000_2000]  # PyTorch's default stream is the null one
HOOKS = {
    "load": CFUNCTYPE(c_int, c_void_p, POINTER(c_void_p)),
    "get_function": CFUNCTYPE(c_int, c_void_p, c_char_p),
    "launch": CFUNCTYPE(c_int, c_void_p, POINTER(c_uint), c_void_p, c_void_p, c_size_t),
}
UNKNOWN_ERROR = 999


class Machine:
    def __init__(self, library_path):
        self.library = ctypes.CDLL(library_path)
        self.errors = {}  # to inject, by hook
        self.launches = []
        self._modules, self._specs = [None], {}
        self._hooks = {name: kind(self._guarded(name)) for name, kind in HOOKS.items()}
        for name, hook in self._hooks.items():
            c_void_p.in_dll(self.library, f"on_{name}").value = ctypes.cast(hook, c_void_p).value

        torch.version.hip, torch.version.cuda = "6.3.42134", None
        torch._C._cuda_getCurrentRawStream = STREAMS.__getitem__
        torch.cuda.get_device_properties = lambda _: SimpleNamespace(gcnArchName="gfx942:xnack-")
        self._build, launcher.build = launcher.build, self._build_and_remember

    @property
    def current_device(self):
        device = c_int()
        self.library.hipGetDevice(ctypes.byref(device))
        return device.value

    def _build_and_remember(self, spec, target, compiler):
        built = self._build(spec, target, compiler)
        self._specs[built.code.binary] = spec, built.parameters
        return built

    def _guarded(self, name):
        def hook(*arguments):
            try:
                return self.errors.get(name) or getattr(self, f"_{name}")(*arguments) or 0
            except Exception:  # it cannot pass through C
                traceback.print_exc()
                return UNKNOWN_ERROR

        return hook

    def _load(self, image, module):
        table, size, count = struct.unpack_from("<Q10xHH", ctypes.string_at(image, 64), 40)
        binary = ctypes.string_at(image, table + size * count)  # the section table comes last
        module[0] = len(self._modules)
        self._modules.append((self.current_device, amdgpu.kernel_metadata(binary), binary))

    def _get_function(self, module, name):
        assert self._modules[module][1][".name"] == name.decode()

    def _launch(self, function, shape, stream, arguments, size):
        device, kernel, binary = self._modules[function]
        blocks, grid_y, grid_z, threads, block_y, block_z, dynamic_lds = shape[:7]
        assert (self.current_device, stream or 0) == (device, STREAMS[device])
        assert (grid_y, grid_z, block_y, block_z) == (1, 1, 1, 1)
        assert threads == kernel[".max_flat_workgroup_size"]
        assert 0 < blocks * threads < 2**32
        assert kernel[".group_segment_fixed_size"] + dynamic_lds <= 64 * 1024
        assert size == kernel[".kernarg_segment_size"]
        (spec, parameters), last = self._specs[binary], kernel[".args"][-1]
        declared = [(each[".value_kind"], each[".offset"]) for each in kernel[".args"]]
        kinds = {Kind.POINTER: "global_buffer"}
        assert declared == [(kinds.get(each.kind, "by_value"), each.offset) for each in parameters]
        assert size == last[".offset"] + last[".size"]
        self.launches.append(kernel[".name"])

        target = TARGETS["gfx942"]
        code, _ = self._build(spec, target, host.HostKernelCompiler())
        emulator = EmulatorRuntime(target, reverse_lanes=False)
        header = HEADER.pack(*shape[:7], 0, b"").ljust(ARGUMENTS_AT, b"\0")
        record = ctypes.create_string_buffer(header + ctypes.string_at(arguments, size))
        offsets, anywhere = [each.offset for each in parameters], [(1, 2**63)]
        function = emulator.load(code, spec)
        emulator.launcher(function, ctypes.addressof(record), offsets, size)(anywhere)
