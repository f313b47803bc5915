"""With PDL a kernel starts before the one ahead has ended, and must wait before it uses memory.

A missing wait is a race that a run seldom shows. These tests follow every path through the PTX.
"""

import re

import pytest

from tests.ops.cast.support import layer_arguments, on_meta
from tests.support import ROOT, require_toolchain
from twin8.backends import cuda
from twin8.backends.source import kernel_source
from twin8.cli.compile import every_kernel
from twin8.common.target import Target
from twin8.ops.cast.op import layer_cast
from twin8.runtime.plan import Launch, plan_of

H100 = Target("sm_90", 132)
NAMES = sorted(path.stem for path in (ROOT / "twin8/common/kernels").rglob("*.cu"))
# Without a state space, an address is generic and may be global. Prefetches are only hints.
NOT_GLOBAL = r"(?!\S*\b(shared|param|local|const))"
WRITE = rf"(st|atom|red)\.{NOT_GLOBAL}|cp\.(reduce\.)?async\S*\.global\.shared"
ACCESS = rf"{WRITE}|ldu?\.{NOT_GLOBAL}|cp\.async\S*\.shared\S*\.global"

pytestmark = pytest.mark.xdist_group("pdl")


@pytest.fixture(scope="module")
def specs():
    """One of each form whose control flow differs."""
    forms = (
        "ROUTINE",
        "TASK",
        "SCALING",
        "RESIDENT",
        "PINGPONG",
        "PARTIAL",
        "BRANCH",
        "NORM",
        "W_BLOCKS",
    )
    return {(s.name, *map(dict(s.defines).get, forms)): s for s in every_kernel(H100)}.values()


@pytest.fixture
def ptx_of(monkeypatch):
    require_toolchain("sm_90")
    nvrtc, compiler = cuda._bindings("nvrtc"), cuda.Nvrtc(H100)
    monkeypatch.setattr(nvrtc, "nvrtcGetCUBINSize", nvrtc.nvrtcGetPTXSize)
    monkeypatch.setattr(nvrtc, "nvrtcGetCUBIN", nvrtc.nvrtcGetPTX)
    compiler.flags = tuple(flag.replace("=sm_", "=compute_") for flag in compiler.flags)
    return lambda source: compiler.compile(source).binary.decode()


def before_the_wait(pattern, ptx):
    """The instructions that match, and that some path reaches without griddepcontrol.wait."""
    body = re.sub(r"//.*", "", ptx[ptx.index(".entry") :])
    lines = [line.strip("{} \t\n") for line in re.split(r";|(?<=:)\n", body)]
    labels = {line.split()[-1][:-1]: i for i, line in enumerate(lines) if line.endswith(":")}
    seen, pending, found = set(), [0], []
    while pending:
        if (i := pending.pop()) in seen or i == len(lines):
            continue
        seen.add(i)
        guard, text = re.fullmatch(r"(@\S+\s+)?(.*)", lines[i], re.DOTALL).groups()
        assert not text.startswith(("call", "brx")), "only direct branches are followed"
        found += [text] * bool(re.match(pattern, text))
        if text.startswith("bra") and text.split()[-1] in labels:
            pending.append(labels[text.split()[-1]])
        if guard or not text.startswith(("bra", "ret", "exit", "trap", "griddepcontrol.wait")):
            pending.append(i + 1)
    return found


@pytest.mark.parametrize("name", NAMES)
def test_a_kernel_waits_before_it_touches_global_memory(specs, ptx_of, name):
    """A cast that follows a kernel of its own call may load its input first, but may not write.

    One that adds a residual branch writes as it loads, so no plan lets it start early.
    """
    own = [spec for spec in specs if spec.name == name]
    assert own
    for spec in own:
        source = kernel_source(spec, H100)
        assert not before_the_wait(ACCESS, ptx_of(source.replace("rule.follows", "false")))
        if "ScaleRule& rule" in source and "BRANCH" not in dict(spec.defines):
            assert not before_the_wait(WRITE, ptx_of(source.replace("rule.follows", "true")))


@pytest.mark.parametrize("name", ["clear", "amax", "measure", "cast_rows"])
def test_a_first_pass_waits_before_it_lets_the_second_load_their_input(specs, ptx_of, name):
    own = [s for s in specs if s.name == name and dict(s.defines).get("TASK") in (None, "kMeasure")]
    assert own
    for spec in own:
        for follows in ("false", "true"):
            ptx = ptx_of(kernel_source(spec, H100).replace("rule.follows", follows))
            assert "griddepcontrol.launch_dependents" in ptx
            assert not before_the_wait("griddepcontrol.launch_dependents", ptx)


def loading_early(x, **given):
    """The names of a norm's kernels that load their input before they wait."""
    arguments = layer_arguments(x, kind="rms", weight=on_meta(x.shape[-1]), **given)
    steps = plan_of(*layer_cast.split(arguments), H100).steps
    launches = [(s.spec.name, s.arguments) for s in steps if isinstance(s, Launch)]
    return [name for name, a in launches if a.get("job", a).get("rule", {}).get("follows")]


@pytest.mark.parametrize("cols", [4096, 197], ids=["added by the kernel", "added by torch"])
@pytest.mark.parametrize("block", [(), (1, 0), (1, 128)], ids=str)
def test_a_sum_is_neither_written_nor_loaded_before_the_wait(block, cols):
    x, options = on_meta(1000, cols), {"block": block, "transpose": True, "padded": True}
    assert "cast_transpose" in loading_early(x, **options)
    assert not loading_early(x, branch=on_meta(1000, cols), **options)


@pytest.mark.parametrize("name", ["clear", "gemm_hopper"])
@pytest.mark.parametrize("wait", ["", "if (block_index() == 0) await_earlier_kernels();"])
def test_a_wait_that_some_path_misses_is_found(specs, ptx_of, name, wait):
    source = kernel_source(next(spec for spec in specs if spec.name == name), H100)
    ptx = ptx_of(source.replace("await_earlier_kernels();", wait))
    assert before_the_wait(WRITE, ptx)
    assert len(before_the_wait(ACCESS, ptx)) > len(before_the_wait(WRITE, ptx))
