"""GPTQ, as AutoGPTQ, Optimum and GPTQModel write it.

A layer has `qweight` [K * bits / 32, N], `qzeros` [groups, N * bits / 32], `scales` [groups, N] and
`g_idx` [K]. Each int32 holds unsigned codes, lowest bits first. So the first three are the
transposes of compressed-tensors' tensors.
"""

import functools
import warnings
from collections.abc import Callable, Mapping, Sequence

import torch

from twin8.common.tensor import ceil_div
from twin8.common.tensor_files import Entry
from twin8.hf.checkpoint.formats import fields
from twin8.hf.checkpoint.formats.fields import json_object, unsupported
from twin8.hf.checkpoint.formats.matrix import Format, Matrix, Shape, Tensors, changed, checked
from twin8.hf.checkpoint.methods import Json
from twin8.hf.checkpoint.names import Stored
from twin8.nn.frozen.stored import Scheme

Tensor = torch.Tensor
# Gives the true zero points, packed as they were stored, for a number of bits.
ZerosOf = Callable[[Stored, int], Tensor]


def read(told: Json) -> Format:
    meta = json_object("meta", told.get("meta") or {})
    # GPTQModel applies these at run time: a Hadamard transform, and a low-rank correction.
    fields.refuse_any(told | meta, "rotation", "adapter")
    if told.get("is_marlin_format"):
        raise unsupported("packing", "marlin", "gptq and gptq_v2")
    if packing_of(told, ("gptq", "gptq_v2"), "checkpoint_format", "format") == "gptq_v2":
        zeros_of: ZerosOf = as_stored
    else:
        zeros_of = _plus_one_by_word if "gptqmodel" in str(meta.get("quantizer")) else _plus_one
    scheme_in(told, (4, 8))
    settings_of = overridden(told)

    def scheme_of(names: Sequence[str], matrix: Matrix) -> Scheme:
        own = settings_of(names)
        scheme = scheme_in(own, (4, 8))
        # With static groups, the order of activation leaves no trace in the file.
        is_reordered = scheme.group and own.get("desc_act") and not own.get("static_groups")
        has_zeros = not own.get("sym", True) or _has_zeros(matrix, scheme.bits, zeros_of)
        return scheme._replace(has_zeros=has_zeros, is_reordered=bool(is_reordered))

    return Format("gptq", scheme_of, functools.partial(_translated, zeros_of))


def packing_of(told: Json, allowed: Sequence[str], *keys: str) -> str:
    """Each maker has its own key for it. The first that is allowed is the default."""
    stated = {key: str(told[key]).lower() for key in keys if told.get(key)}
    for key, packing in stated.items():
        if packing not in allowed:
            raise unsupported(key, packing, " and ".join(allowed))
    if len({*stated.values()}) > 1:
        raise ValueError(f"the checkpoint's settings disagree: {stated}; correct the wrong one")
    return next(iter(stated.values()), allowed[0])


def scheme_in(told: Json, allowed_bits: Sequence[int]) -> Scheme:
    """Its bits and its groups."""
    bits, size = told.get("bits"), told.get("group_size", -1)
    if type(bits) is not int or bits not in allowed_bits:
        raise ValueError(
            f"the checkpoint's weights have {bits!r:.80} bits, and twin8 reads this format only "
            f"with {' or '.join(map(str, allowed_bits))} bits"
        )
    if (word := told.get("pack_dtype") or "int32") not in ("int32", "torch.int32"):
        raise unsupported("pack_dtype", word, "int32")
    if size == -1:
        return Scheme(f"int{bits}", "channel")
    return Scheme(f"int{bits}", "group", fields.integer_group(size))


def overridden(told: Json) -> Callable[[Sequence[str]], Json]:
    """A layer's settings, after the first of GPTQModel's `dynamic` rules that matches it."""
    rules = [
        (fields.pattern(text.removeprefix("+:")), told | json_object(f"rule {text}", own))
        for text, own in json_object("dynamic", told.get("dynamic") or {}).items()
        if not text.startswith("-:")  # the tensors say which layers were left out
    ]
    return lambda names: next(
        (own for name in names for pattern, own in rules if pattern.match(name)), told
    )


def as_stored(qzeros: Stored, bits: int) -> Tensor:
    return qzeros.read()


def _plus_one_by_word(qzeros: Stored, bits: int) -> Tensor:
    """GPTQModel subtracts the ones from a whole word, so a zero point of 0 borrows."""
    return qzeros.read() + _in_each_field(1, bits)


