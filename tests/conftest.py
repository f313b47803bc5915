import contextlib
import os
import re
import shutil
import zlib

import pytest
import torch
from hypothesis import HealthCheck, settings

import twin8
from tests.support import Backend, forget_devices, require_toolchain
from twin8 import cli
from twin8.backends import source

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")

if "PYTEST_XDIST_WORKER" in os.environ:
    torch.set_num_threads(1)  # the workers fill the cores, and OpenMP spins while it waits for one


@pytest.fixture(scope="session", autouse=True)
def private_folders(tmp_path_factory):
    """No test reads the user's tuning file or switches, or fills the user's cache."""
    base = tmp_path_factory.getbasetemp()
    shared_by_workers = base.parent if "PYTEST_XDIST_WORKER" in os.environ else base
    os.environ.setdefault("TWIN8_CACHE_DIR", str(shared_by_workers / "cache"))
    os.environ["TWIN8_TUNING_DIR"] = str(base / "no-tuning")
    for switch in ("TWIN8_TUNED", "TWIN8_KERNELS", "TWIN8_PDL"):
        os.environ.pop(switch, None)


def pytest_collection_modifyitems(items):
    """Each case compiles kernels of its own, and CI has no time to do that for both vendors."""
    if not torch.cuda.is_available():
        items[:] = [item for item in items if not is_thinned_out(item)]


def is_thinned_out(item):
    target = re.search(r"emulated-(\w+)-", item.name)
    if not (target and item.get_closest_marker("thinned")):
        return False
    case = zlib.crc32(item.name.replace(target[0], "").encode())
    return target[1] != ("gfx942" if case % 3 else "sm_90")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a GPU")


@pytest.fixture(
    params=["reference", "gfx942", "sm_90", pytest.param("gpu", marks=pytest.mark.gpu)],
    ids=lambda name: name if name in ("reference", "gpu") else f"emulated-{name}",
)
def backend(request):
    """Runs a test on each backend that is present."""
    name, context = request.param, contextlib.nullcontext()
    if name not in ("reference", "gpu"):
        require_toolchain("emulator")
        context = twin8.emulate(name)
    with context:
        yield Backend(name, torch.device("cuda:0" if name == "gpu" else "cpu"))


@pytest.fixture
def emulator():
    require_toolchain("emulator")


@pytest.fixture
def sources(tmp_path, monkeypatch):
    """Builds kernels from a private copy of the sources, and gives a function that edits it."""
    copy = shutil.copytree(source.COMMON, tmp_path / "common")
    monkeypatch.setattr(source, "COMMON", copy)

    def edit(name, old, new):
        text = (copy / name).read_text()
        assert old in text
        (copy / name).write_text(text.replace(old, new))

    forget_devices()
    yield edit
    forget_devices()


@pytest.fixture
def tuning_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("TWIN8_TUNING_DIR", str(tmp_path / "tuning"))
    (tmp_path / "tuning").mkdir()
    forget_devices()
    yield tmp_path / "tuning"
    forget_devices()


@pytest.fixture
def twin8_command(capsys):
    """Runs the command in this process, and gives its exit status and what it printed."""

    def run(*arguments):
        status = cli.main([str(argument) for argument in arguments])
        return status, *capsys.readouterr()

    return run


@pytest.fixture
def no_gpu(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
