"""The package as users get it, run from outside the checkout."""

import shutil
import subprocess
import zipfile

import pytest

from tests.support import ROOT, python, require_toolchain

pytest.importorskip("build", reason="the dev extra is not installed")

EMULATED_CAST = """
import torch, twin8
from twin8.backends.emulator import host
with twin8.emulate("gfx942"):
    q = twin8.cast_transpose(torch.tensor([1.0, 2.0]))[1]
print(twin8.__file__, host.executor().__name__, q.data.view(torch.uint8).flatten().tolist())
"""


@pytest.fixture
def clone(tmp_path):
    leftovers = shutil.ignore_patterns(".*", "*.so", "__pycache__", "*.egg-info", "build", "dist")
    return shutil.copytree(ROOT, tmp_path / "clone", ignore=leftovers)


def test_a_wheel_built_from_the_sdist_is_whole(clone, tmp_path):
    require_toolchain("emulator")
    python(
        "-m", "build", "--no-isolation", "--outdir", tmp_path, clone, cwd=tmp_path, CXXFLAGS="-O0"
    )
    with zipfile.ZipFile(*tmp_path.glob("*.whl")) as wheel:
        wheel.extractall(tmp_path / "site")
        packed = set(wheel.namelist())
    files = (path for path in (clone / "twin8").rglob("*") if path.is_file())
    assert packed >= {str(p.relative_to(clone)) for p in files if "__pycache__" not in p.parts}
    done = python("-c", EMULATED_CAST, cwd=tmp_path, PYTHONPATH=tmp_path / "site")
    module = tmp_path / "site/twin8/__init__.py"
    assert done.stdout == f"{module} twin8.backends.emulator._executor [118, 126]\n"


def test_a_git_url_installs_without_a_compiler(clone, tmp_path):
    for step in ("init", "add .", "-c user.name=t -c user.email=t@localhost commit -m all"):
        subprocess.run(["git", *step.split()], cwd=clone, check=True, capture_output=True)
    site, no_compiler = tmp_path / "site", {"CC": "no-such-cc", "CXX": "no-such-c++"}
    offline = ("--no-deps", "--no-build-isolation", "--no-index", "--target", site)
    python("-m", "pip", "install", *offline, f"git+{clone.as_uri()}", cwd=tmp_path, **no_compiler)
    assert not list(site.rglob("*.so"))
    done = python(site / "bin/twin8", "info", cwd=tmp_path, PYTHONPATH=site, **no_compiler)
    assert "e4m3 is float8_e4m3fn" in done.stdout
