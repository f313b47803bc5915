"""What the blocks returned for one batch, so that the model's next run can skip them."""

import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch.overrides import TorchFunctionMode

from twin8.common.torch_compat import tree_flatten, tree_unflatten, version_of
from twin8.nn.calibration.tensors import tensors_in

Tensor = torch.Tensor
FlatOutput = tuple[list[Any], Any]  # the leaves, with each tensor as a `Kept`, and their tree
_Loan = tuple["weakref.ref[Tensor]", "Kept"]

_METADATA = {"__get__", "__len__", "size", "dim", "numel", "is_floating_point"}


class Kept:
    """A block's output, on the CPU. Once nothing can read it again, only its shape is kept."""

    def __init__(self, tensor: Tensor, on_cpu: bool) -> None:
        self.tensor = tensor.to("cpu", copy=True)
        self.device = (self.tensor if on_cpu else tensor).device  # where the model expects it
        self.is_dropped = False
        self.is_needed = False  # by code that runs every time

    def drop(self) -> None:
        self.tensor = self.tensor.new_zeros((), device=self.device).expand(self.tensor.shape)
        self.is_dropped = True


class Call(NamedTuple):
    block: torch.nn.Module
    output: FlatOutput | None  # None if the call cannot be skipped


def kept_output(output: Any, on_cpu: bool) -> FlatOutput | None:
    """None if it has an object that cannot be copied so."""
    leaves, tree = tree_flatten(output)
    if not all(type(each) in (Tensor, type(None), bool, int, float, str) for each in leaves):
        return None
    return [Kept(x, on_cpu) if isinstance(x, Tensor) else x for x in leaves], tree


class Lender(TorchFunctionMode):
    """Hands copies of kept outputs to one run of the model, and sees which ops read them."""

    def __init__(self) -> None:
        super().__init__()
        self._loans: list[_Loan] = []
        self._by_id: dict[int, _Loan] = {}
        self.reads: list[Kept] | None = None  # by the running block; None between blocks

    def lend(self, leaves: list[Any], tree: Any) -> Any:
        return tree_unflatten([self._copy(x) if isinstance(x, Kept) else x for x in leaves], tree)

    def sweep(self) -> None:
        """Drops the outputs that only skipped blocks read, and that the model no longer holds."""
        for tensor, kept in self._loans:
            if tensor() is None and not kept.is_needed:
                kept.drop()

    def _copy(self, kept: Kept) -> Tensor:
        if kept.is_dropped:
            return kept.tensor
        tensor = kept.tensor.to(kept.device, copy=True)
        self._by_id[id(tensor)] = loan = weakref.ref(tensor), kept
        self._loans.append(loan)
        return tensor

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        lent = [each for each in tensors_in((args, kwargs), 3) if id(each) in self._by_id]
        versions = [*map(version_of, lent)]
        result = func(*args, **kwargs or {})
        if getattr(func, "__name__", "") in _METADATA and not isinstance(result, Tensor):
            return result
        for tensor, version in zip(lent, versions, strict=True):
            reference, kept = self._by_id[id(tensor)]
            is_no_op = result is tensor and version_of(tensor) == version  # as `to` may be
            if reference() is tensor and not is_no_op:
                if self.reads is None:
                    kept.is_needed = True
                else:
                    self.reads.append(kept)
        return result
