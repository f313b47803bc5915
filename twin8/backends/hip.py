"""AMD: the HIP runtime, through hip-python."""

import contextlib
import ctypes
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from twin8.backends import rocm
from twin8.backends.interface import ARGUMENTS_AT, HEADER, CodeObject, Function, KernelSpec
from twin8.common.errors import REFERENCE_HINT, KernelError
from twin8.common.target import Target

# Tags in hipModuleLaunchKernel's `extra` array.
_BUFFER_POINTER, _BUFFER_SIZE, _END = 1, 2, 3


class HipRuntime:
    def __init__(self, index: int) -> None:
        self._hip, self.index = rocm.hip(), index
        self.name = f"HIP {torch.version.hip} ({rocm.runtime_library()}), {rocm.bindings_name()}"
        properties = self._properties()
        self.target = Target(
            _text(properties.gcnArchName).partition(":")[0],  # drops ":sramecc+:xnack-"
            properties.multiProcessorCount,
            _text(properties.name),
        )

    def load(self, code: CodeObject, spec: KernelSpec) -> Function:
        hip, action = self._hip, f"load {spec.name}"
        if spec.cluster != 1:
            raise KernelError(f"could not {action}: {self.target.arch} has no clusters")
        rocm.runtime_library()  # a compiler may have brought a second one since
        with self._device_bound():
            module = self._call(action, hip.hipModuleLoadData, code.binary)
            handle = self._call(action, hip.hipModuleGetFunction, module, spec.name.encode())
        # HIP may read the image as late as the first launch.
        return Function(spec, handle, keep_alive=(module, code.binary))

    def launcher(
        self, function: Function, record: int, offsets: Sequence[int], size: int
    ) -> Callable[[], None]:
        header, action = (ctypes.c_char * HEADER.size).from_address(record), function.spec.name
        # One packed buffer is the only form that every hip-python passes on unchanged.
        extra = (ctypes.c_size_t * 6)(
            _BUFFER_POINTER, record + ARGUMENTS_AT, _BUFFER_SIZE, 0, _END, size
        )
        extra[3] = ctypes.addressof(extra) + 5 * ctypes.sizeof(ctypes.c_size_t)

        def launch() -> None:
            given = (function.handle, *HEADER.unpack(header)[:-1], None, ctypes.addressof(extra))
            with self._device_bound():
                self._call(f"launch {action}", self._hip.hipModuleLaunchKernel, *given)

        return launch

    def new_stream(self) -> int:
        with self._device_bound():
            create = self._hip.hipStreamCreateWithFlags
            return int(self._call("make a stream", create, self._hip.hipStreamNonBlocking))

    def begin_capture(self, stream: int) -> None:
        mode = self._hip.hipStreamCaptureMode.hipStreamCaptureModeRelaxed
        with self._device_bound():
            self._call("begin a capture", self._hip.hipStreamBeginCapture, stream, mode)

    def end_capture(self, stream: int) -> Any:
        hip = self._hip
        with self._device_bound():
            nodes = self._call("capture a graph", hip.hipStreamEndCapture, stream)
            try:
                return self._call("instantiate a graph", hip.hipGraphInstantiateWithFlags, nodes, 0)
            finally:
                hip.hipGraphDestroy(nodes)

    def launch_graph(self, graph: Any, stream: int) -> None:
        with self._device_bound():
            self._call("launch a graph", self._hip.hipGraphLaunch, graph, stream)

    def destroy_graph(self, graph: Any) -> None:
        with self._device_bound():
            self._call("destroy a graph", self._hip.hipGraphExecDestroy, graph)

    def _properties(self) -> Any:
        hip, action = self._hip, "read the device's properties"
        try:
            return self._call(action, hip.hipGetDeviceProperties, self.index)
        except TypeError:  # before hip-python 10 the caller brings the struct
            properties = hip.hipDeviceProp_t()
            self._call(action, hip.hipGetDeviceProperties, properties, self.index)
            return properties

    @contextlib.contextmanager
    def _device_bound(self) -> Iterator[None]:
        before = self._call("read the current device", self._hip.hipGetDevice)
        if before == self.index:
            yield
            return
        self._call("bind the device", self._hip.hipSetDevice, self.index)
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
        raise KernelError(f"could not {action} on cuda:{self.index}: {fault}. {REFERENCE_HINT}")


def _text(value: object) -> str:
    """Versions of hip-python give str, bytes or a C string of their own."""
    text = value.decode(errors="replace") if isinstance(value, bytes) else str(value)
    return text.partition("\0")[0]
