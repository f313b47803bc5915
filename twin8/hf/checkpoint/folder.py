"""Writes a checkpoint over another, so that the folder holds a whole one at every moment.

The weights are written under hidden names. One rename then puts in a config that names those, by a
key that transformers reads too. Only after that do they take the usual names.
"""

import contextlib
import fcntl
import json
import os
import shutil
import tempfile
import uuid
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch

from twin8.hf.checkpoint.destination import earlier_in
from twin8.hf.checkpoint.formats.settings import OWN_FILES
from twin8.hf.checkpoint.shard import Shard
from twin8.hf.checkpoint.source import (
    CONFIG,
    GENERATION_CONFIG,
    HIDDEN,
    INDEX,
    WEIGHTS,
    WEIGHTS_KEY,
    unfinished_prefix,
)

Tensors = Iterable[tuple[str, torch.Tensor]]

SHARD_BYTES = 2**32


def write_checkpoint(
    folder: Path,
    config: dict[str, Any],
    tensors: Tensors,
    others: Mapping[str, bytes],
    with_companions: bool,
    shard_bytes: int | None,
) -> None:
    """A file that is a link is replaced, and never written through."""
    earlier_in(folder, others, with_companions)
    folder.mkdir(parents=True, exist_ok=True)
    with _locked(folder):
        earlier = earlier_in(folder, others, with_companions)  # another rank may have saved since
        _remove_hidden(folder, unfinished_prefix(earlier.config))  # they may have filled the disk
        stage = _Stage(folder)
        try:
            weights = stage.write_weights(tensors, shard_bytes or SHARD_BYTES)
            small = {stage.write(name, content): name for name, content in others.items()}
            pointing = stage.write("pointing", _as_json(config | {WEIGHTS_KEY: stage.index}))
            final = stage.write("final", _as_json(config))
            # After a kill, a missing tokenizer is noticed, and another model's is not.
            needed = GENERATION_CONFIG, *OWN_FILES  # by the earlier checkpoint, to its last moment
            stage.set_aside(name for name in earlier.others if name not in needed)
            os.replace(folder / pointing, folder / CONFIG)
        except BaseException:
            stage.discard()
            raise
        for hidden, name in small.items():
            stage.publish(hidden, name)
        _remove(folder / name for name in (*earlier.weights, *earlier.others) if name not in others)
        for hidden, name in weights.items():
            stage.publish(hidden, name)
        os.replace(folder / final, folder / CONFIG)
        _remove_hidden(folder)


class _Stage:
    """The hidden files of one save."""

    def __init__(self, folder: Path) -> None:
        self._folder, self._prefix = folder, f"{HIDDEN}{uuid.uuid4().hex[:12]}-"
        self._set_aside: dict[Path, Path] = {}
        self.index = self._prefix + INDEX

    def write_weights(self, tensors: Tensors, shard_bytes: int) -> dict[str, str]:
        """Gives the usual name of each file that needs one."""
        shards, places, total = list[str](), dict[str, str](), 0
        with tempfile.TemporaryFile(dir=self._folder, prefix=self._prefix) as spool:
            for shard in _in_shards(tensors, Shard(spool), shard_bytes):
                path = self._hidden(f"{len(shards)}.safetensors")
                sizes = shard.move_to(path)
                _flush(path)
                shards.append(path.name)
                places |= dict.fromkeys(sizes, path.name)
                total += sum(sizes.values())
        self.write(INDEX, _index(places, total))
        if len(shards) == 1:
            return {shards[0]: WEIGHTS}
        names = {
            s: f"model-{i:05}-of-{len(shards):05}.safetensors" for i, s in enumerate(shards, 1)
        }
        usual_index = _index({key: names[shard] for key, shard in places.items()}, total)
        return names | {self.write("usual-index", usual_index): INDEX}

    def write(self, name: str, content: bytes) -> str:
        path = self._hidden(name)
        path.write_bytes(content)
        _flush(path)
        return path.name

    def set_aside(self, names: Iterable[str]) -> None:
        for name in names:
            path, hidden = self._folder / name, self._hidden(f"earlier-{name}")
            self._set_aside[hidden] = path
            os.replace(path, hidden)

    def publish(self, hidden: str, name: str) -> None:
        """It keeps its hidden name too, which the config still gives."""
        source, second = self._folder / hidden, self._folder / f"{hidden}.second"
        try:
            os.link(source, second)
        except OSError:  # not every file system has links
            shutil.copyfile(source, second)
            _flush(second)
        (self._folder / name).parent.mkdir(exist_ok=True)
        os.replace(second, self._folder / name)

    def discard(self) -> None:
        """Unless an interrupt came just after the rename, which made them the checkpoint."""
        config = self._folder / CONFIG
        if not (config.is_file() and self.index.encode() in config.read_bytes()):
            for hidden, path in self._set_aside.items():
                if os.path.lexists(hidden):
                    os.replace(hidden, path)
            _remove(self._folder.glob(f"{self._prefix}*"))

    def _hidden(self, name: str) -> Path:
        return self._folder / (self._prefix + name.replace("/", "-"))


def _in_shards(tensors: Tensors, shard: Shard, shard_bytes: int) -> Iterator[Shard]:
    """Yields `shard` each time that it is full. A module's tensors stay together."""
    last_owner = None
    for key, tensor in tensors:
        owner = key.rpartition(".")[0]
        if shard.size and owner != last_owner and shard.size + tensor.nbytes > shard_bytes:
            yield shard
        shard.add(key, tensor)
        last_owner = owner
        del tensor  # before the next one is made
    yield shard


@contextlib.contextmanager
def _locked(folder: Path) -> Iterator[None]:
    """Several ranks may save to one folder."""
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        with contextlib.suppress(OSError):  # not every file system has locks
            fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield
    finally:
        os.close(descriptor)


def _index(places: dict[str, str], total: int) -> bytes:
    return _as_json({"metadata": {"total_size": total}, "weight_map": places})


def _as_json(content: object) -> bytes:
    return json.dumps(content, indent=2).encode() + b"\n"


def _flush(path: Path) -> None:
    with path.open("rb") as file:
        os.fsync(file.fileno())


def _remove_hidden(folder: Path, spared_prefix: str = "") -> None:
    """Those of interrupted saves too."""
    hidden = folder.glob(f"{HIDDEN}*")
    _remove(path for path in hidden if not (spared_prefix and path.name.startswith(spared_prefix)))


def _remove(paths: Iterable[Path]) -> None:
    for path in list(paths):
        if path.name.startswith(HIDDEN) and path.is_dir() and not path.is_symlink():
            shutil.rmtree(path)
        elif not path.is_dir() or path.is_symlink():
            path.unlink(missing_ok=True)
