"""Which tile a problem gets: from the shipped table of its target, else from a heuristic."""

import functools
import os
from pathlib import Path

from twin8.common.target import Target
from twin8.ops.tiles import heuristic_config
from twin8.ops.tuning.table import Entry, Table, read_entries

__all__ = ["Entry", "Table", "shipped_table", "table_for"]

GENERAL_ONLY = Table((), "none: TWIN8_TUNED=0 forces the general configuration")


@functools.cache
def table_for(target: Target) -> Table:
    return GENERAL_ONLY if os.environ.get("TWIN8_TUNED") == "0" else shipped_table(target)


def shipped_table(target: Target) -> Table:
    path = Path(__file__).with_name(f"{target.arch}.json")
    if path.exists():
        entries = read_entries(path, target)
        sources = "; ".join(dict.fromkeys(entry.source for entry in entries))
        return Table(entries, f"shipped {path.name} ({sources})")
    guesses = (Entry(size, 0, heuristic_config(size, target), "heuristic") for size in (2, 4))
    return Table(tuple(guesses), f"a heuristic: no table is shipped for {target.arch}")
