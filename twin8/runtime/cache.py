"""The cache of plans, through which every op and every pass of a layer runs."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
from torch.compiler import is_dynamo_compiling

from twin8.backends.devices import device_of
from twin8.common.torch_compat import is_in_memory, is_observed, is_watched
from twin8.runtime.conformance import passes_first_use
from twin8.runtime.executor import Executor, executor_for
from twin8.runtime.plan import NothingToLaunchError, plan_of

Result = TypeVar("Result")

PLAIN_TYPES = frozenset({torch.Tensor, torch.nn.Parameter})
MOST_PLANS = 2048

# A key only narrows the search: each executor checks for itself whether its plan holds.
_plans: dict[object, tuple[Executor, ...]] = {}
forget_plans = _plans.clear


def run(function: Callable[..., Result], options: tuple[Any, ...], *operands: Any) -> Result:
    """`function(*options, *operands)`, for a function that only checks tensors and calls ops.

    It is called once with buffers, which gives the sequence of its ops' plans. Later calls that are
    alike run that plan. Without kernels, or where a tracer must see each op, it is just called.

    Args:
        options: hashable settings. A plan is for one set of them.
        operands: a tensor; then tensors, lists of them, None, and numbers that may vary.
    """
    if is_dynamo_compiling() or type(operands[0]) not in PLAIN_TYPES or is_watched():
        return function(*options, *operands)
    try:
        key = function, options, (operands[0].numel() - 1).bit_length()
        executors = _plans.get(key, ())
    except (TypeError, AttributeError):  # a wrong option, or a size that `jit.trace` follows
        return function(*options, *operands)
    for executor in executors:
        if (results := executor(*operands)) is not None:
            return results  # type: ignore[no-any-return]
    if is_observed() or not are_plain(operands):
        return function(*options, *operands)
    return _first_call(key, operands)  # type: ignore[no-any-return]


def run_op(function: Callable[..., Any], options: tuple[Any, ...], operands: Sequence[Any]) -> Any:
    """The same beneath the dispatcher, where nothing is left to observe."""
    key = function, options, (_first_tensor(operands).numel() - 1).bit_length()
    for executor in _plans.get(key, ()):
        if (results := executor(*operands)) is not None:
            return results
    return _first_call(key, operands)


def are_plain(operands: Sequence[Any]) -> bool:
    """Whether PyTorch's dispatcher would do nothing but pass them on."""
    for each in operands:
        if type(each) in PLAIN_TYPES:
            if not is_in_memory(each):
                return False
        elif not (
            are_plain(each) if type(each) is list else type(each) in (type(None), int, float)
        ):
            return False
    return True


def _first_tensor(operands: Sequence[Any]) -> Any:
    return operands[0][0] if type(operands[0]) is list else operands[0]


def _first_call(key: Any, operands: Sequence[Any]) -> Any:
    (function, options, _), first = key, _first_tensor(operands)
    if (device := device_of(first) if first.is_cuda or first.is_cpu else None) is None:
        return function(*options, *operands)
    try:
        plan = plan_of(function, options, operands, device.target)
    except NothingToLaunchError:
        plan = None
    if plan is None:
        return function(*options, *operands)
    executor = executor_for(plan, device, operands)
    if all(passes_first_use(op, case, device, first.device) for op, case in plan.cases):
        _plans[key] = executor, *_plans.pop(key, ())[: MOST_PLANS // 16]
        while sum(map(len, list(_plans.values()))) > MOST_PLANS:
            _plans.pop(next(iter(list(_plans)), None), None)  # the key that grew longest ago
    return executor(*operands)
