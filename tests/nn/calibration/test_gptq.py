"""The solver, against GPTQ as its paper gives it, and against rounding to nearest."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import twin8
from tests.nn.calibration.support import correlated
from twin8.nn.calibration.gptq import gptq
from twin8.nn.frozen.making import Grid

GRIDS = [Grid(4, 32, True), Grid(4, 64, False), Grid(8, None, False), Grid(8, 32, False)]


def solved(real, x, grid):
    """The weight, and the regularized Hessian."""
    hessian = (x.T @ x)[None]
    return gptq(real[None], hessian, torch.tensor([len(x)]), grid).weight(grid, 0), hessian[0]


def nearest(real, grid):
    options = {"group_size": grid.group_size, "zero_point": grid.zero_point}
    return twin8.quantize_weight(real, grid.bits, **options)


def error(weight, real, x):
    return (x.double() @ (weight.dequantize().double() - real.double()).T).norm()


def by_the_paper(real, hessian, scale, zero, bits):
    """A column at a time, in float64, removing each from the inverse of the Hessian."""
    real, inverse, codes = real.double(), hessian.double().inverse(), torch.empty(real.shape)
    size, most = real.shape[1] // scale.shape[1], 2 ** (bits - 1)
    for j in hessian.diagonal().argsort(descending=True):
        step, offset = scale[:, j // size], zero[:, j // size]
        codes[:, j] = ((real[:, j] / step).round() + offset).clamp(-most, most - 1)
        lost = real[:, j] - (codes[:, j] - offset).double() * step
        real = real - lost.outer(inverse[j]) / inverse[j, j]
        inverse = inverse - inverse[:, j].outer(inverse[j]) / inverse[j, j]
    return codes


@pytest.mark.parametrize("grid", GRIDS, ids=str)
def test_the_codes_are_those_of_the_paper_and_beat_rounding(grid):
    real, x = torch.randn(24, 320), correlated(2000, 320)
    weight, hessian = solved(real, x, grid)
    scale = weight.scale.view(24, -1)
    zero = weight.zero if grid.zero_point else torch.zeros_like(scale)
    is_same = (weight.codes() == by_the_paper(real, hessian, scale, zero, grid.bits)).all(1)
    assert is_same.sum() >= 22  # a tie in fp32 changes the rest of its row
    others = correlated(500, 320, seed=1)
    assert error(weight, real, others) < 0.7 * error(nearest(real, grid), real, others)


def test_an_outlier_on_a_quiet_input_is_clipped():
    real, x, grid = torch.randn(16, 32), torch.randn(4000, 32), GRIDS[0]
    real[:, 5], x[:, 5] = 12, 1e-3 * x[:, 5]
    assert solved(real, x, grid)[0].scale.mean() < 0.8 * nearest(real, grid).scale.mean()


@settings(max_examples=30)
@given(
    grid=st.sampled_from(GRIDS),
    tokens=st.sampled_from([1, 2, 7, 63, 200]),
    kind=st.sampled_from(["plain", "dead inputs", "twin inputs", "one token", "one loud input"]),
    gains=st.tuples(*[st.sampled_from([1e-12, 1.0, 1e9])] * 2),
)
def test_a_singular_hessian_does_no_worse_than_rounding(grid, tokens, kind, gains):
    torch.manual_seed(tokens)
    real, x = torch.randn(32, 64) * gains[0], correlated(tokens, 64) * gains[1]
    real[0], real[1, :32], real[2] = 0, 0, real[2].abs()
    if kind == "dead inputs":
        x[:, 10:50] = 0
    elif kind == "twin inputs":
        x[:, 32:] = x[:, :32]
    elif kind == "one token":
        x[:] = x[0].clone()
    elif kind == "one loud input":
        x[:, 3] *= 1e4
    weight, plain = solved(real, x, grid)[0], nearest(real, grid)
    assert error(weight, real, x) <= error(plain, real, x)
    assert not weight.dequantize()[0].any()
    # Other data may use the inputs that this did not.
    assert error(weight, real, torch.eye(64)) < 2 * error(plain, real, torch.eye(64))


def test_matrices_that_share_a_loop_are_independent_and_a_zero_hessian_rounds():
    real, grid = torch.randn(3, 16, 192), GRIDS[1]
    inputs = [correlated(300, 192), torch.zeros(0, 192), correlated(9, 192).flip(1)]
    hessians = torch.stack([x.T @ x for x in inputs])
    rounded = gptq(real, hessians, torch.tensor([300, 0, 9]), grid)
    expected = [solved(real[0], inputs[0], grid)[0], nearest(real[1], grid)]
    for index, each in enumerate([*expected, solved(real[2], inputs[2], grid)[0]]):
        assert torch.equal(rounded.weight(grid, index).dequantize(), each.dequantize())
