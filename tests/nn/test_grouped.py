"""`GroupedLinear`, against a `torch.nn.functional.linear` in float64 for each group."""

import itertools
import pickle

import pytest
import torch
import torch.nn.functional as F

import twin8
from tests.nn.support import assert_identical, assert_near, each_recipe, step, with_kernels
from tests.nn.unrounded import no_rounding

UNEVEN = [0, 1, 300, 0, 129]


def run(counts, recipe="rowwise", where="cpu", dtype=torch.float32, sizes=(144, 40), spare=2):
    """The results of a step, and what they should be."""
    torch.manual_seed(0)
    layer = twin8.nn.GroupedLinear(len(counts), *sizes, True, where, dtype, recipe=recipe)
    x, grad = (torch.randn(sum(counts) + spare, size).to(where, dtype) for size in sizes)
    offsets = torch.tensor(counts, device=where).cumsum(0, dtype=torch.int32)

    def plain(x):
        runs = itertools.starmap(slice, itertools.pairwise([0, *offsets.tolist()]))
        weight, bias = layer.weight.double(), layer.bias.double()
        ys = [F.linear(x[rows].double(), weight[e], bias[e]) for e, rows in enumerate(runs)]
        return F.pad(torch.cat(ys), (0, 0, 0, spare)).to(dtype)

    return step(layer, x, grad, lambda x: layer(x, offsets)), step(layer, x, grad, plain)


@each_recipe
@pytest.mark.parametrize("counts", [UNEVEN, [0, 50, 0]], ids=["uneven", "all to one"])
@no_rounding()
def test_only_the_rounding_differs(recipe, counts):
    assert_near(*run(counts, recipe), 1e-5)


@with_kernels
@each_recipe
def test_an_empty_group_gets_a_zero_gradient(backend, recipe):
    got, want = run(UNEVEN, recipe, backend.device, torch.bfloat16)
    assert_near(got, want, 0.08)
    for grad in got[2:]:
        assert [bool(each.any()) for each in grad] == [count > 0 for count in UNEVEN]
    assert_near(got[2][[1, 2, 4]], want[2][[1, 2, 4]], 0.08)


@with_kernels
@pytest.mark.parametrize("recipe", ["rowwise", "blockwise"])
def test_sizes_that_no_load_divides(backend, recipe):
    assert_near(*run([5, 0, 9], recipe, backend.device, sizes=(21, 131)), 0.06)


def test_no_rows():
    got, want = run([0, 0], spare=0)
    assert_identical(got, want)


def test_a_delayed_scale_is_recorded_and_saved():
    layer = twin8.nn.GroupedLinear(2, 16, 8, recipe="delayed")
    x, offsets = torch.randn(7, 16), torch.tensor([3, 7], dtype=torch.int32)
    layer(x, offsets).sum().backward()
    twin8.update_scales(layer)
    assert layer.input_scaling.history[0] == x.abs().max()
    assert torch.equal(pickle.loads(pickle.dumps(layer))(x * 2, offsets), layer(x * 2, offsets))


def test_it_compiles_whole():
    layer, offsets = twin8.nn.GroupedLinear(2, 16, 8, True), torch.tensor([3, 7], dtype=torch.int32)
    compiled, x = torch.compile(layer, fullgraph=True, backend="aot_eager"), torch.randn(7, 16)
    assert_identical(
        *(step(layer, x, call=lambda x, f=f: f(x, offsets)) for f in (compiled, layer))
    )


def test_convert_and_freeze_leave_it():
    model = torch.nn.Sequential(torch.nn.Linear(16, 16), twin8.nn.GroupedLinear(2, 16, 8))
    assert twin8.convert(model).skipped == {"1": "already in FP8"}
    assert twin8.freeze(model).skipped == {"1": "it is a GroupedLinear"}


def test_wrong_arguments_are_named():
    with pytest.raises(ValueError, match="groups must be an integer from 1 to 1024"):
        twin8.nn.GroupedLinear(0, 16, 8)
    layer, offsets = twin8.nn.GroupedLinear(2, 16, 8), torch.tensor([3, 7], dtype=torch.int32)
    with pytest.raises(ValueError, match="the same K"):
        layer(torch.randn(7, 15), offsets)
    with pytest.raises(TypeError, match="int32"):
        layer(torch.randn(7, 16), offsets.long())


@pytest.mark.gpu
def test_a_step_never_waits_for_the_gpu():
    layer = twin8.nn.GroupedLinear(3, 256, 128, True, "cuda")
    x, offsets = torch.randn(90, 256, device="cuda"), torch.tensor([3, 3, 90]).int().cuda()
    first = step(layer, x, call=lambda x: layer(x, offsets))
    torch.cuda.set_sync_debug_mode("error")
    try:
        second = step(layer, x, call=lambda x: layer(x, offsets))
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert_identical(first, second)
