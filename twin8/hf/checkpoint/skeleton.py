"""Has transformers build a model without weights."""

import importlib
import re
from collections.abc import Collection, Mapping
from typing import Any

import torch

from twin8.common.errors import SetupError, first_line
from twin8.common.torch_compat import buffers_of, non_persistent_buffers_of
from twin8.hf.checkpoint import methods
from twin8.hf.checkpoint.source import CONFIG, GENERATION_CONFIG, WEIGHTS_KEY

Json = dict[str, Any]

# These may name code on the hub, which transformers would fetch and run.
_CODE_KEYS = ("attn_implementation", "experts_implementation", "auto_map")
_STORAGE_KEYS = (methods.KEY, "compression_config", WEIGHTS_KEY)


def library() -> Any:
    remedy = 'Run: pip install "transformers>=5"'
    try:
        transformers = importlib.import_module("transformers")
    except ImportError as error:
        raise SetupError(f"checkpoints need transformers. {remedy}") from error
    if int(transformers.__version__.partition(".")[0]) < 5:
        raise SetupError(f"transformers {transformers.__version__} is too old. {remedy}")
    return transformers


def architecture(told: Json) -> tuple[Any, Any]:
    """The class and the config of a model. Only transformers' own code is used."""
    transformers, kind = library(), told.get("model_type")
    if not isinstance(kind, str) or kind not in transformers.CONFIG_MAPPING:
        raise ValueError(
            f"{CONFIG} has the model_type {kind!r:.80}, which transformers "
            f"{transformers.__version__} does not know; twin8 never runs a checkpoint's own code"
        )
    try:
        config = transformers.CONFIG_MAPPING[kind].from_dict(without_storage(told, _CODE_KEYS))
    except Exception as error:  # each model checks its config in its own way
        raise ValueError(f"{CONFIG} is not valid: {' '.join(str(error).split())}") from error
    if not config.architectures:
        model = transformers.MODEL_FOR_CAUSAL_LM_MAPPING.get(type(config), None)
    else:
        model = getattr(transformers, str(config.architectures[0]), None)
    if not (isinstance(model, type) and issubclass(model, transformers.PreTrainedModel)):
        raise ValueError(
            f"{CONFIG} has the architectures {config.architectures!r:.80}, which are not models of "
            "transformers; twin8 never runs a checkpoint's own code"
        )
    return model, config


def without_storage(told: Any, more: Collection[str] = ()) -> Any:
    """A config's fields, less the private ones and those that say how its tensors are stored."""
    if isinstance(told, list):
        return [without_storage(each, more) for each in told]
    if not isinstance(told, dict):
        return told
    if more and told.keys() == {"__float__"}:  # how transformers writes Inf and NaN
        return float(told["__float__"])
    dropped = (*_STORAGE_KEYS, *more)
    return {
        key: value if key == "label2id" else without_storage(value, more)
        for key, value in told.items()
        if key not in dropped and not re.match("_[a-z]", key)
    }


def on_meta(model_class: Any, config: Any, dtype: torch.dtype) -> Any:
    try:
        with torch.device("meta"):
            return model_class._from_config(config, dtype=dtype)
    except Exception as error:
        raise ValueError(
            f"{model_class.__name__} cannot be built from its config: {first_line(error)}"
        ) from error


def unsaved_buffers(model: Any) -> dict[str, torch.Tensor]:
    """Non-persistent buffers that are still on the meta device, such as rotary frequencies."""
    return {
        f"{prefix}.{name}".lstrip("."): buffer
        for prefix, module in model.named_modules()
        for name in non_persistent_buffers_of(module)
        if (buffer := buffers_of(module).get(name)) is not None and buffer.is_meta
    }


def may_be_missing(model: Any, key: str) -> bool:
    """Whether the model works this tensor out itself, as Marian does its position tables."""
    return any(re.search(pattern, key) for pattern in model._keys_to_ignore_on_load_missing or ())


def compute(model: Any, slots: Mapping[str, torch.Tensor]) -> None:
    """Has the model fill these tensors. It must come while the others are on the meta device."""
    for key, slot in slots.items():
        owner, _, name = key.rpartition(".")
        tensor = torch.zeros(slot.shape, dtype=slot.dtype, device="cpu")
        if isinstance(slot, torch.nn.Parameter):
            tensor = torch.nn.Parameter(tensor, slot.requires_grad)
        setattr(model.get_submodule(owner), name, tensor)
    with torch.random.fork_rng([]):
        model.initialize_weights()


def give_generation_config(model: Any, told: Json | None) -> None:
    if model.can_generate() and told is not None:
        try:
            model.generation_config = type(model.generation_config).from_dict(told)
        except (TypeError, ValueError) as error:
            raise ValueError(f"{GENERATION_CONFIG} is not valid: {error}") from error
