"""The cases of attention."""

import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

from twin8.common.target import Target
from twin8.ops.attention import reference, rounding, tiles
from twin8.ops.attention.families import Sizes
from twin8.ops.attention.problem import Operands, Options, band
from twin8.ops.families import own_families
from twin8.runtime.conformance import Case, noise

Tensor = torch.Tensor

_ROWS, _KEYS = 150, 600  # five tiles of keys: more than Hopper has stages
_PACKED = (3, 4, 4, 140, 146), (0, 2, 9, 250, 250)  # with gaps, and empty on either side


class Form(NamedTuple):
    """What a kernel is compiled for."""

    key_size: int
    value_size: int
    dtype: torch.dtype


_USUAL, _NARROW = Form(128, 128, torch.bfloat16), Form(40, 56, torch.float16)
_WIDE = Form(192, 136, torch.bfloat16)


def _bounds(ends: tuple[int, ...]) -> Tensor:
    return torch.tensor(ends, dtype=torch.int32, device="cpu")


class Rounding(NamedTuple):
    """Its first tile has values of very different sizes, and tokens that are not finite."""

    form: Form
    encoding: torch.dtype
    is_packed: bool = False
    is_delayed: bool = False

    def case(self) -> Case:
        return Case(self)

    def __call__(self) -> tuple[Any, ...]:
        batch, (*sizes, dtype) = 1 if self.is_packed else 2, self.form
        k, v = (noise(batch, 260, 2, size, seed=size).to(dtype).transpose(1, 2) for size in sizes)
        v[0, 0, 20:40] *= torch.arange(-10, 0, 0.5, dtype=dtype, device="cpu").exp2()[:, None]
        k[0, 0, 11, 9], v[0, 0, 12, 1], v[0, 0, 13] = torch.inf, torch.nan, 0
        scale, history = (k.new_full((1,), n, dtype=torch.float32) for n in (0.3, self.is_delayed))
        return k, v, _bounds(_PACKED[1]) if self.is_packed else None, self.encoding, scale, history


class Attending(NamedTuple):
    """With GQA, and a few values that need a scale of their own."""

    kernel: str
    form: Form
    encoding: torch.dtype
    softcap: float = 0.0
    is_partial: bool = False
    offset: int = 500
    window: int | None = None
    is_packed: bool = False
    has_sinks: bool = False
    is_backward: bool = False

    def forward_case(self) -> Case:
        return Case(self, _of_probabilities, f"attention, {self.kernel}")

    def backward_case(self) -> Case:
        family = f"attention_gradients, {self.kernel}"
        return Case(self._replace(is_backward=True), _of_16_bits, family)

    def __call__(self) -> tuple[Any, ...]:
        seeded, (key_size, value_size, dtype) = torch.Generator().manual_seed(0), self.form

        def normal(*shape: int) -> Tensor:
            return torch.randn(shape, generator=seeded, dtype=torch.float32, device="cpu")

        keys = 260 if self.is_packed else _KEYS
        q, other = normal(1, 2, _ROWS, key_size).to(dtype), normal(1, 2, _ROWS, value_size)
        ramp = torch.linspace(0.5, 1.5, keys, dtype=torch.float32, device="cpu")[:, None]
        k, v = normal(1, 1, keys, key_size) * ramp, normal(1, 1, keys, value_size) / ramp
        v[:, :, 130:134] *= 2**-10
        bounds = [_bounds(ends) if self.is_packed else None for ends in _PACKED]
        made = rounding.tiles_of(k.to(dtype), v.to(dtype), bounds[1], self.encoding, None, None)
        operands = Operands(q, *made, *bounds, 3 + normal(2) if self.has_sinks else None)  # type: ignore[call-arg]
        options = Options(
            *(keys, value_size, *band(True, self.window, self.offset, _ROWS, keys)),
            *(key_size**-0.5, self.softcap, torch.float32 if self.is_partial else dtype, True),
            is_partial=self.is_partial,
        )
        of_rows = normal(*q.shape[:3])
        if self.is_backward:
            out, lse = reference.attend(operands, options, None)
            return *operands, *options, out.to(dtype), lse, other.to(dtype), of_rows, self.kernel
        earlier = tiles.laid_out(other, torch.float32, True), 4 + of_rows
        return *operands, *options, *(earlier if self.is_partial else (None, None)), self.kernel


def like(
    family: Any, sizes: Sizes, dtype: torch.dtype, options: Options, target: Target
) -> Attending:
    """A case that runs the same kernels as a call."""
    softcap, is_partial = 2.0 * (options.softcap > 0), options.is_partial
    form = Form(*sizes, dtype)
    return Attending(family.name, form, tiles.encoding_of(target), softcap, is_partial)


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


def of_rounding(target: Target) -> Iterator[Case]:
    forms = (_USUAL, False, False), (_NARROW, False, True), (_WIDE, True, False)
    for form, *options in forms if target.multiplies_fp8 else ():
        yield Rounding(form, tiles.encoding_of(target), *options).case()


def _calls(target: Target) -> Iterator[Attending]:
    every: tuple[tuple[Form, dict[str, Any]], ...] = (
        (_USUAL, {"has_sinks": True}),
        (_NARROW, {"offset": -20, "is_partial": True}),
        (_WIDE, {"offset": 0, "window": 70, "softcap": 2.0, "is_packed": True}),
    )
    families = own_families("attention", target) if target.multiplies_fp8 else []
    for family, (form, options) in itertools.product(families, every):
        yield Attending(family.name, form, tiles.encoding_of(target), **options)


def of_attending(target: Target) -> list[Case]:
    return [each.forward_case() for each in _calls(target)]


def of_gradients(target: Target) -> list[Case]:
    return [each.backward_case() for each in _calls(target)]
