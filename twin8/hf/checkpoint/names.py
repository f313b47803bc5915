"""Translates between a model's own tensors and those that its checkpoints publish.

transformers renames, stacks and splits tensors as it loads: Mixtral's files have
`block_sparse_moe.experts.3.w1.weight`, which becomes a part of `mlp.experts.gate_up_proj`. Its
tables and operations are used here, on a few tensors at a time.
"""

import copy
import functools
import importlib
import re
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any, NamedTuple

import torch

from twin8.common.errors import first_line
from twin8.common.tensor_files import Entry

Tensor = torch.Tensor


class Rearranged(NamedTuple):
    """One of the model's tensors that is computed from stored ones. It is used like an `Entry`."""

    name: str  # of the first stored tensor
    dtype: torch.dtype
    shape: tuple[int, ...]
    size: int
    read: Callable[[], Tensor]


Stored = Entry | Rearranged


def owner_of(key: str) -> str:
    return key.rpartition(".")[0]


def existing_part(key: str, modules: Collection[str]) -> str:
    """The name of the deepest module on the way to a tensor; the root's is empty."""
    while key and (key := owner_of(key)) not in modules:
        pass
    return key


class Group(NamedTuple):
    """Stored tensors that one of transformers' converters makes into the model's."""

    model: Any
    key: str  # of the first tensor that it makes
    converter: Any
    parts: dict[str | None, list[str]]  # their names, by the pattern that matched

    def names(self) -> list[str]:
        return [name for names in self.parts.values() for name in names]

    def convert(self, read: Callable[[str], Tensor]) -> dict[str, Tensor]:
        own = copy.deepcopy(self.converter)
        for pattern, names in self.parts.items():
            for name in names:
                own.add_tensor(self.key, name, pattern, read(name))
        try:
            made = own.convert(self.key, model=self.model, config=self.model.config)
        except Exception as error:  # each operation fails in its own way
            raise ValueError(
                f"{self.key} cannot be made of {self.names()[0]} and the tensors beside it: "
                f"{first_line(error)}"
            ) from error
        return {key: each[0] if isinstance(each, list) else each for key, each in made.items()}


class Reader:
    """Finds where `from_pretrained` would put a stored tensor."""

    def __init__(self, model: Any) -> None:
        self.model, self.transforms = model, _default_transforms(model, add_legacy=True)
        self._renamings = [each for each in self.transforms if not _is_converter(each)]
        self.converters = [each for each in self.transforms if _is_converter(each)]
        self._module_names = {name for name, _ in model.named_modules(remove_duplicate=False)}
        self._keys, self._base = model.state_dict().keys(), f"{model.base_model_prefix}."

    def place(self, name: str) -> tuple[str, Any, str | None]:
        """Its key in the model; and the converter that takes it, with the pattern that matched."""
        renamed = name
        for renaming in self._renamings:
            renamed = renaming.rename_source_key(renamed)[0]
        converted, converter, pattern = _first_match(self.converters, renamed)
        if converter is not None and (key := self._best(converted)) in self._keys:
            return key, converter, pattern
        return self._best(renamed, name), None, None

    def is_placeless(self, name: str) -> bool:
        return self.place(name)[0] not in self._keys

    def sort(self, names: Iterable[str]) -> tuple[dict[str, str], list[Group]]:
        """The key of each name that is only renamed; and the groups that the others form."""
        keys, groups = dict[str, str](), dict[str, Group]()
        for name in sorted(names, key=_loading().dot_natural_key):
            key, converter, pattern = self.place(name)
            if converter is None:
                keys[name] = key
            else:
                group = groups.setdefault(key, Group(self.model, key, converter, {}))
                group.parts.setdefault(pattern, []).append(name)
        return keys, list(groups.values())

    def _best(self, *names: str) -> str:
        """A checkpoint may have the base model's prefix where the model has none, or lack it."""

        def fit(key: str) -> tuple[bool, bool, int]:
            part = existing_part(key, self._module_names)
            has_owner = part == owner_of(key)
            return key in self._keys, has_owner, 0 if has_owner else len(part)

        spellings = ((name, self._base + name, name.removeprefix(self._base)) for name in names)
        return max((key for each in spellings for key in each), key=fit)


def in_model(reader: Reader, entries: Mapping[str, Entry]) -> dict[str, Stored]:
    """The stored tensors by the model's keys. Those that it has no place for are among them."""
    keys, groups = reader.sort(entries)
    found: list[tuple[str, Stored]] = [(key, entries[name]) for name, key in keys.items()]
    for group in groups:
        found += _rearranged(group, entries).items()
    # As from_pretrained leaves it, so that a save gives the names back.
    reader.model._weight_conversions = [each for each in reader.transforms if each.was_used()]

    placed = dict[str, Stored]()
    for key, each in found:
        if (other := placed.setdefault(key, each)) is not each:
            raise ValueError(
                f"the checkpoint has one tensor twice, as {each.name} and {other.name}"
            )
    return placed


