"""The op of the FP8 GEMM."""

from typing import Any

from twin8.common.target import Target
from twin8.ops.gemm import cases, reference
from twin8.ops.gemm.plan import plan
from twin8.ops.gemm.problem import Options, Tensors, gemm_of
from twin8.runtime.op import Op
from twin8.runtime.plan import Steps


def parse(*arguments: Any) -> tuple[Tensors, Options, str | None]:
    x_block, w_block, *settings, request, over_tokens = arguments[5:]
    options = Options(tuple(x_block), tuple(w_block), *settings, over_tokens)  # type: ignore[call-arg]
    return Tensors(*arguments[:5]), options, request


def _results(*arguments: Any) -> Any:
    (x, _, w, *_), options, _ = parse(*arguments)
    return x.new_empty((*x.shape[:-1], w.shape[0]), dtype=options.out_dtype)


def _plan(target: Target, out: Any, *arguments: Any) -> Steps:
    tensors, options, request = parse(*arguments)

    def rerun(operands: Tensors, kernel: str) -> Any:
        return fp8_linear(*operands, *options[:5], kernel, options.over_tokens)

    return plan(gemm_of(tensors, options, target), out, request, cases.like, rerun)


fp8_linear = Op(
    "linear(Tensor x, Tensor x_scale, Tensor w, Tensor w_scale, Tensor? bias, int[] x_block, "
    "int[] w_block, str? act, ScalarType out_dtype, bool fast_accum, str? kernel, "
    "bool over_tokens=False) -> Tensor",
    results=_results,
    plan=_plan,
    reference=lambda *arguments: reference.linear(*parse(*arguments)[:2]),
    cases=cases.every,
)
