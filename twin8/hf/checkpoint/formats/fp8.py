"""The `fp8` and `fbgemm_fp8` methods of transformers."""

import math

from twin8.hf.checkpoint.formats.fields import unsupported
from twin8.hf.checkpoint.formats.matrix import Format
from twin8.hf.checkpoint.methods import Json
from twin8.nn.frozen.stored import BLOCK, Scheme

_FBGEMM_BOUND = 1200.0  # where a config gives none


def read(told: Json) -> Format:
    activations, block = told.get("activation_scheme", "dynamic"), told.get("weight_block_size")
    if str(activations).lower() not in ("static", "dynamic"):
        raise unsupported("activation_scheme", activations, "static or dynamic")
    if block not in (None, list(BLOCK)):
        raise unsupported("weight_block_size", block, "128x128 blocks")
    inputs = "static" if activations.lower() == "static" else "block" if block else "row"
    return Format("fp8", lambda *_: Scheme("fp8", "block" if block else "tensor", inputs=inputs))


def read_fbgemm(told: Json) -> Format:
    bound = told.get("activation_scale_ub", _FBGEMM_BOUND)
    if bound is not None and (type(bound) not in (int, float) or not bound > 0):
        raise unsupported("activation_scale_ub", bound, "a positive number")
    bound = None if bound in (None, math.inf) else float(bound)
    return Format("fbgemm_fp8", lambda *_: Scheme("fp8", "channel", inputs="row", bound=bound))
