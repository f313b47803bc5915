"""The backward pass of a norm. Its forward pass is the prologue of a cast."""

import functools
import math
from collections.abc import Iterator
from typing import Any

import torch

from twin8.common.formats import INPUT_KERNEL_NAMES
from twin8.common.target import Target
from twin8.common.tensor import ceil_div, matrix_shape
from twin8.ops.cast.launches import sum_columns
from twin8.ops.views import aligned
from twin8.runtime.conformance import Case, noise, rounded
from twin8.runtime.op import Op
from twin8.runtime.plan import Steps, launch

Tensor = torch.Tensor

_WIDEST_VECTOR, _CHUNKS = 8, 2
_MOST_THREADS, _THREADS_PER_SM = 512, 1024


def _results(grad: Any, x: Any, weight: Any, *rest: Any) -> tuple[Any, ...]:
    *_, norm, _, _, of_weights = rest
    of_weight = weight.new_empty(weight.shape) if of_weights else None
    has_bias = of_weights and norm == "layer"
    of_bias = weight.new_empty(weight.shape, dtype=torch.float32) if has_bias else None
    return x.new_empty(x.shape), of_weight, of_bias


def _plan(target: Target, results: Any, grad: Any, x: Any, weight: Any, *rest: Any) -> Steps:
    (grad_x, *sums), (through, norm, eps, zero_centred, _) = results, rest
    rows, cols = math.prod(x.shape[:-1]), int(x.shape[-1])
    vector = math.gcd(cols, _WIDEST_VECTOR)
    threads = min(ceil_div(cols, vector * _CHUNKS * target.wave) * target.wave, _MOST_THREADS)
    blocks = min(rows, target.multiprocessors * min(_THREADS_PER_SM // threads, 16))
    partials = [each and x.new_empty((blocks, cols), dtype=torch.float32) for each in sums]

    tensors = {"grad": grad, "x": x, "weight": weight}
    dtypes = zip(("GRAD", "INPUT", "WEIGHT"), tensors.values(), strict=True)
    defines: dict[str, Any] = {name: INPUT_KERNEL_NAMES[each.dtype] for name, each in dtypes}
    defines |= {"COLS": cols, "VECTOR": vector, "CHUNKS": ceil_div(cols, vector * threads)}
    defines |= {"CENTRES": norm == "layer", "ZERO_CENTRED": zero_centred}
    arguments = {"through": through and (yield from aligned(through, x.dtype)), "grad_x": grad_x}
    for name, each in tensors.items():
        arguments[name] = yield from aligned(each)
    arguments |= {"weight_sums": partials[0], "bias_sums": partials[1]}
    arguments |= {"rows": rows, "blocks": blocks, "eps": eps}
    yield launch(target, "norm/norm_gradients.cu", blocks, threads, defines, arguments)
    yield from (sum_columns(*pair, target) for pair in zip(partials, sums, strict=True) if pair[0])
    dtypes_given = tuple(each.dtype for each in tensors.values())
    yield _case(dtypes_given, cols, norm, zero_centred)


def _reference(grad: Tensor, x: Tensor, weight: Tensor, *rest: Any) -> tuple[Any, ...]:
    through, norm, eps, zero_centred, of_weights = rest
    of_x, of_weight, of_bias = in_fp32(grad, x, weight, eps, zero_centred, norm == "layer")
    of_x = of_x if through is None else of_x + through
    return (
        of_x.to(x.dtype).contiguous(),
        of_weight.to(weight.dtype) if of_weights else None,
        of_bias if of_weights and norm == "layer" else None,
    )


def in_fp32(
    grad: Tensor, x: Tensor, weight: Tensor, eps: float, zero_centred: bool, centres: bool = False
) -> tuple[Tensor, ...]:
    """The gradients of x, of the weight and of a bias."""
    grad, x, gain = grad.float(), x.float(), weight.float() + zero_centred
    x = x - x.mean(-1, keepdim=True) if centres else x
    inverse = (x.square().mean(-1, keepdim=True) + eps).rsqrt()
    unit, of_unit = x * inverse, grad * gain
    of_x = of_unit - unit * (of_unit * unit).mean(-1, keepdim=True)
    of_x = of_x - of_unit.mean(-1, keepdim=True) if centres else of_x
    terms = (each.reshape(matrix_shape(x.shape)) for each in (grad * unit, grad))
    return of_x * inverse, *(each.sum(0, dtype=torch.float64).float() for each in terms)


def _inputs(dtypes: tuple[torch.dtype, ...], cols: int, norm: str, zero_centred: bool) -> Any:
    grad, x, through, weight = (noise(19, cols, seed=seed).asinh() for seed in range(4))
    tensors = map(torch.Tensor.to, (grad, x, weight[0], through), (*dtypes, dtypes[1]))
    return *tensors, norm, 1e-2, zero_centred, True


@functools.cache  # a partial equals only itself, and an equal case is not checked again
def _case(*settings: Any) -> Case:
    return Case(functools.partial(_inputs, *settings), rounded)


def _cases(target: Target) -> Iterator[Case]:
    bf16, f16, f32 = torch.bfloat16, torch.float16, torch.float32
    yield _case((bf16, bf16, bf16), 4096, "rms", False)
    yield _case((bf16, f32, f32), 1100, "rms", True)
    yield _case((f16, f16, f32), 197, "layer", False)


# `through` is added to x's gradient. The last argument asks for the weight's and a bias's.
norm_gradients = Op(
    "norm_gradients(Tensor grad, Tensor x, Tensor weight, Tensor? through, str norm, float? eps, "
    "bool zero_centred, bool of_weights) -> (Tensor, Tensor, Tensor)",
    results=_results,
    plan=_plan,
    reference=_reference,
    cases=_cases,
)
