"""Runs a model as far as one of its blocks, skipping the blocks whose outputs it has kept.

Each run starts from the model's own forward, so a block gets just the masks, positions and other
arguments that the model makes for it. A block is an item of a list of modules, such as a decoder
layer, or a layer that is called from outside any.
"""

import contextlib
import copy
import functools
import inspect
import sys
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any

import torch

from twin8.common.errors import first_line
from twin8.common.torch_compat import version_of
from twin8.nn.autotune.dry_run import DryRun
from twin8.nn.calibration.batches import Batch
from twin8.nn.calibration.memo import Call, Kept, Lender, kept_output
from twin8.nn.calibration.residence import Residence
from twin8.nn.calibration.tensors import moved, tensors_in
from twin8.nn.selection import heads_in
from twin8.ops.int_gemm.weight import IntWeight

Module = torch.nn.Module
Watcher = Callable[[Batch, Sequence[Any]], None]  # takes the arguments of a layer's call

_LISTS = (torch.nn.ModuleList, torch.nn.ModuleDict, torch.nn.Sequential)


class _Stop(BaseException):
    """Ends a run. A model's own `except Exception` must not catch it."""


class Replay(DryRun):
    """Use it inside `prepared`. The layers in `done` run with those weights."""

    def __init__(
        self, model: Module, batches: Sequence[Batch], done: Mapping[Module, Sequence[IntWeight]]
    ) -> None:
        self.model, self._batches, self.residence = model, batches, Residence(model, done)
        devices = [each.device for each in model.parameters() if not each.is_meta]
        self._device = devices[0]
        used = *devices, self.residence.gpu
        self.gpus = {each for each in used if each and each.type == "cuda"}
        self._calls: list[list[Call]] = [[] for _ in batches]  # each run's first calls
        self._seed = torch.get_rng_state()
        self._ends_at_head = False

    @contextlib.contextmanager
    def prepared(self, layers: Collection[Module]) -> Iterator[None]:
        """Everything that it does to the model is undone afterwards."""
        with contextlib.ExitStack() as undo:
            undo.enter_context(self.sandbox())
            undo.enter_context(torch.no_grad())
            if "torch._dynamo" in sys.modules:
                undo.enter_context(torch.compiler.set_stance("force_eager"))
            self._uncalled = set(layers)
            for module in {*_blocks_in(self.model), *layers}:
                vars(module)["forward"] = _patched(self._call, module)
            for head in {h for each in self.model.named_modules() for h in heads_in(*each)}:
                vars(head)["forward"] = _patched(self._call_head, head)
            for module in self.model.modules():
                module.training = False
                if getattr(config := vars(module).get("config"), "use_cache", None) is True:
                    undo.callback(setattr, config, "use_cache", True)
                    config.use_cache = False  # type: ignore[union-attr]
            yield

    def survey(self, index: int) -> Counter[Module]:
        """How often that batch calls each block, in order."""
        self._run(index, None, 0, {})
        if not index:
            self._ends_at_head = self._calls_before_head == len(self._called)
        return Counter(self._called)

    def run_through(self, block: Module, count: int, watchers: Mapping[Module, Watcher]) -> None:
        """Runs every batch until it has called the block `count` times."""
        for index, calls in enumerate(self._calls):
            if any(call.block is block for call in calls):
                calls.clear()
            self._run(index, block, count, watchers)
        self.residence.hold(block)  # in case no batch called it

    def _run(
        self, index: int, target: Module | None, count: int, watchers: Mapping[Module, Watcher]
    ) -> None:
        self._batch, self._known = self._batches[index], self._calls[index]
        self._target, self._calls_left, self._watchers = target, count, watchers
        self._called: list[Module] = []
        self._calls_before_head: int | None = None
        self._lender, self._keeps = Lender(), target is not None
        args, kwargs = moved(copy.deepcopy(self._batch[:2]), self._device)
        torch.set_rng_state(self._seed)  # every run of a batch must be the same
        try:
            with self._lender:
                self.model(*args, **kwargs)
                self._end_keeping()
        except _Stop:
            pass
        except torch.OutOfMemoryError:
            raise
        except Exception as error:
            raise ValueError(
                f"the model fails on calibration batch {index}, and is unchanged: "
                f"{type(error).__name__}: {first_line(error)}"
            ) from error

    def _call_head(self, _: Module, forward: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        """No logits are computed, except to learn whether a layer comes after them."""
        is_first_run = self._target is None and self._batch is self._batches[0]
        if self._calls_before_head is None:
            self._calls_before_head = len(self._called)
        if self._ends_at_head or (is_first_run and not self._uncalled):
            self._end_keeping()
            raise _Stop
        return forward(*args, **kwargs)

    def _end_keeping(self) -> None:
        """What follows will change, once the target is quantized."""
        if self._keeps:
            self._lender.sweep()
        self._keeps = False

    def _call(self, module: Module, forward: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        if self._lender.reads is not None:  # it is part of a running block
            return self._watched(module, forward, args, kwargs)
        position = len(self._called)
        self._called.append(module)
        is_new = position >= len(self._known)
        if not is_new:
            block, kept = self._known[position]
            if block is not module:
                raise RuntimeError("it called its layers in another order than the last time")
            if kept:
                return self._lender.lend(*kept)
        if module is self._target:
            self._end_keeping()
        # The next batch will need the target again, and the blocks that cannot be skipped.
        self.residence.hold(module, [self._target, *(c.block for c in self._known if not c.output)])

        gpu, reads = self.residence.gpu_for(module), list[Kept]()
        self._lender.reads = reads
        try:
            args, kwargs = (moved(args, gpu), moved(kwargs, gpu)) if gpu else (args, kwargs)
            before = _state_of(module, args, kwargs) if is_new and self._keeps else {}
            output = self._watched(module, forward, args, kwargs)
            if module is self._target:
                self._calls_left -= 1
                if not self._calls_left:
                    raise _Stop
            if is_new and self._keeps:
                has_effects = _state_of(module, args, kwargs).keys() != before.keys()
                kept = None if has_effects else kept_output(output, on_cpu=bool(gpu))
                self._known.append(Call(module, kept))
                if kept:
                    return self._lender.lend(*kept)
                for each in reads:
                    each.is_needed = True
            return moved(output, torch.device("cpu")) if gpu else output
        finally:
            self._lender.reads = None

    def _watched(self, module: Module, forward: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        self._uncalled.discard(module)
        if module in self._watchers:
            self._watchers[module](self._batch, _in_order(module, args, kwargs))
        return forward(*args, **kwargs)


def _patched(call: Callable[..., Any], module: Module) -> Callable[..., Any]:
    forward = module.forward

    @functools.wraps(forward)  # some models read their blocks' signatures
    def patched(*args: Any, **kwargs: Any) -> Any:
        return call(module, forward, args, kwargs)

    return patched


def _in_order(layer: Module, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Sequence[Any]:
    if not kwargs:
        return args
    own = getattr(layer, "_own_class", type(layer)).forward
    return inspect.signature(own).bind(layer, *args, **kwargs).args[1:]


def _blocks_in(module: Module) -> Iterator[Module]:
    for child in module.children():
        if isinstance(module, _LISTS) and not isinstance(child, _LISTS):
            yield child
        else:
            yield from _blocks_in(child)


def _state_of(block: Module, *arguments: object) -> dict[tuple[int, int | None], torch.Tensor]:
    """The tensors that a block could write to, or leave for a later block, and their versions."""
    attributes = [
        value
        for module in block.modules()
        for name, value in vars(module).items()
        if isinstance(value, torch.Tensor) or not name.startswith("_")
    ]
    return {(id(each), version_of(each)): each for each in tensors_in((arguments, attributes))}
