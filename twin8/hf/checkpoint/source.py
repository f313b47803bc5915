"""The files of a checkpoint, in a folder or on the hub. Nothing in them is executed."""

import contextlib
import importlib
import json
import os
import re
from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import Any

from twin8.common.errors import first_line
from twin8.common.tensor import describe
from twin8.common.tensor_files import Entry, entries_of
from twin8.hf.checkpoint import methods

CONFIG, GENERATION_CONFIG = "config.json", "generation_config.json"
WEIGHTS, INDEX = "model.safetensors", "model.safetensors.index.json"
WEIGHTS_KEY = "transformers_weights"  # in the config: a name that comes before those two
ADAPTER_CONFIG, MODELOPT_CONFIG = "adapter_config.json", "hf_quant_config.json"
HIDDEN = ".saving-"  # how the files of a save begin, until it ends

_LARGEST_JSON = 2**27
_HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")


class MissingError(ValueError, FileNotFoundError):
    """A checkpoint, or a file of one, is not there."""


class Source:
    def __init__(self, place: object) -> None:
        if not isinstance(place, (str, os.PathLike)) or not os.fspath(place):
            raise TypeError(f"expected a folder or a name on the hub, got {describe(place)}")
        self.name, self.revision = os.fsdecode(place), None
        self.folder = Path(os.path.expanduser(self.name))
        self._seen: dict[Path, object] = {}
        if self.folder.is_file():
            raise ValueError(f"{self.name} is a file; give the folder that has {CONFIG}")
        if not self.folder.is_dir():
            if not (isinstance(place, str) and _HUB_NAME.fullmatch(place)):
                raise MissingError(f"there is no folder {self.name}")
            config = self._download(CONFIG)
            if config is None:
                raise MissingError(f"{self.name} on the hub has no {CONFIG}")
            self.folder = config.parent
            self.revision = self.folder.name  # all its files must be of one commit

    def file(self, name: str) -> Path | None:
        if self.revision is not None:
            return self._download(name)
        path = self.folder / name
        self._seen.setdefault(path, _identity(path))
        return path if path.is_file() else None

    @contextlib.contextmanager
    def unchanged(self) -> Iterator[None]:
        """Raises at the end of the block if a file that was asked for has changed since.

        A save replaces the config before it touches the weights, so no mix of two can pass.
        """
        try:
            yield
        except Exception:  # it may come of the change
            self._check_unchanged()
            raise
        self._check_unchanged()

    def _check_unchanged(self) -> None:
        for path, identity in self._seen.items():
            if _identity(path) != identity:
                raise ValueError(
                    f"{path} changed while the checkpoint was being read; try again once the "
                    "program that writes it has finished"
                )

    def json(self, name: str) -> dict[str, Any] | None:
        if (path := self.file(name)) is None:
            return None
        if path.stat().st_size > _LARGEST_JSON:
            raise ValueError(f"{path} is past the limit of 128 MiB")
        try:
            content = json.loads(path.read_bytes())
        except (ValueError, RecursionError) as error:
            raise ValueError(f"{path} is not valid JSON: {error}") from None
        if not isinstance(content, dict):
            raise ValueError(f"{path} must hold a JSON object, but has a {describe(content)}")
        return content

    def config(self) -> dict[str, Any]:
        if (config := self.json(CONFIG)) is None:
            raise MissingError(f"{self.name} has no {CONFIG}, so it is no Hugging Face checkpoint")
        return config

    def generation_config(self, config: dict[str, Any]) -> dict[str, Any] | None:
        """Until a save ends, the one under the usual name may be the earlier checkpoint's."""
        return self.json(unfinished_prefix(config) + GENERATION_CONFIG)

    def entries(self, config: dict[str, Any]) -> dict[str, Entry]:
        """Every tensor by its name. It reads only the files' headers."""
        named = config.get(WEIGHTS_KEY)
        for name in names_of_weights(config):
            if not name.endswith(".json") and (path := self.file(name)):
                return entries_of(path)
            if name.endswith(".json") and (index := self.json(name)) is not None:
                return self._sharded(name, index.get("weight_map"))
        if unfinished_prefix(config):
            raise MissingError(
                f"{self.name} has no {named}. A save was interrupted, so the weights have hidden "
                "names; copy the hidden files too, or save again"
            )
        hint = "; twin8 never unpickles a .bin or .pt file" * any(self.folder.glob("*.[bp][it]*"))
        if len(others := [*self.folder.glob("*.safetensors")]) == 1 and not named:
            hint = f"; if {others[0].name} holds all the weights, rename it"
        raise MissingError(f"{self.name} has no {named or f'{WEIGHTS} or {INDEX}'}{hint}")

    def _sharded(self, index: str, places: object) -> dict[str, Entry]:
        if not isinstance(places, dict) or not places:
            raise ValueError(f"{index} of {self.name} has no weight_map")
        entries: dict[str, Entry] = {}
        for shard in sorted({_inside(each, index) for each in places.values()}):
            if (path := self.file(shard)) is None:
                raise MissingError(
                    f"the shard {shard}, which {index} names, is missing from {self.name}"
                )
            own = entries_of(path)
            if twice := sorted(own.keys() & entries.keys()):
                raise ValueError(f"{twice[0]} is in both {entries[twice[0]].path} and {path}")
            entries |= own
        if absent := sorted(places.keys() - entries.keys()):
            raise ValueError(
                f"{absent[0]} is missing from {places[absent[0]]}, where {index} puts it"
            )
        return entries

    def _download(self, name: str) -> Path | None:
        hub = importlib.import_module("huggingface_hub")
        try:
            return Path(hub.hf_hub_download(self.name, name, revision=self.revision))
        except Exception as error:  # its errors have no common class
            offline = isinstance(error, hub.errors.LocalEntryNotFoundError)
            if isinstance(error, hub.errors.EntryNotFoundError) and (self.revision or not offline):
                return None
            raise MissingError(
                f"{self.name} is no folder, and its {name} could not be fetched from the hub: "
                f"{first_line(error)}"
            ) from error


