"""Every private name of PyTorch's that twin8 uses. A new release of PyTorch is checked here."""

import sys
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar

import torch
from torch.autograd import profiler as _profiler
from torch.nn.modules import module as _module
from torch.utils import _python_dispatch, _pytree

Tensor = torch.Tensor
Module = torch.nn.Module
Function = TypeVar("Function", bound=Callable[..., Any])
Allocate = Callable[[tuple[int, ...], tuple[int, ...], torch.dtype], Tensor]

_C: Any = torch._C
_GUARDS = _C._dynamo.guards
# Every tracer, dispatch mode and function transform adds a key to these two in its thread.
_USUAL_KEYS = _C.DispatchKeySet(_C.DispatchKey.BackendSelect).add(_C.DispatchKey.ADInplaceOrView)
_UNUSUAL_KEYS = ~_USUAL_KEYS.raw_repr()
_STATE_DICT_API = "torch.distributed.checkpoint.state_dict"

# So that autograd notices a kernel's write, as it would an in-place op's.
mark_written: Callable[[Iterable[Tensor]], None] = _C._increment_version
is_any_autocast_enabled: Callable[[], bool] = _C._is_any_autocast_enabled
_has_function_mode: Callable[[], bool] = _C._is_torch_function_mode_enabled
_dispatch_modes: Callable[[], int] = _C._len_torch_dispatch_stack

# For tensor subclasses.
make_subclass: Callable[..., Any] = Tensor._make_subclass
make_wrapper_subclass: Callable[..., Any] = Tensor._make_wrapper_subclass
disabled_torch_function: Any = _C._disabled_torch_function_impl
DisableTorchFunctionSubclass = torch._C.DisableTorchFunctionSubclass
TorchDispatchMode = _python_dispatch.TorchDispatchMode
# The ops behind `Tensor.to` and `Tensor.pin_memory`, as `__torch_dispatch__` sees them.
COPY_OPS = torch.ops.aten._to_copy, torch.ops.aten._pin_memory

GetAttrKey, register_pytree_node = _pytree.GetAttrKey, _pytree.register_pytree_node
tree_flatten, tree_unflatten = _pytree.tree_flatten, _pytree.tree_unflatten
tree_map, tree_map_only = _pytree.tree_map, _pytree.tree_map_only

BUFFERS_KEY = "_buffers"  # in what `Module.__getstate__` gives


def never_compiled(function: Function) -> Function:
    """As `torch.compiler.disable`, which would import Dynamo with twin8 and take a second."""
    return torch._disable_dynamo(function)  # type: ignore[attr-defined,return-value]


def constant_when_compiled(function: Function) -> Function:
    """As `torch.compiler.assume_constant_result`."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


@constant_when_compiled
def may_break_graph() -> bool:
    """Whether Dynamo is tracing, and without `fullgraph`."""
    from torch._dynamo.symbolic_convert import tls

    tracer = getattr(tls, "current_tx", None)
    return tracer is not None and not (tracer.one_graph or tracer.error_on_graph_break)


def strided_allocator(device: torch.device) -> Allocate:
    """What Inductor's code allocates with, on the current GPU. It takes half `new_empty`'s time."""
    return _GUARDS._empty_strided_cuda if device.type == "cuda" else _GUARDS._empty_strided_cpu  # type: ignore[no-any-return]


def raw_allocator(device: torch.device) -> tuple[Callable[[int, int], int], Callable[[int], Any]]:
    """What gives the address of so many bytes for a stream, with no tensor, and what frees it."""
    if device.type == "cuda":
        return _C._cuda_cudaCachingAllocator_raw_alloc, _C._cuda_cudaCachingAllocator_raw_delete
    held: dict[int, torch.UntypedStorage] = {}

    def allocate(size: int, _: int) -> int:
        storage = torch.UntypedStorage(max(size, 1), device="cpu")
        held[storage.data_ptr()] = storage
        return storage.data_ptr()

    return allocate, held.pop


def begin_pool(gpu: int, pool: tuple[int, int]) -> None:
    """Takes a reference to a private pool, and sends this thread's allocations there."""
    _C._cuda_beginAllocateCurrentThreadToPool(gpu, pool)


def end_pool(gpu: int, pool: tuple[int, int]) -> None:
    _C._cuda_endAllocateToPool(gpu, pool)


def release_pool(gpu: int, pool: tuple[int, int]) -> None:
    """Drops a reference. After the last, the allocator may free the pool's memory."""
    _C._cuda_releasePool(gpu, pool)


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
    """Whether a mode or the profiler must see every op, which `layout_matcher` cannot tell.

    It misses even a dispatch mode in the thread that runs a GPU's backward passes.
    """
    return _has_function_mode() or _dispatch_modes() > 0 or _profiler._is_profiler_enabled


def is_observed() -> bool:
    """Whether that holds, or a tracer or a function transform is active."""
    return bool(_C._dispatch_tls_local_include_set().raw_repr() & _UNUSUAL_KEYS) or is_watched()


def has_dispatch_mode() -> bool:
    return _dispatch_modes() > 0


def version_of(tensor: Tensor) -> int | None:
    """The counter that in-place ops raise. An inference tensor has none."""
    return None if tensor.is_inference() else tensor._version


def base_of(tensor: Tensor) -> Tensor:
    """The tensor that it is a view of, or itself."""
    return tensor if tensor._base is None else tensor._base


def local_part(tensor: Tensor) -> Tensor:
    """This rank's shard of a DTensor, without autograd. Any other tensor is returned as it is."""
    return getattr(tensor, "_local_tensor", tensor)


