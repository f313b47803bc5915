"""Which calls share a plan, and how plans compose."""

import contextlib
import gc
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import twin8
from tests.runtime.support import add_scaled, add_scaled_, with_kernels
from tests.support import assert_casts_equal_reference, assert_same
from twin8.runtime import cache

pytestmark = with_kernels

F32 = torch.float32
OTHERS = {
    "dtype": lambda x: x.half(),
    "pitch": lambda x: torch.cat([x, x[:, :3]], 1)[:, :128],
    "order": lambda x: x.T.contiguous().T,
    "step": lambda x: x.repeat_interleave(2, 1)[:, ::2],
    "repeated row": lambda x: x[:1].expand_as(x),
    "alignment": lambda x: torch.cat([x.new_zeros(1), x.flatten()])[1:].view(x.shape),
    "width": lambda x: x.view(64, 256),
    "rank": lambda x: x.view(2, 64, 128),
    "negated lazily": torch._neg_view,
}


@pytest.mark.parametrize("other", OTHERS)
@pytest.mark.parametrize("order", [1, -1], ids=["dense first", "dense last"])
def test_a_plan_never_misreads_an_operand_of_another_kind(backend, plans, other, order):
    x = backend.randn(128, 128)
    first, second = [x, OTHERS[other](x * 2)][::order]
    assert_casts_equal_reference(first)
    plans.clear()
    assert_casts_equal_reference(second)
    assert plans or order == -1  # a general plan may also suit the dense tensor
    plans.clear()
    assert_casts_equal_reference(first)
    assert not plans


READERS = {
    "quantize": lambda x: twin8.quantize(x).dequantize(),
    "cast_transpose": lambda x: twin8.cast_transpose(x)[1].dequantize(),
    "linear": lambda x: twin8.linear(x, twin8.quantize(torch.eye(48, device=x.device))),
    "dequantize": lambda x: twin8.Fp8Tensor(
        torch.empty_strided(x.shape, x.stride(), dtype=torch.float8_e5m2, device=x.device).copy_(x),
        torch.ones((), device=x.device),
        "tensor",
    ).dequantize(),
}


@pytest.mark.parametrize("reader", READERS.values(), ids=READERS)
@pytest.mark.parametrize("by_columns", [False, True], ids=["by rows", "by columns"])
def test_a_stride_that_equalled_a_size_is_checked(backend, reader, by_columns):
    x = backend.randn(40, 48)
    views = (
        (x.T.contiguous().T, x.T.repeat(1, 2)[:, :40].T)
        if by_columns
        else (x, x.repeat(1, 2)[:, :48])
    )
    cache.forget_plans()
    assert_same(*map(reader, views))


@settings(max_examples=25)
@given(st.randoms(use_true_random=False), st.sampled_from([2, 3]))
def test_any_run_of_layouts_is_read_right(backend, random, rank):
    """Few sizes and strides, so that they often equal one another by chance."""
    memory = backend.randn(4096)
    for _ in range(12):
        shape, strides = random.choices([1, 2, 4, 8], k=rank), [0] * rank
        step = random.choice([1, 1, 2])
        for dim in random.sample(range(rank), rank):
            strides[dim] = random.choice([step] * 4 + [0, 8, 2 * step])
            step = max(strides[dim], 1) * shape[dim]
        x = memory.as_strided(shape, strides)
        for scaling in ("tensor", "row"):
            got, expected = (twin8.quantize(t, scaling=scaling) for t in (x, x.contiguous()))
            assert_same(got.dequantize(), expected.dequantize())


def test_making_a_plan_keeps_no_operand_alive(backend, plans):
    x = backend.randn(48, 128)
    operand = weakref.ref(x)
    gc.disable()
    try:
        twin8.quantize(x)
        del x
        assert (len(plans), operand()) == (1, None)
    finally:
        gc.enable()


def test_a_wrong_argument_is_named_after_a_call_that_was_like_it(backend):
    x, weight = backend.randn(4, 128), backend.randn(128)
    twin8.norm_quantize(x, weight, eps=1, scaling=(1, 128))
    with pytest.raises(TypeError, match="eps must be a number, got bool"):
        twin8.norm_quantize(x, weight, eps=True, scaling=(1, 128))
    with pytest.raises(ValueError, match="two positive integers"):
        twin8.norm_quantize(x, weight, eps=1, scaling=(1.0, 128))
    with pytest.raises(TypeError, match=r"amax must be a float32 tensor .* got float"):
        twin8.quantize(x, amax=1.0)


