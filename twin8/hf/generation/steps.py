"""The decode steps of one call of `generate`.

Their graph lives only as long as the call. A capture takes about as long as one eager step, and in
return no graph can outlast the weights, adapters, batch or cache that it was captured for.

The loop waits for each token, and then takes about 0.3 ms to ask for the next step. So a replay
starts ahead of that wait, on the inputs that the loop is sure to give unless the text has ended.
"""

import logging
import os
import warnings
import weakref
from typing import Any, cast

import torch
from transformers.cache_utils import DynamicCache
from transformers.generation.stopping_criteria import StoppingCriteriaList

from twin8.backends.devices import device_of
from twin8.common.errors import first_line
from twin8.hf.generation.fp8_cache import CACHE_KEYWORDS
from twin8.hf.generation.plain import is_plain
from twin8.hf.generation.storage import Storage, UnsuitedError, require
from twin8.runtime.graphs import Graph, Pool

Tensor = torch.Tensor

_MOST_ROOM = 256  # the tokens that a cache grows by. Each time costs a copy and a capture
_LEAST_REPLAYS = 3  # that pay for a capture
_POSITIONS = "position_ids", "cache_position"  # later releases do not have the second
_VARYING = "input_ids", *_POSITIONS
_SETTINGS = "use_cache", "logits_to_keep", "return_dict"

_pools: "weakref.WeakKeyDictionary[torch.nn.Module, Pool]" = weakref.WeakKeyDictionary()


class Steps:
    """`most_steps` is how many the call may take."""

    def __init__(self, model: Any, most_steps: int) -> None:
        self._model, self._steps_left = model, most_steps
        self._is_suited, self._may_capture = True, os.environ.get("TWIN8_GRAPHS") != "0"
        self._storage: Storage | None = None
        self._graph: Graph | None = None
        self._inputs: dict[str, Any] = {}  # of every step on this storage
        self._weights: list[Any] = []
        self._is_ahead = False  # a replay has started on `_inputs`, and has not been taken

    def start_ahead(self, sequences: Tensor) -> None:
        """Given the tokens so far. A step that is never taken does not show in the cache."""
        graph, storage = self._graph, cast(Storage, self._storage)
        if graph is None or not graph.is_captured or self._is_ahead or not storage.room:
            return
        if sequences[:, -1:].shape == self._inputs["input_ids"].shape:
            self._inputs["input_ids"].copy_(sequences[:, -1:])
            for name in self._inputs.keys() & _POSITIONS:
                self._inputs[name] += 1
            graph.start_replay()
            self._is_ahead = True

    def take(self, inputs: dict[str, Any]) -> Any:
        """As `model(**inputs)`."""
        if self._is_suited:
            try:
                return self._fused(inputs)
            except UnsuitedError as reason:
                logging.getLogger("twin8").info("generate takes ordinary steps: %s", str(reason))
                self.close()
        return self._model(**inputs)

    def close(self) -> None:
        self._drop_graph()
        self._is_suited, self._storage, self._inputs = False, None, {}

    def _fused(self, inputs: dict[str, Any]) -> Any:
        # The tokenizer is for stop strings, and some releases pass it on to the model.
        inputs = {name: each for name, each in inputs.items() if name != "tokenizer"}
        keyword, storage = _cache_keyword(inputs), self._storage
        if storage is None or not (storage.holds(inputs[keyword]) and self._are_alike(inputs)):
            del storage  # so that each layer's old memory is freed as it is copied
            storage = self._start(inputs, keyword)
            outputs = self._graph.warm_up(self._forward) if self._graph else self._forward()
        else:
            outputs = self._next({name: inputs[name] for name in inputs.keys() & _VARYING})
        # A replay overwrites its logits. All of this overlaps the GPU's work.
        logits = outputs.logits.clone() if self._graph else outputs.logits
        storage.advance()
        self._steps_left -= 1
        name = next(name for name, each in outputs.items() if each is storage)
        return type(outputs)(**{"logits": logits, name: storage.cache})

    def _next(self, varying: dict[str, Tensor]) -> Any:
        if self._is_ahead:
            is_same = all(torch.equal(self._inputs[name], each) for name, each in varying.items())
            self._is_ahead, outputs = False, cast(Graph, self._graph).result()
            if is_same:
                return outputs
        for name, each in varying.items():
            self._inputs[name].copy_(each)
        return self._replayed()

    def _are_alike(self, inputs: dict[str, Any]) -> bool:
        return all(inputs[n].shape == self._inputs[n].shape for n in inputs.keys() & _VARYING)

    def _start(self, inputs: dict[str, Any], keyword: str) -> Storage:
        model, cache, tokens = self._model, inputs[keyword], inputs["input_ids"]
        self._drop_graph()
        self._storage, self._inputs = None, {}
        is_usual = type(cache) is DynamicCache and not cache.offloading
        require(is_usual, "its cache is not a DynamicCache, or is offloaded")
        require(is_plain(model), "it is sharded, or has a hook, a patch or another package's code")
        room = self._steps_left if 0 < self._steps_left < _MOST_ROOM else _MOST_ROOM
        starts = _starts(inputs.get("attention_mask"), len(tokens), cache.get_seq_length() + 1)
        self._storage = storage = Storage(cache, starts, _windows(model.config), room)
        self._inputs = inputs | {name: inputs[name].clone() for name in inputs.keys() & _VARYING}
        self._inputs |= {keyword: storage, "attention_mask": storage.mask}
        if room > _LEAST_REPLAYS and self._may_capture:
            self._graph = _new_graph(model, tokens)
        return storage

    def _forward(self) -> Any:
        outputs = cast(Storage, self._storage).serve(lambda: self._model(**self._inputs))
        others = [each for name, each in outputs.items() if name != "logits"]
        is_usual = len(others) == 1 and others[0] is self._storage
        require(is_usual, "it returns more than its logits and its cache")
        return outputs

    def _replayed(self) -> Any:
        if self._graph is not None and not self._graph.is_captured:
            try:
                self._graph.capture(self._forward)
            except RuntimeError as error:
                self._may_capture = False
                self._drop_graph()
                warnings.warn(
                    f"generate is decoding without a graph, which is slower, since a step of this "
                    f"{type(self._model).__name__} cannot be captured: {first_line(error)}",
                    stacklevel=1,
                )
        if self._graph is None:
            return self._forward()
        self._graph.start_replay()
        if not self._weights:  # a callback or another thread could free them under the graph
            tensors = *self._model.parameters(), *self._model.buffers()
            self._weights = [each.untyped_storage() for each in tensors]
        return self._graph.result()

    def _drop_graph(self) -> None:
        if self._graph is not None:
            self._graph.close()
        self._graph, self._weights, self._is_ahead = None, [], False


