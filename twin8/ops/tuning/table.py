"""Tuning tables and their file format, which docs/tuning.md describes."""

import json
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from twin8.common.errors import SetupError
from twin8.common.target import Target
from twin8.common.tensor import ceil_div
from twin8.ops.families import parse
from twin8.ops.tiles import TileConfig

MODES = ("fast", "precise", "block")
INT_MODES = ("int8", "int4", "int8-groups", "int4-groups")
FORMAT_VERSION = 3  # version 2 is the same without integer modes, and 1 without GEMMs
_MOST_FILE_BYTES = 2**20
_NUMBERS = ("input_bytes", "min_elements_per_unit", *TileConfig._fields)
_SIZES = ("min_m", "max_m", "n", "k")


class Entry(NamedTuple):
    input_bytes: int
    min_elements_per_unit: int  # an SM or CU, so that one table serves cards of several sizes
    config: TileConfig
    source: str


class GemmEntry(NamedTuple):
    mode: str
    min_m: int
    max_m: int
    n: int
    k: int
    kernel: str
    source: str


AnyEntry = Entry | GemmEntry


class Table(NamedTuple):
    entries: tuple[Entry, ...]
    description: str
    gemms: tuple[GemmEntry, ...] = ()

    @classmethod
    def of(cls, entries: Sequence[AnyEntry], description: str) -> "Table":
        casts = tuple(entry for entry in entries if isinstance(entry, Entry))
        return cls(casts, description, tuple(e for e in entries if isinstance(e, GemmEntry)))

    def kernels(self, mode: str, m: int, n: int, k: int) -> Iterator[str]:
        """The names of those that apply to a GEMM, the preferred one first."""
        for entry in self.gemms:
            fits = (entry.mode, entry.n) == (mode, n) and ceil_div(entry.k, 16) == ceil_div(k, 16)
            if fits and entry.min_m <= m <= entry.max_m:
                yield entry.kernel

    def configs(
        self, input_bytes: int, elements: int = 2**64, sms: int = 1
    ) -> Iterator[TileConfig]:
        """Those that apply, the preferred one first."""
        for entry in self.entries:
            if entry.input_bytes == input_bytes and elements >= entry.min_elements_per_unit * sms:
                yield entry.config


def fields_of(entry: AnyEntry) -> dict[str, object]:
    """As the file has them."""
    if isinstance(entry, GemmEntry):
        return {"op": "linear", **entry._asdict()}
    numbers = dict(zip(_NUMBERS, (*entry[:2], *entry.config), strict=True))
    return {"op": "cast_transpose", **numbers, "source": entry.source}


def entries_as_text(entries: Iterable[AnyEntry], target: Target) -> str:
    """JSON with one entry a line, for people to edit."""
    lines = ["    " + json.dumps(fields_of(entry)) for entry in entries]
    head = f'{{\n  "version": {FORMAT_VERSION},\n  "target": "{target.arch}",\n  "entries": [\n'
    return head + ",\n".join(lines) + "\n  ]\n}\n"


def read_entries(path: Path, target: Target) -> tuple[AnyEntry, ...]:
    try:
        with path.open("rb") as file:
            content = file.read(_MOST_FILE_BYTES + 1)
        if len(content) > _MOST_FILE_BYTES:
            raise ValueError("it is larger than the limit of 1 MiB")
        # From bytes, json works out UTF-8, UTF-16 and byte order marks for itself.
        return _entries(json.loads(content, object_pairs_hook=_without_repeats), target)
    except json.JSONDecodeError as error:
        fault = f"not valid JSON at line {error.lineno}, column {error.colno} ({error.msg})"
    except UnicodeDecodeError:
        fault = "not UTF-8 or UTF-16 text"
    except (OSError, ValueError, RecursionError) as error:
        fault = getattr(error, "strerror", None) or str(error)
    raise SetupError(f"tuning file {path}: {fault}. Correct the file or delete it.")


class _Fields(dict[str, Any]):
    """A JSON object that remembers a repeated key, to be reported with the entry's number."""

    repeated: str | None = None


