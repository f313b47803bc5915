"""NVIDIA: NVRTC and the driver, through cuda-python."""

import ctypes
import functools
import importlib
import os
import re
import struct
import threading
from collections.abc import Callable, Sequence
from typing import Any

import torch

from twin8.backends.interface import ARGUMENTS_AT, CodeObject, Function, KernelSpec, Resources
from twin8.common.errors import KernelError, SetupError
from twin8.common.target import Target

_NEWEST_CUDA = 13
_FIRST_NVRTC_WITH_A_CACHE = (12, 9)
_FIRST_DRIVER_TO_CAPTURE_PDL = (12, 3)
_MOST_TENSOR_MAPS = 8192  # kept for each device: encoding one takes as long as a launch
_ATTRIBUTE = struct.Struct("=I4x3I52x")  # CUlaunchAttribute
_TENSOR_MAP = struct.Struct("=128x3Q4I")  # room for one; then its sizes, pitch, box and steps


def _cuda_major() -> int:
    return int(torch.version.cuda.split(".")[0]) if torch.version.cuda else _NEWEST_CUDA


def _bindings(module: str) -> Any:
    install = f'pip install "cuda-bindings=={_cuda_major()}.*" cuda-pathfinder'
    try:
        importlib.import_module("cuda.pathfinder")
        version = importlib.import_module("cuda.bindings").__version__
        bindings = importlib.import_module(f"cuda.bindings.{module}")
    except ImportError as error:
        raise SetupError(f"NVIDIA GPUs need cuda-python ({error}). Run: {install}") from error
    if torch.version.cuda and int(version.split(".")[0]) != _cuda_major():
        raise SetupError(
            f"cuda-bindings {version} does not match PyTorch's CUDA {torch.version.cuda}. "
            f"Run: {install}"
        )
    return bindings


def _nvrtc_library() -> str:
    try:
        pathfinder = importlib.import_module("cuda.pathfinder")
        return str(pathfinder.load_nvidia_dynamic_lib("nvrtc").abs_path)
    except (RuntimeError, OSError) as error:
        package = "nvidia-cuda-nvrtc-cu12" if _cuda_major() == 12 else "nvidia-cuda-nvrtc"
        raise SetupError(
            f'NVRTC was not found. Run: pip install "{package}=={_cuda_major()}.*"'
        ) from error


class Nvrtc:
    suffix = "cubin"

    def __init__(self, target: Target) -> None:
        self._nvrtc = nvrtc = _bindings("nvrtc")
        # NVRTC reports no patch level; the size of its library stands in for one.
        self.build = str(os.path.getsize(_nvrtc_library()))
        self.version: tuple[int, int] = tuple(self._check(nvrtc.nvrtcVersion()))
        self.name = "NVRTC {}.{}".format(*self.version)
        (known,) = self._check(nvrtc.nvrtcGetSupportedArchs())
        # A cubin also runs on later minors of its major. Not the nearest one: sm_101 is a Tegra.
        sm = target.sm if target.sm in known else target.sm // 10 * 10
        if sm not in known:
            raise SetupError(
                f"{self.name} cannot compile for {target.arch}: it knows "
                f"{', '.join(f'sm_{sm}' for sm in known)}. A newer GPU needs a PyTorch built for a "
                "newer CUDA, which brings its own NVRTC."
            )
        self.flags: tuple[str, ...] = (
            # WGMMA needs the suffix, which ties a cubin to that one architecture.
            f"--gpu-architecture=sm_{sm}{'a' if target.sm == 90 else ''}",
            "--std=c++17",
            "--fmad=false",
            "--ptxas-options=--verbose",
        )
        if self.version >= _FIRST_NVRTC_WITH_A_CACHE:
            self.flags += ("--no-cache",)  # a hit there would lose the resource report

    def compile(self, source: str) -> CodeObject:
        nvrtc, flags = self._nvrtc, [flag.encode() for flag in self.flags]
        (program,) = self._check(nvrtc.nvrtcCreateProgram(source.encode(), b"twin8.cu", 0, [], []))
        try:
            (failed,) = nvrtc.nvrtcCompileProgram(program, len(flags), flags)
            log = self._output(program, nvrtc.nvrtcGetProgramLogSize, nvrtc.nvrtcGetProgramLog)
            text = log.rstrip(b"\0").decode(errors="replace")
            if failed:
                raise KernelError(f"{self.name} failed ({failed.name}):\n{text}")
            cubin = self._output(program, nvrtc.nvrtcGetCUBINSize, nvrtc.nvrtcGetCUBIN)
            return CodeObject(cubin, text)
        finally:
            nvrtc.nvrtcDestroyProgram(program)

    def resources(self, code: CodeObject, symbol: str = "") -> Resources:
        log = code.log.split(f"entry function '{symbol}'")[-1]
        log = log.partition("entry function")[0] if symbol else log

        def reported(pattern: str) -> int:
            return max(map(int, re.findall(pattern, log)), default=0)

        return Resources(
            registers=reported(r"Used (\d+) registers"),
            shared_bytes=reported(r"(\d+) bytes smem"),
            spill_bytes=reported(r"(\d+) bytes stack frame"),
        )

    def _output(self, program: Any, get_size: Any, get_content: Any) -> bytes:
        (size,) = self._check(get_size(program))
        content = bytearray(size)
        self._check(get_content(program, content))
        return bytes(content)

    def _check(self, result: Sequence[Any]) -> Any:
        if result[0]:
            raise KernelError(f"NVRTC failed: {result[0].name}")
        return result[1:]


