"""A plan covers a range of token counts, and kernels handle the ragged edge themselves."""

import contextlib
import math

import pytest
import torch

import twin8
from tests.ops.attention.support import exact, operands
from tests.runtime.support import with_kernels
from tests.support import assert_casts_equal_reference, assert_gemm, exact_gemm
from twin8.backends import launcher
from twin8.common import torch_compat
from twin8.runtime import cache

pytestmark = with_kernels

GUARD_BYTES, PATTERN = 4096, 0xA5


def casts(scaling):
    def check(backend, tokens):
        assert_casts_equal_reference(backend.randn(tokens, 256, seed=tokens), scaling=scaling)

    return check


def fp8_gemm(backend, tokens):
    x, w = (twin8.quantize(backend.randn(n, 256, seed=n), scaling="row") for n in (tokens, 48))
    assert_gemm(twin8.linear(x, w, act="relu"), exact_gemm(x, w, act="relu"))


def int_gemm(backend, tokens):
    codes = (backend.randn(48, 256) * 30).clamp(-127, 127).to(torch.int8)
    w, x = (
        twin8.IntWeight.from_codes(codes, backend.tensor([1] * 48), 8),
        backend.randn(tokens, 256),
    )
    assert_gemm(twin8.linear(x, w), x.double() @ codes.double().T)


def attention(backend, tokens):
    given = operands(backend.device, tokens)[:3]
    expected = exact(*(x.double() for x in given), is_causal=True)[0]
    assert (twin8.attention(*given, is_causal=True) - expected).norm() < 0.07 * expected.norm()


CHECKS = {f"cast by {scaling}": casts(scaling) for scaling in ("tensor", "row", (1, 128))}
CHECKS |= {each.__name__: each for each in (fp8_gemm, int_gemm, attention)}
each_op = pytest.mark.parametrize("check", CHECKS.values(), ids=CHECKS)


@pytest.fixture
def guards(monkeypatch):
    """The bytes on either side of all that plans allocate."""
    made = []

    def guarded(size, device):
        whole = torch.full((size + 2 * GUARD_BYTES,), PATTERN, dtype=torch.uint8, device=device)
        made.extend((whole[:GUARD_BYTES], whole[-GUARD_BYTES:]))
        return whole[GUARD_BYTES:-GUARD_BYTES]

    def strided(device):
        return lambda shape, strides, dtype: (
            guarded(math.prod(shape) * dtype.itemsize, device)
            .view(dtype)
            .as_strided(shape, strides)
        )

    def raw(device):
        return lambda size, stream: guarded(size, device).data_ptr(), lambda address: None

    monkeypatch.setattr(torch_compat, "strided_allocator", strided)
    monkeypatch.setattr(torch_compat, "raw_allocator", raw)
    cache.forget_plans()
    yield made
    cache.forget_plans()


@each_op
def test_a_new_count_in_the_range_needs_no_plan_and_no_compile(backend, plans, monkeypatch, check):
    check(backend, 201)
    assert plans
    plans.clear()
    monkeypatch.setattr(launcher, "build", lambda spec, *_: pytest.fail(f"built {spec.name}"))
    for tokens in (193, 207, 231, 255):
        check(backend, tokens)
    assert not plans


@each_op
def test_ragged_counts_write_nothing_beyond_their_results(backend, guards, check):
    for tokens in (128, 127, 1, 256, 255, 129, 2):  # a whole count first, whose plan must not leak
        check(backend, tokens)
    assert guards
    assert (torch.cat(guards) == PATTERN).all()


@pytest.mark.parametrize("fails", [False, True])
def test_pooled_scratch_is_freed_even_if_a_step_fails(backend, monkeypatch, fails):
    held, (allocate, free) = [], torch_compat.raw_allocator(backend.device)
    counted = lambda *asked: held.append(allocate(*asked)) or held[-1], lambda _: free(held.pop())
    monkeypatch.setattr(torch_compat, "raw_allocator", lambda _: counted)
    seen, empty = [], torch_compat.strided_allocator(backend.device)

    def result(*layout):  # it is allocated between the two launches
        seen.append(len(held))
        if fails:
            raise torch.OutOfMemoryError
        return empty(*layout)

    monkeypatch.setattr(torch_compat, "strided_allocator", lambda _: result)
    cache.forget_plans()
    with pytest.raises(torch.OutOfMemoryError) if fails else contextlib.nullcontext():
        twin8.quantize(torch.ones(8, 64, device=backend.device))
    cache.forget_plans()
    assert (seen[-1], held) == (1, [])
