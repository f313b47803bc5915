"""Writes frozen experts as a quantized matrix for each, where readers can take that."""

import functools
import warnings
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from twin8.common.errors import some_of
from twin8.hf.checkpoint import ignored
from twin8.hf.checkpoint.experts import layout
from twin8.hf.checkpoint.formats import mxfp4
from twin8.hf.checkpoint.names import owner_of
from twin8.nn.frozen.stack import FrozenStack
from twin8.nn.frozen.stored import Scheme, tensors_of
from twin8.nn.frozen.weight import FrozenWeight
from twin8.nn.moe.finding import stacked_experts

Tensor = torch.Tensor

WHOLE_STACKS = "transformers reads this model's experts only as whole stacks, with no scales"
UNLIKE = "transformers reads experts only if they are all in one scheme, or in FP8 and unquantized"


class FrozenExperts:
    """A model's frozen experts, as a checkpoint will hold them.

    Attributes:
        layouts: of the stacks that are written quantized, by key. The others are dequantized.
            A stack that is written whole has an empty one.
        schemes: of those stacks' first matrices, by the model's name and by the published one.
        plain: the modules of experts that are written unquantized, be they frozen or not.
    """

    def __init__(self, model: Any, rebuilt: Any) -> None:
        self._model, modules = model, model.named_modules(remove_duplicate=False)
        held = {key: each for key, each in modules if isinstance(each, FrozenWeight)}
        self._stacks = {key: each for key, each in held.items() if isinstance(each, FrozenStack)}
        self.layouts = layout.published(model, rebuilt, dict.fromkeys(map(owner_of, self._stacks)))
        self.why_dequantized, frozen = WHOLE_STACKS, {*map(owner_of, self.layouts)}
        schemes = {self._stacks[key]._scheme() for key in self.layouts}
        stacked = stacked_experts(model)
        has_plain = not frozen.issuperset(stacked)
        if len(schemes) > 1 or (has_plain and any(each.kind != "fp8" for each in schemes)):
            self.why_dequantized, self.layouts = UNLIKE, {}
        self.schemes = {
            name: self._stacks[key]._scheme()
            for key, own in self.layouts.items()
            for name in (f"{owner_of(key)}.0.{key.rpartition('.')[2]}", *own[0])
        }
        # The `mxfp4` method has whole stacks, but no place for any other frozen weight.
        self._are_whole = not frozen and all(
            key in self._stacks and each._scheme().kind == "mxfp4" for key, each in held.items()
        )
        if self._are_whole:
            self.layouts = {key: [] for key in self._stacks}
            self.schemes = {key: each._scheme() for key, each in self._stacks.items()}
        quantized = {*map(owner_of, self.layouts)}
        self.plain = [name for name in stacked if name not in quantized]

    def targets(self, layers: Mapping[str, Scheme]) -> dict[str, Scheme]:
        """Patterns, since vLLM asks for `0.gate_proj` whatever the files call a matrix."""
        if self._are_whole:
            return self.schemes
        own = {*self.schemes.values()}  # at most one
        others = [name for name, scheme in layers.items() if scheme not in own]
        modules = {owner_of(owner_of(name)): scheme for name, scheme in self.schemes.items()}
        return {ignored.pattern_of(name, others) + r"\d+\..*": s for name, s in modules.items()}

    def tensors(self) -> Iterator[tuple[str, dict[str, Tensor]]]:
        """The name and the tensors of each matrix."""
        for key, own in self.layouts.items():
            if self._are_whole:
                module, _, name = key.rpartition(".")
                yield module, mxfp4.of_stack(name, self._stacks[key].state_dict())
                continue
            is_concatenated = self._model.get_submodule(owner_of(key)).is_concatenated
            for matrix, parts in zip(self._stacks[key].matrices(), own, strict=True):
                for part, name in enumerate(parts):
                    rows = functools.partial(_rows, part, len(parts), is_concatenated)
                    yield name, tensors_of(matrix, None, rows=rows)

    def warn(self, is_compressed_tensors: bool) -> None:
        if whole := dict.fromkeys(owner_of(key) for key in self._stacks if key not in self.layouts):
            warnings.warn(
                f"the experts in {some_of(whole)} are saved dequantized, at their full size, "
                f"because {self.why_dequantized}. To save their original values instead, freeze "
                'with skip=["*.experts"].',
                stacklevel=4,
            )
        if is_compressed_tensors and (obstacle := self._obstacle_to_transformers()):
            warnings.warn(
                f"transformers cannot read the experts of this checkpoint, because {obstacle}. "
                "twin8.load can.",
                stacklevel=4,
            )

    def _obstacle_to_transformers(self) -> str | None:
        """It dequantizes experts with nothing but a scale for each row or group."""
        if (scheme := next(iter(self.schemes.values()), None)) is None:
            return None
        if scheme.has_zeros or scheme.scaling == "block":
            return f"they have {'zero points' if scheme.has_zeros else 'block scales'}"
        if scheme.kind == "nvfp4":
            return "it drops NVFP4's outer scales, and so would give wrong weights"
        if scheme.is_reordered:
            return "they are in activation order (g_idx)"
        return None


def _rows(part: int, parts: int, is_concatenated: bool, tensor: Tensor) -> Tensor:
    return tensor.chunk(parts)[part] if is_concatenated else tensor[part::parts]