def check_driver_runs(compiler_version: tuple[int, int], driver_version: tuple[int, int]) -> None:
    """A cubin runs on any driver of its own major version or a later one."""
    if compiler_version[0] > driver_version[0]:
        raise SetupError(
            "NVRTC {}.{} is too new for this driver, which supports CUDA {}.{}. ".format(
                *compiler_version, *driver_version
            )
            + f"Update the driver, or install a PyTorch built for CUDA {driver_version[0]}."
        )


class _TensorMapEncoding(threading.local):
    """Calls of the driver with their arguments in place: a new token count needs several."""

    def __init__(self, library: ctypes.CDLL) -> None:
        memory, tensor = ctypes.create_string_buffer(_TENSOR_MAP.size + 64), ctypes.c_void_p()
        start = -ctypes.addressof(memory) % 64
        out, *arrays = (ctypes.byref(memory, start + at) for at in (0, 128, 144, 152, 160))
        dimensions, interleave, swizzle_128b, promote_256b, zero_fill = 2, 0, 3, 3, 0
        rest = dimensions, tensor, *arrays, interleave, swizzle_128b, promote_256b, zero_fill
        encoders = {
            size: functools.partial(library.cuTensorMapEncodeTiled, out, dtype, *rest)
            for size, dtype in ((1, 0), (2, 1))  # UINT8 and UINT16
        }
        self.parts = memory, start, tensor, encoders


