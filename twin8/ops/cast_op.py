"""What every cast shares behind its function: common arguments, the op, and the choice of path."""

from collections.abc import Callable
from typing import Any

import torch

from twin8.backends.devices import device_of, stores_fnuz
from twin8.common.formats import Format, resolve_format
from twin8.common.tensor import Block, Fp8Tensor, Scaling, block_of, scaling_of, unchecked
from twin8.ops import checks, conformance, tuning
from twin8.ops.cast_launch import PreparedCast, Results
from twin8.ops.cast_problem import RESULTS, Fusion, Operands, Recipe, problem_of
from twin8.ops.memo import Memo
from twin8.ops.reference import cast as reference
from twin8.ops.registry import define_op
from twin8.ops.views import aligned, layout_key

Tensor = torch.Tensor

COMMON_SCHEMA = "ScalarType dtype, float limit, int[] block"

_prepared: Memo[PreparedCast] = Memo()
_recipes: Memo[Recipe] = Memo()


def common_arguments(
    x: Tensor,
    fmt: str | torch.dtype,
    scaling: Scaling,
    scale: Tensor | float | None,
    amax: Tensor | None,
) -> tuple[torch.dtype, float, Block, Tensor | None, Tensor | None]:
    """The arguments that every cast's op ends with."""
    device, block = x.device, block_of(scaling)
    stored = resolve_format(fmt, stores_fnuz(device))
    if scale is not None:
        if block:
            checks.check_scale_may_be_given(block)
        scale = checks.scale_tensor("scale", scale, device)
    if amax is not None:
        checks.check_scalar("amax", amax, device)
    return stored.dtype, stored.max, block, scale, amax


def define_cast(
    name: str,
    own_schema: str,
    results: int,
    parse: Callable[..., tuple[Recipe, Operands]],
    format_schema: str = COMMON_SCHEMA,
) -> Callable[..., Any]:
    """Defines an op that gives the first of RESULTS. `parse` takes the op's arguments."""

    def run(*arguments: object) -> Results:
        return _run(*parse(*arguments))[:results]

    def fake(*arguments: object) -> Results:
        recipe, (x, *_) = parse(*arguments)
        buffers = recipe.results(x.shape, x.dtype)
        made = {key: x.new_empty(b.shape, dtype=b.dtype) for key, b in buffers.items()}
        return tuple(made.get(key) for key in RESULTS[:results])

    arguments = f"{own_schema}, {format_schema}, Tensor? scale, Tensor(a!)? amax"
    return define_op(f"{name}({arguments}) -> ({', '.join(['Tensor'] * results)})", run, fake)


def as_q(results: tuple[Tensor, ...], block: Block) -> Fp8Tensor:
    return unchecked(results[0], results[1], scaling_of(block))


def as_pair(results: tuple[Tensor, ...], block: Block) -> tuple[Fp8Tensor, Fp8Tensor]:
    scaling = scaling_of(block)
    q = unchecked(results[0], results[1], scaling)
    return q, unchecked(results[2], results[3 if block else 1], scaling)


def _run(recipe: Recipe, operands: Operands) -> Results:
    x, scale, amax, act_input, weight, bias, up, history = operands
    if amax is not None:
        checks.claim_amax(amax, scale)
    if up is not None:  # kernels know one layout for gate and up
        x, act_input = (aligned(x), None) if act_input is None else (x, aligned(act_input))
        operands = Operands(x, scale, amax, act_input, None, None, aligned(up), history)
    device = device_of(x)
    key: tuple[object, ...] = (device, recipe, layout_key(x), scale is None, history is None)
    if act_input is not None:
        key += layout_key(act_input)
    if weight is not None:
        operands = _with_dense_vectors(operands, weight, bias)
        key += (weight.dtype, bias is None or bias.dtype)
    cast = _prepared.get(key)
    if cast is None:
        if device is None or x.numel() == 0:  # without elements there is nothing to launch
            return reference.cast(recipe, operands)
        problem = problem_of(recipe, operands)
        cast = PreparedCast(device, problem, tuning.table_for(device.target))
        if conformance.passes_first_use(
            device, x.device, conformance.case_like(problem, cast.plan)
        ):
            _prepared.remember(key, cast)
    return cast(operands)


def _with_dense_vectors(operands: Operands, weight: Tensor, bias: Tensor | None) -> Operands:
    """Kernels read a norm's weight and bias in wide loads of one dtype. Copying them is cheap."""
    dtype = weight.dtype if bias is None or bias.dtype == weight.dtype else torch.float32

    def dense(vector: Tensor) -> Tensor:
        return aligned(vector if vector.dtype == dtype else vector.detach().to(dtype))

    return Operands(
        *operands[:4], dense(weight), bias if bias is None else dense(bias), *operands[6:]
    )


def recipe_of(
    dtype: torch.dtype, limit: float, block: Block, transpose: bool, *fusion: Any
) -> Recipe:
    """From an op's arguments. Building the tuples anew would take a tenth of a call's time."""
    key = (dtype, limit, *block, transpose, *fusion)
    return _recipes.get(key) or _recipes.remember(
        key, Recipe(Format(dtype, limit), tuple(block), transpose, Fusion(*fusion))
    )
