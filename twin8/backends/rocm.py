"""Finds hip-python and the ROCm libraries behind it."""

import functools
import importlib
from typing import Any

from twin8.common.errors import SetupError


def require(module: str) -> Any:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise SetupError(
            f"AMD GPUs need hip-python and msgpack ({error}). Run: pip install hip-python msgpack"
        ) from error


@functools.cache
def hiprtc() -> Any:
    bindings = require("hip").hiprtc
    try:
        bindings.hiprtcVersion()  # the first call loads the library
    except RuntimeError as error:
        raise SetupError(
            "hipRTC was not found. Install ROCm, or conda-forge's hip-runtime-amd, and set "
            f"ROCM_PATH to its folder ({error})"
        ) from error
    return bindings
