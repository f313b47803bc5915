"""Two int4 codes a byte, in the order that files use."""

import torch

from twin8.common.tensor import describe

Tensor = torch.Tensor


def pack_int4(codes: Tensor) -> Tensor:
    """int8 codes from -8 to 7 as uint8, two a byte along the last axis.

    They are in two's complement, with the even index in the low nibble.
    """
    check_codes("codes", codes, 4)
    if codes.ndim == 0 or codes.shape[-1] % 2:
        raise ValueError(
            f"codes must have a last axis of even size, got {list(codes.shape)}; pad it"
        )
    nibbles = codes.view(torch.uint8) & 15
    return nibbles[..., ::2] | nibbles[..., 1::2] << 4


def unpack_int4(packed: Tensor) -> Tensor:
    """The int8 codes that `pack_int4` took."""
    if not isinstance(packed, Tensor) or packed.dtype not in (torch.uint8, torch.int8):
        raise TypeError(f"packed must be a uint8 or int8 tensor, got {describe(packed)}")
    if packed.ndim == 0:
        raise ValueError("packed must have at least one axis")
    signed = packed.view(torch.int8)
    return torch.stack((signed << 4 >> 4, signed >> 4), -1).flatten(-2)


def check_codes(name: str, codes: object, bits: int) -> None:
    if not isinstance(codes, Tensor) or codes.dtype != torch.int8:
        raise TypeError(f"{name} must be a tensor of signed codes in int8, got {describe(codes)}")
    if bits == 4 and codes.numel() and not codes.is_meta:
        least, most = (int(each) for each in codes.aminmax())
        if least < -8 or most > 7:
            raise ValueError(
                f"{name} must lie from -8 to 7 for 4 bits, but range from {least} to {most}"
                + "; subtract 8 from unsigned ones" * (least >= 0 and most < 16)
            )
