"""The casts and GEMMs of one call of a layer, according to its recipe."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from twin8.backends.devices import stores_fnuz
from twin8.common.formats import ENCODINGS, INPUT_KERNEL_NAMES, resolve_format
from twin8.common.tensor import BY_ROW, Block
from twin8.distributed.fsdp import GatheredWeight
from twin8.ops import checks
from twin8.ops.cast.op import layer_cast
from twin8.ops.cast.problem import Shard
from twin8.ops.cast.transpose import transpose
from twin8.ops.gemm.op import fp8_linear

Tensor = torch.Tensor

# The scaling of activations and gradients, and the gradients' format. One scale needs e5m2's range.
RECIPES: dict[str, tuple[Block, str]] = {
    "rowwise": (BY_ROW, "e4m3"),
    "tensorwise": ((), "e5m2"),
    "delayed": ((), "e5m2"),
    "blockwise": ((1, 128), "e4m3"),
}


def check_recipe(recipe: object) -> None:
    if not isinstance(recipe, str) or recipe not in RECIPES:
        raise ValueError(
            f'recipe must be "rowwise", "tensorwise", "delayed" or "blockwise", got {recipe!r}'
        )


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

    kind: str = "plain"
    act: str | None = None
    act_input: Tensor | None = None
    up: Tensor | None = None
    weight: Tensor | None = None
    bias: Tensor | None = None
    eps: float | None = None
    zero_centred: bool = False
    branch: Tensor | None = None  # the norm is of x + branch
    sources: Tensor | None = None  # a gather is of x[sources]
    factors: Tensor | None = None  # and each row of a weighted one is multiplied by its own


MEASURED, PLAIN, DBIAS = State(), Prologue(), Prologue("dbias")


class Cast(NamedTuple):
    """What a cast gives."""

    q: Quantized
    flipped: Quantized
    column_sums: Any  # with DBIAS
    sum: Any  # with a branch


class Casts(NamedTuple):
    block: Block
    grad_fmt: str
    dtype: torch.dtype  # of every GEMM's output
    group: str | None = None  # under tensor parallelism, that of the ranks that agree on scales
    sharded: str | None = None  # what they share out: "out" or "in" features, or "tokens"

    def weight_block(self) -> Block:
        return (128, 128) if self.block == (1, 128) else self.block

    def input(self, x: Tensor, state: State, transposed: bool, prologue: Prologue = PLAIN) -> Cast:
        return self._of_tokens(x, "e4m3", state, transposed, prologue, "in")

    def grad(self, grad: Tensor, state: State, transposed: bool, prologue: Prologue) -> Cast:
        transposed = transposed or prologue.kind == "dbias"
        return self._of_tokens(grad, self.grad_fmt, state, transposed, prologue, "out")

    def weight(
        self, parts: Sequence[Tensor], transposed: bool = False
    ) -> tuple[Quantized, Quantized]:
        """One matrix of their rows. It is cast on every call, since nothing tells of a change.

        If it is not `transposed`, the second has only a scale, for `dgrad`.
        """
        if _are_gathered(parts, self.weight_block()):
            w = _joined_codes(parts)
        else:
            stored = _fp8("e4m3", parts[0]), True, self.weight_block()
            shard = self.shard("out", "in", transposed)
            w, w_t, _, _ = _cast(parts, PLAIN, stored, MEASURED, transposed, shard=shard)
        return w, w_t if transposed else Quantized(ABSENT.data, w.scale)

    def fprop(self, x: Quantized, w: Quantized, bias: Tensor | None) -> Tensor:
        # Gathered parts keep their own scales.
        w_block = BY_ROW if w.scale.ndim and not self.block else self.weight_block()
        return self._gemm(x, w, w_block, bias)

    def dgrad(self, grad: Quantized, saved: Sequence[Tensor], scale: Tensor) -> Tensor:
        """`saved` is the transposed codes that fprop kept, or else the parts, to cast again."""
        first, block = saved[0], self.weight_block()
        if first.dtype in ENCODINGS:
            return self._gemm(grad, Quantized(first, scale), block)
        if block == (128, 128) and _are_gathered(saved, block):
            w = _joined_codes(saved)
            return self._gemm(grad, Quantized(transpose(w.data), w.scale.t().contiguous()), block)
        if not block and _are_gathered(saved, block):  # a GEMM cannot change its scale along K
            columns = grad.data.split([len(each) for each in saved], -1)
            terms = [
                self._gemm(Quantized(data, grad.scale), _joined_codes([part.t()]), block)
                for data, part in zip(columns, saved, strict=True)
            ]
            return sum(terms[1:], terms[0])
        # Gathered scales of rows do not transpose, so such a weight's real values are cast again.
        # A given scale is in the encoding's own units, and a portable format would take OCP's.
        stored, state = (_fp8("e4m3", first), bool(block), block), State(None if block else scale)
        flipped = [each.t() for each in saved]
        shard = self.shard("in", "out", False) if block else None
        w_t = _cast(flipped, PLAIN, stored, state, join_dim=1, shard=shard).q
        return self._gemm(grad, w_t, block)

    def wgrad(self, left: Quantized, right: Quantized) -> Tensor:
        """Both operands are transposed, so K is the token count, padded with zeros."""
        return self._gemm(left, right, self.block, over_tokens=True)

    def _gemm(
        self,
        a: Quantized,
        b: Quantized,
        b_block: Block,
        bias: Any = None,
        over_tokens: bool = False,
    ) -> Tensor:
        blocks = self.block, b_block
        return fp8_linear(*a, *b, bias, *blocks, None, self.dtype, False, None, over_tokens)  # type: ignore[no-any-return]

    def _of_tokens(
        self, x: Tensor, fmt: str, state: State, transposed: bool, prologue: Prologue, cols: str
    ) -> Cast:
        if state.scale is not None:
            checks.check_scalar("a delayed scale", state.scale, x.device)
        # Delayed scales agree when they are updated. Codes that are gathered cannot wait for that.
        is_agreed = state.scale is not None and self.sharded != "tokens"
        shard = None if is_agreed else self.shard("tokens", cols, transposed)
        stored = _fp8(fmt, x), True, self.block
        return _cast([x], prologue, stored, state, transposed, transposed, shard=shard)

    def shard(self, rows: str, cols: str, transposed: bool) -> Shard | None:
        """Of a matrix with those axes, if a scale of it spans ranks. A block never does."""
        if self.group is None or self.sharded not in (rows, cols):
            return None
        dim = int(self.sharded == cols)
        spans = not self.block or (self.block == BY_ROW and (dim or transposed))
        return Shard(self.group, dim) if spans else None


CASTS = {
    recipe: {dtype: Casts(*settings, dtype) for dtype in INPUT_KERNEL_NAMES}
    for recipe, settings in RECIPES.items()
}


def unscaled(x: Tensor, prologue: Prologue, dtype: torch.dtype) -> tuple[Tensor, Any]:
    """The prologue's value in a dtype that is wider than FP8, and its sum."""
    cast = _cast([x], prologue, (dtype, False, ()))
    return cast.q.data, cast.sum


