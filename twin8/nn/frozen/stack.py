"""`FrozenStack`, the quantized weights of one projection of all of a module's experts."""

import itertools
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch

from twin8.common.tensor import Fp8Tensor, block_of, ceil_div
from twin8.common.torch_compat import local_part
from twin8.distributed.experts import check_by_expert, cut_like, is_by_expert, own_part
from twin8.nn.frozen import stored
from twin8.nn.frozen.stored import BLOCK, Quantized
from twin8.nn.frozen.weight import FrozenWeight
from twin8.ops.int_gemm.weight import IntWeight, of_parts

Tensor = torch.Tensor


class FrozenStack(FrozenWeight):
    """Its weight is `[experts, out_features, in_features]`, even if the experts' was transposed.

    Its state_dict has a `FrozenLinear`'s tensors, each stacked over the experts.

    Saved models name this class, so it must stay here.
    """

    _share: Any = None  # of a stack that is split among ranks: an empty DTensor that is cut alike

    def __init__(self, weight: Quantized, inputs: str | None, dtype: torch.dtype) -> None:
        """FP8 is scaled by row, or by blocks that divide each matrix. `inputs` is then its own."""
        super().__init__()
        self._dtype, self._inputs, self._bound = dtype, inputs, None
        self._hold(weight, None)

    @property
    def shape(self) -> tuple[int, int, int]:
        return len(self._codes), self.out_features, self.in_features  # type: ignore[arg-type]

    def matrices(self) -> Iterator[Quantized]:
        """Each expert's. They share the stack's memory."""
        if isinstance(weight := self.quantized_weight, IntWeight):
            return iter(weight)
        scales = weight.scale.view(len(weight.data), -1, weight.scale.shape[-1])
        return (Fp8Tensor(*each, weight.scaling) for each in zip(weight.data, scales, strict=True))

    @torch.inference_mode(False)
    def split(self, share: Any) -> None:
        """Keeps only this rank's experts, if it has more."""
        if self._share is None and len(local_part(share)) != (count := self.shape[0]):
            mesh, own = share.device_mesh, local_part(share)
            first = ceil_div(count, mesh.size()) * mesh.get_local_rank()
            kept = itertools.islice(self.matrices(), first, first + len(own))
            self._hold(stack_of((each.to(own.device) for each in kept), len(own)), None)
        self._share = share

    def extra_repr(self) -> str:
        return f"shape={list(self.shape)}, {super().extra_repr()}"

    def _is_split(self) -> bool:
        return self._share is not None

    def _numel(self) -> int:
        count, share = self.shape[0], self._share
        if share is not None:
            count = len(share) if is_by_expert(share) else count * share.device_mesh.size()
        return count * super()._numel()

    def _stored(self) -> dict[str, Tensor]:
        if self._share is None:
            return self._stored_here()
        check_by_expert("weight in a state_dict", self._share)
        return {name: cut_like(self._share, each) for name, each in self._stored_here().items()}

    def _stored_here(self) -> dict[str, Tensor]:
        if isinstance(weight := self.quantized_weight, Fp8Tensor):
            ocp = weight.recode(stored.OCP)
            scale = ocp.scale.view(len(ocp.data), -1, ocp.scale.shape[-1])
            return {"weight": ocp.data, "weight_scale": scale}
        each = [stored.state_of(matrix, None) for matrix in weight]
        return {name: torch.stack([own.pop(name) for own in each]) for name in [*each[0]]}

    def _read(
        self, prefix: str, given: Mapping[str, Tensor], device: torch.device
    ) -> tuple[Quantized, None]:
        (count, rows, k), scheme = self.shape, self._scheme()
        if self._share is not None:
            check_by_expert("weight in a state_dict", self._share)
            given = {name: own_part(self._share, each) for name, each in given.items()}
        for name, tensor in given.items():
            if tensor.shape[:1] != (count,):
                raise ValueError(
                    f"{prefix}{name} must be a stack of {count}, but has shape {list(tensor.shape)}"
                )

        def matrix(expert: int) -> Quantized:
            own = {name: tensor[expert].detach for name, tensor in given.items()}
            return stored.LayerReader(prefix, own, device).weight(scheme, (rows, k))

        return stack_of(map(matrix, range(count)), count), None


def stack_of(matrices: Iterable[Any], count: int) -> Quantized:
    """Of matrices that are alike. It holds one at a time. A tensor's scale becomes its rows'."""
    wholes, orders = list[Any](), dict[int, Tensor]()
    for expert, matrix in enumerate(matrices):
        if isinstance(matrix, IntWeight):
            parts = matrix._blocks, matrix._channel_scale
            orders |= {} if matrix._order is None else {expert: matrix._order}
        else:
            has_blocks, rows = block_of(matrix.scaling) == BLOCK, matrix.shape[0]
            parts = matrix.data, matrix.scale if has_blocks else matrix.scale.expand(rows, 1)
        wholes = wholes or [p if p is None else p.new_empty((count, *p.shape)) for p in parts]
        for whole, part in zip(wholes, parts, strict=True):
            if part is not None:
                whole[expert] = part
    codes, scale = wholes
    if orders:  # an expert that calibration never reached has the ordinary one
        ordinary = torch.arange(matrix.shape[1], dtype=torch.int32, device=codes.device)
        every = torch.stack([orders.get(expert, ordinary) for expert in range(count)])
        return of_parts(codes, every, matrix._layout._replace(is_reordered=1))
    if isinstance(matrix, IntWeight):
        return of_parts(codes, scale, matrix._layout)
    if has_blocks:
        return Fp8Tensor(codes, scale.flatten(0, 1), BLOCK)
    return Fp8Tensor(codes, scale, "row")
