"""One quantized matrix of a checkpoint, and what a format must say to have it read."""

import re
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import torch

from twin8.common.formats import dtype_name
from twin8.hf.checkpoint.methods import KEY, PLAIN_FLOATS
from twin8.hf.checkpoint.names import Rearranged, Stored
from twin8.nn.frozen.stored import FP4_BLOCKS, LayerReader, Quantized, Scheme

Tensor = torch.Tensor
Shape = tuple[int, int]  # out_features, in_features
Tensors = dict[str, Stored]  # by their names within a layer

OF_QUANTIZED = ("weight_packed", "weight_scale", "weight_scale_inv", "qweight", "qzeros")
_INPUT_SCALES = ("input_scale", "activation_scale", "input_global_scale")


class Matrix(NamedTuple):
    name: str  # as the files have it
    tensors: Mapping[str, Stored]

    def is_quantized(self) -> bool:
        weight = self.tensors.get("weight")
        has_codes = weight is not None and weight.dtype not in PLAIN_FLOATS
        return has_codes or not self.tensors.keys().isdisjoint(OF_QUANTIZED)

    def required(self, name: str) -> Stored:
        if name not in self.tensors:
            others = ", ".join(self.tensors)
            raise ValueError(f"{self.name}.{name} is missing; the layer has {others}")
        return self.tensors[name]

    def without(self, *names: str) -> Tensors:
        return {name: each for name, each in self.tensors.items() if name not in names}


class Read(NamedTuple):
    weight: Quantized
    input_scale: Tensor | None
    unread: Tensors


def as_they_are(matrix: Matrix, *_: object) -> Tensors:
    return dict(matrix.tensors)


class Format(NamedTuple):
    """A checkpoint's way of storing matrices.

    Attributes:
        scheme_of: is given all that a config may call the matrix, the files' name first.
        translated: gives a matrix's tensors as compressed-tensors would have stored them.
    """

    method: str
    scheme_of: Callable[[Sequence[str], Matrix], Scheme | None]
    translated: Callable[[Matrix, Scheme, Shape, torch.device], Tensors] = as_they_are

    def scheme(self, matrix: Matrix, *other_names: str) -> Scheme:
        """Of a matrix whose tensors are quantized."""
        if not self.method:
            raise ValueError(f"{matrix.name} is quantized, but config.json has no {KEY}")
        if (scheme := self.scheme_of((matrix.name, *other_names), matrix)) is None:
            raise ValueError(f"{matrix.name} is quantized, but no group of {KEY} targets it")
        return scheme

    def read(self, matrix: Matrix, scheme: Scheme, shape: Shape, device: torch.device) -> Read:
        """An error names a tensor as the files do."""
        tensors, prefix = self.translated(matrix, scheme, shape, device), f"{matrix.name}."
        reader = LayerReader(prefix, {name: each.read for name, each in tensors.items()}, device)
        try:
            weight, input_scale = reader.weight(scheme, shape), reader.input_scale(scheme)
        except ValueError as error:
            named = re.match(rf"{re.escape(prefix)}(\w+)( .*)", str(error), re.DOTALL)
            if named and named[1] in tensors:
                raise ValueError(tensors[named[1]].name + named[2]) from None
            raise
        unread = Matrix(matrix.name, {name: tensors[name] for name in reader.unread})
        # Beside FP4, the format's reader has warned that inputs are not rounded.
        needless = _INPUT_SCALES if scheme.kind in FP4_BLOCKS else ()
        return Read(weight, input_scale, unread.without(*needless))


UNQUANTIZED = Format("", lambda *_: None)


def without_input_scales(matrix: Matrix) -> Matrix:
    return Matrix(matrix.name, matrix.without(*_INPUT_SCALES))


def checked(stored: Stored, dtype: torch.dtype | None, *shape: int) -> Stored:
    """A `dtype` of None stands for any plain float."""
    if stored.dtype not in ([dtype] if dtype else PLAIN_FLOATS) or stored.shape != shape:
        raise ValueError(
            f"{stored.name} must be {dtype_name(dtype) if dtype else 'floats'} of shape "
            f"{list(shape)}, but is {dtype_name(stored.dtype)} of shape {list(stored.shape)}"
        )
    return stored


def changed(stored: Stored, change: Callable[[Tensor], Tensor]) -> Rearranged:
    """It keeps the stored tensor's name, for errors, and is computed only when it is read."""
    read = stored.read
    return Rearranged(stored.name, stored.dtype, stored.shape, stored.size, lambda: change(read()))


def with_fp4_codes_in_weight(matrix: Matrix, scheme: Scheme, *_: object) -> Tensors:
    """Quark and ModelOpt keep FP4 codes under the name of the weight that they replace."""
    if scheme.kind not in FP4_BLOCKS:
        return dict(matrix.tensors)
    if scheme.kind == "nvfp4":
        matrix.required("weight_scale_2")
    return matrix.without("weight") | {"weight_packed": matrix.required("weight")}
