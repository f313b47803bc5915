"""What a device allows a launch of a user's kernel, and the check of a launch against that."""

import numbers
import operator
from typing import Any, NamedTuple, cast

from twin8.backends import signature
from twin8.backends.emulator import instrumented
from twin8.backends.interface import GpuCompiler, KernelSpec
from twin8.backends.launcher import Device, build
from twin8.common.errors import KernelError
from twin8.common.target import Target

_MOST_THREADS = 1024
# The tighter of the two vendors' limits, so that a launch which runs on one runs on the other.
_LARGEST_GRID, _LARGEST_BLOCK = (2**31 - 1, 65535, 65535), (1024, 1024, 64)
_SHARED_KIB = {
    **dict.fromkeys(("gfx90a", "gfx942"), 64),
    "gfx950": 160,
    **dict.fromkeys(("sm_80", "sm_87"), 163),
    **dict.fromkeys(("sm_90", "sm_100", "sm_101", "sm_103", "sm_110"), 227),
}
_OTHER_SHARED_KIB = 99  # sm_86, sm_89 and sm_120


class Limits(NamedTuple):
    target: Target
    threads: int  # in a block
    default_shared_bytes: int  # dynamic, unless the kernel is loaded with a request for more
    shared_bytes: int  # dynamic

    def checked(self, grid: Any, block: Any, shared_bytes: Any) -> tuple[int, ...]:
        """The seven numbers that start a launch's record."""
        blocks = _three_sizes("grid", grid, 0, _LARGEST_GRID)
        x, y, z = _three_sizes("block", block, 1, _LARGEST_BLOCK)
        if x * y * z > self.threads:
            bound = "its __launch_bounds__" if self.threads < _MOST_THREADS else "a GPU"
            raise ValueError(
                f"block has {x * y * z} threads, and {bound} allows at most {self.threads}. "
                "Use smaller blocks and more of them."
            )
        if blocks[0] > self.target.max_blocks(x):
            raise ValueError(
                f"grid has {blocks[0]} blocks along x, and {self.target.arch} runs at most "
                f"{self.target.max_blocks(x)} of this size. Loop over the rest in the kernel."
            )
        if not 0 <= (dynamic := _integer("shared_bytes", shared_bytes)) <= self.shared_bytes:
            raise ValueError(
                f"shared_bytes must be 0 to {self.shared_bytes}, which is what {self.target.arch} "
                f"has beside the kernel's own __shared__ arrays; got {dynamic}"
            )
        return *blocks, x, y, z, dynamic


def limits_of(spec: KernelSpec, device: Device) -> Limits:
    target, code = device.target, build(spec, device.target, device.compiler).code
    if target.emulated:
        static = sum(size for _, size in instrumented.static_shared_arrays(code.binary))
    else:
        symbol = signature.symbol_of(code, spec.name)
        static = cast(GpuCompiler, device.compiler).resources(code, symbol).shared_bytes
    if static > target.static_shared_bytes:  # a GPU's compiler has said so already
        raise KernelError(
            f"{spec.name} has {static} bytes of __shared__ arrays, and {target.arch} allows "
            f"{target.static_shared_bytes}"
        )
    threads = min(signature.launch_bound(code) or _MOST_THREADS, _MOST_THREADS)
    most = _SHARED_KIB.get(target.arch, _OTHER_SHARED_KIB) * 1024
    return Limits(target, threads, target.static_shared_bytes - static, most - static)


def _three_sizes(name: str, given: Any, least: int, largest: tuple[int, ...]) -> tuple[int, ...]:
    if type(given) is int and least <= given <= largest[0]:
        return given, 1, 1
    listed = given if isinstance(given, (tuple, list)) else [given]
    sizes = (*[_integer(name, each) for each in listed], 1, 1)[:3]
    if not 1 <= len(listed) <= 3 or min(sizes) < least or any(map(operator.gt, sizes, largest)):
        raise ValueError(
            f"{name} must be one to three sizes, each at least {least} and at most {largest}; "
            f"got {given}"
        )
    return sizes


def _integer(name: str, value: Any) -> int:
    if type(value) is int:
        return value
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise TypeError(
            f"{name} takes ints, got {type(value).__name__}. Round up with // or int()."
        )
    return int(value)
