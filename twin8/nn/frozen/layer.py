"""`FrozenLinear`."""

from collections.abc import Callable
from typing import Any

import torch

from twin8.backends.devices import stores_fnuz
from twin8.common.formats import resolve_format
from twin8.common.tensor import Block, Fp8Tensor, block_of, scaling_of, unchecked
from twin8.common.torch_compat import (
    BUFFERS_KEY,
    buffers_of,
    non_persistent_buffers_of,
    replace_tables,
)
from twin8.nn import extensions
from twin8.nn.frozen import gemm, joining, stored
from twin8.nn.frozen.stored import Quantized, Scheme
from twin8.nn.frozen.view import WeightView, refuse_write
from twin8.nn.operands import autocast_dtype
from twin8.ops import checks
from twin8.ops.int_gemm.packing import Layout
from twin8.ops.int_gemm.weight import of_parts

Tensor = torch.Tensor

_STATE_VERSION = 1
_BUFFERS = ("_codes", "_scale", "_input_scale")
_DEVICE_BOUND = ("_layout", "_fp8_dtype", "_block")


class FrozenLinear(torch.nn.Linear):
    """A linear layer that holds its weight only in FP8, int8 or int4.

    `twin8.freeze` and `twin8.load` make them. Its state_dict is the same on every device.
    """

    __module__ = "twin8.nn"  # saved models name the class, so this must never change

    _layout: Layout | None  # of an integer weight; None for FP8
    _fp8_dtype: torch.dtype
    _block: Block
    _inputs: str | None
    _bound: float | None
    _dtype: torch.dtype  # the weight's dtype before it was frozen

    def __init__(self, *_: object, **__: object) -> None:
        raise TypeError("make frozen layers by twin8.freeze() or twin8.load()")

    @property
    def quantized_weight(self) -> Quantized:
        """An Fp8Tensor or an IntWeight, `[out_features, in_features]`."""
        buffers = buffers_of(self)
        if self._layout is not None:
            return of_parts(buffers["_codes"], buffers["_scale"], self._layout)
        codes = buffers["_codes"].view(self._fp8_dtype)
        return unchecked(codes, buffers["_scale"], scaling_of(self._block))

    @property
    def weight(self) -> Tensor:  # type: ignore[override]
        """The real values in the model's dtype, read-only. Each op on it dequantizes again."""
        if torch.compiler.is_compiling():
            return self.quantized_weight.dequantize(self._dtype)
        return WeightView(self.quantized_weight, self._dtype)

    def forward(self, input: Tensor) -> Tensor:
        """The usual cases check their operands as part of a plan, and so only once."""
        buffers = buffers_of(self)
        is_rare = self._bound is not None or (self._layout is None) == (self._inputs is None)
        if is_rare or not isinstance(input, Tensor):
            features = self.out_features, self.in_features
            gemm.check(features, input, self.bias, buffers["_codes"])
        if self._bound is not None:
            input = input.clamp(-self._bound, self._bound)
        if self._layout is None and self._inputs is not None:
            return self._in_fp8(input, None, None)
        if (dtype := autocast_dtype(input)) is not None:
            checks.check_input("the input", input)
            input = input.to(dtype)
        if self._layout is None:
            weight = self.quantized_weight.dequantize(input.dtype)
            return gemm.dequantized_gemm(input, weight, self.bias)
        if self._inputs is not None:
            input = gemm.rounded_to_int8(input, buffers["_input_scale"])
        weights = buffers["_codes"], buffers["_scale"]
        return gemm.int_gemm(self._layout, input, self.bias, *weights)  # type: ignore[no-any-return]

    def extra_repr(self) -> str:
        settings = (f"{key}={value!r}" for key, value in self._scheme()._asdict().items() if value)
        return ", ".join([super().extra_repr(), *settings])

    def _can_gate(self) -> bool:
        return self._layout is None and self._inputs is not None and self._bound is None

    def _can_fuse(self) -> bool:
        """Whether its `forward` does no more than `_method` says."""
        return self._bound is None and (self._layout is None) != (self._inputs is None)

    def _method(self) -> gemm.Method:
        if self._layout is not None:
            return gemm.Method(self._layout)
        return gemm.Method(None, self._inputs or "", self._block, self._fp8_dtype)

    def _gated(self, gate: Tensor, up: Tensor, act: str | None) -> Tensor:
        """`self(act(gate) * up)`, with the gating fused into the cast to FP8."""
        checks.check_beside("up_proj's output", up, gate.shape, gate)
        return self._in_fp8(gate, up.to(gate.dtype), act)

    def _in_fp8(self, x: Tensor, up: Tensor | None, act: str | None) -> Tensor:
        held = buffers_of(self)
        options = self._method(), autocast_dtype(x), act
        parts = self.bias, held["_codes"], held["_scale"], held["_input_scale"]
        return gemm.fp8_gemm(options, x, up, *parts)

    def _scheme(self) -> Scheme:
        return stored.scheme_of(self.quantized_weight, self._inputs, self._bound)

    @torch.inference_mode(False)  # or no backward pass could save them
    def _hold(self, weight: Quantized, input_scale: Tensor | None) -> None:
        """Keeps the weight in the FP8 encoding or the integer layout of its device."""
        if isinstance(weight, Fp8Tensor):
            weight = weight.recode(resolve_format("e4m3", stores_fnuz(weight.device)).dtype)
            self._layout, self._fp8_dtype = None, weight.dtype
            self._block = block_of(weight.scaling)
            parts = weight.data.view(torch.uint8), weight.scale  # gloo takes no FP8
        else:
            weight = weight.to(weight.device)
            self._layout, parts = weight._layout, (weight._blocks, weight._channel_scale)  # type: ignore[assignment]
        self.out_features, self.in_features = weight.shape
        buffers = buffers_of(self) | dict(zip(_BUFFERS, (*parts, input_scale), strict=True))
        # Accelerate takes each name in this set for a tensor.
        held = {name for name in _BUFFERS if buffers[name] is not None}
        unsaved = non_persistent_buffers_of(self) - {*_BUFFERS} | held
        replace_tables(self, buffers=buffers, non_persistent_buffers=unsaved)
        for hook in extensions.frozen_layer_hooks:
            hook()

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "weight":
            refuse_write()
        super().__setattr__(name, value)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> "FrozenLinear":
        """Codes and scales move, but keep their dtypes."""

        def moved(tensor: Tensor) -> Tensor:
            probe = fn(tensor.new_empty(0))
            if probe.is_cpu and probe.is_shared() and not tensor.is_shared():
                tensor = tensor.clone()  # a joined storage must not move under a state_dict
            return fn(tensor) if probe.dtype == tensor.dtype else tensor.to(probe.device)

        own = [each for name in _BUFFERS if (each := buffers_of(self)[name]) is not None]
        super()._apply(lambda t: moved(t) if any(t is each for each in own) else fn(t), recurse)  # type: ignore[no-untyped-call]
        self._dtype = fn(own[0].new_empty(0, dtype=self._dtype)).dtype
        self._hold(self.quantized_weight, buffers_of(self)["_input_scale"])
        return self

    def _stored(self) -> dict[str, Tensor]:
        tensors = stored.tensors_of(self.quantized_weight, buffers_of(self)["_input_scale"])
        return {name: joining.on_own_storage(each) for name, each in tensors.items()}

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        destination.update({prefix + name: tensor for name, tensor in self._stored().items()})
        super()._save_to_state_dict(destination, prefix, keep_vars)

    def _load_from_state_dict(
        self,
        state: dict[str, Any],
        prefix: str,
        metadata: dict[str, Any],
        strict: bool,
        *lists: Any,
    ) -> None:
        (missing, _, errors), scheme = lists, self._scheme()
        names = stored.names_of(scheme)
        given = {name: state[prefix + name] for name in names if prefix + name in state}
        rest = {key: value for key, value in state.items() if key.removeprefix(prefix) not in given}
        super()._load_from_state_dict(rest, prefix, metadata, strict, *lists)
        if not given:
            missing += [prefix + name for name in names]
            return
        own, assigns = buffers_of(self)["_codes"], metadata.get("assign_to_params_buffers")
        device = (next(iter(given.values())) if assigns else own).device
        reader = stored.LayerReader(prefix, {name: t.clone for name, t in given.items()}, device)
        try:
            with torch.inference_mode(False):
                weight = reader.weight(scheme, (self.out_features, self.in_features))
                self._take(weight, reader.input_scale(scheme), in_place=not assigns)
        except ValueError as error:
            errors.append(str(error))

    def _take(self, weight: Quantized, input_scale: Tensor | None, in_place: bool) -> None:
        """`in_place` reuses the old memory, which a captured CUDA graph goes on reading."""
        before = buffers_of(self)
        self._hold(weight, input_scale)
        for name in _BUFFERS if in_place else ():
            old, new = before[name], buffers_of(self)[name]
            if old is not None and new is not None and old.shape == new.shape:
                buffers_of(self)[name] = old.copy_(new)

    def __getstate__(self) -> dict[str, Any]:
        """Without the private layout, so that it loads on either vendor and in later releases."""
        state = {k: v for k, v in super().__getstate__().items() if k not in _DEVICE_BOUND}  # type: ignore[no-untyped-call]
        state[BUFFERS_KEY] = {k: v for k, v in buffers_of(self).items() if k not in _BUFFERS}
        weight = self.quantized_weight
        if isinstance(weight, Fp8Tensor):  # or pickle would write a joined storage for each layer
            data, scale = map(joining.on_own_storage, (weight.data, weight.scale))
            weight = unchecked(data, scale, weight.scaling)
        return state | {"_frozen": (_STATE_VERSION, weight, self._input_scale)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        version, *parts = state["_frozen"]
        if version != _STATE_VERSION:
            raise ValueError(
                f"this frozen layer was saved in version {version}, and this twin8 reads version "
                f"{_STATE_VERSION}; update twin8"
            )
        super().__setstate__({k: v for k, v in state.items() if k != "_frozen"})  # type: ignore[no-untyped-call]
        self._hold(*parts)
