"""What frozen modules share: a quantized weight that can move, and its state_dict and pickle."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch

from twin8.backends.devices import stores_fnuz
from twin8.common.formats import resolve_format
from twin8.common.tensor import Block, Fp8Tensor, block_of, scaling_of, unchecked
from twin8.common.torch_compat import (
    BUFFERS_KEY,
    buffers_of,
    ignores_frozen_parameters,
    is_in_fully_shard,
    is_resolving_a_key,
    non_persistent_buffers_of,
    parameters_of,
    replace_tables,
)
from twin8.distributed.packed import ShardedBytes, gathered_bytes, sharded_error, sharded_like
from twin8.nn import extensions
from twin8.nn.frozen import gemm, joining, stored
from twin8.nn.frozen.packing import PACKED, Packing, pack
from twin8.nn.frozen.stored import Quantized, Scheme
from twin8.ops.int_gemm.packing import Layout
from twin8.ops.int_gemm.weight import of_parts

Tensor = torch.Tensor


_STATE_VERSION = 1
_BUFFERS = ("_codes", "_scale", "_input_scale")
_DEVICE_BOUND = ("_layout", "_fp8_dtype", "_block", "_order_hash")


class _Key:
    """An attribute that only `torch.distributed.checkpoint` sees, which needs one for each key."""

    def __get__(self, module: object, kind: type) -> None:
        if not is_resolving_a_key():
            raise AttributeError


class FrozenWeight(torch.nn.Module):
    """It has no `__init__`, so that an existing module can take on a class built on it."""

    in_features: int
    out_features: int
    _layout: Layout | None  # of an integer weight; None for FP8
    _order_hash: int  # of an integer weight's order of columns
    _fp8_dtype: torch.dtype
    _block: Block
    _inputs: str | None
    _bound: float | None
    _dtype: torch.dtype  # the weight's dtype before it was frozen
    _packing: Packing | None = None  # under FSDP2, how the buffers lie in a parameter

    weight = weight_packed = weight_shape = weight_g_idx = weight_zero_point = _Key()
    weight_scale = weight_scale_2 = input_scale = _Key()

    @property
    def quantized_weight(self) -> Quantized:
        """An Fp8Tensor or an IntWeight, `[..., out_features, in_features]`."""
        buffers = buffers_of(self)
        if self._layout is not None:
            return of_parts(buffers["_codes"], buffers["_scale"], self._layout)
        codes = buffers["_codes"].view(self._fp8_dtype)
        return unchecked(codes, buffers["_scale"], scaling_of(self._block))

    def extra_repr(self) -> str:
        settings = self._scheme()._asdict().items()
        return ", ".join(f"{key}={value!r}" for key, value in settings if value)

    def named_modules(self, *args: Any, **kwargs: Any) -> Iterator[Any]:
        """FSDP2 shards only parameters, so the weight becomes one as `fully_shard` lists them."""
        if self._current_packing() is None and is_in_fully_shard() and not self._is_split():
            self._pack()
        return super().named_modules(*args, **kwargs)  # type: ignore[no-any-return]

    def _current_packing(self) -> Packing | None:
        """It takes the parameter back, if a `fully_shard` has ended without sharding it."""
        if self._packing is not None:
            is_whole = isinstance(parameters_of(self)[PACKED], ShardedBytes)
            if is_whole and not is_in_fully_shard():
                del parameters_of(self)[PACKED], self._packing
        return self._packing

    def _numel(self) -> int:
        """Of the whole weight, as a DTensor counts."""
        return self.out_features * self.in_features

    def _is_split(self) -> bool:
        """By tensor or expert parallelism. FSDP2 could not tell that ranks hold different bytes."""
        return False

    @torch.inference_mode(False)
    def _pack(self) -> None:
        self._packing, packed = self._as_bytes()
        parameter = torch.nn.Parameter(ShardedBytes(packed, self._dtype), requires_grad=False)
        setattr(self, PACKED, parameter)

    def _as_bytes(self) -> tuple[Packing, Tensor]:
        held = {name: each for name in _BUFFERS if (each := buffers_of(self)[name]) is not None}
        return pack(held, self._layout or (self._fp8_dtype, self._block))

    def _unsharded(self, buffers: Mapping[str, Tensor]) -> "FrozenWeight":
        """A shallow copy that FSDP2 knows nothing of."""
        twin = object.__new__(type(self))
        vars(twin).update(vars(self), _packing=None)
        replace_tables(twin, buffers={**buffers_of(self), **buffers})
        return twin

    def __setattr__(self, name: str, value: Any) -> None:
        """FSDP2 sets the parameter whenever it has gathered or freed it."""
        packing = self._packing  # first, since the attribute may be its class
        super().__setattr__(name, value)
        if packing is not None and name == PACKED:
            value.requires_grad_(False)  # FSDP2 turns it on if it has to move the parameter
            buffers_of(self).update(packing.buffers(value))

    def _method(self) -> gemm.Method:
        if self._layout is not None:
            return gemm.Method(self._layout)
        return gemm.Method(None, self._inputs or "", self._block, self._fp8_dtype)

    def _scheme(self) -> Scheme:
        return stored.scheme_of(self.quantized_weight, self._inputs, self._bound)

    @torch.inference_mode(False)  # or no backward pass could save them
    def _hold(self, weight: Quantized, input_scale: Tensor | None) -> None:
        """Keeps the weight in the FP8 encoding or the integer layout of its device."""
        if self._current_packing() is not None:
            raise sharded_error()
        if isinstance(weight, Fp8Tensor):
            weight = weight.recode(resolve_format("e4m3", stores_fnuz(weight.device)).dtype)
            self._layout, self._fp8_dtype = None, weight.dtype
            self._block = block_of(weight.scaling)
            parts = weight.data.view(torch.uint8), weight.scale  # gloo takes no FP8
        else:
            weight = weight.to(weight.device)
            self._layout, parts = weight._layout, (weight._blocks, weight._beside)  # type: ignore[assignment]
            self._order_hash = joining.order_hash(weight)
        self.out_features, self.in_features = weight.shape[-2:]
        buffers = buffers_of(self) | dict(zip(_BUFFERS, (*parts, input_scale), strict=True))
        # Accelerate takes each name in this set for a tensor.
        held = {name for name in _BUFFERS if buffers[name] is not None}
        unsaved = non_persistent_buffers_of(self) - {*_BUFFERS} | held
        replace_tables(self, buffers=buffers, non_persistent_buffers=unsaved)
        for hook in extensions.frozen_layer_hooks:
            hook()

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        """Codes and scales move, but keep their dtypes."""
        if (packing := self._current_packing()) is not None:
            buffers_of(self).update(dict.fromkeys(_BUFFERS))  # they only stand for the parameter
            try:
                return super()._apply(fn, recurse)  # type: ignore[no-untyped-call]
            finally:
                packed = parameters_of(self)[PACKED]
                self._dtype = packed.dtype if packed.is_floating_point() else self._dtype
                buffers_of(self).update(packing.buffers(packed))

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
        tensors = stored.state_of(self.quantized_weight, buffers_of(self)["_input_scale"])
        return {name: joining.on_own_storage(each) for name, each in tensors.items()}

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        """It has the same portable tensors under FSDP2, which gathers them a module at a time."""
        if (packing := self._current_packing()) is None:
            destination.update({prefix + name: tensor for name, tensor in self._stored().items()})
        super()._save_to_state_dict(destination, prefix, keep_vars)
        if packing is not None and not ignores_frozen_parameters():
            whole = packing.buffers(gathered_bytes(destination.pop(prefix + PACKED)))
            for name, tensor in self._unsharded(whole)._stored().items():
                destination[prefix + name] = tensor if tensor.is_meta else tensor.cpu()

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
        assigns = metadata.get("assign_to_params_buffers")
        if is_packed := self._current_packing() is not None:
            rest[prefix + PACKED] = parameters_of(self)[PACKED]
        if not given:
            missing += [prefix + name for name in names]
        else:
            device = (next(iter(given.values())) if assigns else buffers_of(self)["_codes"]).device
            try:
                with torch.inference_mode(False):
                    read = self._read(prefix, given, device)
                    if is_packed:
                        rest[prefix + PACKED] = self._own_shard(prefix, *read)
                    else:
                        self._take(*read, in_place=not assigns)
            except ValueError as error:
                errors.append(str(error))
        super()._load_from_state_dict(rest, prefix, metadata, strict, *lists)

    def _own_shard(self, prefix: str, weight: Quantized, input_scale: Tensor | None) -> Tensor:
        """A new value for the parameter that FSDP2 has sharded."""
        (twin := self._unsharded({}))._hold(weight, input_scale)
        packing, whole = twin._as_bytes()
        if packing != self._packing:
            raise ValueError(f"{prefix}weight has another layout; load it before fully_shard")
        if self._layout is not None:
            self._order_hash = twin._order_hash
        return sharded_like(parameters_of(self)[PACKED], whole)

    def _read(
        self, prefix: str, given: Mapping[str, Tensor], device: torch.device
    ) -> tuple[Quantized, Tensor | None]:
        """The weight and any input scale, from tensors such as `_stored` gives."""
        reader = stored.LayerReader(prefix, {name: t.clone for name, t in given.items()}, device)
        scheme, shape = self._scheme(), (self.out_features, self.in_features)
        return reader.weight(scheme, shape), reader.input_scale(scheme)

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
        if self._current_packing() is not None:
            raise sharded_error()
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
