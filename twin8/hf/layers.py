"""The wrappers and hooks that Hugging Face puts on layers, as a trace should see them."""

import inspect
from collections.abc import Sequence
from types import FunctionType
from typing import Any

from twin8.nn.fusion.symbols import refuse


def _closure_of(value: object, package: str, name: str) -> dict[str, Any]:
    """Empty unless it is that function. Its code tells, since a wrapper copies other names."""
    if type(value) is not FunctionType or value.__code__.co_name != name:
        return {}
    is_theirs = value.__globals__.get("__name__", "").startswith(f"{package}.")
    return dict(inspect.getclosurevars(value).nonlocals) if is_theirs else {}


def unwrapped(function: object, args: Sequence[Any], is_of_root: bool) -> tuple[Any, Any] | None:
    """The call that a wrapper comes down to. The arguments are stand-ins, so reads are guarded."""
    # Only the outermost acts, and each subclass gets one, so a fused class has its own.
    if is_of_root and (own := _closure_of(function, "transformers", "forward_with_checkpointing")):
        return own["forward"], args
    # These two route a function such as RoPE to the kernel that `kernelize` has chosen for it.
    if "orig_forward" in (own := _closure_of(function, "kernels", "new_forward")):
        routes = args[0]._kernel_funcs
        if any("forward" in routes[name].__dict__ for name in routes):
            refuse("uses a kernel from the Hub")
        return own["orig_forward"], args
    if "func" in (own := _closure_of(function, "kernels", "forward")):
        return own["func"], args[1:]
    return None


def dispatches_experts(forward: object) -> bool:
    """As the `forward` that `use_experts_implementation` gives a class."""
    return "experts_interface" in _closure_of(forward, "transformers", "forward")


def records_outputs(hook: object) -> bool:
    """Such a hook does nothing unless a call asks for hidden states or attention weights."""
    return bool(_closure_of(hook, "transformers", "output_capturing_hook"))


def records_attention_weights(hook: object) -> bool:
    """The first call with `output_hidden_states=True` leaves one on each attention module."""
    own = _closure_of(hook, "transformers", "output_capturing_hook")
    return (own.get("key"), own.get("index")) == ("attentions", 1)
