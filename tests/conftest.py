import contextlib
import os
import shutil

import pytest
import torch
from hypothesis import HealthCheck, settings

import twin8
from tests.support import Backend, forget_devices, require_toolchain
from twin8 import cli
from twin8.backends import source
from twin8.backends.launcher import Device
from twin8.runtime import cache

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
    os.environ["OMP_NUM_THREADS"] = "1"  # so that the processes that a test starts are alike


@pytest.fixture(scope="session", autouse=True)
def private_folders(tmp_path_factory):
    """No test reads the user's tuning file or switches, or fills the user's cache."""
    base = tmp_path_factory.getbasetemp()
    shared_by_workers = base.parent if "PYTEST_XDIST_WORKER" in os.environ else base
    os.environ.setdefault("TWIN8_CACHE_DIR", str(shared_by_workers / "cache"))
    os.environ["TWIN8_TUNING_DIR"] = str(base / "no-tuning")
    for switch in ("TWIN8_TUNED", "TWIN8_KERNELS", "TWIN8_PDL", "TWIN8_GRAPHS"):
        os.environ.pop(switch, None)


def pytest_collection_modifyitems(items):
    """Only the emulator can run gfx942's cases. Each compiles kernels, so sm_90's go to a GPU."""
    items[:] = [item for item in items if not is_left_to_a_gpu(item)]


def is_left_to_a_gpu(item):
    return "emulated-sm_90" in item.name and item.get_closest_marker("thinned")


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


@pytest.fixture
def launches(monkeypatch):
    """The names of the kernels launched so far, without those of the check at first use."""
    names, new_record = [], Device.new_record

    def counting(device, kernel, layout):
        pack, launch = new_record(device, kernel, layout)
        return pack, lambda *given: names.append(kernel.function.spec.name) or launch(*given)

    monkeypatch.setattr(Device, "new_record", counting)
    monkeypatch.setattr(cache, "passes_first_use", lambda *_: True)
    cache.forget_plans()
    yield names
    cache.forget_plans()


@pytest.fixture
def plans(monkeypatch):
    """The plans made so far, from an empty cache."""
    made, plan_of = [], cache.plan_of
    monkeypatch.setattr(cache, "plan_of", lambda *call: made.append(plan_of(*call)) or made[-1])
    cache.forget_plans()
    return made
