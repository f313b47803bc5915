"""A cross-entropy that computes in fp32, but reads and writes only the logits' own dtype."""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch

from twin8.common.formats import INPUT_KERNEL_NAMES
from twin8.common.target import Target
from twin8.ops.views import aligned
from twin8.runtime.conformance import Case, noise
from twin8.runtime.op import Op
from twin8.runtime.plan import Steps, launch

Tensor = torch.Tensor

_THREADS, _FINISH_THREADS = 256, 1024
_REFERENCE_ELEMENTS = 2**22  # that it converts to fp32 at a time


def cross_entropy(
    logits: Tensor, labels: Tensor, ignore_index: int, *, shift: bool, mean: bool
) -> Tensor:
    """The fp32 sum or mean of the rows' losses. A label out of range makes it NaN.

    Args:
        logits: `[..., vocabulary]`, in fp32, fp16 or bf16.
        labels: int64 on the same device, one for each row, in any shape.
        shift: gives each row the next label along the last dimension, and ignores the last rows.
    """
    is_tracked = torch.is_grad_enabled() and logits.requires_grad
    arguments = logits, labels, ignore_index, shift, mean
    return _WithGradient.apply(*arguments) if is_tracked else forward_op(*arguments)[0]  # type: ignore[no-any-return,no-untyped-call]


class _WithGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, logits: Tensor, *others: Any) -> Any:
        loss, *saved = forward_op(logits, *others)
        ctx.save_for_backward(logits, *saved)
        return loss

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        if torch.is_grad_enabled():
            raise RuntimeError(
                "twin8's cross-entropy has no second derivative, so its backward pass cannot take "
                "create_graph=True; compute the loss from the logits yourself"
            )
        return gradient_op(*ctx.saved_tensors, grad), None, None, None, None


def _results(logits: Any, labels: Any, *_: Any) -> tuple[Any, ...]:
    """The loss and its divisor; then each row's peak and total, and its column or -1 if ignored."""
    rows = math.prod(logits.shape[:-1])
    if labels.numel() != rows:
        raise ValueError(f"{rows} rows of logits need as many labels, got {labels.numel()}")
    floats = [logits.new_empty(shape, dtype=torch.float32) for shape in ((), (), (rows, 2))]
    return *floats, logits.new_empty((rows,), dtype=torch.int32)


def _plan(
    target: Target, out: Any, logits: Any, labels: Any, ignore_index: int, shift: bool, mean: bool
) -> Steps:
    loss, divisor, softmaxes, targets = out
    logits = yield from aligned(logits)
    labels = yield from aligned(labels)
    of_rows = {"losses": softmaxes.new_empty(targets.shape), "targets": targets}
    length = labels.shape[-1] if shift else 0
    of_labels = {"labels": labels, "length": length, "ignore_index": ignore_index}
    yield _by_row(target, "cross_entropy", logits, softmaxes=softmaxes, **of_rows, **of_labels)
    arguments = {**of_rows, "loss": loss, "divisor": divisor, "rows": targets.numel(), "mean": mean}
    yield launch(target, "cross_entropy/cross_entropy_finish.cu", 1, _FINISH_THREADS, {}, arguments)


def _gradient_plan(
    target: Target, out: Any, logits: Any, divisor: Any, softmaxes: Any, targets: Any, grad: Any
) -> Steps:
    logits = yield from aligned(logits)
    saved = {"divisor": divisor, "softmaxes": softmaxes, "targets": targets}
    yield _by_row(target, "cross_entropy_gradient", logits, **saved, grad=grad, out=out)


def _by_row(target: Target, name: str, logits: Any, **others: Any) -> Any:
    *leading, cols = logits.shape
    defines = {"INPUT": INPUT_KERNEL_NAMES[logits.dtype]}
    arguments = {"logits": logits, "cols": cols, **others}
    path = f"cross_entropy/{name}.cu"
    return launch(target, path, math.prod(leading), _THREADS, defines, arguments)