def _rearranged(group: Group, entries: Mapping[str, Entry]) -> dict[str, Rearranged]:
    def read(key: str) -> Tensor:
        tensor = group.convert(lambda name: entries[name].read())[key]
        is_alone = tensor.is_contiguous() and tensor.nbytes == tensor.untyped_storage().nbytes()
        return tensor if is_alone else tensor.clone(memory_format=torch.contiguous_format)

    def on_meta(name: str) -> Tensor:
        return torch.empty(entries[name].shape, dtype=entries[name].dtype, device="meta")

    for names in group.parts.values():
        _check_parts([entries[name] for name in names], group.key)
    first, metas = group.names()[0], group.convert(on_meta)
    return {
        name: Rearranged(first, t.dtype, tuple(t.shape), t.nbytes, functools.partial(read, name))
        for name, t in metas.items()
    }


def _check_parts(entries: list[Entry], key: str) -> None:
    for entry in entries:
        if entry.dtype.itemsize == 1 or not entry.dtype.is_floating_point:
            raise ValueError(
                f"{entry.name} is quantized, and transformers rearranges it into {key}; twin8 "
                "loads such a tensor only if it is not quantized, or is one expert's matrix"
            )
    # Stacking would close a gap in the numbers, and give tokens to the wrong experts.
    for numbers in zip(*(re.findall(r"\d+", entry.name) for entry in entries), strict=False):
        if len({*numbers}) > 1 and (gaps := {*range(len(numbers))} - {*map(int, numbers)}):
            raise ValueError(
                f"the checkpoint has {entries[-1].name}, but is missing number {min(gaps)} of those"
            )


class Published:
    """The tensors that `save_pretrained` would write for a model's own.

    Attributes:
        renamed: the published name of each key that is only renamed.
        groups: the keys that are rearranged together, by `rearrange`.
        kept: the frozen layers that keep the model's names. Codes and scales cannot be rearranged
            as a plain weight is, and no name is used that would not lead a reader back to its key.
    """

    def __init__(
        self, model: Any, rebuilt: Any, slots: Mapping[str, Tensor], frozen: Collection[str]
    ) -> None:
        """`rebuilt` is the model that a reader makes of the saved config."""
        self._reader, self._transforms = Reader(rebuilt), _transforms_of(model)
        groups = reverse_groups(self._transforms, slots)
        self.groups = [
            keys
            for keys in groups
            if not any(owner_of(key) in frozen for key in keys)
            and all(self._reader.place(name)[0] in keys for name in self.shapes(keys, slots))
        ]
        grouped = {key for keys in groups for key in keys}
        marks = {key: torch.empty(0, device="meta") for key in slots if key not in grouped}
        name_of = {id(mark): name for name, mark in self.rearrange(marks).items()}
        names = {key: name_of[id(mark)] for key, mark in marks.items()}
        names = {key: name for key, name in names.items() if self._leads_to(name, key)}

        self.kept = [layer for layer in frozen if not self._renames_scale(layer, names)]
        rearranged = {key for keys in self.groups for key in keys}
        self.renamed = {
            key: key if owner_of(key) in self.kept else names.get(key, key)
            for key in slots
            if key not in rearranged
        }

    def rearrange(self, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        # Not of the frozen model, since some operations look up its parameters.
        return reverted(self._reader.model, self._transforms, tensors)

    def shapes(self, keys: list[str], slots: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """A group's published tensors, on the meta device."""
        return self.rearrange({key: torch.empty(slots[key].shape, device="meta") for key in keys})

    def _leads_to(self, name: str, key: str) -> bool:
        return self._reader.place(name)[:2] == (key, None)

    def _renames_scale(self, layer: str, names: Mapping[str, str]) -> bool:
        name = names.get(f"{layer}.weight", "")
        return name.endswith(".weight") and self._leads_to(f"{name}_scale", f"{layer}.weight_scale")


def renamings_of(model: Any) -> list[Any]:
    return [each for each in _transforms_of(model) if not _is_converter(each)]


def _transforms_of(model: Any) -> list[Any]:
    """Those that `save_pretrained` undoes."""
    if (transforms := getattr(model, "_weight_conversions", None)) is not None:
        return transforms  # type: ignore[no-any-return]
    defaults = _default_transforms(model, add_legacy=False)
    return [each for each in defaults if not isinstance(each, _loading().PrefixChange)]


def reverted(model: Any, transforms: list[Any], tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """As `save_pretrained` would write them, had `transforms` loaded the model."""
    loaded = copy.copy(model)
    loaded._weight_conversions = transforms
    return _loading().revert_weight_conversion(loaded, tensors)  # type: ignore[no-any-return]


def reverse_groups(transforms: list[Any], keys: Collection[str]) -> list[list[str]]:
    """The keys that are rearranged together when `transforms` are undone."""
    converters = [each.reverse_transform() for each in reversed(transforms) if _is_converter(each)]
    groups = defaultdict(list)
    for key in keys:
        converted, converter, _ = _first_match(converters, key)
        if converter is not None:
            groups[converted].append(key)
    return list(groups.values())


def _first_match(converters: list[Any], name: str) -> tuple[str, Any, str | None]:
    for converter in converters:
        converted, pattern = converter.rename_source_key(name)
        if pattern is not None:
            return converted, converter, pattern
    return name, None, None


def _is_converter(transform: object) -> bool:
    return isinstance(transform, _loading().WeightConverter)


def _default_transforms(model: Any, add_legacy: bool) -> list[Any]:
    mapping = importlib.import_module("transformers.conversion_mapping")
    return mapping.get_model_conversion_mapping(model, add_legacy=add_legacy)  # type: ignore[no-any-return]


def _loading() -> Any:
    return importlib.import_module("transformers.core_model_loading")