def assert_async(condition: Tensor, message: str) -> None:
    """Checks on the device, so that it works in a compiled or captured graph."""
    torch._assert_async(condition, message)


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


def written_arguments(op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Any]:
    """Those arguments of a call that the op changes in place."""
    declared = op._schema.arguments
    given = dict(zip((each.name for each in declared), args, strict=False), **kwargs)
    return [given.get(a.name) for a in declared if a.alias_info and a.alias_info.is_write]


def scaled_mm(*arguments: Any, **options: Any) -> Tensor:
    return torch._scaled_mm(*arguments, **options)


def grouped_mm(*arguments: Any, **options: Any) -> Tensor:
    return torch._grouped_mm(*arguments, **options)


def scaled_grouped_mm(*arguments: Any, **options: Any) -> Tensor:
    return torch._scaled_grouped_mm(*arguments, **options)


def is_cudnn_chosen(q: Tensor, mask: Tensor | None, dropout: float) -> bool:
    """By `scaled_dot_product_attention`. Without a mask, it is taken to be causal.

    q stands for k and v too: the choice raises if no enabled kernel takes grouped heads.
    """
    choice = torch._fused_sdp_choice(q, q, q, mask, dropout, mask is None)
    return choice == torch.nn.attention.SDPBackend.CUDNN_ATTENTION.value


# A module's own tables. The public iterators drop None entries and repeated objects, and attribute
# access takes ten times as long.
def children_of(module: Module) -> dict[str, Any]:
    return module._modules


def parameters_of(module: Module) -> dict[str, Any]:
    return module._parameters


def buffers_of(module: Module) -> dict[str, Any]:
    return module._buffers


def non_persistent_buffers_of(module: Module) -> set[str]:
    return module._non_persistent_buffers_set


def replace_tables(
    module: Module,
    *,
    children: dict[str, Any] | None = None,
    parameters: dict[str, Any] | None = None,
    buffers: dict[str, Any] | None = None,
    non_persistent_buffers: set[str] | None = None,
) -> None:
    """The old tables are left unchanged, so that a caller who kept them can put them back."""
    tables = {
        "_modules": children,
        "_parameters": parameters,
        "_buffers": buffers,
        "_non_persistent_buffers_set": non_persistent_buffers,
    }
    vars(module).update({name: table for name, table in tables.items() if table is not None})


def hook_count(module: Module) -> int:
    """Of its own forward and backward hooks."""
    forward = len(module._forward_hooks) + len(module._forward_pre_hooks)
    return forward + len(module._backward_hooks) + len(module._backward_pre_hooks)


def forward_hooks_of(module: Module) -> dict[int, Any]:
    """Those that follow its forward, by their handles' numbers."""
    return module._forward_hooks


def pre_hooks_of(module: Module) -> dict[int, Any]:
    """Those that precede its forward."""
    return module._forward_pre_hooks


def backward_hooks_of(module: Module) -> dict[int, Any]:
    return module._backward_hooks


def accumulation_hooks_of(tensor: Tensor) -> list[Any]:
    """Those that run once its gradient has been accumulated."""
    return [*(tensor._post_accumulate_grad_hooks or {}).values()]


def group_named(name: str) -> Any:
    """The process group whose `group_name` that is."""
    return torch.distributed.distributed_c10d._resolve_process_group(name)  # type: ignore[arg-type,attr-defined]


def waited(tensor: Tensor) -> Tensor:
    """The result of an asynchronous collective as a plain tensor, with its gradient."""
    return tensor.clone() if type(tensor).__name__ == "AsyncCollectiveTensor" else tensor


def is_compiled_in_place(module: Module) -> bool:
    """By `module.compile()`."""
    return module._compiled_call_impl is not None


def has_global_hooks() -> bool:
    """Whether a forward or backward hook is registered for all modules."""
    forward = len(_module._global_forward_hooks) + len(_module._global_forward_pre_hooks)
    backward = len(_module._global_backward_hooks) + len(_module._global_backward_pre_hooks)
    return forward + backward > 0


def is_fsdp_managed(module: Module) -> bool:
    return "_is_fsdp_managed_module" in module.__dict__


def is_in_fully_shard() -> bool:
    """Whether a call of `fully_shard` is under way. It has no hook that would tell a module."""
    distributed = torch.distributed
    if torch.compiler.is_compiling() or not (
        distributed.is_available() and distributed.is_initialized()
    ):
        return False
    frame: Any = sys._getframe(1)
    while frame := frame.f_back:
        is_contract = frame.f_globals.get("__name__") == "torch.distributed._composable.contract"
        if is_contract and getattr(frame.f_locals.get("func"), "__name__", "") == "fully_shard":
            return True
    return False


def is_resolving_a_key() -> bool:
    """For `__get__` to ask. `get_model_state_dict` looks up each key of a state_dict as a name."""
    return sys._getframe(2).f_globals.get("__name__") == _STATE_DICT_API


def ignores_frozen_parameters() -> bool:
    """Whether a `get_model_state_dict` is under way that will remove each one's key."""
    frame: Any = sys._getframe(1)
    while frame := frame.f_back:
        if frame.f_globals.get("__name__") == _STATE_DICT_API and "info" in frame.f_locals:
            return bool(frame.f_locals["info"].ignore_frozen_params)
    return False


def ranks_after_forward() -> int | None:
    """For `fsdp_pre_all_gather` to ask: over how many ranks FSDP2 will reshard the parameter."""
    info = getattr(sys._getframe(2).f_locals.get("self"), "post_forward_mesh_info", None)
    return None if info is None else int(info.shard_mesh_size)
