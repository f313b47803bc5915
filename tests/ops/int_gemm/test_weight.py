"""Rounding weights to integers, and what an IntWeight holds."""

import copy
import io
import pickle
from fractions import Fraction

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils._pytree import tree_leaves, tree_map

import twin8
from tests.support import INF, NAN, SAMPLES
from twin8 import IntWeight, quantize_weight
from twin8.ops.int_gemm import packing

GROUP_SIZES = [None, 32, 64, 128]


def int8(values):
    return torch.tensor(values, dtype=torch.int8)


def nearest(value):
    """Halves go away from zero."""
    return int(abs(Fraction(float(value))) + Fraction(1, 2)) * (-1 if value < 0 else 1)


def by_the_rule(group, bits, zero_point):
    half, low, high = 2 ** (bits - 1), group.min(initial=0), group.max(initial=0)
    scale = (
        (high - low) / np.float32(2 * half - 1)
        if zero_point
        else max(high, -low) / np.float32(half)
    )
    zero = nearest(-low / scale) - half if zero_point else 0
    return [min(max(nearest(each / scale) + zero, -half), half - 1) for each in group], scale, zero


def assert_same_weight(a, b):
    assert (a.shape, a.bits, a.group_size) == (b.shape, b.bits, b.group_size)
    parts = [(each.codes(), each.scale, each.zero) for each in (a, b)]
    torch.testing.assert_close(*parts, rtol=0, atol=0, check_device=False)


@settings(max_examples=40)
@given(
    st.integers(1, 3),
    st.integers(1, 200),
    st.sampled_from([4, 8]),
    st.sampled_from(GROUP_SIZES),
    st.booleans(),
    st.sampled_from([0, 5]),
)
def test_rounding_follows_the_rule(n, k, bits, group_size, zero_point, offset):
    real = torch.randn(n, k, generator=torch.Generator().manual_seed(k)) + offset
    w = quantize_weight(real, bits, group_size=group_size, zero_point=zero_point)
    groups = [
        [by_the_rule(g.numpy(), bits, zero_point) for g in row.split(group_size or k)]
        for row in real
    ]
    assert w.codes().tolist() == [[code for each in row for code in each[0]] for row in groups]
    assert w.scale.shape == ((n, len(groups[0])) if group_size else (n,))
    assert w.scale.flatten().tolist() == [each[1] for row in groups for each in row]
    if zero_point:
        assert w.zero.shape == w.scale.shape
        assert w.zero.flatten().tolist() == [each[2] for row in groups for each in row]
    assert zero_point or w.zero is None


def test_halves_go_away_from_zero_and_the_largest_is_clipped():
    real = torch.tensor([[8, -8, 0.5, -0.5, 2.5, -2.5, 0.49999997]])
    assert quantize_weight(real, 4).codes().tolist() == [[7, -8, 1, -1, 3, -3, 0]]


@pytest.mark.parametrize("zero_point", [False, True])
def test_a_zero_or_tiny_channel_is_safe(zero_point):
    real = torch.tensor([[0.0, 0.0], [2**-140, 0], [1, -1]])
    w = quantize_weight(real, zero_point=zero_point)
    assert (w.scale > 0).all()
    assert not w.dequantize()[:2].any()


@pytest.mark.gpu
@pytest.mark.parametrize("zero_point", [False, True])
def test_a_gpu_rounds_as_the_cpu_does(zero_point):
    real, options = torch.randn(200, 300), {"group_size": 64, "zero_point": zero_point}
    on_cpu, on_gpu = (quantize_weight(each, 4, **options) for each in (real, real.cuda()))
    assert_same_weight(on_cpu, on_gpu)
    assert torch.equal(on_cpu.to("cuda").dequantize().cpu(), on_gpu.to("cpu").dequantize())