class CudaRuntime:
    """It launches through ctypes, which takes a third of the host time that cuda-python does."""

    def __init__(self, index: int) -> None:
        properties = torch.cuda.get_device_properties(index)
        self.index = index
        self._driver = driver = _bindings("driver")
        self._check(driver.cuInit(0), "start the driver")
        version = self._check(driver.cuDriverGetVersion(), "read the driver's version")
        self.driver_version = (version // 1000, version % 1000 // 10)
        self.target = Target(
            f"sm_{properties.major}{properties.minor}",
            properties.multi_processor_count,
            properties.name,
            old_driver=self.driver_version < (12, 1),
        )
        self.name = "CUDA driver {}.{}".format(*self.driver_version)
        device = self._check(driver.cuDeviceGet(index), "find the device")
        self._context = self._check(driver.cuDevicePrimaryCtxRetain(device), "open the device")
        self._library = ctypes.CDLL("libcuda.so.1")
        self.tensor_map = functools.lru_cache(_MOST_TENSOR_MAPS)(self._tensor_map)
        self._uses_pdl = (
            self.target.sm >= 90
            and self.driver_version >= _FIRST_DRIVER_TO_CAPTURE_PDL
            and os.environ.get("TWIN8_PDL") != "0"
        )

    def load(self, code: CodeObject, spec: KernelSpec) -> Function:
        driver, action = self._driver, f"load {spec.name}"
        self._check(driver.cuCtxPushCurrent(self._context), action)
        try:
            module = self._check(driver.cuModuleLoadData(code.binary), action)
            handle = self._check(driver.cuModuleGetFunction(module, spec.name.encode()), action)
            if spec.dynamic_shared_bytes:
                limit = driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
                result = driver.cuFuncSetAttribute(handle, limit, spec.dynamic_shared_bytes)
                self._check(result, action)
        finally:
            driver.cuCtxPopCurrent()
        attributes = self._attributes(spec)
        memory = ctypes.create_string_buffer(b"".join(attributes))
        tail = struct.pack("=QI", ctypes.addressof(memory), len(attributes))
        return Function(spec, int(handle), tail, memory)

    def launcher(
        self, function: Function, record: int, offsets: Sequence[int], size: int
    ) -> Callable[[], int]:
        # One pointer an argument, not one packed buffer: the driver places a TMA descriptor at an
        # offset of its own choosing.
        each = (ctypes.c_void_p * len(offsets))(*(record + ARGUMENTS_AT + at for at in offsets))
        # Converted now, since ctypes would otherwise do it again at each call.
        config, handle = map(ctypes.c_void_p.from_param, (record, function.handle))
        launch = self._library.cuLaunchKernelEx
        return functools.partial(launch, config, handle, ctypes.byref(each), None)

    def relaunch(self, action: str, call: Callable[[], int], status: int) -> None:
        """After a call that failed. A new thread has no context, and asking first costs time."""
        driver = self._driver
        if int(driver.cuCtxGetCurrent()[1] or 0) != int(self._context):
            self._check(driver.cuCtxPushCurrent(self._context), "bind the device")
            status = call()
            driver.cuCtxPopCurrent()
        self._check((driver.CUresult(status),), action)

    def new_stream(self) -> int:
        flag = self._driver.CUstream_flags.CU_STREAM_NON_BLOCKING
        return int(self._call("make a stream", self._driver.cuStreamCreate, flag.value))

    def begin_capture(self, stream: int) -> None:
        mode = self._driver.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED
        self._call("begin a capture", self._driver.cuStreamBeginCapture, stream, mode)

    def end_capture(self, stream: int) -> Any:
        nodes = self._call("capture a graph", self._driver.cuStreamEndCapture, stream)
        try:
            return self._call("instantiate a graph", self._driver.cuGraphInstantiate, nodes, 0)
        finally:
            self._driver.cuGraphDestroy(nodes)

    def launch_graph(self, graph: Any, stream: int) -> None:
        self._call("launch a graph", self._driver.cuGraphLaunch, graph, stream)

    def destroy_graph(self, graph: Any) -> None:
        self._call("destroy a graph", self._driver.cuGraphExecDestroy, graph)

    def _call(self, action: str, function: Callable[..., Any], *arguments: object) -> Any:
        self._check(self._driver.cuCtxPushCurrent(self._context), action)
        try:
            return self._check(function(*arguments), action)
        finally:
            self._driver.cuCtxPopCurrent()

    @functools.cached_property
    def _encoding(self) -> _TensorMapEncoding:
        return _TensorMapEncoding(self._library)  # not sooner, since older drivers have no TMA

    def _tensor_map(
        self, address: int, rows: int, cols: int, pitch: int, element_bytes: int, box_rows: int
    ) -> bytes:
        """`TensorMap` in sm90/async.cuh, for a matrix of 1- or 2-byte elements."""
        memory, start, tensor, encoders = self._encoding.parts
        _TENSOR_MAP.pack_into(
            memory, start, cols, rows, pitch, 128 // element_bytes, box_rows, 1, 1
        )
        tensor.value, encode = address, encoders[element_bytes]
        if status := encode():
            self.relaunch("encode a TMA descriptor", encode, status)
        return memory[start : start + 128]  # type: ignore[return-value]

    def _attributes(self, spec: KernelSpec) -> list[bytes]:
        def attribute(name: str, *values: int) -> bytes:
            number = getattr(self._driver.CUlaunchAttributeID, f"CU_LAUNCH_ATTRIBUTE_{name}")
            return _ATTRIBUTE.pack(number, *values)

        cluster = attribute("CLUSTER_DIMENSION", spec.cluster, 1, 1)
        pdl = attribute("PROGRAMMATIC_STREAM_SERIALIZATION", 1, 0, 0)
        return [cluster] * (spec.cluster != 1) + [pdl] * (spec.uses_pdl and self._uses_pdl)

    def _check(self, result: Sequence[Any], action: str) -> Any:
        if result[0]:
            _, text = self._driver.cuGetErrorString(result[0])
            raise KernelError(
                f"could not {action} on cuda:{self.index}: {result[0].name}, "
                f"{(text or b'no description').decode()}"
            )
        return result[-1]
