"""The autograd nodes of fused modules. Each pass of a node is one plan."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from twin8.nn.casts import State, unscaled
from twin8.nn.functions import Call, check_first_order, needs_gradient
from twin8.nn.fusion.context import Backward, Forward, Gathered, Settings
from twin8.nn.fusion.stages import Mlp, Norm, Projection
from twin8.ops import checks
from twin8.ops.residual import add_residual
from twin8.ops.rope import rope, rope_gradients
from twin8.runtime.cache import run

Tensor = torch.Tensor
Results = tuple[Any, ...]


class LoneMlp(NamedTuple):
    """From x to the MLP's output."""

    mlp: Mlp
    # Under tensor parallelism: that of its output, if it is a DTensor, and whether a plain input
    # is this rank's share of the tokens.
    mesh: Any = None
    takes_share: bool = False

    def gather(self, into: Gathered) -> None:
        self.mlp.gather(into)

    def forward(self, f: Forward) -> Results:
        return (self.mlp.forward(f, *f.take(1))[0],)

    def backward(self, b: Backward, grad: Tensor) -> None:
        b.give(0, self.mlp.backward(b, grad))


class BeforeAttention(NamedTuple):
    """From x, cos and sin to q, k and v.

    It returns x too, so that the residual connection's gradient comes back through this node, and
    the norm's kernel adds it.
    """

    norm: Norm
    qkv: Projection
    head_dim: int
    head_norms: tuple[Norm, ...]  # none, or those of q and k, which differ only in their weights

    def gather(self, into: Gathered) -> None:
        self.norm.gather(into)
        self.qkv.gather(into)
        for norm in self.head_norms:
            norm.gather(into)

    def forward(self, f: Forward) -> Results:
        x, cos, sin = f.take(3)
        joined, norm_weight, weights = self.project(f, x)
        f.save(x, norm_weight, joined if self.head_norms else None, cos, sin, *weights)
        heads = tuple(width // self.head_dim for width in f.widths[0])
        return x, *rope(joined, heads, cos, sin, *weights, *self.head_norm())

    def project(self, f: Forward, x: Tensor) -> tuple[Tensor, Any, list[Any]]:
        """It gives [q | k | v], the norm's weight, and those of the QK-norms."""
        norm = self.norm.prologue(f, x)
        joined, _ = self.qkv.forward(f, x, norm)
        weights: list[Any] = f.take(2) if self.head_norms else [None, None]
        for weight in weights if self.head_norms else ():
            checks.check_beside("a QK-norm's weight", weight, (self.head_dim,), x)
        return joined, norm.weight, weights

    def backward(self, b: Backward, through: Tensor, *grads: Tensor) -> None:
        x, weight, joined, *rotation = b.restore(7)
        at = b.take(len(self.head_norms))
        of_weights = b.wants(at, len(self.head_norms))
        grad, both = rope_gradients(*grads, joined, of_weights, *rotation, *self.head_norm())
        if of_weights:
            b.give(at, *(both.narrow(0, i * self.head_dim, self.head_dim) for i in range(2)))
        b.give(0, self.norm.backward(b, self.qkv.backward(b, grad), [x, weight], through))

    def head_norm(self) -> tuple[float, bool]:
        first = self.head_norms[0] if self.head_norms else None
        return (first.eps, first.zero_centred) if first else (0.0, False)


class AfterAttention(NamedTuple):
    """From x and attention's output to the layer's. As in Gemma, each branch may end in a norm.

    Without an MLP, it gives the residual stream and its norm, for an MoE block to go on with.
    """

    out: Projection
    after_out: Norm | None
    norm: Norm
    mlp: Mlp | None
    after_mlp: Norm | None

    def gather(self, into: Gathered) -> None:
        for stage in self:
            if stage is not None:
                stage.gather(into)

    def forward(self, f: Forward) -> Results:
        return self.finish(f, *f.take(2))

    def finish(self, f: Forward, x: Tensor, attended: Tensor) -> Results:
        branch = _ended(f, self.after_out, self.out.forward(f, attended)[0], x)
        norm = self.norm.prologue(f, x, branch)
        if self.mlp is None:
            y, x = unscaled(x, norm, x.dtype)
        else:
            y, x = self.mlp.forward(f, x, norm, adds_sum=self.after_mlp is None)
        f.save(x, norm.weight)
        if self.after_mlp:
            y = add_residual(x, _ended(f, self.after_mlp, y, x))
        return (y,) if self.mlp else (x, y)

    def backward(self, b: Backward, through: Tensor, *of_normed: Tensor) -> None:
        grad = self.after_mlp.backward(b, through, b.restore(2)) if self.after_mlp else through
        of_norm = b.restore(2)
        grad = self.mlp.backward(b, grad) if self.mlp else of_normed[0]
        grad = self.norm.backward(b, grad, of_norm, through)
        b.give(0, grad)
        if self.after_out:
            grad = self.after_out.backward(b, grad, b.restore(2))
        b.give(1, self.out.backward(b, grad))


def _ended(f: Forward, norm: Norm | None, branch: Tensor, x: Tensor) -> Tensor:
    """The branch as it is added to x."""
    checks.check_beside("a residual branch", branch, x.shape, x)
    if norm is None:
        return branch
    prologue = norm.prologue(f, branch)
    f.save(branch, prologue.weight)
    return unscaled(branch, prologue, f.dtype)[0]


def apply(block: Any, modules: Any, dtype: torch.dtype, *inputs: Tensor) -> Results:
    """Gives a block's outputs. `dtype` is that of its GEMMs' outputs."""
    gathered = Gathered(modules, dtype, *inputs)
    block.gather(gathered)
    tensors, calls, widths = gathered.tensors, gathered.calls, tuple(gathered.widths)
    if needs_gradient(*tensors):
        return _Node.apply(block, calls, widths, *tensors)  # type: ignore[no-any-return,no-untyped-call]
    casts, wanted = calls[0][0].casts if calls else None, (False,) * len(tensors)
    settings = Settings(dtype, casts, False, wanted, widths, tuple(gathered.methods))
    return _run_forward(block, settings, calls, tensors)[0]  # type: ignore[no-any-return]


class _Node(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, block: Any, calls: list[list[Call]], widths: Any, *tensors: Any) -> Any:
        keeps_weights = False not in [call.keeps_weight for joined in calls for call in joined]
        casts = calls[0][0].casts
        settings = Settings(casts.dtype, casts, keeps_weights, ctx.needs_input_grad[3:], widths)
        outputs, saved = _run_forward(block, settings, calls, tensors)
        ctx.block, ctx.settings, ctx.calls = block, settings, calls
        ctx.save_for_backward(*saved)
        return outputs

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> Any:
        check_first_order()
        states = [[call.grad_state for call in joined] for joined in ctx.calls]
        shared = [each for joined in states for each in _shared(joined)]
        operands = grads[0], list(grads[1:]), list(ctx.saved_tensors), shared
        results = run(_backward, (ctx.block, ctx.settings), *operands)
        _record_in_all(states)
        return None, None, None, *results


def _run_forward(
    block: Any, settings: Settings, calls: list[list[Call]], tensors: Sequence[Any]
) -> Results:
    states = [[call.input_state for call in joined] for joined in calls]
    shared = [each for joined in states for each in joined[0]]  # they have all seen the same input
    results = run(_forward, (block, settings), tensors[0], list(tensors[1:]), shared)
    _record_in_all(states)
    return results


def _forward(block: Any, settings: Settings, x: Tensor, rest: Any, states: Any) -> Results:
    f = Forward(settings, [x, *rest], states)
    return block.forward(f), tuple(f.saved)


def _backward(block: Any, settings: Settings, grad: Tensor, *lists: Any) -> Results:
    b = Backward(settings, lists[1], lists[2])
    block.backward(b, grad, *lists[0])
    return b.finish()


def _shared(states: list[State]) -> State:
    """After steps that were not fused, each delayed scale covers only its own layer's gradient."""
    scale: Any = states[0].scale
    for other in states[1:]:
        scale = None if other.scale is None else torch.maximum(scale, other.scale)
    return State(scale, states[0].history, states[0].amax)


def _record_in_all(states: list[list[State]]) -> None:
    """Joined layers use the first one's state. The others get its amax too, for an unfused call."""
    for first, *others in states:
        for other in others:
            if first.amax is not None and other.amax is not None:
                other.amax.clamp_min_(first.amax)
