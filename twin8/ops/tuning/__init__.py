"""Which tile a problem gets: by the user's file, else the shipped table, else a heuristic."""

import functools
import os
import re
from pathlib import Path

from twin8.common.files import user_directory
from twin8.common.target import Target
from twin8.ops.tiles import heuristic_config
from twin8.ops.tuning.table import Entry, GemmEntry, Table, read_entries

__all__ = ["Entry", "GemmEntry", "Table", "shipped_table", "table_for", "user_file"]

GENERAL_ONLY = Table((), "none: TWIN8_TUNED=0 forces the general configuration")


@functools.cache
def table_for(target: Target) -> Table:
    if os.environ.get("TWIN8_TUNED") == "0":
        return GENERAL_ONLY
    shipped, path = shipped_table(target), user_file(target)
    if not os.path.exists(path):
        return shipped
    entries = (*read_entries(path, target), *shipped.entries, *shipped.gemms)
    return Table.of(entries, f"{path}, then {shipped.description}")


def user_file(target: Target) -> Path:
    """One file a model of card, so that a mixed fleet can share a home folder."""
    card = "-".join(re.findall(r"[a-z0-9]+", target.card.lower()))
    folder = user_directory("TWIN8_TUNING_DIR", "XDG_CONFIG_HOME", ".config")
    return folder / f"{target.arch}-{target.multiprocessors}-{card}.json"


def shipped_table(target: Target) -> Table:
    path = Path(__file__).with_name(f"{target.arch}.json")
    if path.exists():
        entries = read_entries(path, target)
        sources = "; ".join(dict.fromkeys(entry.source for entry in entries))
        return Table.of(entries, f"shipped {path.name} ({sources})")
    guesses = (Entry(size, 0, heuristic_config(size, target), "heuristic") for size in (2, 4))
    return Table(tuple(guesses), f"a heuristic: no table is shipped for {target.arch}")
