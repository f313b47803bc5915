"""Runs a model on example inputs, and undoes what that does to its state."""

import contextlib
import copy
import itertools
import random
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch

from twin8.common.tensor import describe
from twin8.common.torch_compat import buffers_of, children_of, local_part, replace_tables, tree_map
from twin8.nn.scaling import DelayedScaling

Tensor = torch.Tensor
Module = torch.nn.Module


class DryRun:
    def __init__(self, model: Module, example: object) -> None:
        self.model, self._arguments = model, _arguments_in(example)
        _check_can_run(model)
        tensors = itertools.chain(model.parameters(), model.buffers())
        self.gpus = {tensor.device for tensor in tensors if tensor.is_cuda}

    def forward(self) -> None:
        """As a step of training would, if the model is in that mode, but it saves no tensor."""
        args, kwargs = tree_map(_copy, self._arguments)
        forgetful = torch.autograd.graph.saved_tensors_hooks(lambda _: None, _nothing_was_saved)
        with torch.set_grad_enabled(self.model.training), forgetful:
            self.model(*args, **kwargs)

    @contextlib.contextmanager
    def sandbox(self) -> Iterator[None]:
        """Undoes what happens to random states, and to modules' classes, attributes and buffers."""
        with contextlib.ExitStack() as undo:
            undo.enter_context(torch.inference_mode(False))
            undo.enter_context(torch.random.fork_rng([gpu.index for gpu in self.gpus]))
            undo.callback(random.setstate, random.getstate())
            undo.callback(np.random.set_state, np.random.get_state())
            copies: dict[int, Tensor] = {}
            for module in self.model.modules():
                undo.callback(_restore, module, type(module), dict(vars(module)))
                _give_copies(module, copies)
            yield


def _arguments_in(example: object) -> tuple[tuple[Any, ...], dict[str, Any]]:
    if isinstance(example, Mapping | tuple | list) and not example:
        raise ValueError("autotune needs example inputs of the model, but it is empty")
    if isinstance(example, Mapping):
        return (), dict(example)
    if isinstance(example, tuple | list | Tensor):
        return (example,) if isinstance(example, Tensor) else tuple(example), {}
    raise TypeError(
        "autotune must be example inputs of the model: a tuple of its arguments, or a dict of them "
        f"by name; got {describe(example)}"
    )


def _check_can_run(model: Module) -> None:
    wrappers = (torch.nn.parallel.DistributedDataParallel, torch.nn.DataParallel)
    parameters = list(model.parameters())
    if isinstance(model, wrappers) or any(local_part(each) is not each for each in parameters):
        raise ValueError("autotune must come before DistributedDataParallel or fully_shard")
    if any(map(torch.nn.parameter.is_lazy, parameters)):
        raise ValueError("autotune needs a model whose lazy modules have run; call it once first")
    if any(each.is_meta for each in parameters):
        raise ValueError(
            "autotune runs the model, but it has parameters on the meta device; put it on the "
            "device that it will run on, or use min_features instead"
        )


def _copy(argument: object) -> object:
    """A forward pass may write to a tensor, or extend a KV cache."""
    if isinstance(argument, Tensor):
        return argument.clone()
    return copy.deepcopy(argument) if is_cache(argument) else argument


def is_cache(argument: object) -> bool:
    return hasattr(argument, "get_seq_length")


def _nothing_was_saved(_: object) -> Tensor:
    raise RuntimeError("autotune cannot run a model whose forward pass takes gradients")


def _give_copies(module: Module, copies: dict[int, Tensor]) -> None:
    buffers = dict(buffers_of(module))
    for name, buffer in buffers.items():
        if buffer is not None:
            if id(buffer) not in copies:
                copies[id(buffer)] = buffer.clone()
            buffers[name] = copies[id(buffer)]
    replace_tables(module, buffers=buffers, children=dict(children_of(module)))
    if isinstance(module, DelayedScaling):
        module.amax = module.amax.clone()


def _restore(module: Module, kind: type, attributes: dict[str, Any]) -> None:
    vars(module).clear()
    vars(module).update(attributes)
    module.__class__ = kind