def _fp8(fmt: str, x: Tensor) -> torch.dtype:
    return resolve_format(fmt, stores_fnuz(x.device)).dtype


def _cast(
    parts: Sequence[Tensor],
    prologue: Prologue,
    stored: tuple[torch.dtype, bool, Block],
    state: State = MEASURED,
    transposed: bool = False,
    padded: bool = False,
    join_dim: int = 0,
    shard: Shard | None = None,
) -> Cast:
    """`stored` is the result's dtype, whether its format is a portable one, and its block."""
    kind, act, act_input, up, weight, bias, eps, zero_centred, branch, sources, factors = prologue
    x, second, third = [*parts] + [None] * (3 - len(parts))
    q, q_scale, qt, qt_scale, column_sums, total = layer_cast(
        *(x, act_input, up, weight, bias, kind, act, eps, transposed, state.history),
        *(*stored, state.scale, state.amax, padded, None),
        *(zero_centred, branch, second, third, join_dim, sources, factors, *(shard or (None, 0))),
    )
    return Cast(
        Quantized(q, q_scale),
        Quantized(qt, qt_scale if stored[2] else q_scale) if transposed else ABSENT,
        column_sums if kind == "dbias" else None,
        None if branch is None else total,
    )


def _are_gathered(parts: Sequence[Tensor], block: Block) -> bool:
    """Whether their codes can be joined as they are. If not, a cast reads their real values."""
    if False in [isinstance(each, GatheredWeight) and each.block == block for each in parts]:
        return False
    return not (block and [each for each in parts[:-1] if each.shape[0] % block[0]])


def _joined_codes(parts: Sequence[Any]) -> Quantized:
    """Of weights that FSDP has gathered in FP8."""
    codes = [p.codes if p.codes.is_contiguous() else transpose(p.codes.t()) for p in parts]
    if len(parts) == 1:
        return Quantized(codes[0], parts[0].scale.contiguous())
    joined = torch.cat([each.view(torch.uint8) for each in codes]).view(codes[0].dtype)
    scales = [p.scale if p.block else p.scale.expand(len(p), 1) for p in parts]
    return Quantized(joined, torch.cat(scales))
