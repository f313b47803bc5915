"""One op for every cast that a layer makes. Its caller has checked the arguments.

It takes no float that it can do without: with `dynamic=True`, torch.compile makes each a symbol,
and fails when two autograd functions share one.
"""

import torch

from twin8.common.formats import ENCODINGS, PORTABLE_FORMATS, resolve_format
from twin8.common.tensor import Block
from twin8.ops.cast_op import define_cast, recipe_of
from twin8.ops.cast_problem import Operands, Recipe

Tensor = torch.Tensor

_PORTABLE_LIMITS = dict(
    resolve_format(name, fnuz) for name in PORTABLE_FORMATS for fnuz in (False, True)
)


def _parse(
    x: Tensor,
    act_input: Tensor | None,
    up: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    kind: str,
    act: str | None,
    eps: float | None,
    transpose: bool,
    history: Tensor | None,
    dtype: torch.dtype,
    portable: bool,
    block: Block,
    scale: Tensor | None,
    amax: Tensor | None,
) -> tuple[Recipe, Operands]:
    limit = _PORTABLE_LIMITS[dtype] if portable else ENCODINGS[dtype].max
    recipe = recipe_of(dtype, limit, block, transpose, kind, act, eps or 0.0, up is not None)
    return recipe, Operands(x, scale, amax, act_input, weight, bias, up, history)


layer_cast = define_cast(
    "layer_cast",
    "Tensor x, Tensor? act_input, Tensor? up, Tensor? weight, Tensor? bias, str kind, str? act, "
    "float? eps, bool transpose, Tensor? history",
    5,
    _parse,
    "ScalarType dtype, bool portable, int[] block",
)
