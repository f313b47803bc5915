"""NVIDIA ModelOpt's FP8, NVFP4 and MXFP4."""

from collections.abc import Sequence
from typing import NoReturn

from twin8.common.tensor import scale_shape
from twin8.hf.checkpoint.formats import fields
from twin8.hf.checkpoint.formats.fields import json_object, unsupported
from twin8.hf.checkpoint.formats.matrix import (
    Format,
    Matrix,
    Shape,
    Tensors,
    changed,
    with_fp4_codes_in_weight,
)
from twin8.hf.checkpoint.methods import Json
from twin8.nn.frozen.stored import BLOCK, Scheme

_SCHEMES = {
    "FP8": Scheme("fp8", "tensor", inputs="static"),
    "FP8_PER_CHANNEL_PER_TOKEN": Scheme("fp8", "channel", inputs="row"),
    "FP8_PB_WO": Scheme("fp8", "block"),
    **dict.fromkeys(("NVFP4", "W4A16_NVFP4"), fields.fp4_scheme("nvfp4")),
    **dict.fromkeys(("MXFP4", "W4A16_MXFP4", "W4A8_MXFP4_FP8"), fields.fp4_scheme("mxfp4")),
}
_UNAPPLIED_INPUTS = {"NVFP4": "fp4", "MXFP4": "fp4", "W4A8_MXFP4_FP8": "fp8"}


def read(told: Json) -> Format:
    if not told.get("quant_algo"):  # then only the KV cache may be quantized
        return Format("modelopt", _refuse)
    if told["quant_algo"] != "MIXED_PRECISION":
        scheme = _scheme(told)
        return Format("modelopt", lambda *_: scheme, _translated)
    layers = json_object("quantized_layers", told.get("quantized_layers"))
    schemes = {name: _scheme(json_object(name, own)) for name, own in layers.items()}

    def scheme_of(names: Sequence[str], _: Matrix) -> Scheme | None:
        """A module of experts may be listed as a whole."""
        wholes = (name.rsplit(".", 2)[0] for name in names)
        return next((schemes[name] for name in (*names, *wholes) if name in schemes), None)

    return Format("modelopt", scheme_of, _translated)


def _refuse(_: Sequence[str], matrix: Matrix) -> NoReturn:
    raise ValueError(f"{matrix.name} is quantized, but ModelOpt's settings have no quant_algo")


def _scheme(told: Json) -> Scheme:
    algorithm = str(told.get("quant_algo")).upper()
    if algorithm not in _SCHEMES:
        raise unsupported("quant_algo", told.get("quant_algo"), f"ModelOpt's {', '.join(_SCHEMES)}")
    scheme = _SCHEMES[algorithm]
    size = BLOCK[1] if scheme.scaling == "block" else scheme.group
    if size and told.get("group_size") not in (None, size):
        raise unsupported(f"group_size for {algorithm}", told["group_size"], str(size))
    if algorithm in _UNAPPLIED_INPUTS:
        fields.warn_of_inputs(_UNAPPLIED_INPUTS[algorithm], scheme.kind)
    return scheme


def _translated(matrix: Matrix, scheme: Scheme, shape: Shape, _: object) -> Tensors:
    tensors = with_fp4_codes_in_weight(matrix, scheme)
    if scheme.scaling == "block":  # its scales are [rows, 1, columns, 1], or that squeezed
        scale, grid = matrix.required("weight_scale"), scale_shape(shape, BLOCK)
        if [n for n in scale.shape if n != 1] == [n for n in grid if n != 1]:
            tensors["weight_scale"] = changed(scale, lambda each: each.reshape(grid))
    return tensors
