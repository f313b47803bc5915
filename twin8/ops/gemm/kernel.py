"""The kernels that can run a product, and the names by which users and tuning files call them."""

import re
from typing import Any, NamedTuple

from twin8.common.target import Target

_TILES = {
    "hopper": (
        *((128, cols, False) for cols in (256, 192, 128, 64, 32)),
        *((128, cols, True) for cols in (192, 128)),
        *((64, cols, False) for cols in (128, 64, 32)),
    ),
    "portable": ((128, 128, False), (64, 64, False), (16, 128, False)),
    "vendor": (),
    "dequantize": (),
    "reference": (),
}
_INT_TILES = {
    "hopper": (
        *((rows, cols, False) for rows in (8, 16, 32, 64) for cols in (128, 64, 256)),
        *((rows, cols, False) for rows, cols in ((128, 64), (128, 128), (192, 128), (256, 128))),
    ),
    "portable": ((16, 128, False), (16, 64, False), (32, 128, False), (64, 128, False)),
    "dequantize": (),
    "reference": (),
}
CLUSTERS = ((1, 1), (2, 1), (1, 2), (1, 4))
MOST_SPLITS = 64


class Kernel(NamedTuple):
    family: str
    rows: int = 0  # of a tile
    cols: int = 0
    pingpong: bool = False
    cluster: tuple[int, int] = (1, 1)  # tiles down and across that share their loads
    splits: int = 1  # of the depth
    panel: int = 8  # tiles that blocks go across before they move down

    @property
    def needs_fast_accum(self) -> bool:
        """Its sums leave no registers for those of a step."""
        return self.pingpong and self.cols > 128

    @property
    def takes_int_groups(self) -> bool:
        """Its registers hold a group's sums beside all."""
        most = 128 * 128 if self.family == "hopper" else 32 * 128
        return self.rows * max(self.cols, 128) <= most

    def __str__(self) -> str:
        if not self.rows:
            return self.family
        words = [self.family, f"{self.rows}x{self.cols}"]
        if self.family == "hopper":
            words.append("pingpong" if self.pingpong else "cooperative")
            words.append("cluster{}x{}".format(*self.cluster))
        return "-".join([*words, f"split{self.splits}", f"panel{self.panel}"])


def tiles_of(family: str, ints: bool = False) -> list[Kernel]:
    """For FP8 weights, or for integer ones."""
    tiles = (_INT_TILES if ints else _TILES)[family]
    return [Kernel(family, *tile) for tile in tiles] or [Kernel(family)]


def own_family(target: Target) -> str:
    """twin8's best kernels for a target whose matrix units take the operands."""
    return "hopper" if target.arch == "sm_90" and not target.emulated else "portable"


def absence(family: str, target: Target, ints: bool = False) -> str | None:
    """Why a target does not have these kernels, or None."""
    if family == "reference":
        return "the reference runs only CPU tensors, or under TWIN8_KERNELS=0"
    if family != "dequantize" and not (ints or target.multiplies_fp8):
        return f"{target.arch} has no FP8 matrix units"
    if family == "hopper" and target.arch != "sm_90":
        return f"it needs sm_90, and this is {target.arch}"
    return None


class Request(NamedTuple):
    """A name, which may leave out any word but the first: the fields of Kernel that it gives."""

    fields: tuple[tuple[str, Any], ...]

    @property
    def family(self) -> str:
        return str(self.fields[0][1])

    def admits(self, kernel: Kernel) -> bool:
        """Whether it has the family, the tile and the schedule. The rest can be `applied`."""
        return self.applied(kernel)[:4] == kernel[:4]

    def applied(self, kernel: Kernel) -> Kernel:
        return kernel._replace(**dict(self.fields))


def parse(name: str, ints: bool = False) -> Request:
    family, *words = name.split("-")
    known, allowed = (_INT_TILES, CLUSTERS[:1]) if ints else (_TILES, CLUSTERS)
    if family not in known:
        families = ", ".join(f'"{each}"' for each in known)
        raise ValueError(f"kernel must start with one of {families}; got {name[:80]!r}")
    fields: dict[str, Any] = {"family": family}
    for word in words:
        given = _fields_of(word, family)
        if not given or given.keys() & fields.keys():
            example = tiles_of(family, ints)[0]
            raise ValueError(f'kernel has no use for {word[:80]!r}; a whole name is "{example}"')
        fields |= given
    request = Request(tuple(fields.items()))
    every = tiles_of(family, ints)
    matching = [request.applied(each) for each in every if request.admits(each)]
    if not matching:
        tiles = ", ".join(f"{k.rows}x{k.cols}{'-pingpong' * k.pingpong}" for k in every)
        raise ValueError(f"kernel {name!r} does not exist; {family} has {tiles}")
    _, _, _, _, cluster, splits, panel = matching[0]
    if cluster not in allowed or not 1 <= splits <= MOST_SPLITS or panel < 1:
        clusters = ", ".join("{}x{}".format(*each) for each in allowed)
        raise ValueError(
            f"kernel {name!r} does not exist: a cluster is one of {clusters}, a split is 1 to "
            f"{MOST_SPLITS}, and a panel is at least 1"
        )
    return request


def _fields_of(word: str, family: str) -> dict[str, Any]:
    form = re.sub(r"[0-9]{1,6}", "#", word)
    numbers = tuple(map(int, re.findall(r"[0-9]{1,6}", word)))
    if not _TILES[family] or "#" in word:
        return {}
    if form == "#x#":
        return {"rows": numbers[0], "cols": numbers[1]}
    if form in ("split#", "panel#"):
        return {"splits" if form == "split#" else "panel": numbers[0]}
    if family == "hopper" and form == "cluster#x#":
        return {"cluster": numbers}
    if family == "hopper" and form in ("pingpong", "cooperative"):
        return {"pingpong": form == "pingpong"}
    return {}
