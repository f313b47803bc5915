"""NVIDIA: NVRTC and the driver, through cuda-python."""

import ctypes
import functools
import importlib
import os
import re
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from twin8.backends.interface import CodeObject, KernelSpec, Launches, Resources
from twin8.common.errors import KernelError, SetupError
from twin8.common.target import Target

_NEWEST_CUDA = 13
_FIRST_NVRTC_WITH_A_CACHE = (12, 9)
_FIRST_DRIVER_TO_CAPTURE_PDL = (12, 3)
_MOST_CONFIGS = 1024  # kept for each kernel: one takes longer to fill in than a launch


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

    def resources(self, code: CodeObject) -> Resources:
        def reported(pattern: str) -> int:
            return max(map(int, re.findall(pattern, code.log)), default=0)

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


class _Function(NamedTuple):
    handle: Any
    spec: KernelSpec
    config_for: Callable[[int, int], Any]  # blocks and a stream


class CudaRuntime:
    def __init__(self, index: int) -> None:
        properties = torch.cuda.get_device_properties(index)
        self._index = index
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
        self._context_address = int(self._context)
        self._uses_pdl = (
            self.target.sm >= 90
            and self.driver_version >= _FIRST_DRIVER_TO_CAPTURE_PDL
            and os.environ.get("TWIN8_PDL") != "0"
        )

    def load(self, code: CodeObject, spec: KernelSpec) -> _Function:
        driver, action = self._driver, f"load {spec.name}"
        self._check(driver.cuCtxPushCurrent(self._context), action)
        try:
            module = self._check(driver.cuModuleLoadData(code.binary), action)
            handle = self._check(driver.cuModuleGetFunction(module, spec.name.encode()), action)
            if spec.dynamic_shared_bytes:
                limit = driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
                result = driver.cuFuncSetAttribute(handle, limit, spec.dynamic_shared_bytes)
                self._check(result, action)
            config_for = functools.lru_cache(_MOST_CONFIGS)(functools.partial(self._config, spec))
            return _Function(handle, spec, config_for)
        finally:
            driver.cuCtxPopCurrent()

    def launch(self, launches: Launches, tensors: Sequence[torch.Tensor | None]) -> None:
        driver, stream = self._driver, torch._C._cuda_getCurrentRawStream(self._index)
        # This thread may have no context yet, or another device's.
        foreign = int(driver.cuCtxGetCurrent()[1] or 0) != self._context_address
        if foreign:
            self._check(driver.cuCtxPushCurrent(self._context), "bind the device")
        try:
            for (handle, spec, config_for), blocks, arguments in launches:
                # One pointer an argument, not one packed buffer: the driver places a TMA
                # descriptor at an offset of its own choosing.
                config = config_for(blocks, stream)
                result = driver.cuLaunchKernelEx(config, handle, arguments.address_of_each, 0)
                if result[0]:
                    self._check(result, f"launch {spec.name}")
        finally:
            if foreign:
                driver.cuCtxPopCurrent()

    def tensor_map(
        self, rows: int, cols: int, pitch: int, element_bytes: int, box_rows: int, address: int
    ) -> bytes:
        """`TensorMap` in sm90/async.cuh, for a matrix of 1- or 2-byte elements."""
        driver, action = self._driver, "describe a matrix to the copy engine"
        u32, u64 = driver.cuuint32_t, driver.cuuint64_t
        self._check(driver.cuCtxPushCurrent(self._context), action)
        try:
            result = driver.cuTensorMapEncodeTiled(
                getattr(
                    driver.CUtensorMapDataType, f"CU_TENSOR_MAP_DATA_TYPE_UINT{8 * element_bytes}"
                ),
                2,
                address,
                [u64(cols), u64(rows)],
                [u64(pitch * element_bytes)],
                [u32(128 // element_bytes), u32(box_rows)],
                [u32(1), u32(1)],
                driver.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
                driver.CUtensorMapSwizzle.CU_TENSOR_MAP_SWIZZLE_128B,
                driver.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_256B,
                driver.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
            )
        finally:
            driver.cuCtxPopCurrent()
        return ctypes.string_at(self._check(result, action).getPtr(), 128)

    def _config(self, spec: KernelSpec, blocks: int, stream: int) -> Any:
        driver, attributes = self._driver, []

        def attribute(name: str) -> Any:
            attributes.append(driver.CUlaunchAttribute())
            attributes[-1].id = getattr(driver.CUlaunchAttributeID, f"CU_LAUNCH_ATTRIBUTE_{name}")
            return attributes[-1].value

        if spec.cluster != 1:
            size = attribute("CLUSTER_DIMENSION").clusterDim
            size.x, size.y, size.z = spec.cluster, 1, 1
        if spec.starts_early and self._uses_pdl:
            attribute(
                "PROGRAMMATIC_STREAM_SERIALIZATION"
            ).programmaticStreamSerializationAllowed = 1
        config = driver.CUlaunchConfig()
        config.gridDimX, config.gridDimY, config.gridDimZ = blocks, 1, 1
        config.blockDimX, config.blockDimY, config.blockDimZ = spec.threads, 1, 1
        config.sharedMemBytes = spec.dynamic_shared_bytes
        config.hStream = driver.CUstream(stream)
        config.attrs, config.numAttrs = attributes, len(attributes)
        return config

    def _check(self, result: Sequence[Any], action: str) -> Any:
        if result[0]:
            _, text = self._driver.cuGetErrorString(result[0])
            raise KernelError(
                f"could not {action} on cuda:{self._index}: {result[0].name}, "
                f"{(text or b'no description').decode()}"
            )
        return result[-1]
