"""`kv_cache="fp8"`: a DynamicCache whose layers hold e4m3, with a scale for each key and value."""

import copy
import inspect
import warnings
from typing import Any

import torch
from transformers import PreTrainedModel
from transformers.cache_utils import (
    Cache,
    CacheLayerMixin,
    DynamicCache,
    DynamicLayer,
    DynamicSlidingWindowLayer,
)

from twin8.backends.devices import stores_fnuz
from twin8.common.formats import INPUT_KERNEL_NAMES, resolve_format
from twin8.common.tensor import BY_ROW
from twin8.common.torch_compat import pre_hooks_of
from twin8.ops.cast.dequantize import dequantize
from twin8.ops.cast.op import quantize

Tensor = torch.Tensor

CACHE_KEYWORDS = "cache", "past_key_values"  # transformers has renamed it
PLAIN_LAYERS = DynamicLayer, DynamicSlidingWindowLayer
_STATE_VERSION = 1


def _of_both(name: str) -> Any:
    def method(self: "Fp8Layer", *args: Any, **kwargs: Any) -> None:
        for part in (self.codes, self.scales):
            getattr(part, name)(*args, **kwargs)

    return method


class Fp8Layer(CacheLayerMixin):  # type: ignore[misc]
    """Two of transformers' own layers, one of codes and one of scales, which it keeps in step.

    Saved caches name this class, so it must stay here.
    """

    is_croppable = True
    crop, reset, reorder_cache = map(_of_both, ("crop", "reset", "reorder_cache"))
    offload, prefetch = map(_of_both, ("offload", "prefetch"))
    batch_repeat_interleave = _of_both("batch_repeat_interleave")
    batch_select_indices = _of_both("batch_select_indices")

    def __init__(self, plain: Any = None) -> None:
        """It takes the kind and the contents of a plain layer."""
        plain = DynamicLayer() if plain is None else plain
        self.version, self.dtype, self.is_fnuz = _STATE_VERSION, torch.float32, False
        self.codes, self.scales = copy.copy(plain), copy.copy(plain)
        if plain.get_seq_length():
            self.lazy_initialization(plain.keys, plain.values)
            self.codes.keys, self.scales.keys = self._quantized(plain.keys)
            self.codes.values, self.scales.values = self._quantized(plain.values)
        else:
            self.codes.is_initialized = self.scales.is_initialized = False

    def __getattr__(self, name: str) -> Any:
        if name in ("codes", "scales") or name.startswith("__"):  # while it is being copied
            raise AttributeError(name)
        found = getattr(self.codes, name)
        return _of_both(name).__get__(self) if name == "activate_past_recording" else found

    def __setattr__(self, name: str, value: Any) -> None:
        for owner in (self.codes, self.scales) if name == "record_past" else (super(),):
            owner.__setattr__(name, value)

    def __setstate__(self, state: dict[str, Any]) -> None:
        if state["version"] != _STATE_VERSION:
            raise ValueError(
                f"this FP8 KV cache was saved in version {state['version']}, and this twin8 reads "
                f"version {_STATE_VERSION}; update twin8"
            )
        self.__dict__.update(state)

    @property
    def encoding(self) -> torch.dtype:
        return resolve_format("e4m3", self.is_fnuz).dtype

    @property
    def keys(self) -> Tensor | None:
        """The real values, as a copy."""
        return self._real(self.codes.keys, self.scales.keys) if self.get_seq_length() else None

    @property
    def values(self) -> Tensor | None:
        return self._real(self.codes.values, self.scales.values) if self.get_seq_length() else None

    def lazy_initialization(self, key_states: Tensor, value_states: Tensor) -> None:
        if key_states.dtype not in INPUT_KERNEL_NAMES:
            raise TypeError(f'kv_cache="fp8" takes fp32, fp16 or bf16, got {key_states.dtype}')
        self.dtype, self.is_fnuz = key_states.dtype, stores_fnuz(key_states.device)

    def update(self, key_states: Tensor, value_states: Tensor, *_: Any, **__: Any) -> Any:
        """It gives the new tokens as they came, so a prompt's attention loses nothing."""
        new = key_states, value_states
        if key_states.requires_grad or value_states.requires_grad:
            message = "no gradient flows back through an FP8 KV cache; use torch.no_grad()"
            warnings.warn(message, stacklevel=1)
        if not self.get_seq_length():
            self.lazy_initialization(*new)
        codes, scales = zip(*map(self._quantized, new), strict=True)
        codes, scales = self.codes.update(*codes), self.scales.update(*scales)
        if not (past := codes[0].shape[-2] - key_states.shape[-2]):
            return new
        return tuple(
            torch.cat((self._real(c[..., :past, :], s[..., :past, :]).to(x.dtype), x), -2)
            for c, s, x in zip(codes, scales, new, strict=True)
        )

    def get_mask_sizes(self, *args: Any, **kwargs: Any) -> Any:
        return self.codes.get_mask_sizes(*args, **kwargs)

    def get_seq_length(self) -> Any:
        return self.codes.get_seq_length()

    def get_max_length(self) -> Any:
        return self.codes.get_max_length()

    def get_max_cache_shape(self) -> Any:  # its name in earlier releases of transformers
        return self.codes.get_max_cache_shape()

    def _quantized(self, real: Tensor) -> tuple[Tensor, Tensor]:
        fmt = resolve_format("e4m3", self.is_fnuz)
        codes, scales = quantize(real.detach(), *fmt, BY_ROW, None, None)
        return codes.view(torch.uint8), scales  # most of PyTorch's ops take no FP8

    def _real(self, codes: Tensor, scales: Tensor) -> Tensor:
        return dequantize(codes, self.encoding, scales, BY_ROW, self.dtype)  # type: ignore[no-any-return]


