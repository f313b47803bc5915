"""Gives a model's stacked experts twin8's forward pass, by a change of class."""

import inspect
import warnings
from typing import Any, cast

import torch

from twin8.common.torch_compat import (
    buffers_of,
    children_of,
    local_part,
    never_compiled,
    parameters_of,
)
from twin8.distributed.dtensor import is_distributed, to_local
from twin8.distributed.experts import SHARE, check_by_expert, has_planned_forward
from twin8.nn.casts import CASTS
from twin8.nn.frozen.gemm import FP8_INPUTS
from twin8.nn.frozen.stack import FrozenStack
from twin8.nn.functions import as_result
from twin8.nn.fusing import Fused, fused_class
from twin8.nn.fusion import patterns
from twin8.nn.fusion.formula import ONE_TENSOR
from twin8.nn.fusion.guards import attribute_of
from twin8.nn.moe.dispatch import ExpertRanks, Wire, dispatched
from twin8.nn.moe.finding import projections_of
from twin8.nn.moe.passes import Settings
from twin8.nn.moe.routed import project, routes_of
from twin8.nn.operands import autocast_dtype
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
        if (share := self._share()) is not None:
            group = share.device_mesh.get_group()
            ranks = ExpertRanks(group, local_part(share).device, len(share), averages=True)
            return self._dispatched(ranks, hidden_states, top_k_index, top_k_weights)
        _check_tokens(hidden_states, top_k_index)
        return self._of_own(hidden_states, top_k_index, top_k_weights)

    def _share(self) -> Any:
        """A DTensor that is cut as the experts are, if it falls to them to dispatch the tokens.

        transformers' plans hide each DTensor during the call, and move the tokens themselves.
        """
        own, share = parameters_of(self), None
        for name, parameter in own.items():
            if is_distributed(parameter):
                check_by_expert(name, share := parameter)
        if share is not None and (whole := [n for n, p in own.items() if _is_whole(p)]):
            raise ValueError(f"these experts are split among ranks, but their {whole[0]} is whole")
        if SHARE not in own and self._is_frozen() and has_planned_forward(self):
            raise ValueError(
                "transformers' plan cannot split experts that are already frozen; freeze them "
                "after it, or split them with twin8.distributed.ExpertParallel"
            )
        return share

    @never_compiled
    def _dispatched(
        self, ranks: ExpertRanks, x: Tensor, choices: Tensor, weights: Tensor
    ) -> Tensor:
        """Each rank gives its own tokens, and numbers the experts of all ranks."""
        up = attribute_of(self, projections_of(self)[0])
        width = up.in_features if self._is_frozen() else up.shape[2 - self.is_transposed]
        inputs = up._inputs if self._is_frozen() else "row"
        # One scale for a tensor would differ by sender, so those recipes send one for each row.
        block = FP8_INPUTS["block" if inputs == "block" or self._recipe == "blockwise" else "row"]
        dtype = (autocast_dtype(x) or x.dtype) if isinstance(x, Tensor) else torch.float32
        wire = Wire(width, dtype, block, rounds_tokens=inputs is not None)

        def check() -> None:
            _check_tokens(x, choices)
            checks.check_beside("top_k_weights", weights, choices.shape, x)
            checks.check_device("the experts", torch.empty(0, device=ranks.device), x.device)
            if x.shape[1] != width:
                raise ValueError(f"hidden_states must be [tokens, {width}], got {list(x.shape)}")

        return dispatched(self._of_own, ranks, wire, check, x, choices, weights)

    def _of_own(self, x: Tensor, top_k_index: Tensor, top_k_weights: Any = None) -> Tensor:
        """Runs the experts that this rank holds."""
        names = projections_of(self)
        up, down = weights = [to_local(attribute_of(self, name)) for name in names]
        s = _frozen(x, up, down) if type(up) is FrozenStack else self._converted(x, up, down)
        biases = [
            to_local(getattr(self, f"{name}_bias")) if self.has_bias else None for name in names
        ]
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
            groups, first, second = weight.shape
            shapes.append((groups, *((second, first) if self.is_transposed else (first, second))))
        casts = CASTS[self._recipe][autocast_dtype(x) or weights[0].dtype]
        return Settings(casts, True, x.dtype, None, tuple(shapes), self.is_transposed)

    def _is_frozen(self) -> bool:
        return type(children_of(self).get("down_proj")) is FrozenStack

    def _split_frozen(self, share: Tensor) -> None:
        """`share` is an empty DTensor that is cut as the stacks are, or are to be.

        It becomes a parameter, since transformers sums the ranks' outputs only if it finds one.
        """
        for name in projections_of(self):
            attribute_of(self, name).split(share)
        self.register_parameter(SHARE, torch.nn.Parameter(share, requires_grad=False))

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
            if SHARE in parameters_of(self):
                raise ValueError(
                    f"the state_dict has {prefix}{names[0]} unquantized; load it before the "
                    "experts are both frozen and split among ranks"
                )
            warnings.warn(
                f"the state_dict has {prefix}{names[0]} unquantized, so these experts are no "
                "longer frozen; call twin8.freeze again to quantize them",
                stacklevel=1,
            )
            self._thaw()
            for weight in (getattr(self, name) for name in names):
                weight.data = weight.contiguous()
        if SHARE in parameters_of(self):
            state[prefix + SHARE] = parameters_of(self)[SHARE]
        load(state, prefix, *rest)

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        destination.pop(prefix + SHARE, None)

    def _start(self) -> None:
        super()._start()
        self._formula(ONE_TENSOR)  # now, since it cannot be traced under torch.compile

    def __reduce_ex__(self, protocol: Any) -> Any:
        return new_experts, *super().__reduce_ex__(protocol)[1:]


def new_experts(own: type) -> torch.nn.Module:
    """Saved models name this function, so it must stay here."""
    return object.__new__(fused_class(Experts, own))


def _is_whole(parameter: Tensor | None) -> bool:
    return parameter is not None and not is_distributed(parameter)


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
