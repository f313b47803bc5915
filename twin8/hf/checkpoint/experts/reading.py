"""Builds frozen experts from a checkpoint's quantized matrices, an expert at a time."""

import warnings
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from twin8.common.tensor import Fp8Tensor
from twin8.common.tensor_files import Entry
from twin8.hf.checkpoint.experts import layout
from twin8.hf.checkpoint.formats import mxfp4
from twin8.hf.checkpoint.formats.matrix import Format, Matrix, without_input_scales
from twin8.hf.checkpoint.names import Reader, Stored, owner_of
from twin8.nn import selection
from twin8.nn.frozen import making
from twin8.nn.frozen.stack import FrozenStack, stack_of
from twin8.nn.frozen.stored import BLOCK, Quantized, Scheme
from twin8.nn.moe.finding import follows_interface
from twin8.ops.int_gemm.weight import IntWeight, joined

Tensor = torch.Tensor
Stacks = dict[str, list[list[Matrix]]]  # by key, in the order of a `Layout`

_ONE_SCHEME = "twin8 needs one scheme for all the matrices of a layer's experts"


class StoredExperts(NamedTuple):
    """One module's, checked but not yet read."""

    name: str
    scheme: Scheme
    stacks: Stacks

    def entries(self) -> list[Stored]:
        matrices = (each for stack in self.stacks.values() for parts in stack for each in parts)
        return [entry for each in matrices for entry in each.tensors.values()]

    def install(
        self, model: Any, form: Format, dtype: torch.dtype, device: torch.device
    ) -> dict[str, Stored]:
        """Freezes the module. It gives the tensors that went unread, by keys inside the module."""
        module, unread = model.get_submodule(self.name), dict[str, Stored]()
        scheme = self.scheme._replace(inputs=None)  # a stack measures its own scales

        def read(matrix: Matrix, shape: tuple[int, int]) -> Quantized:
            own = without_input_scales(matrix) if self.scheme.inputs == "static" else matrix
            weight, _, left = form.read(own, scheme, shape, device)
            unread.update({f"{self.name}.{each.name}": each for each in left.values()})
            return weight

        def expert(parts: list[Matrix], real: Tensor) -> Quantized:
            shape = real.shape[1] // len(parts), real.shape[2]
            weights = [read(each, shape) for each in parts]
            try:
                return _joined(weights, module.is_concatenated)
            except ValueError as error:
                pair = " and ".join(each.name for each in parts)
                raise ValueError(f"twin8 cannot run {pair} as one GEMM: {error}") from None

        stacks = []
        for stack, real in zip(self.stacks.values(), selection.weights_of(module), strict=True):
            weight = stack_of((expert(parts, real) for parts in stack), len(stack))
            stacks.append(FrozenStack(weight, _inputs_of(self.scheme), dtype))
        making.install_experts(module, stacks)
        return unread


def find(reader: Reader, entries: Mapping[str, Entry], form: Format) -> list[StoredExperts]:
    """The modules of experts that have a quantized matrix."""
    model, found = reader.model, []
    stacks = (_whole if form.method == "mxfp4" else _of_matrices)(reader, entries)
    for name in dict.fromkeys(map(owner_of, stacks)):
        keys = layout.stack_keys(model, name)
        if absent := [key for key in keys if key not in stacks]:
            raise ValueError(f"the checkpoint is missing the quantized matrices of {absent[0]}")
        own = {key: stacks[key] for key in keys}
        found.append(StoredExperts(name, _scheme(own, form), own))
        _check(found[-1], model.get_submodule(name))
    _warn_of_inputs(found)
    return found


def _whole(reader: Reader, entries: Mapping[str, Entry]) -> Stacks:
    """Of a checkpoint that stores the stacks themselves."""
    model, stacks = reader.model, {}
    experts = [name for name, module in model.named_modules() if follows_interface(module)]
    shapes = {
        key: real.shape
        for name in experts
        for key, real in zip(
            layout.stack_keys(model, name),
            selection.weights_of(model.get_submodule(name)),
            strict=True,
        )
    }
    for name in mxfp4.stack_names(entries):
        if (key := reader.place(name)[0]) in shapes:
            stacks[key] = [[each] for each in mxfp4.matrices(name, entries, shapes[key])]
    return stacks


