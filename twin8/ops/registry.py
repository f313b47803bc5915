"""Registers ops with PyTorch's dispatcher, so that tracing, export and compilation see them."""

from collections.abc import Callable
from typing import Any

import torch
from torch.autograd import profiler

_LIBRARY = torch.library.Library("twin8", "DEF")
PLAIN_TYPES = frozenset({torch.Tensor, torch.nn.Parameter})
_KEY = torch._C.DispatchKey
# Every tracer, dispatch mode and function transform adds a key to these two in its thread.
_UNUSUAL_KEYS = ~(torch._C.DispatchKeySet(_KEY.BackendSelect).add(_KEY.ADInplaceOrView).raw_repr())


def define_op(schema: str, run: Callable[..., Any], fake: Callable[..., Any]) -> Callable[..., Any]:
    """Defines `twin8::<schema>`, an op without a gradient, for CPU and GPU tensors.

    `run` and `fake` may give None for a result that is absent; the op gives an empty tensor.

    The result calls it. When nothing could tell the difference it calls `run` directly, since the
    way through the dispatcher and back to Python takes as long as a launch.
    """
    name = _LIBRARY.define(schema, tags=(torch.Tag.pt2_compliant_tag,))
    _LIBRARY.impl(name, _without_nones(run), "CPU")
    _LIBRARY.impl(name, _without_nones(run), "CUDA")
    _LIBRARY.impl(name, torch.library.fallthrough_kernel, "Autograd")
    torch.library.register_fake(f"twin8::{name}", _without_nones(fake), lib=_LIBRARY)
    op = getattr(torch.ops.twin8, name).default
    tensor_places = [i for i, arg in enumerate(op._schema.arguments) if "Tensor" in str(arg.type)]

    def call(*args: Any) -> Any:
        if torch.compiler.is_dynamo_compiling() or _needs_dispatcher(args, tensor_places):
            return op(*args)
        return run(*args)

    return call


def _without_nones(run: Callable[..., Any]) -> Callable[..., Any]:
    def run_as_op(*args: Any) -> Any:
        results = run(*args)
        if not isinstance(results, tuple):
            return results
        return tuple(results[0].new_empty(0) if each is None else each for each in results)

    return run_as_op


def _needs_dispatcher(args: tuple[Any, ...], tensor_places: list[int]) -> bool:
    for place in tensor_places:
        given = args[place]
        if given is None:
            continue
        for t in given if type(given) is list else (given,):
            if type(t) not in PLAIN_TYPES or t.is_meta or t.is_neg() or t._is_zerotensor():
                return True
    return is_observed()


def is_observed() -> bool:
    """Whether a tracer, a mode or the profiler in this thread must see every op."""
    return bool(
        torch._C._dispatch_tls_local_include_set().raw_repr() & _UNUSUAL_KEYS
        or torch._C._is_torch_function_mode_enabled()
        or profiler._is_profiler_enabled
    )
