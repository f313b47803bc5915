"""Builds the emulator's executor. Everything else is in pyproject.toml and needs no compiler."""

from pybind11.setup_helpers import Pybind11Extension
from setuptools import setup

executor = Pybind11Extension(
    "twin8.backends.emulator._executor",
    [f"twin8/backends/emulator/{name}.cpp" for name in ("executor", "module")],
    depends=[
        *(f"twin8/backends/emulator/{n}.h" for n in ("banks", "executor", "fiber", "memory")),
        "twin8/common/platform/host/machine.h",
    ],
    cxx_std=17,
    optional=True,
)
setup(ext_modules=[executor])