def test_a_stack_is_its_matrices(monkeypatch):
    monkeypatch.setattr(packing, "_ELEMENTS_AT_ONCE", 1)
    real, x = torch.randn(3, 150, 70), torch.randn(2, 70)
    for options in ({}, {"group_size": 32, "zero_point": True}):
        stack = quantize_weight(real, 4, **options)
        assert (stack.shape, len(stack), stack[1:].shape) == ((3, 150, 70), 3, (2, 150, 70))
        assert stack[:0].codes().shape == (0, 150, 70)
        for e, matrix in enumerate(stack):
            assert_same_weight(matrix, quantize_weight(real[e], 4, **options))
            assert torch.equal(stack.codes()[e], matrix.codes())
            torch.testing.assert_close(twin8.linear(x, matrix), x @ stack.dequantize()[e].T)


@pytest.mark.parametrize("bits", [4, 8])
def test_a_weight_packed_for_one_vendor_works_on_the_other(emulator, bits):
    real, x = torch.randn(2, 70, 136), torch.randn(3, 136).bfloat16()
    made = {}
    for arch in ("gfx942", "sm_90"):
        with twin8.emulate(arch):
            made[arch] = quantize_weight(real, bits)
    assert not torch.equal(*(tree_leaves(each)[0] for each in made.values()))
    for here, there in (("gfx942", "sm_90"), ("sm_90", "gfx942")):
        with twin8.emulate(here):
            for moved in (made[there].to("cpu"), pickle.loads(pickle.dumps(made[there]))):
                torch.testing.assert_close(tree_leaves(moved), tree_leaves(made[here]))
            assert torch.equal(twin8.linear(x, made[there][1]), twin8.linear(x, made[here][1]))
            assert torch.equal(made[there].dequantize(), made[here].dequantize())


@pytest.mark.parametrize("bits", [4, 8])
def test_copies_and_saved_files_are_the_same_weight(bits):
    w, file = (
        quantize_weight(torch.randn(5, 33), bits, group_size=32, zero_point=True),
        io.BytesIO(),
    )
    torch.save(w, file)
    file.seek(0)
    for twin in (copy.deepcopy(w), torch.load(file, weights_only=True)):
        assert_same_weight(twin, w)


def test_a_saved_weight_of_the_first_version_loads():
    w = torch.load(SAMPLES / "int-weight-v1.pt", weights_only=True)
    assert w.dequantize().tolist() == [[-4.5, 3.0, -0.5], [6.0, 8.0, 10.0]]
    with pytest.raises(ValueError, match="saved in version 3"):
        w.__setstate__({"version": 3})


def test_it_holds_one_copy_and_none_of_its_arguments():
    codes, scale = torch.ones(128, 256, dtype=torch.int8), torch.ones(128)
    w = IntWeight.from_codes(codes, scale, 4)
    for each in (codes, scale, w.scale, w.codes()):
        each.zero_()
    assert (w.dequantize() == 1).all()
    assert sum(each.nbytes for each in tree_leaves(w)) == 128 * 256 // 2 + 128 * 4


@pytest.mark.heavy
def test_a_loop_over_a_stack_compiles():
    def experts(x):
        return sum(twin8.linear(x, w).view(-1, w.shape[0]) for w in stack) * len(stack)

    stack, x = quantize_weight(torch.randn(2, 8, 16)), torch.randn(3, 16)
    assert torch.equal(torch.compile(experts, fullgraph=True, backend="aot_eager")(x), experts(x))


@pytest.mark.parametrize("quantize", [quantize_weight, twin8.quantize])
def test_a_second_derivative_through_a_curved_activation_is_refused(quantize):
    x = torch.ones(4, requires_grad=True)
    y = twin8.linear(x, quantize(torch.ones(2, 4)), act="silu")
    with pytest.raises(RuntimeError, match="no second derivative"):
        torch.autograd.grad(y.sum(), x, create_graph=True)


def test_on_the_meta_device():
    w = quantize_weight(torch.empty(70, 40, device="meta"), 4, group_size=32)
    assert twin8.linear(torch.empty(3, 40, device="meta"), w).shape == (3, 70)


