"""Checks the fields of a `quantization_config`."""

import re
import warnings

from twin8.hf.checkpoint.methods import Json
from twin8.nn.frozen.stored import FP4_BLOCKS, Scheme
from twin8.ops.int_gemm.weight import GROUP_SIZES

_GROUP_SIZES = range(GROUP_SIZES[0], 2**31, GROUP_SIZES[0])


def json_object(name: str, value: object) -> Json:
    if not isinstance(value, dict):
        raise ValueError(f"the checkpoint's {name} must be a JSON object, but is {value!r:.80}")
    return value


def unsupported(name: str, value: object, allowed: str) -> ValueError:
    return ValueError(f"the checkpoint's {name} is {value!r:.80}, and twin8 reads only {allowed}")


def refuse_any(told: Json, *keys: str) -> None:
    for key in keys:
        if told.get(key):
            raise ValueError(f"the checkpoint's settings have {key}, which twin8 cannot honour")


def integer_group(size: object) -> int:
    if type(size) is not int or size not in _GROUP_SIZES:
        raise unsupported("group_size", size, "multiples of 32 below 2^31")
    return size


def pattern(text: str) -> re.Pattern[str]:
    try:
        return re.compile(text)
    except re.error as error:
        raise ValueError(f"the checkpoint's target {text!r:.80} is no pattern: {error}") from None


def fp4_scheme(kind: str) -> Scheme:
    return Scheme(kind, "group", FP4_BLOCKS[kind])


def warn_of_inputs(inputs: str, weights: str) -> None:
    warnings.warn(
        f"twin8 does not round inputs to {inputs} beside {weights} weights, as this checkpoint "
        "asks. Its activation quantization is not applied: inputs keep their own precision, which "
        "is more accurate.",
        stacklevel=1,
    )
