"""What the commands share: errors, progress bars, tables and the choice of device."""

import contextlib
import os
import tempfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TypeVar

import torch
from tqdm import tqdm

from twin8.backends.interface import CodeObject, Compiler, KernelSpec
from twin8.backends.launcher import build
from twin8.common.target import Target

Item = TypeVar("Item")


class UsageError(Exception):
    """A wrong argument or file. Its message is all that the user sees."""


def progress(items: Iterable[Item], label: str, total: int | None = None) -> Iterator[Item]:
    yield from tqdm(items, desc=label, total=total, leave=False)


@contextlib.contextmanager
def progress_in_bytes(label: str, total: int) -> Iterator[Callable[[int], object]]:
    with tqdm(desc=label, total=total, leave=False, unit="B", unit_scale=True) as bar:
        yield bar.update


def format_table(header: Sequence[str], rows: Sequence[Sequence[object]], left: int = 1) -> str:
    """The first `left` columns are aligned left, and the others right."""
    cells = [[str(cell) for cell in row] for row in (header, *rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join(
        "  ".join(
            cell.ljust(width) if i < left else cell.rjust(width)
            for i, (cell, width) in enumerate(zip(row, widths, strict=True))
        ).rstrip()
        for row in cells
    )


def best_device() -> torch.device:
    if torch.cuda.is_available():
        return torch.device("cuda", torch.cuda.current_device())
    return torch.device("cpu")


def build_all(
    specs: Iterable[KernelSpec], target: Target, compiler: Compiler
) -> dict[KernelSpec, CodeObject]:
    """Compiles on every core, into the cache."""
    distinct = list(dict.fromkeys(specs))
    pool = ThreadPoolExecutor(os.cpu_count())
    try:
        codes = pool.map(lambda spec: build(spec, target, compiler).code, distinct)
        return dict(zip(distinct, progress(codes, "compiling", len(distinct)), strict=True))
    finally:
        pool.shutdown(cancel_futures=True)


@contextlib.contextmanager
def writing(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise UsageError(f"cannot write {path}: {error.strerror or error}") from None


def check_writable(path: Path) -> None:
    """Finds out before the work, not after it, that its result could not be saved."""
    with writing(path):
        if path.is_dir():
            raise UsageError(f"cannot write {path}: it is a folder")
        if path.exists() and not path.is_file():
            return  # a pipe or a device, which is written in place
        if not path.parent.exists():
            path.parent.mkdir(parents=True)
        tempfile.TemporaryFile(dir=path.parent).close()
