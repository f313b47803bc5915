"""Reads the tensor-parallel style that PyTorch or transformers has given a module.

Neither records it. PyTorch leaves hooks and transformers a wrapper of `forward`, so the style is
read from their closures. A style that is not known here stays an ordinary hook.
"""

import functools
from collections.abc import Callable
from types import CellType
from typing import Any, NamedTuple

import torch

from twin8.common.torch_compat import (
    accumulation_hooks_of,
    backward_hooks_of,
    forward_hooks_of,
    pre_hooks_of,
)
from twin8.distributed.dtensor import dtensors, is_distributed

Module = torch.nn.Module

COLWISE, ROWWISE, SEQUENCE = "ColwiseParallel", "RowwiseParallel", "SequenceParallel"
PREPARE, SUMMED = "PrepareModuleInput", "ReplicatedWithGradAllReduce"

_TORCH, _TRANSFORMERS = "torch.distributed.tensor.", "transformers.distributed."


class Style(NamedTuple):
    kind: str  # the name of its class
    mesh: Any
    given: Any = None  # the placement that a plain input is taken to have
    result: Any = None  # that of the output; for PREPARE, that which the input is given
    gives_local: bool = True
    hooks: int = 1  # how many it has left, where a wrapped `forward` counts as one

    @property
    def weight_dim(self) -> int:
        """That which a column-parallel or row-parallel style shards."""
        return int(self.kind == ROWWISE)


class PostponedGather:
    """Stands for a hook that gathers a sharded input, so that the module can do that in FP8."""

    def __init__(self, hook: Callable[..., Any], style: Style) -> None:
        self.hook, self.style = hook, style

    def __call__(self, module: Any, inputs: tuple[Any, ...]) -> Any:
        if len(inputs) != 1 or not module._gathers_tokens():
            return self.hook(module, inputs)
        if is_distributed(x := inputs[0]):
            return None
        return dtensors().DTensor.from_local(x, self.style.mesh, [self.style.given])


def style_of(module: Module) -> Style | None:
    """None unless it has exactly one."""
    found = [*map(_of_pre_hook, pre_hooks_of(module).values()), _of_wrapper(module)]
    found += map(_of_gradient_hook, backward_hooks_of(module).values())
    if len(styles := [each for each in found if each]) != 1:
        return None
    if styles[0].hooks == 1:
        return styles[0]
    outputs = [each for hook in forward_hooks_of(module).values() if (each := _output_of(hook))]
    if len(outputs) != 1 or outputs[0][0] != styles[0].kind:
        return None
    *placements, gives_local = outputs[0][1]
    result = placements[0][0] if placements else styles[0].given
    return styles[0]._replace(result=result, gives_local=gives_local)


def postponing(hook: Any) -> Any:
    """The pre-hook to use in its place."""
    if isinstance(hook, PostponedGather) or (style := _of_pre_hook(hook)) is None:
        return hook
    takes_keywords = hook.__code__.co_argcount > 2
    gathers = style.kind == COLWISE or (style.kind == PREPARE and style.result.is_replicate())
    is_postponed = gathers and style.given.is_shard() and not takes_keywords
    return PostponedGather(hook, style) if is_postponed else hook


def postpone_gathers(module: Module) -> None:
    hooks = pre_hooks_of(module)
    hooks.update({key: postponing(hook) for key, hook in hooks.items()})


def sums_its_gradient(parameter: torch.Tensor) -> bool:
    """Whether an unfused call has left it a hook of transformers' for that."""
    return any(map(_of_gradient_hook, accumulation_hooks_of(parameter)))


def wrapped_forward(module: Module) -> CellType | None:
    """Where the wrapper of a transformers style keeps the `forward` that it calls."""
    return _cells(vars(module).get("forward"), _TRANSFORMERS).get("original_forward")


def split_by_wrapper(module: Module) -> Style | None:
    """The mesh and the side of a transformers style. Its packed and unit variants count too."""
    held = _closure(vars(module).get("forward"), _TRANSFORMERS)
    kinds = [each for each in (COLWISE, ROWWISE) if type(held.get("self")).__name__.endswith(each)]
    return Style(kinds[0], held["mesh"]) if kinds else None


def tensor_parallel_mesh(module: Module) -> Any:
    """None if no style that is known here splits it."""
    style = style_of(module) or split_by_wrapper(module)
    return style.mesh if style else None


def _cells(function: Any, package: str) -> dict[str, CellType]:
    """Empty unless the function is that package's."""
    if not getattr(function, "__globals__", {}).get("__name__", "").startswith(package):
        return {}
    return dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))


def _closure(function: Any, package: str) -> dict[str, Any]:
    return {name: cell.cell_contents for name, cell in _cells(function, package).items()}


def _partial_of_style(function: Any) -> tuple[str, tuple[Any, ...]] | None:
    """The class that one of PyTorch's input or output functions is from, and its settings."""
    if not (
        isinstance(function, functools.partial) and function.func.__module__.startswith(_TORCH)
    ):
        return None
    kind = function.func.__qualname__.partition(".")[0]
    return (kind, function.args) if kind in (COLWISE, ROWWISE, SEQUENCE) else None


def _output_of(hook: Any) -> tuple[str, tuple[Any, ...]] | None:
    return _partial_of_style(_closure(hook, _TORCH).get("output_fn"))


def _of_pre_hook(hook: Any) -> Style | None:
    if isinstance(hook, PostponedGather):
        return hook.style
    held = _closure(hook, _TORCH)
    if found := _partial_of_style(held.get("input_fn")):
        return Style(found[0], held["device_mesh"], found[1][0][0], hooks=2)
    style: Any = held.get("self")
    if not _is_of(style, _TORCH, PREPARE):
        return _of_gradient_hook(hook)
    given = [*(style.input_layouts or ()), *style.input_kwarg_layouts.values()]
    desired = [*(style.desired_input_layouts or ()), *style.desired_input_kwarg_layouts.values()]
    pairs = [(a, b or a) for a, b in zip(given, desired, strict=True) if a is not None]
    return Style(PREPARE, held["device_mesh"], *pairs[0]) if len(pairs) == 1 else None


def _is_of(style: object, package: str, *kinds: str) -> bool:
    """A subclass does not count, since it may do anything."""
    return type(style).__name__ in kinds and type(style).__module__.startswith(package)


def _of_wrapper(module: Module) -> Style | None:
    held = _closure(vars(module).get("forward"), _TRANSFORMERS)
    style: Any = held.get("self")
    if not _is_of(style, _TRANSFORMERS, COLWISE, ROWWISE):
        return None
    if getattr(held["original_forward"], "__func__", None) is not type(module).forward:
        return None
    layouts = style.input_layouts, style.output_layouts
    return Style(type(style).__name__, held["mesh"], *layouts, style.use_local_output)


def _of_gradient_hook(hook: Any) -> Style | None:
    """transformers 5.17 has a backward hook for it, and 5.27 a pre-hook that adds one."""
    held = _closure(hook, _TRANSFORMERS)
    if not held or not hook.__qualname__.startswith(f"{SUMMED}."):
        return None
    for scope in held, *(_closure(each, _TRANSFORMERS) for each in held.values()):
        if "mesh" in scope:
            return Style(SUMMED, scope["mesh"])
    return None
