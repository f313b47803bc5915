"""Puts the ring into a model, and makes its positions and its loss those of the whole sequence."""

import copy
import dataclasses
import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

from twin8.common.torch_compat import never_compiled, tree_map_only
from twin8.distributed.batch import COUNT, IGNORED
from twin8.hf.context_parallel import attention, inputs
from twin8.hf.context_parallel.models import has_dynamic_rope, parts_of

Tensor = torch.Tensor
Forward = Callable[..., Any]


def prepare(root: torch.nn.Module, group: "dist.ProcessGroup") -> Callable[[], None]:
    """Checks the model, and gives what changes it."""
    parts_of(root)
    return functools.partial(_attach, root, attention.HeldGroup(group))


def _attach(root: torch.nn.Module, ring: attention.HeldGroup) -> None:
    model, decoder, attentions = parts_of(root)
    attention.register()
    shared, own = model.config, copy.copy(model.config)  # another model may hold the same one
    own._attn_implementation_internal = attention.NAME
    for module in root.modules():
        vars(module).update({name: own for name, x in vars(module).items() if x is shared})
    wrappers: dict[Any, Forward] = {
        each: _rotary for each in root.modules() if has_dynamic_rope(each)
    }
    wrappers[decoder] = _decoder
    if model is not model.base_model:
        wrappers[model] = _language_model
    for module, wrapper in wrappers.items():
        if "_twin8_ring" not in vars(module):  # not a hook, since PEFT calls `forward` itself
            wrapped = functools.partial(wrapper, module, module.forward)
            module.forward = functools.update_wrapper(wrapped, module.forward)
    for module in *wrappers, *attentions:
        vars(module)["_twin8_ring"] = ring


@never_compiled
def _by_name(forward: Forward, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    names = list(inspect.signature(forward).parameters) if args else []
    return dict(**dict(zip(names[: len(args)], args, strict=True)), **kwargs)


def _decoder(decoder: Any, forward: Forward, /, *args: Any, **kwargs: Any) -> Any:
    given = _by_name(forward, args, kwargs)
    inputs.check(decoder, given, decoder._twin8_ring.group)
    # Without a mask, transformers takes the jump between a rank's chunks for a new document.
    if given.get("attention_mask") is None:
        given["attention_mask"] = torch.ones_like(given["position_ids"], dtype=torch.bool)
    return forward(**given | {"use_cache": False})


def _language_model(model: Any, forward: Forward, /, *args: Any, **kwargs: Any) -> Any:
    given, group = _by_name(forward, args, kwargs), model._twin8_ring.group
    inputs.check(model, given, group)
    # Some models would shift any labels again, so none gets to see them.
    _, labels, count = (given.pop(name, None) for name in ("labels", "shift_labels", COUNT))
    output = forward(**given | {"use_cache": False})
    if labels is None:
        return output
    logits, ignored = output[0], given.get("ignore_index", IGNORED)
    total = model.loss_function(
        logits, labels, logits.shape[-1], shift_labels=labels, ignore_index=ignored, **{COUNT: 1}
    )
    loss = _whole_loss(total, (labels != ignored).sum(), count, group)
    if isinstance(output, tuple):
        return loss, *output
    return dataclasses.replace(output, loss=loss)


@never_compiled
def _whole_loss(total: Tensor, own_count: Tensor, count: Any, group: "dist.ProcessGroup") -> Any:
    """The same on every rank. The mean of the ranks' gradients is the unsharded model's."""
    sums = torch.stack((total.detach().double(), own_count.to(total.device, torch.float64)))
    dist.all_reduce(sums, group=group)
    whole, counted = sums.to(total.dtype)
    loss = whole + (total - total.detach()) * group.size()
    return loss / (counted if count is None else float(count))


def _rotary(rotary: Any, forward: Forward, /, *args: Any, **kwargs: Any) -> Any:
    """Shows it the largest position of any rank, as one more token."""
    given = _by_name(forward, args, kwargs)
    own = given["position_ids"]
    last = _largest(own, rotary._twin8_ring.group).expand(*own.shape[:-1], 1)
    angles = forward(**given | {"position_ids": torch.cat((own, last), -1)})
    return tree_map_only(Tensor, lambda x: x[..., :-1, :].contiguous(), angles)


@never_compiled
def _largest(positions: Tensor, group: "dist.ProcessGroup") -> Tensor:
    largest = positions.amax()
    dist.all_reduce(largest, dist.ReduceOp.MAX, group)
    return largest
