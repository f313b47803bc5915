"""Makes twin8's quantizer known to transformers. Importing this imports transformers."""

import copy
import functools
from collections.abc import Mapping
from typing import Any

from transformers.configuration_utils import PreTrainedConfig
from transformers.quantizers import auto

from twin8.hf.quantization_config import METHOD, Twin8Config
from twin8.hf.quantizer import Twin8Quantizer, already_quantized


def _is_ours(config: Any) -> bool:
    return _method_of(config) == METHOD


def _method_of(config: Any) -> object:
    """Of a quantization config, which may be a dict, or None."""
    fields = config if isinstance(config, Mapping) else getattr(config, "__dict__", {})
    method = fields.get("quant_method")
    return getattr(method, "value", method)


def _register() -> None:
    auto.register_quantization_config(METHOD)(Twin8Config)
    auto.register_quantizer(METHOD)(Twin8Quantizer)
    merge = auto.AutoHfQuantizer.merge_quantization_configs
    write = PreTrainedConfig.to_json_file

    @functools.wraps(merge)
    def merge_quantization_configs(stored: Any, given: Any) -> Any:
        if not _is_ours(given):
            return merge(stored, given)
        if not _is_ours(stored):
            raise already_quantized(f"by {_method_of(stored)}")
        return given

    @functools.wraps(write)
    def to_json_file(config: Any, *args: Any, **kwargs: Any) -> Any:
        """In a folder, a quant_method says how the tensors are stored, and ours never does."""
        if _is_ours(getattr(config, "quantization_config", None)):
            config = copy.copy(config)
            del config.quantization_config
        return write(config, *args, **kwargs)

    auto.AutoHfQuantizer.merge_quantization_configs = staticmethod(merge_quantization_configs)
    PreTrainedConfig.to_json_file = to_json_file


_register()
