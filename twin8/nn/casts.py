"""The casts and GEMMs of one call of a layer, according to its recipe."""

from typing import NamedTuple

import torch

from twin8.backends.devices import stores_fnuz
from twin8.common.formats import ENCODINGS, INPUT_KERNEL_NAMES, resolve_format
from twin8.common.tensor import BY_ROW, Block
from twin8.distributed.fsdp import GatheredWeight
from twin8.ops import checks
from twin8.ops.cast.op import layer_cast
from twin8.ops.cast.transpose import transpose
from twin8.ops.gemm.op import fp8_linear

Tensor = torch.Tensor

# The scaling of every operand, and the format of gradients. One scale needs e5m2's range.
RECIPES: dict[str, tuple[Block, str]] = {
    "rowwise": (BY_ROW, "e4m3"),
    "tensorwise": ((), "e5m2"),
    "delayed": ((), "e5m2"),
}


def check_recipe(recipe: object) -> None:
    if not isinstance(recipe, str) or recipe not in RECIPES:
        raise ValueError(f'recipe must be "rowwise", "tensorwise" or "delayed", got {recipe!r}')


class Quantized(NamedTuple):
    """FP8 codes and their scale. `ABSENT` is two Nones, which autograd can save as well."""

    data: Tensor
    scale: Tensor


ABSENT = Quantized(None, None)  # type: ignore[arg-type]


class State(NamedTuple):
    """The tensors of a `DelayedScaling`. Without them, a scale is measured."""

    scale: Tensor | None = None
    history: Tensor | None = None
    amax: Tensor | None = None


class Prologue(NamedTuple):
    """The norm or activation that is fused in front of a cast, and its operands besides x."""

    act_input: Tensor | None = None
    up: Tensor | None = None
    weight: Tensor | None = None
    bias: Tensor | None = None
    kind: str = "plain"
    act: str | None = None
    eps: float | None = None


MEASURED, _PLAIN, _DBIAS = State(), Prologue(), Prologue(kind="dbias")


class Casts(NamedTuple):
    block: Block
    grad_fmt: str
    dtype: torch.dtype  # of every GEMM's output

    def input(
        self, x: Tensor, state: State, transposed: bool, prologue: Prologue = _PLAIN
    ) -> tuple[Quantized, Quantized]:
        return self._cast(x, "e4m3", state, transposed, prologue)[:2]

    def grad(
        self, grad: Tensor, state: State, transposed: bool, dbias: bool
    ) -> tuple[Quantized, Quantized, Tensor | None]:
        """With `dbias`, the third result is the bias's gradient."""
        prologue = _DBIAS if dbias else _PLAIN
        return self._cast(grad, self.grad_fmt, state, transposed or dbias, prologue)

    def gated_grad(
        self, grad: Tensor, state: State, transposed: bool, prologue: Prologue
    ) -> tuple[Quantized, Quantized]:
        return self._cast(grad, self.grad_fmt, state, transposed, prologue)[:2]

    def weight(self, weight: Tensor, transposed: bool = False) -> tuple[Quantized, Quantized]:
        """Cast and measured on every call, since nothing tells a layer that it has changed.

        If it is not `transposed`, the second has only a scale, for `weight_again`.
        """
        if isinstance(weight, GatheredWeight):
            w, w_t = _dense(weight), ABSENT
        else:
            w, w_t, _ = self._cast(weight, "e4m3", MEASURED, transposed, _PLAIN, padded=False)
        return w, w_t if transposed else Quantized(ABSENT.data, w.scale)

    def weight_again(self, saved: Tensor, scale: Tensor) -> Quantized:
        """The transposed weight for dgrad: the codes that fprop kept, or else a new cast."""
        if saved.dtype in ENCODINGS:
            return Quantized(saved, scale)
        flipped = saved.t()
        if self.block or isinstance(saved, GatheredWeight):
            return self.weight(flipped)[0]
        # Not as a portable format, which would take the scale to be in OCP units.
        dtype = resolve_format("e4m3", stores_fnuz(saved.device)).dtype
        settings = False, None, dtype, False, self.block, scale, None, False, None
        return Quantized(*layer_cast(flipped, *_PLAIN, *settings)[:2])

    def fprop(self, x: Quantized, w: Quantized, bias: Tensor | None) -> Tensor:
        return self._gemm(x, w, bias, False)

    def dgrad(self, grad: Quantized, w_t: Quantized) -> Tensor:
        return self._gemm(grad, w_t, None, False)

    def wgrad(self, left: Quantized, right: Quantized) -> Tensor:
        """Both operands are transposed, so K is the token count, padded with zeros."""
        return self._gemm(left, right, None, True)

    def _gemm(self, a: Quantized, b: Quantized, bias: Tensor | None, is_wgrad: bool) -> Tensor:
        blocks = self.block, self.block
        return fp8_linear(*a, *b, bias, *blocks, None, self.dtype, False, None, is_wgrad)  # type: ignore[no-any-return]

    def _cast(
        self,
        x: Tensor,
        fmt: str,
        state: State,
        transposed: bool,
        prologue: Prologue,
        padded: bool = True,
    ) -> tuple[Quantized, Quantized, Tensor | None]:
        if state.scale is not None:
            checks.check_scalar("a delayed scale", state.scale, x.device)
        dtype, block = resolve_format(fmt, stores_fnuz(x.device)).dtype, self.block
        stored, scales = (dtype, True, block), (state.scale, state.amax)
        q, q_scale, qt, qt_scale, grad_bias = layer_cast(
            x, *prologue, transposed, state.history, *stored, *scales, padded and transposed, None
        )
        flipped = Quantized(qt, qt_scale if block else q_scale) if transposed else ABSENT
        return Quantized(q, q_scale), flipped, grad_bias if prologue.kind == "dbias" else None


CASTS = {
    recipe: {dtype: Casts(*settings, dtype) for dtype in INPUT_KERNEL_NAMES}
    for recipe, settings in RECIPES.items()
}


def _dense(weight: GatheredWeight) -> Quantized:
    codes = weight.codes
    return Quantized(codes if codes.is_contiguous() else transpose(codes.t()), weight.scale)
