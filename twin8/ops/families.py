"""The families of kernels that can run an op, and the names by which users and files call them.

A family registers itself by being defined. Planning code asks each what it can run.
"""

import re
from collections import defaultdict
from typing import Any, ClassVar, NamedTuple

from twin8.common.target import Target

MOST_SPLITS = 64
_SCHEDULES = ("pingpong", "cooperative")

_FAMILIES: dict[str, list[Any]] = defaultdict(list)


class Family:
    op: ClassVar[str]
    name: ClassVar[str]
    rank: ClassVar[int]  # where nothing has been measured, the lowest that can run is taken
    only_on: ClassVar[str | None] = None  # an architecture
    calls_library: ClassVar[bool] = False
    tiles: ClassVar[tuple[tuple[Any, ...], ...]] = ()  # rows, columns, and whether it is ping-pong
    clusters: ClassVar[
        tuple[tuple[int, int], ...]
    ] = ()  # with any, names give schedule and cluster

    def __init_subclass__(cls) -> None:
        if "name" in vars(cls):
            _FAMILIES[cls.op] = sorted([*_FAMILIES[cls.op], cls()], key=lambda each: each.rank)

    def __repr__(self) -> str:
        return self.name

    def absence(self, target: Target) -> str | None:
        """Why a target does not have these kernels, or None."""
        if self.only_on not in (None, target.arch):
            return f"it needs {self.only_on}, and this is {target.arch}"
        return None

    def runs_on(self, target: Target) -> bool:
        return not (self.absence(target) or (target.emulated and self.only_on))

    def variants(self) -> list["Variant"]:
        return [Variant(self, *tile) for tile in self.tiles] or [Variant(self)]


def families_of(op: str) -> list[Any]:
    return _FAMILIES[op]


def own_families(op: str, target: Target) -> list[Any]:
    """twin8's own that run on a target, the best first."""
    return [each for each in _FAMILIES[op] if each.runs_on(target) and not each.calls_library]


class Variant(NamedTuple):
    """One of a family's kernels, with how it is launched."""

    family: Any
    rows: int = 0  # of a tile
    cols: int = 0
    pingpong: bool = False
    cluster: tuple[int, int] = (1, 1)  # tiles down and across that share their loads
    splits: int = 1  # of K
    panel: int = 8  # tiles that blocks go across before they move down

    def __str__(self) -> str:
        if not self.rows:
            return str(self.family)
        words = [self.family.name, f"{self.rows}x{self.cols}"]
        if self.family.clusters:
            words.append("pingpong" if self.pingpong else "cooperative")
            words.append("cluster{}x{}".format(*self.cluster))
        return "-".join([*words, f"split{self.splits}", f"panel{self.panel}"])


class Request(NamedTuple):
    """A name, which may leave out any word but the first: the fields of Variant that it gives."""

    family: Any
    fields: dict[str, Any]

    def admits(self, variant: Variant) -> bool:
        """Whether it has the family, the tile and the schedule. The rest can be `applied`."""
        return variant.family is self.family and self.applied(variant)[:4] == variant[:4]

    def applied(self, variant: Variant) -> Variant:
        return variant._replace(**self.fields)


def parse(name: str, op: str) -> Request:
    (first, *words), known = name.split("-"), {each.name: each for each in _FAMILIES[op]}
    if first not in known:
        names = ", ".join(f'"{each}"' for each in known)
        raise ValueError(f"kernel must start with one of {names}; got {name[:80]!r}")
    request, every = Request(known[first], {}), known[first].variants()
    for word in words:
        given = _fields_of(word, request.family)
        if not given or given.keys() & request.fields.keys():
            raise ValueError(f'kernel has no use for {word[:80]!r}; a whole name is "{every[0]}"')
        request.fields.update(given)
    matching = [request.applied(each) for each in every if request.admits(each)]
    if not matching:
        tiles = ", ".join(f"{k.rows}x{k.cols}{'-pingpong' * k.pingpong}" for k in every)
        raise ValueError(f"kernel {name!r} does not exist; {first} has {tiles}")
    (*_, cluster, splits, panel), allowed = matching[0], request.family.clusters or ((1, 1),)
    if cluster not in allowed or not 1 <= splits <= MOST_SPLITS or panel < 1:
        clusters = ", ".join("{}x{}".format(*each) for each in allowed)
        raise ValueError(
            f"kernel {name!r} does not exist: a cluster is one of {clusters}, a split is 1 to "
            f"{MOST_SPLITS}, and a panel is at least 1"
        )
    return request


def _fields_of(word: str, family: Family) -> dict[str, Any]:
    form = re.sub(r"[0-9]{1,6}", "#", word)
    numbers = tuple(map(int, re.findall(r"[0-9]{1,6}", word)))
    if not family.tiles or "#" in word:
        return {}
    if form == "#x#":
        return {"rows": numbers[0], "cols": numbers[1]}
    if form in ("split#", "panel#"):
        return {"splits" if form == "split#" else "panel": numbers[0]}
    if family.clusters and form == "cluster#x#":
        return {"cluster": numbers}
    return {"pingpong": form == "pingpong"} if family.clusters and form in _SCHEDULES else {}