def decoder_of(model: torch.nn.Module) -> Any:
    """The module that takes the cache, or a ValueError."""
    outer = next((each for each in model.modules() if isinstance(each, PreTrainedModel)), None)
    if outer is None or outer.config.is_encoder_decoder or not _keyword_of(outer):
        name = type(model if outer is None else outer).__name__
        raise ValueError(
            f'kv_cache="fp8" needs a decoder-only transformers model with a KV cache, got {name}; '
            "leave kv_cache out"
        )
    decoder = outer.get_decoder()
    return decoder if _keyword_of(decoder) else outer


def attach(decoder: torch.nn.Module) -> None:
    if use_fp8_cache not in pre_hooks_of(decoder).values():
        decoder.register_forward_pre_hook(use_fp8_cache, with_kwargs=True)


def _keyword_of(module: torch.nn.Module) -> str | None:
    parameters = inspect.signature(type(module).forward).parameters
    return next((name for name in CACHE_KEYWORDS if name in parameters), None)


def use_fp8_cache(decoder: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """A forward pre-hook. Saved models name it, so it must stay here."""
    if torch.is_grad_enabled():  # a cache may then carry gradients, as in prefix tuning
        return None
    given = (each for each in (*args, *kwargs.values()) if isinstance(each, Cache))
    if (cache := next(given, None)) is None:
        if any(kwargs.get(name) is not None for name in CACHE_KEYWORDS):
            return None  # a decode step's own
        wanted = kwargs.get("use_cache")
        wanted = getattr(decoder.config, "use_cache", False) if wanted is None else wanted
        if not wanted or decoder.training or len(args) > 1:
            return None
        kwargs[str(_keyword_of(decoder))] = cache = DynamicCache(config=decoder.config)
    if type(cache) is not DynamicCache:
        name = type(cache).__name__
        message = f'kv_cache="fp8" needs a DynamicCache, and leaves a {name} alone'
        warnings.warn(message, stacklevel=1)
        return None
    cache.layers[:] = [Fp8Layer(e) if type(e) in PLAIN_LAYERS else e for e in cache.layers]
    if cache.layer_class_to_replicate is DynamicLayer:
        cache.layer_class_to_replicate = Fp8Layer
    others = [each for each in cache.layers if type(each) is not Fp8Layer]
    has_none = len(others) == len(cache.layers)
    if left := [each for each in others if has_none or hasattr(each, "keys")]:
        message = f'kv_cache="fp8" leaves this model\'s {type(left[0]).__name__} alone'
        warnings.warn(message, stacklevel=1)
    return args, kwargs
