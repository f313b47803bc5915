"""Which files a save may replace: those of an earlier checkpoint, and no others."""

import contextlib
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from twin8.common.errors import some_of
from twin8.hf.checkpoint import companions, methods, skeleton
from twin8.hf.checkpoint.formats import settings
from twin8.hf.checkpoint.source import (
    ADAPTER_CONFIG,
    CONFIG,
    GENERATION_CONFIG,
    INDEX,
    MODELOPT_CONFIG,
    WEIGHTS_KEY,
    Source,
    names_of_weights,
)

_USUAL_WEIGHTS = re.compile(r"model(-\d+-of-\d+)?\.safetensors(\.index\.json)?")
_OTHER_WEIGHTS = re.compile(
    r"(pytorch|tf|flax)_model.*\.(bin|h5|msgpack)|model\.\w+(-\d+-of-\d+)?\.safetensors"
    r"|gptq_model-.*\.(bin|pt)"
)
_ANY_WEIGHTS = re.compile(r"[^/\\\0]*\.safetensors(\.index\.json)?")


class Earlier(NamedTuple):
    """The checkpoint that a folder holds, by the names of its files."""

    config: dict[str, Any]
    weights: list[str]  # each index comes after the shards that it names
    others: list[str]  # those whose content the new checkpoint does not have


def resolved(directory: str | os.PathLike[str]) -> Path:
    """Before any check: `model/new/..` does not exist, but is `model` once `new` is made."""
    return Path(os.path.realpath(os.path.expanduser(directory)))


def earlier_in(folder: Path, new: Mapping[str, bytes], with_companions: bool) -> Earlier:
    """It raises if a save would harm or be mixed with a file that belongs to no checkpoint.

    Args:
        new: the small files that the save will write.
        with_companions: whether the tokenizer counts as a part of the checkpoint.
    """
    if not folder.exists():
        return Earlier({}, [], [])
    if not folder.is_dir():
        raise ValueError(f"{folder} is a file, and a checkpoint is a folder")
    if (folder / ADAPTER_CONFIG).exists():
        raise ValueError(
            f"{folder} holds a PEFT adapter ({ADAPTER_CONFIG}), which transformers would apply to "
            "the new checkpoint; choose another folder"
        )
    weights = sorted(name for name in os.listdir(folder) if _USUAL_WEIGHTS.fullmatch(name))
    small = [GENERATION_CONFIG, MODELOPT_CONFIG, *(companions.names_in(folder) * with_companions)]
    others = [name for name in small if _differs(folder / name, new.get(name))]
    config = _models_config(folder, has_weights=bool(weights))
    for name in (*weights, *others):
        if config is None or ((folder / name).is_dir() and not (folder / name).is_symlink()):
            named = [name] if config else [*weights, *others]
            raise ValueError(
                f"{folder} has {some_of(named)}, which a save would replace, but which no "
                "checkpoint there owns; move that, or choose another folder"
            )
    makers_files, first_choice = _of_maker(folder, config) if config else ([], "")
    others += [name for name in makers_files if name not in others]
    weights = [*_named_weights(folder, (config or {}).get(WEIGHTS_KEY) or first_choice), *weights]
    orphans = sorted({*filter(_OTHER_WEIGHTS.fullmatch, os.listdir(folder))} - {*weights})
    if orphans and config and not methods.is_ours(config):
        raise ValueError(
            f"{folder} has weights in another format, {some_of(orphans)}, which would be lost "
            "without the config that a save replaces; choose another folder"
        )
    return Earlier(config or {}, list(dict.fromkeys(weights)), others)


def _differs(path: Path, content: bytes | None) -> bool:
    is_alike = content is not None and path.is_file() and path.stat().st_size == len(content)
    return os.path.lexists(path) and not (is_alike and path.read_bytes() == content)


def _models_config(folder: Path, has_weights: bool) -> dict[str, Any] | None:
    if not os.path.lexists(folder / CONFIG):
        return None
    with contextlib.suppress(ValueError):
        config = Source(folder).config()
        # A training script's settings may have a model_type too.
        is_known = str(config.get("model_type")) in skeleton.library().CONFIG_MAPPING
        if (is_known and has_weights) or {"model_type", "transformers_version"} <= config.keys():
            return config
    raise ValueError(
        f"{folder / CONFIG} is not the config of a model, and a save would replace it; move it, "
        "or choose another folder"
    )


def _of_maker(folder: Path, config: dict[str, Any]) -> tuple[list[str], str]:
    """The files that hold the checkpoint's settings, and the one that `load` finds weights by."""
    source = Source(folder)
    try:
        files = [name for name, _ in settings.own_files(config, source)]
        names = names_of_weights(settings.gathered(config, source))
    except ValueError:  # a damaged file names nothing
        return [], ""
    return files, next(filter(source.file, names), "")


def _named_weights(folder: Path, named: Any) -> list[str]:
    """Shards may have any name. One in a subfolder stays, since that may be a link."""

    def is_here(name: object) -> bool:
        return isinstance(name, str) and bool(_ANY_WEIGHTS.fullmatch(name))

    names = list[str]()
    for name in filter(is_here, (named, INDEX)):
        with contextlib.suppress(ValueError, AttributeError):  # a damaged index names nothing
            index = Source(folder).json(name) if name.endswith(".json") else None
            names += filter(is_here, (index or {}).get("weight_map", {}).values())
        names.append(name)
    return [name for name in names if (folder / name).is_file()]
