"""Quantizes a plain checkpoint while it is written, so that the model is never in memory.

The model is built and frozen on the meta device, which settles the config and every name. Each
tensor is read from the original only when the save asks for it.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any, cast

import torch

from twin8.common.tensor import Fp8Tensor
from twin8.hf.checkpoint import limits, load, skeleton, unread
from twin8.hf.checkpoint.experts.writing import FrozenExperts, _rows
from twin8.hf.checkpoint.names import Published, Reader, Stored, in_model, owner_of
from twin8.hf.checkpoint.source import Source
from twin8.hf.checkpoint.weights import Weights, oriented
from twin8.nn.frozen import making
from twin8.nn.frozen.stack import FrozenStack
from twin8.nn.frozen.stored import OCP, Quantized, tensors_of
from twin8.ops.int_gemm.packing import channel_runs

Tensor = torch.Tensor


class StreamedWeights(Weights):
    """Its `model` is the one that `load` would give, on the meta device. Freeze that, then save.

    Attributes:
        unread: the tensors that the model has no place for, by name, on the meta device.
        on_read: is told the bytes of each tensor that is read.
    """

    def __init__(self, source: Source, told: dict[str, Any]) -> None:
        self._source, self._entries = source, source.entries(told)
        self.on_read: Callable[[int], object] = lambda _: None
        limits.check_counts(told, self._entries.values())
        model_class, config = skeleton.architecture(told)
        with limits.TensorBudget(len(self._entries)):
            model = skeleton.on_meta(model_class, config, load._dtype(config, self._entries))
        skeleton.give_generation_config(model, source.generation_config(told))
        super().__init__(model.eval())

        by_key = in_model(Reader(model), self._entries)
        slots = model.state_dict(keep_vars=True)
        placeless = {key: by_key[key] for key in sorted(by_key.keys() - slots.keys())}
        self.unread = {each.name: _on_meta(each) for each in unread.worth_keeping(model, placeless)}
        ties, unsaved = load._ties(model, slots, by_key)
        limits.check_unsaved(unsaved, sum(each.size for each in by_key.values()))
        skeleton.compute(model, unsaved)
        self._stored = dict[str, Stored]()
        for keys in ties:
            self._place(keys, slots[keys[0]], by_key)

    def _place(self, keys: list[str], slot: Tensor, by_key: Mapping[str, Stored]) -> None:
        """As in `load`, tied names share a tensor unless they are stored with different values."""

        def stand_in(key: str) -> Tensor:
            tensor = _on_meta(by_key[key]).to(load._dtype_of(self.model, key, slot))
            is_parameter = isinstance(slot, torch.nn.Parameter)
            return torch.nn.Parameter(tensor, slot.requires_grad) if is_parameter else tensor

        first = next(key for key in keys if key in by_key)
        shared = stand_in(first)
        for key in keys:
            pair = (self._read(by_key[each], shared.dtype) for each in (first, key))
            is_tied = key == first or key not in by_key or torch.equal(*pair)
            self._stored[key] = by_key[first if is_tied else key]
            owner, _, name = key.rpartition(".")
            setattr(self.model.get_submodule(owner), name, shared if is_tied else stand_in(key))

    def reading(self) -> contextlib.AbstractContextManager[None]:
        return self._source.unchanged()

    def plain(self, key: str, slot: Tensor) -> Tensor:
        """One that no file holds was worked out by the model."""
        return self._read(self._stored[key], slot.dtype) if key in self._stored else slot

    def rearranged(
        self, slots: Mapping[str, Tensor], published: Published
    ) -> Iterator[tuple[str, Tensor]]:
        """Most are written as they are stored, so experts that are left need not be stacked."""
        wanted = published.shapes([*slots], slots)
        if not all(self._has(name, each.shape) for name, each in wanted.items()):
            yield from super().rearranged(slots, published)
            return
        for name in wanted:
            yield name, self._read(self._entries[name], next(iter(slots.values())).dtype)

    def of_layer(self, name: str) -> Quantized:
        layer = self.model.get_submodule(name)
        return _quantized(name, self._read(self._stored[f"{name}.weight"], layer._dtype), layer)

    def of_experts(self, experts: FrozenExperts) -> Iterator[tuple[str, dict[str, Tensor]]]:
        for key, layout in experts.layouts.items():
            stack = self.model.get_submodule(key)
            for name, read in self._matrices(key, layout):
                yield name, tensors_of(_quantized(owner_of(key), read(), stack), None)

    def carried(self, name: str, slot: Tensor) -> Tensor:
        return self._read(self._entries[name], slot.dtype)

    def _matrices(
        self, key: str, layout: list[list[str]]
    ) -> Iterator[tuple[str, Callable[[], Tensor]]]:
        """A stack is read whole only if it is not stored as these matrices."""
        module, stack = self.model.get_submodule(owner_of(key)), self.model.get_submodule(key)
        shape = stack.out_features // len(layout[0]), stack.in_features
        is_split = all(self._has(f"{name}.weight", shape) for parts in layout for name in parts)
        whole = None if is_split else oriented(module, self._read(self._stored[key], stack._dtype))
        for expert, parts in enumerate(layout):
            for part, name in enumerate(parts):
                if whole is None:
                    entry = self._entries[f"{name}.weight"]
                    yield name, functools.partial(self._read, entry, stack._dtype)
                else:  # a copy, or the last matrix would keep its stack while the next is read
                    rows = part, len(parts), module.is_concatenated
                    yield name, _rows(*rows, whole[expert]).clone().detach

    def _has(self, name: str, shape: tuple[int, ...]) -> bool:
        return name in self._entries and self._entries[name].shape == shape

    def _read(self, stored: Stored, dtype: torch.dtype) -> Tensor:
        load._release_freed_memory()
        try:
            tensor = stored.read()
        except OSError as error:  # or it would pass for a fault in writing
            raise ValueError(
                f"cannot read {stored.name} from {self._source.name}: {error}"
            ) from None
        self.on_read(stored.size)
        return tensor.to(dtype)


def _on_meta(stored: Stored) -> Tensor:
    return torch.empty(stored.shape, dtype=stored.dtype, device="meta")


def _quantized(name: str, real: Tensor, frozen: Any) -> Quantized:
    """In the scheme of `frozen`. Rows are rounded each alone, so `real` may be a part of one."""
    if not torch.stack(real.aminmax()).isfinite().all():
        raise ValueError(f"the weight of {name} has a NaN or an Inf; mend or skip it")
    scheme, is_expert = frozen._scheme(), isinstance(frozen, FrozenStack)
    if scheme.kind != "fp8":
        return making.quantized(real, scheme.kind, scheme.group or None, is_expert=is_expert)
    # In runs, as integers are: on a CPU the cast makes several copies in fp32.
    codes = real.new_empty(real.shape, dtype=OCP)
    scale = real.new_empty((len(real), 1), dtype=torch.float32)
    for rows in channel_runs(len(real), real.shape[1], real.device):
        run = cast(Fp8Tensor, making.quantized(real[rows], scheme.kind)).recode(OCP)
        codes[rows], scale[rows] = run.data, run.scale
    return Fp8Tensor(codes, scale, "row")
