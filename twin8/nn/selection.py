"""Which of a model's linear layers and experts may be replaced, and why the others may not."""

import fnmatch
import functools
import warnings
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch

from twin8.common.formats import INPUT_KERNEL_NAMES
from twin8.common.tensor import describe
from twin8.common.torch_compat import children_of, local_part, parameters_of
from twin8.distributed.experts import exchanges_of
from twin8.distributed.fsdp import unwrapped
from twin8.distributed.styles import wrapped_forward
from twin8.nn.extensions import is_transposed_linear
from twin8.nn.frozen.layer import FrozenLinear
from twin8.nn.frozen.weight import FrozenWeight
from twin8.nn.joined import joined_sets
from twin8.nn.layer import Fp8Layer
from twin8.nn.moe.finding import follows_interface, projections_of, routers, stacked_experts
from twin8.ops.routing.route import MOST_EXPERTS
from twin8.runtime.cache import PLAIN_TYPES

Module = torch.nn.Module
Skip = str | Iterable[str] | Callable[[str, Module], bool] | None

_TASK_HEADS = ("score", "classifier", "qa_outputs")  # as Hugging Face names them


def fates(
    model: Module,
    skip: Skip,
    min_features: int,
    obstacle_to_freezing: Callable[[Module], str | None] | None = None,
) -> dict[str, str | None]:
    """For each linear layer and module of experts, by name: None, or the reason to leave it."""
    if type(min_features) is not int:
        raise TypeError(f"min_features must be an integer, got {describe(min_features)}")
    if min_features < 0:
        raise ValueError(f"min_features must not be negative, got {min_features}")
    modules = dict(model.named_modules())
    experts = set(stacked_experts(model))
    layers = {name: m for name, m in modules.items() if name in experts or _is_linear(m)}
    freezing = obstacle_to_freezing is not None
    by_role, by_user = _roles(modules), _user_rule(skip, model, 5 if freezing else 4)
    if freezing:
        adapted = adapted_modules(model).intersection(map(modules.get, experts))
        by_role |= dict.fromkeys(adapted, "an adapter reads its weights")
    reasons = {
        name: (_unfit_experts if name in experts else _unfit)(layer, freezing)
        or by_role.get(layer)
        or by_user(name, layer)
        or _too_small(layer, min_features)
        or (obstacle_to_freezing(layer) if obstacle_to_freezing else None)
        for name, layer in layers.items()
    }
    for members in joined_sets(model) if freezing else ():
        # Only the user splits a set: by `skip`, now or in an earlier call.
        left = [n for n in members if reasons[n] and not isinstance(layers[n], FrozenLinear)]
        if cause := next((name for name in left if not by_user(name, layers[name])), None):
            reason = f"serving engines join it with {cause.rpartition('.')[2]}: {reasons[cause]}"
            reasons |= {name: reason for name in members if reasons[name] is None}
    return reasons


def chosen(model: Module, fates: Mapping[str, str | None]) -> tuple[list[str], list[str]]:
    """The names of the linear layers that are to be replaced, and those of the experts."""
    names = [name for name, reason in fates.items() if reason is None]
    experts = [name for name in names if follows_interface(model.get_submodule(name))]
    return [name for name in names if name not in experts], experts


def check_any(fates: Mapping[str, str | None], verb: str) -> None:
    if None not in fates.values():
        commonest = Counter(fates.values()).most_common(5)
        reasons = ", ".join(f"{count} skipped ({why})" for why, count in commonest)
        raise ValueError(
            f"the model has no layer to {verb}: {reasons or 'it has no nn.Linear or Conv1D'}"
        )


def weight_is_flipped(layer: Module) -> bool:
    """Whether the weight is [in, out]."""
    return any(map(is_transposed_linear, type(layer).__mro__))


def shape_of(layer: Any) -> tuple[int, int]:
    """`(out_features, in_features)`."""
    first, second = layer.weight.shape
    return (second, first) if weight_is_flipped(layer) else (first, second)


def weight_names(module: Module) -> tuple[str, ...]:
    """Of a linear layer, or of experts that follow the interface."""
    return projections_of(module) if follows_interface(module) else ("weight",)


def is_flipped(module: Any) -> bool:
    """Whether those weights are `[..., in_features, out_features]`."""
    return bool(module.is_transposed) if follows_interface(module) else weight_is_flipped(module)


def weights_of(module: Any) -> list[torch.Tensor]:
    """Those weights, each as `[..., out_features, in_features]`."""
    weights = [unwrapped(getattr(module, name)).detach() for name in weight_names(module)]
    weights = [*map(local_part, weights)] if follows_interface(module) else weights
    return [each.mT if is_flipped(module) else each for each in weights]


def _is_linear(module: Module) -> bool:
    return isinstance(module, torch.nn.Linear | Fp8Layer) or weight_is_flipped(module)


def has_foreign_forward(module: Module) -> bool:
    """A wrapper does not count if `rebind_forward` can update what it calls."""
    wrapped = vars(module).get("_old_forward", vars(module).get("forward"))
    if cell := wrapped_forward(module):
        wrapped = cell.cell_contents
    for exchange in exchanges_of(module)[:1]:
        wrapped = exchange.experts_forward
    return wrapped is not None and getattr(wrapped, "__func__", None) is not type(module).forward