def test_nibbles():
    assert twin8.pack_int4(int8([[1, -1, -8, 7]])).tolist() == [[0xF1, 0x78]]
    every = torch.arange(256, dtype=torch.uint8).view(2, 8, 16)
    assert torch.equal(twin8.pack_int4(twin8.unpack_int4(every)), every)
    assert twin8.unpack_int4(int8([-15])).tolist() == [1, -1]


CODES, ONES, W = int8([[1, 2], [3, 4]]), torch.ones(2), quantize_weight(torch.ones(2, 4))


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (lambda: quantize_weight(torch.tensor([[1], [NAN]])), ValueError, "finite, but row 1 "),
        (lambda: quantize_weight(torch.tensor([[[1]], [[-INF]]])), ValueError, "0 of matrix 1"),
        (lambda: quantize_weight(ONES), ValueError, r"weight must be \[N, K\]"),
        (lambda: quantize_weight(CODES), TypeError, "weight must be a float32"),
        (lambda: quantize_weight(ONES[None], 3), ValueError, "bits must be 4 or 8"),
        (lambda: quantize_weight(ONES[None], group_size=16), ValueError, "group_size must be"),
        (lambda: IntWeight.from_codes(CODES + 4, ONES, 4), ValueError, "5 to 8; subtract 8"),
        (lambda: IntWeight.from_codes(CODES.byte(), ONES, 8), TypeError, "signed codes in int8"),
        (lambda: IntWeight.from_codes(CODES, ONES[:1], 8), ValueError, r"scale must .* \[2\]"),
        (
            lambda: IntWeight.from_codes(CODES, CODES.float(), 8, group_size=32),
            ValueError,
            r"\[2, 1\]",
        ),
        (lambda: IntWeight.from_codes(CODES, ONES / 0, 8), ValueError, "scale must be finite"),
        (lambda: IntWeight.from_codes(CODES, 1.0, 8), TypeError, "scale must be a float tensor"),
        (lambda: IntWeight.from_codes(CODES, ONES.to("meta"), 8), ValueError, "scale is on meta"),
        (
            lambda: IntWeight.from_codes(CODES, ONES, 4, zero=int8([0, -9])),
            ValueError,
            "zero must lie",
        ),
        (lambda: IntWeight.from_codes(CODES, ONES, 4, zero=CODES), ValueError, "zero must have"),
        (lambda: IntWeight(CODES, ONES, 8), TypeError, "from_codes"),
        (lambda: quantize_weight(ONES[None], zero_point=ONES), TypeError, "True or False"),
        (lambda: quantize_weight(torch.ones(2, 2, 2))[0, 1], TypeError, "one integer"),
        (lambda: tree_map(torch.Tensor.half, W), TypeError, "must stay float32"),
        (lambda: twin8.linear(torch.ones(4), W, kernel="portable"), ValueError, "x in float16"),
        (lambda: W[0], TypeError, "only a stack"),
        (lambda: W.to(torch.float16), TypeError, "dequantize"),
        (lambda: twin8.pack_int4(int8([1, 2, 3])), ValueError, "even size"),
        (lambda: twin8.pack_int4(int8([8, 0])), ValueError, "from -8 to 7"),
        (lambda: twin8.unpack_int4(ONES), TypeError, "packed must be"),
        (lambda: twin8.linear(ONES, W), ValueError, "with the same K"),
        (lambda: twin8.linear(torch.ones(4), W, torch.ones(3)), ValueError, "bias must have shape"),
        (lambda: twin8.linear(twin8.quantize(torch.ones(4)), W), TypeError, "x must be a float32"),
        (lambda: twin8.linear(ONES, quantize_weight(torch.ones(2, 2, 2))), ValueError, "a stack"),
        (lambda: twin8.linear(torch.ones(4), W, kernel="vendor"), ValueError, "must start with"),
    ],
)
def test_wrong_arguments(call, error, words):
    with pytest.raises(error, match=words):
        call()
