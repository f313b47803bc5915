"""The op behind `IntWeight.dequantize`."""

import math
from typing import Any

import torch

from twin8.common.formats import INPUT_KERNEL_NAMES
from twin8.common.target import Target
from twin8.ops.int_gemm import cases, reference
from twin8.ops.int_gemm.ordering import places_in
from twin8.ops.int_gemm.packing import ORDERS, Layout, repacked
from twin8.runtime.op import Op
from twin8.runtime.plan import Call, Steps, launch

STRIP_WAVES = 4  # one for each strip of a block


def reading(layout: Layout, dtype: torch.dtype) -> dict[str, int | str]:
    """The parameters of int_weights.cuh."""
    sizes = {"BITS": layout.bits, "GROUP": layout.group, "ZEROS": layout.has_zeros}
    return {**sizes, "FP4_BLOCK": layout.fp4_block, "INPUT": INPUT_KERNEL_NAMES[dtype]}


def in_order_of(target: Target, blocks: Any, layout: Layout) -> Steps:
    """Gives the blocks and their layout. Those in another order than the target's are copied."""
    if layout.order == (order := ORDERS[target.wave]):
        return blocks, layout
    copy = blocks.new_empty(blocks.shape)
    yield Call(lambda to, of: to.copy_(repacked(of, layout, order)), (copy, blocks))
    return copy, layout._replace(order=order)


def _plan(target: Target, out: Any, blocks: Any, beside: Any, sizes: Any, _: Any) -> Steps:
    blocks, layout = yield from in_order_of(target, blocks, Layout(*sizes))
    defines = reading(layout, torch.float16) | {"OUTPUT": INPUT_KERNEL_NAMES[out.dtype]}
    as_held = out.new_empty(out.shape) if layout.is_reordered else out
    arguments = {"blocks": blocks, "scales": None if layout.group else beside, "out": as_held}
    arguments |= {"channels": layout.channels, "k": layout.k}
    count, threads = math.prod(layout.shape[:2]), STRIP_WAVES * target.wave
    yield launch(target, "int_gemm/int_dequantize.cu", count, threads, defines, arguments)
    if layout.is_reordered:
        yield Call(_put_in_ordinary_order, (out, as_held, beside))
    yield cases.of_layout(layout, out_dtype=out.dtype).case()


def _put_in_ordinary_order(out: torch.Tensor, as_held: torch.Tensor, order: torch.Tensor) -> None:
    torch.index_select(as_held, 1, places_in(order), out=out)


dequantize_ints = Op(
    "dequantize_ints(Tensor blocks, Tensor? scale, int[] layout, ScalarType dtype) -> Tensor",
    results=lambda blocks, scale, layout, dtype: blocks.new_empty(layout[:2], dtype=dtype),
    plan=_plan,
    reference=lambda *given: reference.dequantize(given[0], given[1], Layout(*given[2])).to(
        given[3]
    ),
    cases=cases.of_dequantize,
)