def _unfit(layer: Any, freezing: bool) -> str | None:
    kind = type(layer)
    if isinstance(layer, FrozenLinear):
        return "already frozen"
    if isinstance(layer, Fp8Layer):
        if not freezing:
            return "already in FP8"
        if not (isinstance(layer, torch.nn.Linear) or weight_is_flipped(layer)):
            return "it has a norm too" if layer.weight.ndim == 2 else "it is a GroupedLinear"
        kind = kind.__bases__[-1] if kind.__bases__[0] is Fp8Layer else kind  # what was converted
    if kind is torch.nn.modules.linear.NonDynamicallyQuantizableLinear:
        return "MultiheadAttention reads its weight and never calls it"
    if kind is not torch.nn.Linear and not is_transposed_linear(kind):
        return f"{kind.__name__} is a subclass, which may compute something else"
    return _unfit_weights(layer)


def _unfit_experts(module: Any, freezing: bool) -> str | None:
    if not follows_interface(module):
        if isinstance(module, Fp8Layer):
            return _unfit(module, freezing)
        return "stacked experts that do not follow transformers' experts interface"
    names = projections_of(module)
    if any(isinstance(getattr(module, name, None), FrozenWeight) for name in names):
        return "already frozen"
    if hasattr(module, "_recipe") and not freezing:
        return "already in FP8"
    if getattr(module, "has_post_expert_norm", False):
        return "a norm follows each of its experts"
    if not all(getattr(getattr(module, name, None), "ndim", 0) == 3 for name in names):
        return f"its {' and '.join(names)} are not stacks of matrices"
    if (count := len(module.down_proj)) > MOST_EXPERTS:
        return f"it has {count} experts, and twin8 takes at most {MOST_EXPERTS}"
    return _unfit_weights(module)


def _unfit_weights(module: Module) -> str | None:
    if has_foreign_forward(module):
        return "its forward has been replaced"
    for weight in (getattr(module, name) for name in weight_names(module)):
        if (tensor_type := type(local_part(unwrapped(weight)))) not in PLAIN_TYPES:
            return f"its weight is a {tensor_type.__name__}"
        if weight.dtype not in INPUT_KERNEL_NAMES:
            return f"its weight is {weight.dtype}"
    return None


def _too_small(layer: Any, min_features: int) -> str | None:
    side = min(min(getattr(layer, name).shape[-2:]) for name in weight_names(layer))
    return f"a side of {side} is below min_features={min_features}" if side < min_features else None


def _roles(modules: dict[str, Module]) -> dict[Module, str]:
    """The modules to leave because of their role, with the reason. A later reason wins."""
    roles = dict(_ties(modules))
    roles |= {modules[name]: "a router" for name in routers(modules[""])}
    for name, module in modules.items():
        for adapter in adapters_in(name, module):
            roles |= dict.fromkeys(adapter.modules(), "an adapter")
    for name, module in modules.items():
        for head in heads_in(name, module):
            roles |= dict.fromkeys(head.modules(), "the output head")
    return roles


def _ties(modules: dict[str, Module]) -> Iterator[tuple[Module, str]]:
    owners = defaultdict(list)
    for name, module in modules.items():
        for own_name, parameter in module.named_parameters(name, recurse=False):
            owners[id(parameter)].append((module, own_name))
    for module in modules.values():
        weight = parameters_of(module).get("weight")
        if others := [name for owner, name in owners[id(weight)] if owner is not module]:
            yield module, f"its weight is tied to {others[0]}"


def adapters_in(name: str, module: Module) -> list[Module]:
    """PEFT's layers list the children that are theirs. Other LoRA code only names them."""
    if name.rpartition(".")[2].startswith("lora_"):
        return [module]
    listed = getattr(type(module), "adapter_layer_names", ())
    return [child for own_name, child in module.named_children() if own_name in listed]


def adapted_modules(model: Module) -> set[Module]:
    """Those that one of PEFT's layers wraps or has copied."""
    wrappers = (each for each in model.modules() if hasattr(type(each), "adapter_layer_names"))
    return {inner for each in wrappers for inner in each.modules()}


def heads_in(name: str, module: Module) -> list[Module]:
    if name.rpartition(".")[2] == "lm_head":
        return [module]
    try:
        head = module.get_output_embeddings() if hasattr(module, "get_output_embeddings") else None  # type: ignore[operator]
    except (NotImplementedError, AttributeError):  # how some models say that they have none
        return []
    heads = [*head] if isinstance(head, Sequence) else [head]
    if hasattr(module, "get_output_embeddings"):
        heads += map(children_of(module).get, _TASK_HEADS)
    return [each for each in heads if isinstance(each, Module)]


def _by_function(skip: Callable[[str, Module], bool], name: str, module: Module) -> str | None:
    try:
        return "chosen by skip" if skip(name, module) else None
    except AttributeError as error:  # one that was written for linear layers alone
        if _is_linear(module):
            raise
        return f"skip could not judge it: {error}"


def _user_rule(skip: Skip, model: Module, stacklevel: int) -> Callable[[str, Module], str | None]:
    if callable(skip) and not isinstance(skip, Module | type):
        return functools.partial(_by_function, skip)
    patterns = [] if skip is None else [skip] if isinstance(skip, str) else skip
    patterns = list(patterns) if isinstance(patterns, Iterable) else [patterns]  # type: ignore[list-item]
    modules = list(model.named_modules(remove_duplicate=False))
    matched: dict[Module, str] = {}
    for pattern in patterns:
        if not isinstance(pattern, str):
            raise TypeError(
                'skip must be name patterns such as ["*.down_proj"], or a function of a name and a '
                f"module; got {describe(pattern)}"
            )
        named = [module for name, module in modules if fnmatch.fnmatchcase(name, pattern)]
        if not named:
            hint = f'; patterns match whole names, as "*.{pattern}" would' * ("*" not in pattern)
            warnings.warn(
                f"skip pattern {pattern!r} matches no module{hint}", stacklevel=stacklevel
            )
        matched |= {inner: pattern for module in named for inner in module.modules()}
    return lambda _, layer: f"matches skip={matched[layer]!r}" if layer in matched else None
