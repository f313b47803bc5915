"""`convert`."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import torch
import torch.distributed as dist

from twin8.common.tensor import describe
from twin8.distributed.fsdp import check_fp8_all_gather
from twin8.distributed.ranks import check_group, check_on_every_rank
from twin8.nn import autotune as autotuning
from twin8.nn import extensions, replacement, selection
from twin8.nn.casts import check_recipe
from twin8.nn.layer import Recipe
from twin8.nn.report import Report, Times
from twin8.nn.scaling import check_settings

Module = torch.nn.Module


def convert(
    model: Module,
    recipe: str = "rowwise",
    *,
    skip: selection.Skip = None,
    min_features: int = 0,
    autotune: tuple[Any, ...] | Mapping[str, Any] | torch.Tensor | None = None,
    fuse: bool = True,
    fp8_all_gather: bool = False,
    history: int = 1024,
    margin: int = 0,
    context_parallel: "dist.ProcessGroup | None" = None,
) -> Report:
    """Makes a model's `nn.Linear` and `Conv1D` layers and its experts compute in FP8, in place.

    Modules and parameters stay the objects that they were. The output head, tied weights, routers
    and adapters are left alone. After an error, the model is unchanged.

    Args:
        recipe: "rowwise", "tensorwise", "blockwise", or "delayed", which needs
            `twin8.update_scales`.
        skip: more to leave: globs of module names, or `f(name, module) -> bool`.
        min_features: leaves a layer unless both of its sides are this large.
        autotune: example arguments of the model. Only layers that they show to be faster in FP8
            are replaced, and a decoder layer that can be fused is judged as one. Experts are
            not timed, and are always replaced. Under torch.distributed, every rank must make the
            call.
        fuse: fuses Llama-style decoder layers and MLPs, and a causal language model's loss.
        fp8_all_gather: has FSDP2 gather the weights in FP8, except those of experts. It makes
            new parameters, so it must come before `fully_shard` and the optimizer.
        history: for the "delayed" recipe, how many steps' maxima a scale covers.
        margin: for that recipe, the powers of two of room to leave above the largest of them.
        context_parallel: a process group, whose ranks all make the call. Attention in a model of
            transformers then runs as a ring, and the model takes each rank's
            `twin8.distributed.shard_batch`.
    """
    if not isinstance(model, Module):
        raise TypeError(f"model must be a torch.nn.Module, got {describe(model)}")
    ring_steps = [] if context_parallel is None else _prepare_ring(model, context_parallel)
    check_recipe(recipe)
    check_settings(history, margin)
    if (settings := Recipe(recipe, history, margin)) != Recipe(recipe) and recipe != "delayed":
        raise ValueError(f'history and margin are for recipe="delayed", got {recipe!r}')
    for name, flag in (("fuse", fuse), ("fp8_all_gather", fp8_all_gather)):
        if flag not in (True, False):
            raise TypeError(f"{name} must be True or False, got {describe(flag)}")
    fates = selection.fates(model, skip, min_features)
    eligible, experts = selection.chosen(model, fates)
    if not ring_steps:  # a converted or frozen model may still take the ring
        selection.check_any(fates, "convert")
    if fp8_all_gather:
        check_fp8_all_gather(model, eligible)

    units, notes = replacement.units_of(model, eligible, fuse)
    times: dict[str, Times] = {}
    if autotune is not None:
        replace = functools.partial(replacement.replace, recipe=settings)
        judged = replacement.with_decoder_layers(model, units) if fuse else units
        losers, times = autotuning.compare(model, autotune, judged, recipe, replace)
        fates |= losers
        units = [unit for unit in units if losers.keys().isdisjoint(unit.layers)]
    replacement.replace(units, settings, fp8_all_gather)
    for name in experts:
        replacement.replace_experts(model.get_submodule(name), recipe)
    for step in ring_steps:
        step()
    decoder_layers = replacement.fuse_layers(model) if fuse else {}
    for hook in extensions.fused_model_hooks if fuse and (units or experts) else ():
        hook(model)
    mlps = [unit.name for unit in units if unit.act]
    return Report(model, recipe, fates, mlps, notes, times, decoder_layers)


def _prepare_ring(model: Module, group: "dist.ProcessGroup") -> list[Callable[[], None]]:
    """Changes nothing yet. If one rank's model is refused, every rank raises."""
    steps: list[Callable[[], None]] = []

    def prepare() -> str:
        steps.extend(hook(model, group) for hook in extensions.context_parallel_hooks)
        return f"a {type(model).__name__}"

    check_group(group)
    check_on_every_rank(prepare, group)
    return steps