def _in_pieces(logits: Tensor, *of_rows: Tensor) -> Any:
    cols = logits.shape[-1]
    tensors = logits.reshape(-1, cols), *of_rows
    return zip(*(t.split(max(_REFERENCE_ELEMENTS // cols, 1)) for t in tensors), strict=True)


def _reference(
    logits: Tensor, labels: Tensor, ignore_index: int, shift: bool, mean: bool
) -> tuple[Tensor, ...]:
    _, _, softmaxes, _ = _results(logits, labels)
    if shift:
        labels = torch.nn.functional.pad(labels, (0, 1), value=ignore_index)[..., 1:]
    labels, cols = labels.reshape(-1), logits.shape[-1]
    counts, is_wrong = labels != ignore_index, (labels < 0) | (labels >= cols)
    columns, chosen = labels.masked_fill(is_wrong, 0), softmaxes.new_empty(labels.shape)
    for x, its_columns, its_chosen, its_softmaxes in _in_pieces(logits, columns, chosen, softmaxes):
        peak = x.amax(1, keepdim=True).float().clamp(min=torch.finfo(torch.float32).min)
        its_softmaxes[:, :1], its_softmaxes[:, 1] = peak, (x - peak).exp_().sum(1)
        its_chosen[:, None] = x.gather(1, its_columns[:, None])
    softmaxes.masked_fill_(is_wrong[:, None], math.nan).masked_fill_(~counts[:, None], 0)
    total = (softmaxes[:, 0] - chosen + softmaxes[:, 1].log()).where(counts, 0).sum()
    divisor = counts.sum().float() if mean else torch.ones_like(total)
    return total / divisor, divisor, softmaxes, columns.where(counts, -1).int()


def _gradient_reference(
    logits: Tensor, divisor: Tensor, softmaxes: Tensor, targets: Tensor, grad: Tensor
) -> Tensor:
    out, scale = logits.new_empty(logits.shape), grad / divisor
    pieces = _in_pieces(logits, softmaxes, targets[:, None], out.view(-1, logits.shape[-1]))
    for x, its_softmaxes, columns, its_out in pieces:
        weights = (x - its_softmaxes[:, :1]).exp_().div_(its_softmaxes[:, 1:])
        weights.scatter_add_(1, columns.clamp(min=0).long(), weights.new_full(columns.shape, -1))
        its_out.copy_(weights.mul_(scale).masked_fill_(columns < 0, 0))
    return out


def _example(dtype: torch.dtype, cols: int, shift: bool) -> tuple[Any, ...]:
    logits = (3 * noise(2, 3, cols).tanh() - 5).to(dtype)
    logits[..., 1::5] = -math.inf
    labels = torch.tensor([[2, 0, 7], [cols - 1, 7, cols - 2]], device="cpu")
    return logits, labels, 7, shift, shift


def _gradient_example(*settings: Any) -> tuple[Any, ...]:
    arguments = _example(*settings)
    return arguments[0], *_reference(*arguments)[1:], arguments[0].new_tensor(3000).float()


def _close(got: Tensor, want: Tensor) -> Tensor:
    """Exponentials are approximate, so a result may round the other way, even if subnormal."""
    if not want.is_floating_point():
        return got != want
    return ~got.isclose(want, max(1e-5, torch.finfo(want.dtype).eps), 1e-7)


def _cases(example: Callable[..., Any], _: Target) -> list[Case]:
    """Rows that are all edge, and misaligned ones that take several steps."""
    return [
        Case(functools.partial(example, dtype, cols, shift), _close, "cross_entropy")
        for dtype in INPUT_KERNEL_NAMES
        for cols, shift in ((9011, True), (15, False))
    ]


forward_op = Op(
    "cross_entropy(Tensor logits, Tensor labels, int ignore_index, bool shift, bool mean)"
    " -> (Tensor, Tensor, Tensor, Tensor)",
    results=_results,
    plan=_plan,
    reference=_reference,
    cases=functools.partial(_cases, _example),
)

gradient_op = Op(
    "cross_entropy_gradient(Tensor logits, Tensor divisor, Tensor softmaxes, Tensor targets,"
    " Tensor grad) -> Tensor",
    results=lambda logits, *_: logits.new_empty(logits.shape),
    plan=_gradient_plan,
    reference=_gradient_reference,
    cases=functools.partial(_cases, _gradient_example),
)