def _plus_one(qzeros: Stored, bits: int) -> Tensor:
    """Other makers store each zero point less one, so 0 wraps to the largest code."""
    stored, largest = unpacked(qzeros.read(), bits), 2**bits - 1
    wraps = stored == largest
    # AutoGPTQ lets the sign of -1 run over all the higher fields of its word.
    if wraps[..., :-1].any() and (wraps[..., 1:] >= wraps[..., :-1]).all():
        warnings.warn(
            f"{qzeros.name} looks damaged: where a zero point was 0, AutoGPTQ overwrote the later "
            "ones in its word. twin8 reads them all as 0, so those groups may be wrong.",
            stacklevel=1,
        )
    return packed((stored + 1) & largest, bits)


def unpacked(words: Tensor, bits: int) -> Tensor:
    """With a new last axis for the fields of each word."""
    shifts = torch.arange(0, 32, bits, device=words.device)
    return (words[..., None] >> shifts).bitwise_and(2**bits - 1)


def packed(codes: Tensor, bits: int) -> Tensor:
    return (codes << torch.arange(0, 32, bits, device=codes.device)).sum(-1).int()


def _in_each_field(code: int, bits: int) -> int:
    """As an int32."""
    return (sum(code << shift for shift in range(0, 32, bits)) + 2**31) % 2**32 - 2**31


def are_all(words: Tensor, code: int, bits: int) -> bool:
    return bool((words == _in_each_field(code, bits)).all())


def _has_zeros(matrix: Matrix, bits: int, zeros_of: ZerosOf) -> bool:
    """Of a layer that is said to be symmetric. Some old configs say so wrongly, and go unheeded."""
    if (qzeros := matrix.required("qzeros")).dtype != torch.int32:
        return True  # `_translated` will say what it must be
    zeros, middle = zeros_of(qzeros, bits), 2 ** (bits - 1)
    for wrong, convention in ((middle + 1, "gptq_v2"), (middle - 1, "gptq")):
        if are_all(zeros, wrong, bits):
            raise ValueError(
                f"{qzeros.name} makes every zero point {wrong}, but symmetric weights have "
                f'{middle}; the checkpoint\'s checkpoint_format probably should be "{convention}"'
            )
    return not are_all(zeros, middle, bits)


def _translated(
    zeros_of: ZerosOf, matrix: Matrix, scheme: Scheme, shape: Shape, device: torch.device
) -> Tensors:
    (channels, k), bits = shape, scheme.bits
    qweight = checked(matrix.required("qweight"), torch.int32, ceil_div(k * bits, 32), channels)
    tensors = with_groups(matrix, scheme, shape, zeros_of)
    if scheme.is_reordered or "g_idx" in tensors:
        tensors["weight_g_idx"] = matrix.required("g_idx")
        del tensors["g_idx"]
    return tensors | {"weight_packed": changed(qweight, lambda t: t.to(device).T.contiguous())}


def with_groups(matrix: Matrix, scheme: Scheme, shape: Shape, zeros_of: ZerosOf) -> Tensors:
    """All but the codes, with the scales and zero points translated. AWQ has the same ones."""
    (channels, k), bits = shape, scheme.bits
    groups = ceil_div(k, scheme.group or k)
    scales = checked(matrix.required("scales"), None, groups, channels)
    qzeros = checked(matrix.required("qzeros"), torch.int32, groups, ceil_div(channels * bits, 32))
    tensors = matrix.without("qweight", "qzeros", "scales")
    if twice := sorted(name for name in tensors if name.startswith("weight_")):
        raise ValueError(f"{tensors[twice[0]].name} is of another format than {scales.name}")
    tensors["weight_scale"] = changed(scales, torch.t)
    if scheme.has_zeros:
        tensors["weight_zero_point"] = changed(qzeros, torch.t)._replace(
            read=lambda: zeros_of(qzeros, bits).T
        )
    return tensors


def zero_biases(entries: Mapping[str, Entry], is_placeless: Callable[[str], bool]) -> list[str]:
    """AutoGPTQ wrote a bias of zeros for each layer that has none."""
    biases = (name.removesuffix("qweight") + "bias" for name in entries if name.endswith("qweight"))
    needless = (name for name in biases if name in entries and is_placeless(name))
    return [name for name in needless if not entries[name].read().any()]
