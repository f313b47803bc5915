"""Gives a model's stacked experts twin8's forward pass, by a change of class."""

import inspect
import warnings
from typing import Any, cast

import torch

from twin8.common.torch_compat import buffers_of, children_of
from twin8.nn.casts import CASTS
from twin8.nn.frozen.stack import FrozenStack
from twin8.nn.functions import as_result
from twin8.nn.fusing import Fused, fused_class
from twin8.nn.fusion import patterns
from twin8.nn.fusion.formula import ONE_TENSOR
from twin8.nn.fusion.guards import attribute_of
from twin8.nn.moe.finding import projections_of
from twin8.nn.moe.passes import Settings
from twin8.nn.moe.routed import project, routes_of
from twin8.nn.operands import autocast_dtype, check_whole
from twin8.ops import checks

Tensor = torch.Tensor


class Experts(Fused):
    """Of a module that follows transformers' experts interface, and so has its attributes.

    Its projections are its own parameters if it was converted, and `FrozenStack`s if it was frozen.
    """

    _find, _traced = patterns.gate_in, "_apply_gate"
    _recipe: str
    has_gate: bool
    has_bias: bool
    is_transposed: bool

    def forward(self, *args: Any, **kwargs: Any) -> Tensor:
        """Keywords may be the interface's or, where those differ, the model's own."""
        if kwargs.keys() - {"hidden_states", "top_k_index", "top_k_weights"}:
            bound = inspect.signature(self._own_class.forward).bind(self, *args, **kwargs)
            return self._routed(*bound.args[1:])
        return self._routed(*args, **kwargs)

    def _routed(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        x, names = hidden_states, projections_of(self)
        _check_tokens(x, top_k_index)
        up, down = weights = [attribute_of(self, name) for name in names]
        s = _frozen(x, up, down) if type(up) is FrozenStack else self._converted(x, up, down)
        biases = [getattr(self, f"{name}_bias") if self.has_bias else None for name in names]
        biases = [as_result(each, s.casts.dtype) for each in biases]
        # Reentrant checkpointing's first pass has no gradients, but must equal its second.
        may_learn = self.training or torch.is_grad_enabled()
        has_wgrad = may_learn and not s.methods and True in [w.requires_grad for w in weights]
        routes = routes_of(top_k_index, top_k_weights, s.shapes[0][0], has_wgrad)
        if self.has_gate and not self.has_bias and (usable := self._formula(ONE_TENSOR)):
            s = s._replace(act=cast(patterns.Gate, usable[0].found).act)
            return project(s, x, top_k_weights, routes, (up, None, down, None))

        first = s._replace(combines_to=None, shapes=s.shapes[:1], methods=s.methods[:1])
        rows = project(first, x, None, routes, (up, biases[0]))
        rows = cast(Any, self._apply_gate if self.has_gate else self.act_fn)(rows)
        second = s._replace(gathers=False, shapes=s.shapes[1:], methods=s.methods[1:])
        rows = rows.to(s.casts.dtype) if s.methods else rows  # an integer GEMM has no cast
        return project(second, rows, top_k_weights, routes, (down, biases[1]))

    def _converted(self, x: Tensor, *weights: Tensor) -> Settings:
        shapes = []
        for weight in weights:
            check_whole(weight)
            groups, first, second = weight.shape
            shapes.append((groups, *((second, first) if self.is_transposed else (first, second))))
        casts = CASTS[self._recipe][autocast_dtype(x) or weights[0].dtype]
        return Settings(casts, True, x.dtype, None, tuple(shapes), self.is_transposed)

    def _is_frozen(self) -> bool:
        return type(children_of(self).get("down_proj")) is FrozenStack

    def _thaw(self) -> list[FrozenStack]:
        """Makes it a plain module again, and gives its stacks. The caller must give its weights
        their values and their memory, since until then each is one NaN."""
        stacks = [children_of(self).pop(name) for name in projections_of(self)]
        for name, stack in zip(projections_of(self), stacks, strict=True):
            nan = buffers_of(stack)["_codes"].new_full((), torch.nan, dtype=stack._dtype)
            weight = nan.expand(stack.shape).mT if self.is_transposed else nan.expand(stack.shape)
            self.register_parameter(name, torch.nn.Parameter(weight))
        del self._recipe, self._twin8_formulas
        self.__class__ = self._own_class  # type: ignore[assignment]
        return stacks

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *rest: Any) -> None:
        """Earlier releases froze a model without its experts. Such a state_dict thaws them."""
        names, load = projections_of(self), super()._load_from_state_dict
        if self._is_frozen() and all(prefix + name in state for name in names):
            warnings.warn(
                f"the state_dict has {prefix}{names[0]} unquantized, so these experts are no "
                "longer frozen; call twin8.freeze again to quantize them",
                stacklevel=1,
            )
            self._thaw()
            for weight in (getattr(self, name) for name in names):
                weight.data = weight.contiguous()
        load(state, prefix, *rest)

    def _start(self) -> None:
        super()._start()
        self._formula(ONE_TENSOR)  # now, since it cannot be traced under torch.compile

    def __reduce_ex__(self, protocol: Any) -> Any:
        return new_experts, *super().__reduce_ex__(protocol)[1:]


def new_experts(own: type) -> torch.nn.Module:
    """Saved models name this function, so it must stay here."""
    return object.__new__(fused_class(Experts, own))


def _frozen(x: Tensor, up: FrozenStack, down: FrozenStack) -> Settings:
    dtype, methods = autocast_dtype(x) or x.dtype, (up._method(), down._method())
    if dtype == torch.float32 and x.is_cuda and (up._layout or down._layout):
        dtype = torch.bfloat16  # no integer kernel takes fp32
    shapes = up.shape, down.shape
    return Settings(CASTS["rowwise"][dtype], True, x.dtype, None, shapes, False, methods)


def _check_tokens(x: Tensor, choices: Tensor) -> None:
    checks.check_input("hidden_states", x)
    if x.ndim != 2 or not isinstance(choices, Tensor) or choices.shape[:1] != x.shape[:1]:
        raise ValueError(
            "experts take hidden_states [tokens, width] and top_k_index [tokens, choices], got "
            f"{list(x.shape)} and {list(getattr(choices, 'shape', ()))}"
        )
    checks.check_device("top_k_index", choices, x.device)
