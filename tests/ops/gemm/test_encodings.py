"""No GEMM changes an operand's value. These are not thinned: each target lacks other values."""

import pytest
import torch

import twin8
from tests.ops.gemm.support import F32, SCALINGS, kernels, ones, operands, own_families
from tests.support import (
    E4M3,
    E4M3FNUZ,
    E5M2FNUZ,
    FP8_DTYPES,
    assert_gemm,
    assert_same,
    exact_gemm,
    in_float64,
)


@pytest.mark.parametrize("dtype", FP8_DTYPES, ids=str)
def test_every_code_keeps_its_value_in_either_operand(backend, dtype):
    codes = torch.arange(256, dtype=torch.uint8).view(dtype)[:, None]
    every = twin8.Fp8Tensor(codes, torch.tensor(0.25), "tensor").to(backend.device)
    one = twin8.Fp8Tensor(ones(backend, 16, 1).data, backend.tensor(1.0), "tensor")
    expected = in_float64(every).float().expand(256, 16)
    has_vendor = backend.name == "gpu" and "portable" in own_families(backend)
    for kernel in kernels(backend) + ["vendor"] * has_vendor:
        assert_same(twin8.linear(every, one, out_dtype=F32, kernel=kernel), expected)
        assert_same(twin8.linear(one, every, out_dtype=F32, kernel=kernel), expected.T)


@pytest.mark.parametrize("scalings", [SCALINGS[1], SCALINGS[4]], ids=str)
def test_fnuz_operands_keep_their_full_range(backend, scalings):
    x, w = operands(backend, 6, 32, 150, scalings, (E5M2FNUZ, E4M3FNUZ))
    bias = backend.randn(32)
    for kernel in kernels(backend) + own_families(backend):
        for _ in range(2):  # a later call takes what the first has prepared
            y = twin8.linear(x, w, bias, act="relu", out_dtype=F32, kernel=kernel)
            assert_gemm(y, exact_gemm(x, w, bias, "relu"))


def test_a_frozen_layer_keeps_every_value_of_a_checkpoint(backend):
    model = torch.nn.Sequential(torch.nn.Linear(128, 256, bias=False, device=backend.device))
    twin8.freeze(model, "fp8")
    codes = torch.arange(256, dtype=torch.uint8)[:, None].repeat(1, 128)
    weight = codes.masked_fill(codes & 0x7F == 0x7F, 0).view(E4M3)
    model.load_state_dict({"0.weight": weight, "0.weight_scale": torch.ones(256, 1)})
    assert_same(model(448 * torch.eye(1, 128, device=backend.device)), 448 * weight.float().T[:1])
    saved = model.state_dict()
    assert_same(saved["0.weight"].float() * saved["0.weight_scale"], weight.float())
