"""The op of the GEMM with integer weights."""

from typing import Any

import torch

from twin8.common.target import Target
from twin8.common.tensor import BY_ROW
from twin8.ops.gemm.plan import plan
from twin8.ops.gemm.problem import K_TILE, Options, Tensors, gemm_of
from twin8.ops.int_gemm import cases, reference
from twin8.ops.int_gemm.dequantize import in_order_of
from twin8.ops.int_gemm.ordering import gathered
from twin8.ops.int_gemm.packing import Layout
from twin8.runtime.op import Op
from twin8.runtime.plan import Steps


def parse(*arguments: Any) -> tuple[Tensors, Options, str | None]:
    """An operand whose scales are used up before the epilogue counts as having blocks."""
    (x, blocks, scale, bias, sizes, act, out_dtype, request), used_up = arguments, (1, K_TILE)
    layout = Layout(*sizes)
    w_block = used_up if layout.group else BY_ROW
    options = Options(used_up, w_block, act, out_dtype, False, ints=layout)
    return Tensors(x, None, blocks, scale, bias), options, request


def _plan(target: Target, out: Any, *arguments: Any) -> Steps:
    tensors, options, request = parse(*arguments)
    blocks, layout = yield from in_order_of(target, tensors.w, options.ints)
    tensors = tensors._replace(w=blocks)
    if layout.is_reordered and tensors.x.dtype != torch.float32:
        x = yield from gathered(target, tensors.x, tensors.w_scale)
        tensors, layout = tensors._replace(x=x, w_scale=None), layout._replace(is_reordered=0)
        options = options._replace(follows_gather=True)
        yield cases.of_gathering(target)
    gemm = gemm_of(tensors, options._replace(ints=layout), target)

    def rerun(operands: Tensors, kernel: str) -> Any:
        return int_linear(operands.x, *operands[2:], layout, *options[2:4], kernel)

    yield from plan(gemm, out, request, cases.like, rerun)


# `scale` is `IntWeight._beside`, so for a weight in activation order it is that order.
int_linear = Op(
    "int_linear(Tensor x, Tensor blocks, Tensor? scale, Tensor? bias, int[] layout, str? act, "
    "ScalarType out_dtype, str? kernel) -> Tensor",
    results=lambda x, *rest: x.new_empty((*x.shape[:-1], rest[3][0]), dtype=rest[5]),
    plan=_plan,
    reference=lambda *arguments: reference.linear(*parse(*arguments)[:2]),
    cases=cases.of_gemm,
)
