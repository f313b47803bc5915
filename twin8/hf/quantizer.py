"""The transformers quantizer behind `Twin8Config`. Importing this imports transformers.

Each weight is quantized as it is read, and a placeholder without memory takes its slot. The modules
stay plain until the load ends, since transformers then overwrites every non-persistent buffer, and
a frozen layer's codes are one.
"""

import contextlib
import copy
import glob
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch
from safetensors import safe_open
from transformers.quantizers.base import HfQuantizer

from twin8.common.torch_compat import local_part
from twin8.distributed.dtensor import is_distributed
from twin8.hf.quantization_config import Twin8Config
from twin8.nn import extensions, selection
from twin8.nn.calibration.batches import read_batches
from twin8.nn.freeze import fates_of, freeze
from twin8.nn.frozen import making
from twin8.nn.frozen.stack import FrozenStack, stack_of
from twin8.nn.frozen.stored import Quantized
from twin8.nn.moe.finding import follows_interface

Tensor = torch.Tensor

_FLOATS = ("F16", "BF16", "F32", "F64")  # as safetensors names them
_CODES = re.compile(r"(weight|weight_packed|_blocks|_proj)$")


class Twin8Quantizer(HfQuantizer):  # type: ignore[misc]
    """Pickled models name this class, so it must stay here."""

    is_trainable = is_compileable = True

    def __init__(self, quantization_config: Twin8Config, **_: object) -> None:
        super().__init__(quantization_config, pre_quantized=False)  # no file is in this method
        self._load: _Load | None = None

    def is_serializable(self, *_: object, **__: object) -> bool:
        return True

    def validate_environment(self, *_: object, device_map: Any = None, **__: object) -> None:
        """transformers calls it again with the map that it makes of "auto"."""
        places = {*map(str, device_map.values())} if isinstance(device_map, Mapping) else set()
        if "disk" in places or ("cpu" in places and len(places) > 1):
            raise ValueError(
                "Twin8Config cannot offload, but the device_map has a part of the model on the "
                f"{'disk' if 'disk' in places else 'CPU'}. Give it more GPU memory or a smaller "
                'scheme, or load it all with device_map="cpu".'
            )

    def _process_model_before_weight_loading(
        self, model: Any, checkpoint_files: Iterable[str] | None = None, **_: object
    ) -> None:
        _check_not_quantized(checkpoint_files or ())
        self._load = _Load(model, self.quantization_config)

    def param_needs_quantization(self, model: Any, param_name: str, **_: object) -> bool:
        return self._load is not None and param_name in self._load.owners

    def param_element_size(self, model: Any, param_name: str, param: Tensor) -> float:
        if self._load is None or param_name not in self._load.owners:
            return param.element_size()
        return self._load.element_size(param_name)

    def get_quantize_ops(self) -> "_Load | None":
        return self._load

    def _process_model_after_weight_loading(self, model: Any, **_: object) -> Any:
        assert self._load is not None
        load, self._load = self._load, None
        load.finish()
        self.quantization_config = model.config.quantization_config = load.record()
        return model


