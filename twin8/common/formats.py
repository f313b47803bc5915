"""The four FP8 encodings, and the two portable formats that are stored in them."""

from typing import NamedTuple

import torch

LEAST_AMAX = 2.0**-100
# A scale and its reciprocal must both be normal fp32 numbers, also when gfx942 doubles it.
LEAST_SCALE, LARGEST_SCALE = 2.0**-126, 2.0**125


class Encoding(NamedTuple):
    """How one FP8 dtype spends its 256 codes."""

    max: float
    fnuz: bool
    twin: torch.dtype  # the other vendor's encoding with the same mantissa
    kernel_name: str

    @property
    def nan_code(self) -> int:
        return 0x80 if self.fnuz else 0x7F

    @property
    def last_shared_code(self) -> int:
        """The largest magnitude's code that is finite both here and in the twin."""
        return 0x7E if self.kernel_name.startswith("E4M3") else 0x7B


ENCODINGS = {
    torch.float8_e4m3fn: Encoding(448.0, False, torch.float8_e4m3fnuz, "E4M3"),
    torch.float8_e5m2: Encoding(57344.0, False, torch.float8_e5m2fnuz, "E5M2"),
    torch.float8_e4m3fnuz: Encoding(240.0, True, torch.float8_e4m3fn, "E4M3Fnuz"),
    torch.float8_e5m2fnuz: Encoding(57344.0, True, torch.float8_e5m2, "E5M2Fnuz"),
}
PORTABLE_FORMATS = {"e4m3": torch.float8_e4m3fn, "e5m2": torch.float8_e5m2}
INPUT_KERNEL_NAMES = {torch.float32: "F32", torch.float16: "F16", torch.bfloat16: "BF16"}


class Format(NamedTuple):
    """How a format is stored on one device: its dtype, and the magnitude that it saturates at."""

    dtype: torch.dtype
    max: float


_AS_OCP = {name: Format(dtype, ENCODINGS[dtype].max) for name, dtype in PORTABLE_FORMATS.items()}
_AS_FNUZ = {name: Format(ENCODINGS[f.dtype].twin, f.max / 2) for name, f in _AS_OCP.items()}


def resolve_format(fmt: str | torch.dtype, fnuz_device: bool) -> Format:
    """A portable format is FNUZ at half range on a device that computes in FNUZ, else OCP."""
    if isinstance(fmt, str):
        if fmt in PORTABLE_FORMATS:
            return (_AS_FNUZ if fnuz_device else _AS_OCP)[fmt]
    elif not isinstance(fmt, torch.dtype):
        raise TypeError(_unknown_format(fmt))
    elif fmt in ENCODINGS:
        return Format(fmt, ENCODINGS[fmt].max)
    raise ValueError(_unknown_format(fmt))


def given_scale_factor(fmt: Format) -> float:
    """A portable format's scale is given in OCP units, so its half-range form doubles it."""
    return 1.0 if fmt.max == ENCODINGS[fmt.dtype].max else 2.0


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def _unknown_format(fmt: object) -> str:
    dtypes = ", ".join(str(dtype) for dtype in ENCODINGS)
    return f'fmt must be "e4m3", "e5m2" or one of {dtypes}; got {fmt!r}'
