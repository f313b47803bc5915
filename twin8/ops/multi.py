"""`multi_cast_transpose`."""

from collections.abc import Iterable, Sequence

import torch

from twin8.backends.devices import device_of, stores_fnuz
from twin8.common.formats import resolve_format
from twin8.common.tensor import Block, Fp8Tensor, Scaling, block_of, describe, scaling_of, unchecked
from twin8.ops import checks, conformance, tuning
from twin8.ops.cast_op import COMMON_SCHEMA, recipe_of
from twin8.ops.cast_problem import Operands, Recipe, problem_of
from twin8.ops.lookalikes import Lookalikes, are_plain
from twin8.ops.memo import Memo
from twin8.ops.multi_launch import PreparedBatch
from twin8.ops.packing import PackedResults, packed_results
from twin8.ops.reference import cast as reference
from twin8.ops.registry import PLAIN_TYPES, define_op, is_observed
from twin8.ops.views import layout_key

Tensor = torch.Tensor

_packings: Memo[PackedResults] = Memo()
_prepared: Memo[PreparedBatch] = Memo()
_latest: Memo[tuple[Lookalikes, PreparedBatch]] = Memo()


def multi_cast_transpose(
    xs: Iterable[Tensor],
    fmt: str | torch.dtype = "e4m3",
    *,
    scaling: Scaling = "tensor",
    scale: Sequence[Tensor | float] | Tensor | None = None,
    amax: Sequence[Tensor] | Tensor | None = None,
) -> list[tuple[Fp8Tensor, Fp8Tensor]]:
    """`cast_transpose` of each tensor, in few launches. Shapes and dtypes may differ.

    `scale` and `amax` have one entry for each tensor, in a sequence or a 1-d tensor. All the
    `q` are views of one allocation and all the `qt` of another, which lives as long as any does.
    """
    if isinstance(xs, Tensor) or not isinstance(xs, Iterable):
        raise TypeError(f"xs must be a sequence of tensors, got {describe(xs)}")
    xs, block = list(xs), block_of(scaling)
    scales, amaxes = _one_each("scale", scale, len(xs)), _one_each("amax", amax, len(xs))
    if not xs:
        resolve_format(fmt, False)
        return []
    checks.check_input("xs[0]", xs[0])
    recipe = Recipe(resolve_format(fmt, stores_fnuz(xs[0].device)), block)

    if batch := _repeated(recipe, xs, scales, amaxes):
        checks.claim_amaxes(amaxes, scales)
        packings, buffers = batch.results, batch.results.allocate(xs[0])
        batch(buffers, xs, scales, amaxes)
    else:
        scales = _checked_scales(xs, block, scales, amaxes)
        packings, buffers = _packed(recipe, xs), _multi(xs, *recipe.fmt, block, scales, amaxes)
    how = scaling_of(block)
    return [
        (unchecked(q, q_scale, how), unchecked(qt, qt_scale, how))
        for q, q_scale, qt, qt_scale in packings.views(buffers)
    ]


def _checked_scales(
    xs: list[Tensor], block: Block, scales: list[Tensor], amaxes: list[Tensor]
) -> list[Tensor]:
    """Checks every entry, and gives the scales as tensors."""
    device = xs[0].device
    for i, x in enumerate(xs):
        checks.check_input(f"xs[{i}]", x)
        checks.check_device(f"xs[{i}]", x, device)
    if scales:
        checks.check_scale_may_be_given(block)
    for i, each in enumerate(amaxes):
        checks.check_scalar(f"amax[{i}]", each, device)
    return [checks.scale_tensor(f"scale[{i}]", each, device) for i, each in enumerate(scales)]


def _repeated(
    recipe: Recipe, xs: list[Tensor], scales: list[Tensor], amaxes: list[Tensor]
) -> PreparedBatch | None:
    """The batch of an earlier call just like this. Checks in Python take longer than the casts."""
    tensors = [*xs, *scales, *amaxes]
    if torch.compiler.is_dynamo_compiling() or is_observed() or not are_plain(tensors):
        return None
    earlier = _latest.get(_outline(recipe, xs, scales, amaxes))
    return earlier[1] if earlier and earlier[0].matches(tensors) else None


def _outline(recipe: Recipe, xs: list[Tensor], *state: list[Tensor]) -> object:
    return device_of(xs[0]), recipe, *map(len, state), *map(Tensor.numel, xs)


def _one_each(name: str, given: object, count: int) -> list[Tensor]:
    if given is None:
        return []
    if not (isinstance(given, (list, tuple)) or (isinstance(given, Tensor) and given.ndim == 1)):
        raise TypeError(
            f"{name} must be a sequence or a 1-d tensor, with an entry for each of xs; got "
            f"{describe(given)}"
        )
    if len(given) != count:
        raise ValueError(f"{name} has {len(given)} entries, but xs has {count}")
    # Indexed: autograd forbids writing to the views that iteration gives.
    return [given[i] for i in range(count)] if isinstance(given, Tensor) else list(given)


def _packed(recipe: Recipe, xs: list[Tensor]) -> PackedResults:
    shapes = [x.shape for x in xs]
    if torch.compiler.is_compiling() or type(xs[0]) not in PLAIN_TYPES:
        return packed_results(recipe, shapes)  # sizes may be symbolic
    key = (recipe, *shapes)
    return _packings.get(key) or _packings.remember(key, packed_results(recipe, shapes))


def _allocate(
    xs: list[Tensor], dtype: torch.dtype, limit: float, block: Block, *_: object
) -> tuple[Tensor, ...]:
    return _packed(recipe_of(dtype, limit, block, True), xs).allocate(xs[0])


def _run(
    xs: list[Tensor],
    dtype: torch.dtype,
    limit: float,
    block: Block,
    scales: list[Tensor],
    amaxes: list[Tensor],
) -> tuple[Tensor, ...]:
    checks.claim_amaxes(amaxes, scales)
    recipe, device = recipe_of(dtype, limit, block, True), device_of(xs[0])
    packings = _packed(recipe, xs)
    buffers = packings.allocate(xs[0])

    def operands(i: int) -> Operands:
        return Operands(xs[i], scales[i] if scales else None, amaxes[i] if amaxes else None)

    if unlaunched := [i for i, x in enumerate(xs) if device is None or not x.numel()]:
        places = packings.views(buffers)
        for i in unlaunched:
            for place, result in zip(places[i], reference.cast(recipe, operands(i)), strict=False):
                if result is not None:
                    place.copy_(result)
    if device is None:
        return buffers

    key = (device, recipe, not scales, *map(layout_key, xs))
    batch = _prepared.get(key)
    if batch is None:
        problems = [problem_of(recipe, operands(i)) for i in range(len(xs))]
        batch = PreparedBatch(device, problems, packings, tuning.table_for(device.target))
        cases = [conformance.BatchCase(kind, recipe, not scales) for kind in {x.dtype for x in xs}]
        if all(conformance.passes_first_use(device, xs[0].device, case) for case in cases):
            _prepared.remember(key, batch)
    tensors = [*xs, *scales, *amaxes]
    repeatable = key in _prepared and not unlaunched and are_plain(tensors)
    if repeatable and not _repeated(recipe, xs, scales, amaxes):
        _latest.remember(_outline(recipe, xs, scales, amaxes), (Lookalikes(tensors), batch))
    batch(buffers, xs, scales, amaxes)
    return buffers


_multi = define_op(
    f"multi_cast_transpose(Tensor[] xs, {COMMON_SCHEMA}, Tensor[] scales, Tensor(a!)[] amaxes) "
    "-> (Tensor, Tensor, Tensor)",
    _run,
    _allocate,
)
