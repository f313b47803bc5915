"""AMD: the HIP runtime, through hip-python."""

import contextlib
import ctypes
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch

from twin8.backends import rocm
from twin8.backends.interface import CodeObject, KernelSpec, Launches
from twin8.common.errors import REFERENCE_HINT, KernelError
from twin8.common.target import Target

# Tags in hipModuleLaunchKernel's `extra` array.
_BUFFER_POINTER, _BUFFER_SIZE, _END = 1, 2, 3


class _Function(NamedTuple):
    handle: Any
    spec: KernelSpec
    keep_alive: tuple[Any, bytes]  # HIP may read the image as late as the first launch


class HipRuntime:
    def __init__(self, index: int) -> None:
        self._hip, self._index = rocm.hip(), index
        self.name = f"HIP {torch.version.hip} ({rocm.runtime_library()}), {rocm.bindings_name()}"
        properties = self._properties()
        self.target = Target(
            _text(properties.gcnArchName).partition(":")[0],  # drops ":sramecc+:xnack-"
            properties.multiProcessorCount,
            _text(properties.name),
        )

    def load(self, code: CodeObject, spec: KernelSpec) -> _Function:
        hip, action = self._hip, f"load {spec.name}"
        if spec.cluster != 1:
            raise KernelError(f"could not {action}: {self.target.arch} has no clusters")
        rocm.runtime_library()  # a compiler may have brought a second one since
        with self._device_bound():
            module = self._call(action, hip.hipModuleLoadData, code.binary)
            handle = self._call(action, hip.hipModuleGetFunction, module, spec.name.encode())
        return _Function(handle, spec, (module, code.binary))

    def launch(self, launches: Launches, tensors: Sequence[torch.Tensor | None]) -> None:
        stream = torch._C._cuda_getCurrentRawStream(self._index)
        with self._device_bound():
            for (handle, spec, _), blocks, arguments in launches:
                # One packed buffer is the only form that every hip-python passes on unchanged.
                size = ctypes.c_size_t(arguments.size)
                extra = (ctypes.c_size_t * 5)(
                    _BUFFER_POINTER, arguments.address, _BUFFER_SIZE, ctypes.addressof(size), _END
                )
                shape = (blocks, 1, 1, spec.threads, 1, 1, spec.dynamic_shared_bytes)
                launch = (handle, *shape, stream, None, ctypes.addressof(extra))
                self._call(f"launch {spec.name}", self._hip.hipModuleLaunchKernel, *launch)

    def _properties(self) -> Any:
        hip, action = self._hip, "read the device's properties"
        try:
            return self._call(action, hip.hipGetDeviceProperties, self._index)
        except TypeError:  # before hip-python 10 the caller brings the struct
            properties = hip.hipDeviceProp_t()
            self._call(action, hip.hipGetDeviceProperties, properties, self._index)
            return properties

    @contextlib.contextmanager
    def _device_bound(self) -> Iterator[None]:
        before = self._call("read the current device", self._hip.hipGetDevice)
        if before == self._index:
            yield
            return
        self._call("bind the device", self._hip.hipSetDevice, self._index)
        try:
            yield
        finally:
            self._hip.hipSetDevice(before)

    def _call(self, action: str, function: Callable[..., Any], *arguments: object) -> Any:
        try:
            result = function(*arguments)
        except ValueError as error:  # a code that is newer than these bindings
            fault = f"{error} for {rocm.bindings_name()}"
        else:
            if not int(result[0]):
                return result[-1]
            fault = f"{result[0].name}, {_text(self._hip.hipGetErrorString(result[0])[-1])}"
        # HIP keeps the error, and torch's next launch would report it as its own.
        with contextlib.suppress(ValueError):
            self._hip.hipGetLastError()
        raise KernelError(f"could not {action} on cuda:{self._index}: {fault}. {REFERENCE_HINT}")


def _text(value: object) -> str:
    """Versions of hip-python give str, bytes or a C string of their own."""
    text = value.decode(errors="replace") if isinstance(value, bytes) else str(value)
    return text.partition("\0")[0]
