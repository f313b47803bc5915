"""New values for a quantized weight, in each scheme that a frozen layer can hold."""

import pytest
import torch

import twin8
from tests.nn.support import assert_identical
from twin8.nn.frozen import stored
from twin8.nn.frozen.updating import updated
from twin8.ops.int_gemm.weight import from_fp4

SHAPE = 160, 256


def reordered(real):
    order = torch.randperm(real.shape[1], device=real.device)
    made = twin8.quantize_weight(real, 4, group_size=32, zero_point=True)
    parts = {"zero": made.zero, "group_size": 32, "g_idx": order // 32}
    return twin8.IntWeight.from_codes(made.codes()[:, order], made.scale, 4, **parts)


def with_odd_scales(real):
    made = twin8.quantize_weight(real, 4, group_size=32)
    scale = -made.scale
    scale[0, 0] = 0
    return twin8.IntWeight.from_codes(made.codes(), scale, 4, group_size=32)


def in_fp4(real, block):
    nibbles = torch.randint(16, SHAPE, dtype=torch.uint8, device=real.device)
    steps = torch.randint(3, (SHAPE[0], SHAPE[1] // block), dtype=torch.uint8, device=real.device)
    if block == 32:
        return from_fp4(nibbles, 124 + steps, None)
    return from_fp4(nibbles, (124 + steps).view(stored.OCP), torch.full_like(real[:, 0], 7e-4))


# With a bound on the root mean square of the error of rounding to nearest, over that of the values.
SCHEMES = {
    "fp8 by row": (lambda real: twin8.quantize(real, scaling="row"), 0.03),
    "fp8 by tensor": (twin8.quantize, 0.03),
    "fp8 by block": (lambda real: twin8.quantize(real, scaling=(128, 128)), 0.03),
    "int8": (twin8.quantize_weight, 0.008),
    "int4": (lambda real: twin8.quantize_weight(real, 4, group_size=64, zero_point=True), 0.1),
    "activation order": (reordered, 0.1),
    "odd scales": (with_odd_scales, 0.11),
    "mxfp4": (lambda real: in_fp4(real, 32), 0.13),
    "nvfp4": (lambda real: in_fp4(real, 16), 0.11),
}


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def real(request):
    torch.manual_seed(0)
    return torch.randn(SHAPE).to(request.param)


each_scheme = pytest.mark.parametrize(("make", "error"), SCHEMES.values(), ids=SCHEMES)


@each_scheme
def test_no_update_changes_nothing(make, error, real):
    weight = make(real)
    assert_identical(updated(weight, weight.dequantize()).dequantize(), weight.dequantize())


@each_scheme
def test_an_update_far_below_a_step_survives_on_average(make, error, real):
    old = (weight := make(real)).dequantize()
    update = torch.randn_like(real) * old.std() * error / 6
    state = torch.get_rng_state()
    change = updated(weight, old + update).dequantize() - old
    assert float((change * update).sum() / update.square().sum()) == pytest.approx(1, abs=0.2)
    assert (change - update).std() < error * old.std()  # less noise than a fresh rounding
    assert_identical(updated(weight, old + update).dequantize() - old, change)
    assert_identical(torch.get_rng_state(), state)


@each_scheme
def test_a_large_update_gets_new_scales_in_the_same_scheme(make, error, real):
    wanted = (weight := make(real)).dequantize() + 20 * torch.randn_like(real)
    result = updated(weight, wanted)
    assert (result.dequantize() - wanted).std() < 1.15 * error * wanted.std()
    assert stored.scheme_of(result, None, None) == stored.scheme_of(weight, None, None)
    assert stored.tensors_of(result, None).keys() == stored.tensors_of(weight, None).keys()
