"""The HIP runtime, through the real hip-python and hipRTC, against a stand-in libamdhip64."""

import os
import subprocess
from pathlib import Path

import pytest

from tests.support import python, require_toolchain, unavailable
from twin8.backends import rocm

# A bundled runtime is known by its bare name, and a system's by a versioned one.
LIBRARIES = ["bundled/libamdhip64.so", "system/libamdhip64.so.6", "other/libamdhip64.so.7"]


@pytest.fixture(scope="module")
def libraries(tmp_path_factory):
    require_toolchain("emulator")
    require_toolchain("gfx942")
    if rocm._mapped("amdhip64"):
        pytest.skip("this PyTorch has loaded the real HIP runtime")
    folder = tmp_path_factory.mktemp("hip")
    for path in (folder / name for name in LIBRARIES):
        path.parent.mkdir()
        flags = ["-shared", "-fPIC", f"-Wl,-soname,{path.name}", "-o", path]
        subprocess.run(["c++", Path(__file__).with_name("stand_in.cpp"), *flags], check=True)
    return folder


@pytest.fixture(params=["installed", "6.3", "7.2"])
def environment(request, libraries):
    """Selects a hip-python. ROCm's own libamdhip64 is on the search path, and must not be used."""
    search = {"LD_LIBRARY_PATH": rocm._mapped("hiprtc")[0].parent}
    if request.param == "installed":
        return search
    folder = Path(os.environ.get("TWIN8_TOOLCHAINS", "."), f"hip-python-{request.param}")
    if not folder.exists():
        unavailable(f"hip-python {request.param} is missing; ci/test installs it")
    return {**search, "PYTHONPATH": folder}


@pytest.mark.parametrize(
    ("scenario", "library"),
    [
        ("everyday_use", LIBRARIES[0]),
        ("graphs", LIBRARIES[0]),
        ("two_runtimes", LIBRARIES[0]),
        ("another_runtime_first_on_the_path", LIBRARIES[1]),
    ],
)
def test_with_each_hip_python(scenario, library, libraries, environment):
    done = python(
        "-m", "tests.backends.hip.scenarios", scenario, libraries / library, **environment
    )
    assert done.stdout == "passed\n"


@pytest.mark.parametrize("environment", ["installed"], indirect=True)
def test_kernels_are_checked_at_first_use(libraries, environment):
    done = python(
        "-m", "tests.backends.hip.scenarios", "first_use", libraries / LIBRARIES[0], **environment
    )
    assert done.stdout == "passed\n"