class CriteriaThenStep(StoppingCriteriaList):  # type: ignore[misc]
    """The stopping criteria are the last thing that the loop calls before it waits."""

    def __init__(self, criteria: StoppingCriteriaList, steps: Steps) -> None:
        super().__init__(criteria)
        self._criteria, self._steps = criteria, steps

    def __call__(self, input_ids: Any, *args: Any, **kwargs: Any) -> Any:
        is_done = self._criteria(input_ids, *args, **kwargs)
        self._steps.start_ahead(input_ids)
        return is_done


def _new_graph(model: torch.nn.Module, tokens: Tensor) -> Graph | None:
    if not tokens.is_cuda or device_of(tokens) is None:
        return None
    if (pool := _pools.get(model)) is None or pool.where != tokens.device:
        pool = _pools[model] = Pool(tokens.device)
    return Graph(pool)


def _cache_keyword(inputs: dict[str, Any]) -> str:
    """It also checks that the step is of one token, and asks for nothing unusual."""
    given = {name: each for name, each in inputs.items() if each is not None and each is not False}
    keywords = given.keys() - {*_VARYING, "attention_mask", *_SETTINGS}
    unusual = {name for name in _SETTINGS if isinstance(given.get(name), Tensor)}
    unusual |= keywords - {*CACHE_KEYWORDS}
    require(not unusual, f"it is given {', '.join(sorted(unusual))}")
    require(len(keywords) == 1, "it has no cache")
    is_one = all(name in given and given[name].shape[1:] == (1,) for name in _VARYING[:2])
    require(is_one, "it is not given one token and its position")
    return keywords.pop()


def _starts(mask: Any, batch: int, length: int) -> Tensor | None:
    """The kernel hides only the padding on the left."""
    if mask is None:
        return None
    fits = isinstance(mask, Tensor) and mask.shape == (batch, length)
    require(fits, "its mask is not [batch, length]")
    is_seen: Tensor = mask.bool()
    require(not (is_seen[:, :-1] > is_seen[:, 1:]).any(), "its padding is not all on the left")
    return (~is_seen).sum(1, dtype=torch.int32)


def _windows(config: Any) -> list[int | None]:
    """The model's masks follow its config, whichever cache it is given."""
    return [getattr(each, "sliding_window", None) for each in DynamicCache(config=config).layers]
