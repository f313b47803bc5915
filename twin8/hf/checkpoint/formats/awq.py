"""AWQ in the GEMM packing, as AutoAWQ and GPTQModel write it.

`qzeros` and `scales` are shaped as GPTQ's are, and `qweight` is [K, N / 8]. The nibbles of a word,
lowest first, are those of its channels 0, 2, 4, 6, 1, 3, 5 and 7.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
import torch.nn.functional as F

from twin8.common.tensor import ceil_div
from twin8.common.torch_compat import children_of, parameters_of
from twin8.hf.checkpoint.formats import gptq
from twin8.hf.checkpoint.formats.fields import unsupported
from twin8.hf.checkpoint.formats.matrix import Format, Matrix, Shape, Tensors, changed, checked
from twin8.hf.checkpoint.methods import Json
from twin8.hf.checkpoint.names import Stored, owner_of
from twin8.nn.frozen.stored import Scheme

Tensor = torch.Tensor

_NIBBLE_OF_CHANNEL = [0, 4, 1, 5, 2, 6, 3, 7]


def read(told: Json) -> Format:
    gptq.packing_of(told, ("gemm",), "version", "checkpoint_format", "format")
    if told.get("backend") == "llm-awq":
        raise unsupported("backend", told["backend"], "AutoAWQ's gemm packing")
    if (order := told.get("pack_method", "reorder")) != "reorder":  # Quark's key
        raise unsupported("pack_method", order, "reorder")
    told = {"bits": 4, "group_size": 128} | told
    gptq.scheme_in(told, (4,))
    settings_of = gptq.overridden(told)

    def scheme_of(names: Sequence[str], matrix: Matrix) -> Scheme:
        own, qzeros = settings_of(names), matrix.required("qzeros")
        has_zeros = bool(own.get("zero_point", True))
        if not has_zeros and not gptq.are_all(qzeros.read(), 8, 4):  # Quark's signed codes
            raise ValueError(f"{qzeros.name} is not 8 throughout, but zero_point is false")
        return gptq.scheme_in(own, (4,))._replace(has_zeros=has_zeros)

    return Format("awq", scheme_of, _translated)


def _translated(matrix: Matrix, scheme: Scheme, shape: Shape, device: torch.device) -> Tensors:
    channels, k = shape
    qweight = checked(matrix.required("qweight"), torch.int32, k, ceil_div(channels, 8))
    codes = changed(qweight, lambda words: _along_rows(words.to(device))[:channels])
    return gptq.with_groups(matrix, scheme, shape, _in_order) | {"weight_packed": codes}


def _in_order(qzeros: Stored, bits: int) -> Tensor:
    return gptq.packed(gptq.unpacked(qzeros.read(), bits)[..., _NIBBLE_OF_CHANNEL], bits)


def _along_rows(words: Tensor) -> Tensor:
    """From [K, N / 8] to [N, K / 8], without ever holding a byte for each code."""
    by_eight = F.pad(words, (0, 0, 0, -len(words) % 8)).unflatten(0, (-1, 8))
    rows = words.new_empty(words.shape[1], 8, len(by_eight))
    for channel, nibble in enumerate(_NIBBLE_OF_CHANNEL):
        own = torch.zeros_like(by_eight[:, 0])
        for column in range(8):
            own |= ((by_eight[:, column] >> 4 * nibble) & 15) << 4 * column
        rows[:, channel] = own.T
    return rows.flatten(0, 1)


class ScaledActivation(torch.nn.Module):
    """Divides an activation function's result by what AWQ multiplied the next layer's columns by.

    Saved models name this class, so it must stay here.
    """

    def __init__(self, act: torch.nn.Module, scales: Tensor) -> None:
        super().__init__()
        self.act, self.scales = act, torch.nn.Parameter(scales, requires_grad=False)

    def forward(self, x: Tensor) -> Tensor:
        y: Tensor = self.act(x)
        return (y / self.scales).to(y.dtype)


def scale_activations(model: Any, entries: Mapping[str, Stored]) -> None:
    """Makes a place for each `act.scales`, which MLPs without a gate have."""
    modules = dict(model.named_modules())
    for key, stored in entries.items():
        act = modules.get(name := owner_of(key))
        if not key.endswith(".scales") or act is None or parameters_of(act) or children_of(act):
            continue
        layers = [m for m in modules[owner_of(name)].children() if isinstance(m, torch.nn.Linear)]
        if layers:
            checked(stored, None, width := max(layer.in_features for layer in layers))
            scales = stored.read()
            if not (scales.isfinite() & (scales != 0)).all():
                raise ValueError(f"{stored.name} has a zero, a NaN or an Inf")
            model.set_submodule(name, ScaledActivation(act, layers[0].weight.new_empty(width)))
