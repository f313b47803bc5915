"""Rules that keep the sources portable."""

import re

from tests.support import ROOT, python

PACKAGE = ROOT / "twin8"
KERNELS = PACKAGE / "common/kernels"


def code_lines(path):
    return [line.partition("//")[0] for line in path.read_text().splitlines()]


def matches(pattern, paths):
    paths = list(paths)
    assert paths
    return [(p.name, line) for p in paths for line in code_lines(p) if re.search(pattern, line)]


def test_shared_kernels_name_no_vendor():
    vendor = r"\b__[a-zA-Z]|\basm\b|TWIN8_(AMD|NVIDIA|HOST)|\b(threadIdx|blockIdx|ptx::)"
    assert not matches(vendor, [*KERNELS.glob("*.cu*"), *KERNELS.glob("*/*.cu*")])


def test_kernels_include_no_system_header():
    assert not matches(r"#\s*include\s*<", (PACKAGE / "common").rglob("*.cu*"))


def test_importing_opens_no_device_and_loads_no_vendor_package(tmp_path):
    script = """
import sys, torch
before = set(sys.modules)
import twin8
print(torch.cuda.is_initialized(), {name.partition(".")[0] for name in set(sys.modules) - before}
      & {"cuda", "hip", "rocm", "triton"})
"""
    assert python("-c", script, TWIN8_CACHE_DIR=tmp_path / "cache").stdout == "False set()\n"
    assert not (tmp_path / "cache").exists()
