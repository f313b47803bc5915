"""Measure kernels and tiles on this GPU, and save the winners to override the shipped table."""

import argparse
from collections.abc import Sequence
from pathlib import Path

from twin8.backends import rocm
from twin8.backends.devices import device_for
from twin8.cli import gemms, int_gemms, tune_casts, tune_gemm
from twin8.cli.console import UsageError, best_device, check_writable, format_table, writing
from twin8.common.errors import SetupError
from twin8.common.files import write_atomically
from twin8.common.target import Target
from twin8.ops import tuning
from twin8.ops.tuning.table import AnyEntry, entries_as_text, fields_of, read_entries

_OPS = ("cast-transpose", "gemm", "int-gemm")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "op",
        nargs="?",
        choices=_OPS,
        type=lambda name: name.replace("_", "-"),
        help="tune only this; the file keeps its other entries",
    )
    gemms.add_shape_argument(parser)
    parser.add_argument(
        "--out", type=Path, metavar="FILE", help="write here, not where twin8 looks for the table"
    )


def run(options: argparse.Namespace) -> int:
    if options.shape and options.op == _OPS[0]:
        raise UsageError(f"--shape is for gemm and int-gemm, not for {options.op}")
    ops = (options.op,) if options.op else ("gemm",) if options.shape else _OPS
    where = best_device()
    device = device_for(where)
    if device is None:
        reason = (
            "TWIN8_KERNELS=0 turns the kernels off" if where.type == "cuda" else "none was found"
        )
        raise UsageError(f"tuning needs kernels on a GPU, and {reason}")
    target = device.target
    if ops == ("gemm",) and not target.multiplies_fp8:
        raise UsageError(f"{target.card} has no FP8 tensor cores, so gemm has nothing to tune")
    if "cast-transpose" in ops and target.is_amd:
        rocm.require("msgpack")  # for the tiles' registers
    path = options.out or tuning.user_file(target)
    check_writable(path)
    earlier = _earlier_entries(path, target, tunes_all=ops == _OPS)

    entries: list[AnyEntry] = []
    source = source_for(target)
    if "cast-transpose" in ops:
        entries += _shown(tune_casts.measure(device, where, source))
    if "gemm" in ops and target.multiplies_fp8:
        work = gemms.work_for(options.shape)
        entries += _shown(tune_gemm.measure(work, device, where, source))
    if "int-gemm" in ops:
        work = int_gemms.work_for(options.shape)
        entries += _shown(tune_gemm.measure(work, device, where, source))
    if path.is_file():
        print(f"Kept the earlier file as {back_up(path)}")
    save(entries, earlier, path, target)
    print(f"Wrote {path}")
    return 0


def source_for(target: Target) -> str:
    return f"measured on {target.card}"


def saved_entries(path: Path, target: Target) -> Sequence[AnyEntry]:
    return read_entries(path, target) if path.is_file() and path.stat().st_size else ()


def back_up(path: Path) -> Path:
    """The file may hold edits."""
    backup = path.with_name(path.name + ".bak")
    with writing(path):
        write_atomically(backup, path.read_bytes())
    return backup


def save(
    measured: Sequence[AnyEntry], earlier: Sequence[AnyEntry], path: Path, target: Target
) -> None:
    """Of the earlier entries, those stay that were not measured again."""
    subjects = set(map(_subject, measured))
    entries = [*measured, *(entry for entry in earlier if _subject(entry) not in subjects)]
    # Where two ranges overlap, the one that was measured nearer comes first.
    entries.sort(key=lambda entry: getattr(entry, "max_m", -1))
    with writing(path):
        write_atomically(path, entries_as_text(entries, target).encode())


def _earlier_entries(path: Path, target: Target, tunes_all: bool) -> Sequence[AnyEntry]:
    try:
        return saved_entries(path, target)
    except SetupError:
        if not tunes_all:
            raise
    print(f"{path} is not a valid tuning file for {target.arch}, so none of its entries will stay.")
    return ()


def _shown(entries: Sequence[AnyEntry]) -> Sequence[AnyEntry]:
    header = [key for key in fields_of(entries[0]) if key not in ("op", "source")]
    rows = [[fields_of(entry)[key] for key in header] for entry in entries]
    print(format_table(header, rows, left=0))
    return entries


def _subject(entry: AnyEntry) -> object:
    """A measurement replaces the entries that have its subject."""
    return entry[:5] if isinstance(entry, tuning.GemmEntry) else entry.input_bytes