def unfinished_prefix(config: dict[str, Any]) -> str:
    """Of the hidden files that a config names while a save runs, or after one was killed."""
    named = re.fullmatch(rf"({re.escape(HIDDEN)}\w+-){INDEX}", str(config.get(WEIGHTS_KEY)))
    return named[1] if named else ""


def names_of_weights(config: dict[str, Any]) -> list[str]:
    """Of a file or an index. The first that exists is the checkpoint's."""
    named = config.get(WEIGHTS_KEY)
    return [_inside(named, CONFIG)] if named else [WEIGHTS, INDEX, *_autogptq_names(config)]


def _autogptq_names(config: dict[str, Any]) -> list[str]:
    if not isinstance(told := methods.told_in(config), dict) or told.get("quant_method") != "gptq":
        return []
    default = f"gptq_model-{told.get('bits')}bit-{told.get('group_size', -1)}g"
    stems = [
        _inside(each, methods.KEY) for each in (told.get("model_file_base_name"), default) if each
    ]
    return [f"{stem}.safetensors{suffix}" for stem in stems for suffix in ("", ".index.json")]


def _identity(path: Path) -> tuple[int, int, int] | None:
    try:
        status = path.stat()
    except OSError:
        return None
    return status.st_ino, status.st_size, status.st_mtime_ns


def _inside(name: object, named_by: str) -> str:
    """By its text alone, since the files of the hub's cache are links to another folder."""
    if not isinstance(name, str) or not name or "\0" in name:
        raise ValueError(f"{named_by} must name files, but has {name!r:.80}")
    path = PurePosixPath(name.replace("\\", "/"))
    if path.is_absolute() or ".." in path.parts:
        raise ValueError(
            f"{named_by} names the file {name!r}, which is outside the checkpoint's folder"
        )
    return name
