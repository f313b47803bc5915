"""Finds hip-python, and binds it to the ROCm libraries that PyTorch uses.

Left alone, hip-python may load a second HIP runtime, to which torch's streams and memory mean
nothing.
"""

import ctypes
import functools
import importlib
import importlib.metadata
import os
import re
from pathlib import Path
from typing import Any

import torch

from twin8.common.errors import SetupError


def require(module: str) -> Any:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise SetupError(
            f"AMD GPUs need hip-python and msgpack ({error}). Run: pip install hip-python msgpack"
        ) from error


def bindings_name() -> str:
    return f"hip-python {importlib.metadata.version('hip-python')}"


@functools.cache
def hiprtc() -> Any:
    bindings = _package().hiprtc
    try:
        bindings.hiprtcVersion()  # the first call loads the library
    except RuntimeError as error:
        raise SetupError(
            "hipRTC was not found. Install ROCm, or conda-forge's hip-runtime-amd, and set "
            "ROCM_PATH to its folder (before hip-python 10: add its lib folder to LD_LIBRARY_PATH)"
        ) from error
    return bindings


@functools.cache
def hip() -> Any:
    """The runtime's bindings, on the very library that torch has loaded."""
    library = runtime_library()
    bindings = _package().hip
    # Before 10, hip-python opens the library by its bare name, and nothing can tell it otherwise.
    if _search_module() is None and not _is_loaded("libamdhip64.so"):
        raise SetupError(
            f"this hip-python would not open PyTorch's HIP runtime, {library}. Run: pip install "
            f'"hip-python>=10", or put {library.parent} first in LD_LIBRARY_PATH'
        )
    bindings.hipGetDeviceCount()  # the first call loads the library
    runtime_library()
    return bindings


def runtime_library() -> Path:
    """The one HIP runtime in this process."""
    libraries = _mapped("amdhip64")
    if not libraries:
        raise SetupError("PyTorch has loaded no libamdhip64; install a ROCm build of PyTorch")
    if len(libraries) > 1:
        raise SetupError(
            f"two HIP runtimes are loaded, {' and '.join(map(str, libraries))}, and one cannot use "
            "the other's streams or memory. Use twin8 before anything else calls hip-python, or "
            "point ROCM_PATH and LD_LIBRARY_PATH at the ROCm that PyTorch uses."
        )
    return libraries[0]


@functools.cache
def _package() -> Any:
    package, search = require("hip"), _search_module()
    if search is not None and torch.version.hip:
        default = search.get_library_path

        def prefer_torchs(name: str, *args: Any, **kwargs: Any) -> Any:
            library = _torchs_copy(name) if name in ("amdhip64", "hiprtc") else None
            return os.fsencode(library) if library else default(name, *args, **kwargs)

        search.get_library_path = prefer_torchs
    return package


def _search_module() -> Any:
    """Where hip-python 10 decides which file to open; None for an older one."""
    if not require("hip").hip.__name__.startswith("rocm."):
        return None
    return require("rocm.bindings.util.paths")


def _torchs_copy(name: str) -> Path | None:
    beside_runtime = (
        path.resolve()  # hipRTC crashes when opened through a link from another folder
        for runtime in _mapped("amdhip64")
        for path in sorted(runtime.parent.glob(f"lib{name}.so*"))
    )
    return next(iter(_mapped(name)), None) or next(beside_runtime, None)


def _mapped(name: str) -> list[Path]:
    maps = os.fsdecode(Path("/proc/self/maps").read_bytes())
    paths = re.findall(rf" (/.*/lib{name}(?:-[0-9a-f]+)?\.so[^/\n]*)$", maps, flags=re.MULTILINE)
    return [Path(path) for path in dict.fromkeys(paths)]


def _is_loaded(name: str) -> bool:
    try:
        ctypes.CDLL(name, mode=os.RTLD_NOLOAD)
    except OSError:
        return False
    return True
