"""How many of a kernel's blocks fit on a CU or an SM at once."""

from typing import NamedTuple

from twin8.backends.interface import KernelSpec, Resources
from twin8.common.errors import SetupError
from twin8.common.target import Target
from twin8.common.tensor import ceil_div

# These are the same on every target.
_SIMDS = 4
_REGISTERS = 512  # of a SIMD, for each lane
_REGISTER_UNIT = 8


class _Multiprocessor(NamedTuple):
    waves: int
    blocks: int
    shared_kib: int
    shared_unit: int = 128  # in bytes, like the next
    reserved_shared: int = 1024  # of each block


_MULTIPROCESSORS = {
    **dict.fromkeys(("gfx90a", "gfx942"), _Multiprocessor(32, 32, 64, 512, 0)),
    "gfx950": _Multiprocessor(32, 32, 160, 1280, 0),
    "sm_80": _Multiprocessor(64, 32, 164),
    "sm_86": _Multiprocessor(48, 16, 100),
    "sm_87": _Multiprocessor(48, 16, 164),
    **dict.fromkeys(("sm_89", "sm_120", "sm_121"), _Multiprocessor(48, 24, 100)),
    **dict.fromkeys(("sm_90", "sm_100", "sm_103"), _Multiprocessor(64, 32, 228)),
    **dict.fromkeys(("sm_101", "sm_110"), _Multiprocessor(48, 24, 228)),
}


class Occupancy(NamedTuple):
    blocks: int  # on a CU or an SM
    waves: float  # on a SIMD, which is a quarter of either


def require_known(target: Target) -> None:
    if target.arch not in _MULTIPROCESSORS:
        raise SetupError(f"occupancy is known only for {', '.join(sorted(_MULTIPROCESSORS))}")


def occupancy(spec: KernelSpec, resources: Resources, target: Target) -> Occupancy:
    require_known(target)
    unit, waves = _MULTIPROCESSORS[target.arch], ceil_div(spec.threads, target.wave)
    registers = _rounded_up(max(resources.registers, 1), _REGISTER_UNIT)
    shared = resources.shared_bytes + spec.dynamic_shared_bytes + unit.reserved_shared
    blocks = min(unit.blocks, min(unit.waves, _REGISTERS // registers * _SIMDS) // waves)
    if shared:
        blocks = min(blocks, unit.shared_kib * 1024 // _rounded_up(shared, unit.shared_unit))
    return Occupancy(blocks, blocks * waves / _SIMDS)


def _rounded_up(size: int, unit: int) -> int:
    return ceil_div(size, unit) * unit