@pytest.mark.parametrize("order", [1, -1], ids=["one first", "two first"])
def test_one_tensor_twice_is_planned_apart_from_two(backend, plans, order):
    x, y = (backend.randn(200, dtype=F32, seed=seed) for seed in range(2))
    for a, b in (*[(x, x), (x, y)][::order], (y, y), (y, x)):
        assert_same(add_scaled(a, b, 2.0), a + 2 * b)
    assert len(plans) == 2


def test_operands_that_must_lie_apart_are_checked_on_every_call(backend):
    x, state = backend.randn(8, 8), backend.tensor([1, 0])
    twin8.quantize(x, scale=state[0], amax=state[1])
    with pytest.raises(ValueError, match="amax and scale must be two tensors"):
        twin8.quantize(x, scale=state[0], amax=state[0])
    assert state[0] == 1


def test_a_float_stays_open(backend, plans):
    x, y = (backend.randn(200, dtype=F32, seed=seed) for seed in range(2))
    for factor in (0.5, 1.0, 0.0, -4.0):
        assert_same(add_scaled(x, y, factor), x + factor * y)
    assert len(plans) == 1


def test_a_plan_is_for_one_target(backend, emulator):
    x = torch.ones(4, 4)
    for arch in ("gfx942", "sm_90", "gfx942"):
        with twin8.emulate(arch):
            assert ("fnuz" in str(twin8.quantize(x).dtype)) == (arch == "gfx942")
            assert add_scaled(x, x, 1.0).sum() == 32


@pytest.mark.parametrize("keys", [1, 100], ids=["under one key", "under many"])
def test_the_cache_is_bounded_and_keeps_the_newest(backend, plans, monkeypatch, keys):
    def fixing_the_size(_, x):
        return add_scaled(x, x, float(int(x.shape[0])))

    def call(size):
        x = backend.tensor([1] * size)
        assert (cache.run(fixing_the_size, (size % keys,), x) == size + 1).all()

    monkeypatch.setattr(cache, "MOST_PLANS", 32)
    for size in range(65, 129):
        call(size)
        assert sum(map(len, cache._plans.values())) <= 32
    call(128)
    assert len(plans) == 64
    call(65)
    assert len(plans) == 65


def steps_in_place(x, y):
    add_scaled_(x, y, 2.0)
    temporary = add_scaled(x, y, 1.0)
    add_scaled_(temporary, x, -4.0)
    add_scaled_(y, temporary, 1.0)
    return add_scaled(x, y, 0.5)


def test_in_place_ops_compose_into_one_plan(backend, plans, launches):
    for size in (200, 201, 255):
        x, y = (backend.randn(size, dtype=F32, seed=size + i).mul(8).round() for i in range(2))
        new_x = x + 2 * y
        new_y, versions = 2 * y - 3 * new_x, (x._version, y._version)
        assert_same(cache.run(steps_in_place, (), x, y), new_x + new_y / 2)
        assert_same(torch.stack([x, y]), torch.stack([new_x, new_y]))
        assert x._version > versions[0]
        assert y._version > versions[1]
    assert (len(plans), len(launches)) == (1, 15)


def test_a_step_that_is_no_op_is_an_error_and_not_left_out(backend):
    x = backend.tensor([1, 2])
    with pytest.raises(AttributeError, match="mul_"):
        cache.run(lambda x: add_scaled(x, x, 1.0).mul_(2), (), x)


def test_two_threads_share_a_plan_but_not_its_arguments(backend, plans, monkeypatch):
    """Each launch waits until the other thread has packed its own arguments."""
    together = threading.Barrier(2, timeout=60)
    device = cache.device_of(backend.tensor(0))
    new_record, is_shared = device.new_record, threading.Event()

    def meeting(*given):
        pack, launch = new_record(*given)
        return lambda *values: (pack(*values), is_shared.is_set() and together.wait()), launch

    def work(number):
        with contextlib.nullcontext() if backend.name == "gpu" else twin8.emulate(backend.name):
            x = backend.tensor([number] * (200 + number))
            return [add_scaled(x, x, float(turn)).unique().item() for turn in range(5)]

    monkeypatch.setattr(cache, "passes_first_use", lambda *_: True)
    monkeypatch.setitem(vars(device), "new_record", meeting)  # so that none of it is left behind
    work(3)
    is_shared.set()
    with ThreadPoolExecutor(2) as threads:
        assert [*threads.map(work, (1, 2))] == [[1, 2, 3, 4, 5], [2, 4, 6, 8, 10]]
    assert len(plans) == 1


def test_a_size_that_was_only_compared_with_one_tells_plans_apart(backend):
    def is_one_row(x):
        return (x.shape[0] == 1,)

    for shape in ((2, 4), (1, 8), (4, 2)):
        assert cache.run(is_one_row, (), backend.randn(*shape)) == (shape[0] == 1,)