class _Load:
    """The state of one call of `from_pretrained`. Its keys are those of the state_dict."""

    def __init__(self, model: Any, config: Twin8Config) -> None:
        self._model, self._config = model, config
        self._ties = dict(model.all_tied_weights_keys)
        self._shapes = {key: each.shape for key, each in model.named_parameters()}
        with _tied(model):
            self._fates = self._fates_now()
        if config.kv_cache:
            extensions.kv_caches[config.kv_cache](model)  # it checks the model
        given = config.calibration
        self._batches = None if given is None else read_batches(model, given)
        self.owners = {
            key: layer
            for name, layer in self._chosen().items()
            for key in _keys_of(name, layer)
            if config.calibration is None
        }
        self._quantized: dict[str, Quantized] = {}

    def element_size(self, key: str) -> float:
        """In bytes, with a group's fp32 scale and its zero point."""
        layer, config = self.owners[key], self._config
        if config.scheme == "fp8":
            return 1
        width, is_expert = making.width_of(layer), follows_interface(layer)
        bits, group, zero_point = making.grid_of(config.scheme, config.group_size, width, is_expert)
        return bits / 8 + (4 + zero_point) / (group or width)

    def convert(self, tensors: Mapping[str, Any], **_: object) -> dict[str, Any]:
        """transformers gives it what it has read and assembled, each perhaps in a list of one."""
        single = {key: t[0] if isinstance(t, list) else t for key, t in tensors.items()}
        return {
            key: self._take(key, t) if self._can_take(key, t) else t for key, t in single.items()
        }

    def _can_take(self, key: str, tensor: Tensor) -> bool:
        """transformers would hide an error raised here, so `finish` deals with what is left."""
        if key not in self.owners or tensor.shape != self._shapes[key]:
            return False
        slot = self._model.get_parameter(key)
        return local_part(slot) is slot and bool(torch.stack(tensor.aminmax()).isfinite().all())

    def _take(self, key: str, tensor: Tensor) -> Tensor:
        self._quantized[key] = self._rounded(self.owners[key], tensor)
        return tensor.new_zeros(()).expand(tensor.shape)

    @torch.inference_mode(False)
    def _rounded(self, layer: Any, weight: Tensor) -> Quantized:
        is_expert, config = follows_interface(layer), self._config
        is_flipped = layer.is_transposed if is_expert else selection.weight_is_flipped(layer)
        real = weight.detach().mT if is_flipped else weight.detach()
        options = {"width": making.width_of(layer), "is_expert": is_expert}
        each = (
            making.quantized(matrix, config.scheme, config.group_size, **options)  # type: ignore[arg-type]
            for matrix in (real if is_expert else [real])
        )
        return stack_of(each, len(real)) if is_expert else next(each)

    def finish(self) -> None:
        model, config = self._model, self._config
        self._check_shapes()
        if self._batches is not None:
            options: dict[str, Any] = vars(config) | {"calibration": self._batches}
            del options["quant_method"]
            freeze(model, **options)
            return
        # A weight may have been missing or not finite, and a file may undo a tie.
        if self.owners.keys() - self._quantized or model.all_tied_weights_keys != self._ties:
            now = self._fates_now()
            self._fates |= {name: None for name, reason in now.items() if reason is None}
        for name, layer in self._chosen().items():
            self._install(name, layer)
        making.finish(model)
        if config.kv_cache:
            extensions.kv_caches[config.kv_cache](model)()

    def record(self) -> Twin8Config:
        """The config that the model keeps. It holds no data and no function, and so pickles."""
        config = copy.copy(self._config)
        config.calibration = None
        if callable(config.skip):
            config.skip = [glob.escape(name) for name, reason in self._fates.items() if reason]
        return config

    @torch.inference_mode(False)
    def _install(self, name: str, layer: Any) -> None:
        slots = {key: self._model.get_parameter(key) for key in _keys_of(name, layer)}
        if any(map(is_distributed, slots.values())):  # by transformers' own parallelism
            return making.freeze_layer(layer, self._config.scheme, self._config.group_size)
        weights = [
            self._quantized.pop(key) if key in self._quantized else self._rounded(layer, slot)
            for key, slot in slots.items()
        ]
        inputs = "row" if self._config.scheme == "fp8" else None
        if follows_interface(layer):
            dtype = next(iter(slots.values())).dtype
            making.install_experts(layer, [FrozenStack(each, inputs, dtype) for each in weights])
        else:
            making.install(layer, weights[0], inputs)

    def _check_shapes(self) -> None:
        """With a quantizer, transformers may load a tensor of any shape."""
        for key, each in self._model.named_parameters():
            if each.shape != self._shapes.get(key, each.shape):
                raise ValueError(
                    f"{key} has the shape {list(each.shape)} in the checkpoint, but "
                    f"{list(self._shapes[key])} in the model. To ignore that, load without a "
                    "quantization_config, and call twin8.freeze."
                )

    def _fates_now(self) -> dict[str, str | None]:
        c = self._config
        return fates_of(self._model, c.scheme, c.skip, c.min_features, c.group_size)

    def _chosen(self) -> dict[str, Any]:
        names = (name for name, reason in self._fates.items() if reason is None)
        return {name: self._model.get_submodule(name) for name in names}


def _keys_of(name: str, layer: torch.nn.Module) -> list[str]:
    return [f"{name}.{each}" for each in selection.weight_names(layer)]


@contextlib.contextmanager
def _tied(model: Any) -> Iterator[None]:
    """transformers ties weights only after it has read them, and tied layers are not frozen."""

    def put(key: str, tensor: Tensor) -> None:
        owner, _, name = key.rpartition(".")
        setattr(model.get_submodule(owner), name, tensor)

    untied = {key: model.get_parameter_or_buffer(key) for key in model.all_tied_weights_keys}
    for target, source in model.all_tied_weights_keys.items():
        put(target, model.get_parameter_or_buffer(source))
    yield
    for key, tensor in untied.items():
        put(key, tensor)


def _check_not_quantized(files: Iterable[str]) -> None:
    """transformers would take the codes of a method that it does not know for real values."""
    for path in (each for each in files if str(each).endswith(".safetensors")):
        with safe_open(path, "pt") as file:
            for name in filter(_CODES.search, file.keys()):
                if (dtype := file.get_slice(name).get_dtype()) not in _FLOATS:
                    raise already_quantized(f"{name} is {dtype}")


def already_quantized(sign: str) -> ValueError:
    return ValueError(
        f"the checkpoint is already quantized ({sign}), and Twin8Config is for one in floats; "
        "read it with twin8.load(name)"
    )
