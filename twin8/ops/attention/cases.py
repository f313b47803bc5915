"""The cases of attention."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

from twin8.common.target import Target
from twin8.ops.attention import reference, tiles
from twin8.ops.attention.problem import Operands, Options
from twin8.ops.families import own_families
from twin8.runtime.conformance import Case, noise

Tensor = torch.Tensor

_ROWS, _KEYS = 150, 600  # five tiles of keys: more than Hopper has stages
_FORMS = ((128, torch.bfloat16), (64, torch.float16))


class _Converting(NamedTuple):
    """To FP8 or, with `is_v`, back. k has a delayed scale, and v one that has seen no maximum."""

    head_size: int
    dtype: torch.dtype
    encoding: torch.dtype
    is_v: bool | None = None

    def __call__(self) -> tuple[Any, ...]:
        shapes = (2, _ROWS, 2, self.head_size), *[(2, 131, 1, self.head_size)] * 2
        real = [noise(*s, seed=i).to(self.dtype).transpose(1, 2) for i, s in enumerate(shapes)]
        scale, seen, unseen = (real[0].new_full((1,), n, dtype=torch.float32) for n in (0.3, 1, 0))
        states = None, None, scale, seen, scale, unseen
        if self.is_v is None:
            return *real, self.encoding, *states
        rounded = reference.rounded(real, self.encoding, states)[2 * self.is_v]
        return *rounded, self.is_v, real[2 * self.is_v].shape[2], self.dtype, True


def rounding(head_size: int, dtype: torch.dtype, target: Target) -> Case:
    return Case(_Converting(head_size, dtype, tiles.encoding_of(target)))


def real_values(head_size: int, dtype: torch.dtype, is_v: bool, target: Target) -> Case:
    return Case(_Converting(head_size, dtype, tiles.encoding_of(target), is_v))


class Attending(NamedTuple):
    """With GQA. Without a kernel, these are the arguments of the backward pass."""

    kernel: str
    head_size: int
    dtype: torch.dtype
    encoding: torch.dtype
    shift: int = 500
    merges: bool = False
    by_token: bool = True

    def case(self) -> Case:
        if self.kernel:
            return Case(self, _of_probabilities, f"attention, {self.kernel}")
        return Case(self, _of_16_bits)

    def __call__(self) -> tuple[Any, ...]:
        seeded = torch.Generator().manual_seed(0)

        def normal(*shape: int) -> Tensor:
            return torch.randn(shape, generator=seeded, dtype=torch.float32, device="cpu")

        (q, other), (k, v) = (
            normal(2, 1, 2, _ROWS, self.head_size),
            normal(2, 1, 1, _KEYS, self.head_size),
        )
        ramp = torch.linspace(0.5, 1.5, _KEYS, dtype=torch.float32, device="cpu")[:, None]
        operands: Operands = reference.rounded((q, k * ramp, v / ramp), self.encoding, [None] * 6)
        options = Options(_ROWS, _KEYS, self.shift, self.head_size**-0.5, self.dtype, self.by_token)
        if not self.kernel:
            out, lse = reference.attend(operands, options, None)
            return (
                other.to(self.dtype),
                None,
                out.to(self.dtype),
                lse,
                *operands.tensors(),
                *options,
            )
        earlier = tiles.laid_out(other, torch.float32, self.by_token), 4 + normal(*q.shape[:3])
        return (
            *operands.tensors(),
            *(earlier if self.merges else (None, None)),
            *options,
            self.kernel,
        )


def _of_probabilities(got: Tensor, want: Tensor) -> Tensor:
    """Now and then a probability rounds the other way, which moves its row by a little."""
    error = (got.float() - want).where(got != want, 0)
    typical = want.float().nan_to_num(0, 0, 0).square().mean(-1, keepdim=True).sqrt()
    is_rare = (error.abs() > 0.01 * typical).float().mean() < 0.05
    return ~(error.abs() <= typical * (0.3 if is_rare else 0.01))


def _of_16_bits(got: Tensor, want: Tensor) -> Tensor:
    """The backward pass rounds its probabilities to 16 bits, so an error follows its row's size."""
    error, squares = (got.float() - want).abs(), want.float().square()
    return ~(error <= 0.05 * (squares.mean(-1, keepdim=True) + squares.mean()).sqrt())


def of_rounding(target: Target) -> list[Case]:
    return [rounding(*form, target) for form in _FORMS if target.multiplies_fp8]


def of_real_values(target: Target) -> list[Case]:
    return [
        real_values(*f, v, target) for f in _FORMS for v in (False, True) if target.multiplies_fp8
    ]


def of_attending(target: Target) -> Iterator[Case]:
    for family in own_families("attention", target) if target.multiplies_fp8 else ():
        for form, *rest in (_FORMS[0], 500), (_FORMS[1], -20), ((128, torch.float32), 0, True):
            yield Attending(family.name, *form, tiles.encoding_of(target), *rest).case()  # type: ignore[arg-type]


def of_gradients(target: Target) -> Iterator[Case]:
    if target.multiplies_fp8:
        yield Attending("", *_FORMS[0], tiles.encoding_of(target), _KEYS - _ROWS).case()
        yield Attending("", *_FORMS[1], tiles.encoding_of(target), _KEYS, by_token=False).case()
