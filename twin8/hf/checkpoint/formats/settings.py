"""Finds a checkpoint's settings, wherever its maker put them, and the format that they name."""

from collections.abc import Callable, Iterator

from twin8.hf.checkpoint import methods
from twin8.hf.checkpoint.formats import awq, compressed_tensors, fp8, gptq, modelopt, mxfp4, quark
from twin8.hf.checkpoint.formats.fields import json_object
from twin8.hf.checkpoint.formats.matrix import UNQUANTIZED, Format
from twin8.hf.checkpoint.methods import KEY, Json
from twin8.hf.checkpoint.source import CONFIG, MODELOPT_CONFIG, MissingError, Source

_READERS: dict[str, Callable[[Json], Format]] = {
    **{methods.OURS: compressed_tensors.read, "fbgemm_fp8": fp8.read_fbgemm, "fp8": fp8.read},
    **{"gptq": gptq.read, "awq": awq.read, "quark": quark.read, "modelopt": modelopt.read},
    "mxfp4": mxfp4.read,
}
# The makers' own files, and the methods that use each.
OWN_FILES = {
    MODELOPT_CONFIG: ("modelopt",),
    "quantize_config.json": ("gptq", "awq"),
    "quant_config.json": ("gptq", "awq"),
}
_OLDER_KEYS = {"w_bit": "bits", "wbits": "bits", "q_group_size": "group_size"}
_UNSEEN_IN_TENSORS = ("checkpoint_format", "format", "version", "quant_algo")


def gathered(config: Json, files: Source) -> Json:
    """The config, with what a maker's own file adds to its `quantization_config`."""
    told = _told_in(config)
    for name, own in own_files(config, files):
        for key in _UNSEEN_IN_TENSORS:
            if key in told and key in own and str(told[key]).lower() != str(own[key]).lower():
                raise ValueError(
                    f"{CONFIG} has the {key} {told[key]!r:.80}, but {name} has {own[key]!r:.80}; "
                    "correct the wrong one"
                )
        return config | {KEY: own | told}
    return config | {KEY: told} if told else config


def own_files(config: Json, files: Source) -> Iterator[tuple[str, Json]]:
    """The name and the settings of each maker's file that describes this checkpoint."""
    told = _told_in(config)
    for name, users in OWN_FILES.items():
        if (told and _method(told) not in users) or not files.file(name):
            continue
        # GPTQ's and AWQ's names are common ones, and recipes get left beside plain weights.
        if name != MODELOPT_CONFIG and not told and _is_unpacked(config, files):
            continue
        own = _usual(files.json(name) or {})
        if name == MODELOPT_CONFIG:
            yield name, own | {"quant_method": "modelopt"}
        elif "bits" in own:  # or it is some other program's
            yield name, {"quant_method": "awq" if "zero_point" in own else "gptq"} | own


def _is_unpacked(config: Json, files: Source) -> bool:
    try:
        entries = files.entries(config).values()
    except MissingError:  # the maker's file may say what the weights are called
        return False
    return not any(each.name.endswith(".qweight") or each.stored_dtype == "I32" for each in entries)


def format_of(config: Json) -> Format:
    if not (told := methods.told_in(config)):
        return UNQUANTIZED
    if (method := _method(json_object(KEY, told))) not in _READERS:
        raise ValueError(
            f"the checkpoint's quant_method is {method!r:.80}, and twin8 reads only "
            f"{', '.join(_READERS)}; quantize the original model with `twin8 quantize`"
        )
    return _READERS[method](told)


def _told_in(config: Json) -> Json:
    return _usual(json_object(KEY, methods.told_in(config) or {}))


def _usual(told: Json) -> Json:
    """Under today's keys. ModelOpt's own file nests them."""
    nested = told.get("quantization")
    flat = told | nested if isinstance(nested, dict) else told
    return {_OLDER_KEYS.get(key, key): value for key, value in flat.items()}


def _method(told: Json) -> str | None:
    method = told.get("quant_method") or json_object("producer", told.get("producer", {})).get(
        "name"
    )
    if method is None:
        return "modelopt" if "quant_algo" in told else None
    return "modelopt" if str(method).lower().startswith("modelopt") else str(method).lower()