def _without_repeats(pairs: list[tuple[str, Any]]) -> _Fields:
    fields = _Fields()
    for key, value in pairs:
        if key in fields:
            fields.repeated = key
        fields[key] = value
    return fields


def _check_keys(fields: Any, required: tuple[str, ...], optional: tuple[str, ...] = ()) -> None:
    if not isinstance(fields, _Fields):
        raise ValueError(f"expected an object with the keys {', '.join(required)}")
    if fields.repeated:
        raise ValueError(f'the key "{fields.repeated}" appears twice')
    if unknown := [key for key in fields if key not in required + optional]:
        raise ValueError(f'unknown key "{unknown[0]}"; known are {", ".join(required + optional)}')
    if missing := [key for key in required if key not in fields]:
        raise ValueError(f'the key "{missing[0]}" is missing')


def _entries(document: Any, target: Target) -> tuple[AnyEntry, ...]:
    if isinstance(document, dict) and document.get("version", 1) not in (1, 2, FORMAT_VERSION):
        raise ValueError(
            f"it has version {document['version']!r}, and this twin8 reads 1 to {FORMAT_VERSION}"
        )
    _check_keys(document, ("version", "target", "entries"))
    if document["target"] != target.arch:
        raise ValueError(f"it is for {document['target']!r}, but the device is {target.arch}")
    if not isinstance(document["entries"], list):
        raise ValueError('"entries" must be a list')
    entries = []
    for number, fields in enumerate(document["entries"], start=1):
        try:
            entries.append(_entry(fields, target))
        except ValueError as error:
            raise ValueError(f"entry {number}: {error}") from None
    return tuple(entries)


def _entry(fields: Any, target: Target) -> AnyEntry:
    op = fields.get("op") if isinstance(fields, dict) else "cast_transpose"
    if op not in ("cast_transpose", "linear"):
        raise ValueError(f'op must be "cast_transpose" or "linear", got {json.dumps(op)}')
    return _gemm_entry(fields, target) if op == "linear" else _cast_entry(fields, target)


def _gemm_entry(fields: _Fields, target: Target) -> GemmEntry:
    _check_keys(fields, ("op", "mode", *_SIZES, "kernel"), ("source",))
    mode, kernel = fields["mode"], fields["kernel"]
    if mode not in (modes := (*MODES, *INT_MODES)):
        raise ValueError(f"mode must be one of {json.dumps(modes)}, got {json.dumps(mode)}")
    min_m, max_m, n, k = (_whole_number(fields, key) for key in _SIZES)
    if min_m > max_m:
        raise ValueError(f"min_m is {min_m}, which is more than max_m")
    if not isinstance(kernel, str):
        raise ValueError(f'kernel must be a name such as "vendor", got {json.dumps(kernel)}')
    if reason := parse(kernel, "int_linear" if mode in INT_MODES else "linear").family.absence(
        target
    ):
        raise ValueError(f'kernel "{kernel}" cannot run: {reason}')
    return GemmEntry(mode, min_m, max_m, n, k, kernel, _source(fields))


def _source(fields: _Fields) -> str:
    return str(fields.get("source", "edited by hand"))


def _cast_entry(fields: Any, target: Target) -> Entry:
    _check_keys(fields, ("op", *_NUMBERS), ("source",))
    input_bytes, least, *parameters = (_whole_number(fields, key) for key in _NUMBERS)
    if input_bytes not in (2, 4):
        raise ValueError(f"input_bytes must be 2 or 4, got {input_bytes}")
    config = TileConfig(*parameters)
    if fault := config.fault(input_bytes, target):
        raise ValueError(fault)
    return Entry(input_bytes, least, config, _source(fields))


def _whole_number(fields: _Fields, key: str) -> int:
    value = fields[key]
    if type(value) not in (int, float) or value < 0 or value % 1 != 0:
        raise ValueError(f"{key} must be a whole number, 0 or more, got {json.dumps(value)}")
    return int(value)
