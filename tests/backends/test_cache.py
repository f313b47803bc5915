import errno
import multiprocessing
import os
import shutil
import signal
import time
import warnings
from pathlib import Path

import pytest

from twin8.backends import cache, source
from twin8.backends.interface import CodeObject, KernelSpec
from twin8.common.target import Target

SPEC = KernelSpec("cast", "cast/cast.cu", (("WAVES", 4),), (), 128)
TARGET = Target("sm_90")


class EchoCompiler:
    name, build, flags = "echo 1.0", "", ("-O3",)
    runs = 0

    def compile(self, source):
        self.runs += 1
        return CodeObject(source.encode() * 50, "a log ✓")


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("TWIN8_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


def compiles(spec=SPEC, **differences):
    """Whether a new compiler has to run, given what is in the cache."""
    compiler = EchoCompiler()
    vars(compiler).update(differences)
    text = source.kernel_source(spec, TARGET)
    assert cache.compile_cached(compiler, spec.name, text) == EchoCompiler().compile(text)
    return compiler.runs == 1


def test_a_parameter_a_flag_or_another_compiler_misses():
    assert [compiles(), compiles()] == [True, False]
    assert compiles(SPEC._replace(defines=(("WAVES", 8),)))
    assert compiles(flags=("-O2",))
    assert compiles(name="echo 1.1")
    assert compiles(build="patched")


def test_a_moved_install_hits_until_a_header_that_it_uses_changes(sources):
    with pytest.MonkeyPatch.context() as original:
        original.setattr(source, "COMMON", Path(source.__file__).parents[1] / "common")
        assert compiles()
    assert not compiles()
    sources("kernels/cast/tile.cuh", "#pragma once", "// not used by this kernel")
    sources("platform/hip.cuh", "#pragma once", "// not used by this vendor")
    assert not compiles()
    sources("platform/ptx.cuh", "#pragma once", "// four includes down")
    assert compiles()


@pytest.mark.parametrize(
    "damage", [lambda b: b"", lambda b: b[:-1], lambda b: b[:99] + b"\xff" + b[100:]]
)
def test_a_damaged_entry_is_rebuilt(folder, damage):
    compiles()
    (entry,) = folder.iterdir()
    entry.write_bytes(damage(entry.read_bytes()))
    assert [compiles(), compiles()] == [True, False]


def test_a_cache_deleted_in_use_comes_back(folder):
    compiles()
    shutil.rmtree(folder)
    assert [compiles(), compiles()] == [True, False]


@pytest.mark.parametrize("code", [errno.EROFS, errno.ENOSPC])
def test_a_read_only_or_full_disk_costs_one_warning(folder, monkeypatch, code):
    def fail_halfway(path, content):
        with path.open("wb") as file:
            file.write(content[:100])
        raise OSError(code, os.strerror(code))

    monkeypatch.setattr(Path, "write_bytes", fail_halfway)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert [compiles(), compiles(), compiles(flags=())] == [True] * 3
    (warning,) = caught
    assert os.strerror(code) in str(warning.message)
    assert "TWIN8_CACHE_DIR" in str(warning.message)
    assert not list(folder.iterdir())


def test_a_file_in_the_folders_place_costs_a_warning(folder):
    folder.write_text("mine")
    with pytest.warns(UserWarning, match="cannot write its kernel cache"):
        assert compiles()
    assert folder.read_text() == "mine"
    assert not cache.is_writable()


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_16_processes_start_on_an_empty_cache_and_two_are_killed(folder):
    fork = multiprocessing.get_context("fork")
    together = fork.Barrier(16)

    def die(*_):
        os.kill(os.getpid(), signal.SIGKILL)

    def work(number):
        together.wait(60)
        if number == 0:
            EchoCompiler.compile = die
        elif number == 1:
            Path.replace = die  # with its entry written but not published
        else:
            time.sleep(0.5)
        for waves in range(20):
            compiles(SPEC._replace(defines=(("WAVES", waves),)), name="echo" * (1 + (number < 2)))

    processes = [fork.Process(target=work, args=(number,)) for number in range(16)]
    for process in processes:
        process.start()
    for process in processes:
        process.join(60)
    assert [process.exitcode for process in processes] == [-signal.SIGKILL] * 2 + [0] * 14
    assert len(list(folder.glob("*.bin"))) == 20
    assert not compiles(name="echo")
    assert compiles(SPEC._replace(defines=(("WAVES", 0),)), name="echoecho")


def test_the_default_folder_follows_xdg(monkeypatch):
    monkeypatch.delenv("TWIN8_CACHE_DIR")
    monkeypatch.setenv("XDG_CACHE_HOME", "/scratch")
    assert cache.directory() == Path("/scratch/twin8")
    monkeypatch.delenv("XDG_CACHE_HOME")
    assert cache.directory() == Path.home() / ".cache/twin8"
