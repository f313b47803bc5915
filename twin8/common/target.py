"""What a compiler and a planner need to know about a GPU, with no need for the GPU."""

import re
from dataclasses import dataclass

import torch

from twin8.common.formats import ENCODINGS

AMD_ARCHS = ("gfx90a", "gfx942", "gfx950")
OLDEST_SM = 80
FIRST_FP8_SM = 89
RUN_ON_HARDWARE = ("sm_90",)
_CUS_OF_AN_XCD = {"gfx942": (38, 20), "gfx950": (32,)}  # 20 on an MI308X


class UnknownTargetError(ValueError):
    pass


@dataclass(frozen=True)
class Target:
    arch: str  # "sm_90", "gfx942"
    multiprocessors: int = 128  # SMs or CUs; only plans depend on it, never compiled code
    card: str = ""
    emulated: bool = False
    old_driver: bool = False  # before CUDA 12.1

    def __post_init__(self) -> None:
        sm = re.fullmatch(r"sm_([1-9][0-9]{1,2})", self.arch)
        if not (self.arch in AMD_ARCHS or (sm and int(sm[1]) >= OLDEST_SM)):
            raise UnknownTargetError(
                f"twin8 has no kernels for {self.arch!r}: the targets are sm_{OLDEST_SM} and later "
                f"(such as sm_90), {', '.join(AMD_ARCHS)}"
            )

    @property
    def is_amd(self) -> bool:
        return self.arch in AMD_ARCHS

    @property
    def is_unproven(self) -> bool:
        """Whether it is hardware that twin8's tests have never run on."""
        return not self.emulated and self.arch not in RUN_ON_HARDWARE

    @property
    def sm(self) -> int:
        return int(self.arch.removeprefix("sm_"))

    @property
    def wave(self) -> int:
        return 64 if self.is_amd else 32

    @property
    def xcds(self) -> int:
        """The dies that take blocks in turn, each with its own L2. HIP reports only their CUs."""
        sizes = _CUS_OF_AN_XCD.get(self.arch, ())
        return next((self.multiprocessors // n for n in sizes if self.multiprocessors % n == 0), 1)

    @property
    def static_shared_bytes(self) -> int:
        return (64 if self.is_amd else 48) * 1024

    @property
    def argument_bytes(self) -> int:
        return 4096 if self.is_amd or self.old_driver else 32764

    def max_blocks(self, threads: int) -> int:
        return (2**32 - 1) // threads if self.is_amd else 2**31 - 1

    @property
    def multiplies_fp8(self) -> bool:
        return self.arch != "gfx90a" if self.is_amd else self.sm >= FIRST_FP8_SM

    def converts_natively(self, dtype: torch.dtype) -> bool:
        """Whether one instruction rounds fp32 to this FP8 dtype."""
        return self.multiplies_fp8 and ENCODINGS[dtype].fnuz == computes_in_fnuz(self.arch)


def computes_in_fnuz(arch: str) -> bool:
    return arch == "gfx942"
