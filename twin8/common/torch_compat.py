"""Every private name of PyTorch's that twin8 uses. A new release of PyTorch is checked here."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar

import torch
from torch.autograd import profiler as _profiler

Tensor = torch.Tensor
Function = TypeVar("Function", bound=Callable[..., Any])
Allocate = Callable[[tuple[int, ...], tuple[int, ...], torch.dtype], Tensor]

_C: Any = torch._C
_GUARDS = _C._dynamo.guards
# Every tracer, dispatch mode and function transform adds a key to these two in its thread.
_USUAL_KEYS = _C.DispatchKeySet(_C.DispatchKey.BackendSelect).add(_C.DispatchKey.ADInplaceOrView)
_UNUSUAL_KEYS = ~_USUAL_KEYS.raw_repr()

# What Inductor's own code allocates with, on the current GPU. It takes half of `new_empty`'s time.
empty_on_gpu: Allocate = _GUARDS._empty_strided_cuda
empty_on_cpu: Allocate = _GUARDS._empty_strided_cpu
# So that autograd notices a kernel's write, as it would an in-place op's.
mark_written: Callable[[Iterable[Tensor]], None] = _C._increment_version
is_any_autocast_enabled: Callable[[], bool] = _C._is_any_autocast_enabled
_has_function_mode: Callable[[], bool] = _C._is_torch_function_mode_enabled


def never_compiled(function: Function) -> Function:
    """As `torch.compiler.disable`, which would import Dynamo with twin8 and take a second."""
    return torch._disable_dynamo(function)  # type: ignore[attr-defined,return-value]


def constant_when_compiled(function: Function) -> Function:
    """As `torch.compiler.assume_constant_result`."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


def gpu_getters() -> tuple[Any, Any]:
    """Of the current GPU, and of a GPU's current stream. A build for the CPU has neither."""
    return getattr(_C, "_cuda_getDevice", None), _C._cuda_getCurrentRawStream


def stream_of(tensor: Tensor) -> int:
    """PyTorch's current stream on the tensor's device."""
    return _C._cuda_getCurrentRawStream(tensor.get_device()) if tensor.is_cuda else 0


def is_capturing(device: torch.device) -> bool:
    if device.type != "cuda":
        return False
    if device.index == _C._cuda_getDevice():  # layers ask on every call
        return torch.cuda.is_current_stream_capturing()
    with torch.cuda.device(device):
        return torch.cuda.is_current_stream_capturing()


def is_watched() -> bool:
    """Whether a function mode or the profiler must see every op. Neither has a dispatch key."""
    return _has_function_mode() or _profiler._is_profiler_enabled


def is_observed() -> bool:
    """Whether that holds, or a tracer, a dispatch mode or a function transform is active."""
    return bool(_C._dispatch_tls_local_include_set().raw_repr() & _UNUSUAL_KEYS) or is_watched()


def is_in_memory(tensor: Tensor) -> bool:
    """Whether its strides and bytes say what its values are."""
    is_dense = tensor.layout == torch.strided and not tensor.is_nested
    return is_dense and not (tensor.is_meta or tensor.is_neg() or tensor._is_zerotensor())


def layout_matcher(
    tensors: Sequence[Tensor], sizes: list[list[int | None]], strides: list[list[int | None]]
) -> Callable[..., bool]:
    """Dynamo's test of whether other tensors are like these, where None matches any number.

    It also compares types, dtypes, devices and dispatch keys, the thread's own included. It refuses
    an object that comes twice, and a nested or opaque tensor ends the process.
    """
    guards = _GUARDS.TensorGuards(*tensors, dynamic_dims_sizes=sizes, dynamic_dims_strides=strides)
    return guards.check  # type: ignore[no-any-return]


def arguments_of(op: Any) -> list[tuple[str, bool, Any]]:
    """Of each argument in its schema: the type, whether the op writes to it, and its default."""
    return [
        (
            str(each.real_type),
            bool(each.alias_info and each.alias_info.is_write),
            each.default_value,
        )
        for each in op._schema.arguments
    ]


def scaled_mm(*arguments: Any, **options: Any) -> Tensor:
    return torch._scaled_mm(*arguments, **options)