def _of_matrices(reader: Reader, entries: Mapping[str, Entry]) -> Stacks:
    tensors_of: dict[str, dict[str, Entry]] = defaultdict(dict)
    for name, entry in entries.items():
        owner, _, own_name = name.rpartition(".")
        if layout.NUMBERED.fullmatch(owner) and own_name != "bias":
            tensors_of[owner][own_name] = entry
    matrices = {name: Matrix(name, tensors) for name, tensors in tensors_of.items()}
    quantized = {f"{name}.weight" for name, each in matrices.items() if each.is_quantized()}
    if not quantized:
        return {}
    model, groups = reader.model, layout.groups_of(reader, matrices)
    chosen = {owner_of(g.key) for g in groups if not quantized.isdisjoint(g.names())}
    return {
        key: [[matrices[name] for name in parts] for parts in own]
        for group in groups
        if owner_of(group.key) in chosen
        for key, own in layout.stored(model, group).items()
    }


def _scheme(stacks: Stacks, form: Format) -> Scheme:
    example_of: dict[Scheme | None, str] = {}
    for key, stack in stacks.items():
        roles = ["gate_proj", "up_proj"] if len(stack[0]) == 2 else [key.rpartition(".")[2]]
        for number, parts in enumerate(stack):
            for role, matrix in zip(roles, parts, strict=True):
                # Writers and serving engines use these names too, whatever the files call it.
                others = f"{owner_of(key)}.{number}.{role}", f"{owner_of(matrix.name)}.{role}"
                scheme = form.scheme(matrix, *others) if matrix.is_quantized() else None
                example_of.setdefault(scheme, matrix.name)
    schemes = [scheme for scheme in example_of if scheme is not None]
    if None in example_of:
        beside = f", but {example_of[schemes[0]]} is" if schemes else ""
        raise ValueError(f"{example_of[None]} is not quantized{beside}; {_ONE_SCHEME}")
    if len(schemes) > 1:
        first, second, *_ = example_of.values()
        raise ValueError(f"{first} and {second} have different schemes; {_ONE_SCHEME}")
    return schemes[0]


def _check(experts: StoredExperts, module: Any) -> None:
    scheme, reals = experts.scheme, selection.weights_of(module)
    for stack, real in zip(experts.stacks.values(), reals, strict=True):
        name, shape = stack[0][0].name, [real.shape[1] // len(stack[0]), real.shape[2]]
        if scheme.scaling == "block" and (shape[0] % BLOCK[0] or shape[1] % BLOCK[1]):
            raise ValueError(
                f"{name}.weight has the shape {shape}, and twin8 reads experts in 128x128 blocks "
                "only if those divide each matrix"
            )
    fault = selection.fates(module, None, 0, lambda _: None)[""]
    if scheme.scaling == "block" and module.has_gate and not module.is_concatenated:
        fault = "their blocks cannot be interleaved, as their gate and up projections are"
    elif scheme.bound is not None:
        fault = "activation_scale_ub bounds their inputs"
    elif scheme.kind != "fp8" and scheme.inputs:
        fault = "their inputs have static int8 scales"
    elif scheme.kind == "fp8" and not scheme.inputs:
        fault = "their weights are FP8 and their inputs are not"
    if fault:
        raise ValueError(
            f"twin8 cannot run quantized experts such as {experts.entries()[0].name}: {fault}"
        )


def _inputs_of(scheme: Scheme) -> str | None:
    """How a stack with these weights rounds its inputs. It has no other way."""
    return None if scheme.kind != "fp8" else "block" if scheme.scaling == "block" else "row"


def _warn_of_inputs(found: Sequence[StoredExperts]) -> None:
    if odd := [each.scheme for each in found if each.scheme.inputs != _inputs_of(each.scheme)]:
        unit = "128 elements" if odd[0].scaling == "block" else "row"
        asked = "a static scale" if odd[0].inputs == "static" else f"a scale by {odd[0].inputs}"
        warnings.warn(
            f"twin8 measures a scale for each {unit} of the experts' inputs, where this checkpoint "
            f"asks for {asked}.",
            stacklevel=1,
        )


def _joined(parts: Sequence[Any], is_concatenated: bool) -> Quantized:
    """Gate and up as one matrix: one below the other, or with their rows in turn."""

    def join(of: Callable[[Any], Tensor]) -> Tensor:
        return torch.stack([*map(of, parts)], 0 if is_concatenated else 1).flatten(0, 1)

    if len(parts) == 1:
        return parts[0]  # type: ignore[no-any-return]
    if isinstance(first := parts[0], IntWeight):
        return joined(parts, is_concatenated)
    codes = join(lambda each: each.data.view(torch.uint8)).view(first.dtype)
    if first.scaling == BLOCK:
        return Fp8Tensor(codes, join(lambda each: each.scale), BLOCK)
    return Fp8Tensor(codes, join(lambda each: each.scale.expand(each.shape[0], 1)), "row")
