"""The ops of the grouped GEMMs. `offsets` is int32 [groups]: where each group ends."""

from typing import Any

import torch

from twin8.common.target import Target
from twin8.common.tensor import BY_ROW
from twin8.ops.gemm.plan import say_once
from twin8.ops.gemm.problem import K_TILE, Options, Tensors, recoding_may_change
from twin8.ops.grouped import cases, plan, reference
from twin8.ops.int_gemm.ordering import gathered
from twin8.ops.int_gemm.packing import ORDERS, Layout, repacked
from twin8.ops.views import aligned
from twin8.runtime.op import Op
from twin8.runtime.plan import Call, NothingToLaunchError, Steps

Parsed = tuple[Tensors, Any, Options, str | None]  # with the offsets and the kernel


def _parse_fp8(*arguments: Any) -> Parsed:
    offsets, x_block, w_block, out_dtype, kernel = arguments[5:]
    options = Options(tuple(x_block), tuple(w_block), None, out_dtype, False)
    return Tensors(*arguments[:5]), offsets, options, kernel


def _parse_ints(x: Any, *arguments: Any) -> Parsed:
    *stacks, offsets, sizes, out_dtype, kernel = arguments
    layout, used_up = Layout(*sizes), (1, K_TILE)  # as in the dense op
    options = Options(used_up, used_up if layout.group else BY_ROW, None, out_dtype, False)
    return Tensors(x, None, *stacks), offsets, options._replace(ints=layout), kernel


def _parse_wgrad(*arguments: Any) -> Parsed:
    offsets, block, out_dtype, kernel = arguments[4:]
    options = Options(tuple(block), tuple(block), None, out_dtype, False, over_tokens=True)
    return Tensors(*arguments[:4], None), offsets, options, kernel  # type: ignore[call-arg]


def _empty(given: Tensors, offsets: Any, options: Options, _: object) -> Any:
    if options.over_tokens:
        shape = offsets.shape[0], given.x.shape[0], given.w.shape[0]
    else:
        shape = given.x.shape[0], options.ints[0] if options.ints else given.w.shape[1]  # type: ignore[assignment]
    return given.x.new_empty(shape, dtype=options.out_dtype)


def _reference(given: Tensors, offsets: Any, options: Options, _: object = None) -> Any:
    return (reference.by_k if options.over_tokens else reference.by_rows)(given, offsets, options)


def _by_reference(options: Options, out: Any, offsets: Any, *tensors: Any) -> None:
    out.copy_(_reference(Tensors(*tensors), offsets, options))


def _repack(copy: Any, blocks: Any, layout: Layout, order: int) -> None:
    for own, matrix in zip(copy, blocks, strict=True):
        own.copy_(repacked(matrix, layout, order))


def _plan(target: Target, out: Any, given: Tensors, offsets: Any, *rest: Any) -> Steps:
    options, kernel = rest
    if not given.w.numel() or given.x.dtype == torch.float32:
        raise NothingToLaunchError
    if why := _obstacle(target, given, options):
        say_once(f"{why}, so a grouped GEMM runs a group at a time in fp32, and waits for the GPU")
        yield from (Call(_by_reference, (options, out, offsets, *given)), cases.WITHOUT_KERNELS)
        return
    if options.ints and options.ints.order != (order := ORDERS[target.wave]):
        yield Call(
            _repack, (copy := given.w.new_empty(given.w.shape), given.w, options.ints, order)
        )
        given, options = (
            given._replace(w=copy),
            options._replace(ints=options.ints._replace(order=order)),
        )
    if options.ints and options.ints.is_reordered:
        x = yield from gathered(target, given.x, given.w_scale, (yield from aligned(offsets)))
        given = given._replace(x=x, w_scale=None)
    steps = plan.by_k if options.over_tokens else plan.by_rows
    variant = yield from steps(target, out, given, offsets, options, kernel)
    yield cases.like(given, options, str(variant))


def _obstacle(target: Target, given: Tensors, options: Options) -> str | None:
    if not (options.ints or target.multiplies_fp8):
        return f"{target.card} has no FP8 tensor cores"
    if any(recoding_may_change(each, target) for each in (given.x, given.w)):
        return f"{target.card} lacks some values of the other vendor's FP8 encoding"
    return None


def _define(schema: str, parse: Any) -> Op:
    name = schema.partition("(")[0]
    return Op(
        f"{schema}, ScalarType out_dtype, str? kernel) -> Tensor",
        results=lambda *arguments: _empty(*parse(*arguments)),
        plan=lambda target, out, *arguments: _plan(target, out, *parse(*arguments)),
        reference=lambda *arguments: _reference(*parse(*arguments)),
        cases=lambda target: (case for case in cases.every(target) if case.op == name),
    )


# x is [M, K], with a scale for the tensor or with blocks of one row. w is [groups, N, K], and its
# scale has three dimensions too. The bias is [groups, N]. Rows that are in no group give zeros.
grouped_fp8_linear = _define(
    "grouped_linear(Tensor x, Tensor x_scale, Tensor w, Tensor w_scale, Tensor? bias, "
    "Tensor offsets, int[] x_block, int[] w_block",
    _parse_fp8,
)

grouped_int_linear = _define(
    "grouped_int_linear(Tensor x, Tensor blocks, Tensor? scale, Tensor? bias, Tensor offsets, "
    "int[] layout",
    _parse_ints,
)

# `a[:, run] @ b[:, run].T` for each group, whose run must be a whole number of K tiles, and not 0.
grouped_wgrad = _define(
    "grouped_wgrad(Tensor a, Tensor a_scale, Tensor b, Tensor b_scale, Tensor offsets, int[] block",
    _parse_wgrad,
)
