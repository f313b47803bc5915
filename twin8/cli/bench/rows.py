"""One row of a benchmark: its check, its ceiling, its times and its place in a table."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from twin8.cli.console import format_table
from twin8.cli.timing import Contender, cold_copies, time_in_turns
from twin8.common.formats import INPUT_KERNEL_NAMES
from twin8.common.tensor import Fp8Tensor
from twin8.ops.cast import reference
from twin8.ops.cast.problem import PLAIN, Operands, Recipe, Results
from twin8.runtime.conformance import exact, first_difference, rounded

Tensor = torch.Tensor
Row = dict[str, Any]
Contenders = dict[str, tuple[Contender, list[Tensor]]]


def difference_from_reference(
    results: Sequence[Any], recipe: Recipe, given: Operands
) -> str | None:
    """`results` are q and perhaps qt and dbias, from a call whose amax, if any, began at zero."""
    fresh = given._replace(amax=None if given.amax is None else torch.zeros_like(given.amax))
    expected = dict(zip(Results._fields, reference.cast(recipe, fresh), strict=True))
    expected = {name: each for name, each in expected.items() if each is not None}
    parts = [(r.data, r.scale) if isinstance(r, Fp8Tensor) else (r,) for r in results]
    got = dict(zip(Results._fields, (tensor for part in parts for tensor in part), strict=False))
    within = exact if recipe.fusion == PLAIN else rounded
    return first_difference({**got, "amax": given.amax}, {**expected, "amax": fresh.amax}, within)


def copies(moved: int, where: torch.device) -> Contenders:
    """Two ways to move that many bytes: a copy reads half of them and writes half."""
    words = cold_copies(torch.rand(max(1, moved // 8), dtype=torch.float32, device=where))
    return {"memcpy": (torch.clone, words), "elementwise copy": (torch.neg, words)}


def make_row(
    name: str,
    shape: Sequence[int],
    dtype: torch.dtype,
    fmt: str,
    moved: int,
    contenders: Mapping[str, tuple[Contender, list[Tensor]]],
) -> Row:
    times = time_in_turns(contenders, rounds=9 if contenders["twin8"][1][0].is_cuda else 3)
    times["copy"] = min(times["memcpy"], times["elementwise copy"])
    return {
        "name": name,
        "shape": list(shape),
        "dtype": INPUT_KERNEL_NAMES[dtype].lower(),
        "fmt": fmt,
        "bytes": moved,
        "us": {name: round(time, 3) for name, time in times.items()},
    }


def describe_rows(rows: Sequence[Row], peers: Sequence[str]) -> str:
    peers = [name for name in peers if any(name in row["us"] for row in rows)]
    header = ("input", "shape", "dtype", "B/elem", "twin8 us", "GB/s", "of copy")
    cells = [_cells(row, peers) for row in rows]
    return (
        format_table((*header, *(f"vs {name}" for name in peers)), cells, left=3)
        + "\nResults were checked first. 'of copy' and 'vs' are speed ratios: higher is faster."
    )


def _cells(row: Row, peers: Sequence[str]) -> list[str]:
    times, ours = row["us"], row["us"]["twin8"]
    return [
        row["name"],
        "x".join(map(str, row["shape"])),
        row["dtype"],
        f"{row['bytes'] / torch.Size(row['shape']).numel():.2f}",
        f"{ours:.1f}",
        f"{row['bytes'] / ours / 1e3:.1f}",
        f"{times['copy'] / ours:.3f}",
        *(f"{times[name] / ours:.2f}x" if name in times else "-" for name in peers),
    ]
