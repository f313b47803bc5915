"""The weights that only checkpoints have: MXFP4, NVFP4 and activation order."""

import io
import pickle

import ml_dtypes
import pytest
import torch

import twin8
from tests.ops.int_gemm.test_numbers import kernels
from tests.support import SAMPLES
from twin8.common.torch_compat import tree_flatten, tree_unflatten
from twin8.nn.frozen import joining, making, stored
from twin8.nn.frozen.stack import FrozenStack, stack_of
from twin8.ops.int_gemm.weight import joined

F16, BF16, E4M3 = torch.float16, torch.bfloat16, torch.float8_e4m3fn
KINDS = ["mxfp4", "nvfp4", "reordered"]

each_kind = pytest.mark.parametrize("kind", KINDS)
each_dtype = pytest.mark.parametrize("dtype", [F16, BF16], ids=str)


def read(kind, tensors, device="cpu"):
    n, k = len(tensors["weight_packed"]), 2 * tensors["weight_packed"].shape[1]
    reader = stored.LayerReader(
        "", {name: t.clone for name, t in tensors.items()}, torch.device(device)
    )
    return reader.weight(stored.Scheme(kind, "group", stored.FP4_BLOCKS[kind]), (n, k))


def decoded(as_bytes, dtype):
    return torch.from_numpy(as_bytes.numpy().view(dtype).astype("float32"))


def fp4_tensors(kind, n, k, seed=0, scales=None):
    """With their real values, by ml_dtypes."""
    seeded, is_mx = torch.Generator().manual_seed(seed), kind == "mxfp4"
    nibbles = torch.randint(16, (n, k), generator=seeded, dtype=torch.uint8)
    block, (least, most) = stored.FP4_BLOCKS[kind], scales or ((119, 124) if is_mx else (80, 110))
    scale = torch.randint(least, most, (n, k // block), generator=seeded, dtype=torch.uint8)
    tensors = {"weight_packed": nibbles[:, ::2] | nibbles[:, 1::2] << 4, "weight_scale": scale}
    factors = decoded(scale, ml_dtypes.float8_e8m0fnu if is_mx else ml_dtypes.float8_e4m3fn)
    if not is_mx:
        outer = torch.tensor(3e-4 * (1 + seed))
        tensors |= {"weight_scale": scale.view(E4M3), "weight_scale_2": outer}
        factors = factors * outer
    return tensors, decoded(nibbles, ml_dtypes.float4_e2m1fn) * factors.repeat_interleave(block, 1)


def weight_of(kind, n, k, device="cpu", seed=0, order_seed=None):
    if kind != "reordered":
        tensors, real = fp4_tensors(kind, n, k, seed)
        return read(kind, tensors, torch.device(device)), real.to(device)
    seeded, grid = torch.Generator().manual_seed(seed), (n, -(-k // 32))
    codes, zero = (torch.randint(-8, 8, s, generator=seeded).char() for s in ((n, k), grid))
    scale = (0.5 + torch.rand(grid, generator=seeded)) / 100
    seeded.manual_seed(seed if order_seed is None else order_seed)
    g_idx = torch.randperm(k, generator=seeded) // 32 if order_seed != -1 else torch.arange(k) // 32
    real = (codes.float() - zero[:, g_idx]) * scale[:, g_idx]
    codes, scale, zero, real = (each.to(device) for each in (codes, scale, zero, real))
    return twin8.IntWeight.from_codes(codes, scale, 4, zero=zero, group_size=32, g_idx=g_idx), real


def frozen(weight):
    layer = torch.nn.Linear(weight.shape[1], len(weight), bias=False, device=weight.device)
    making.install(layer, weight)
    return layer


@each_dtype
@pytest.mark.parametrize(("kind", "scales"), [("mxfp4", (104, 128)), ("nvfp4", (0, 127))])
def test_every_fp4_code_and_scale_is_exact(backend, kind, scales, dtype):
    """NVFP4's include zero and the subnormals. MXFP4's span all that fp16 is promised."""
    tensors, real = fp4_tensors(kind, 70, 160, scales=scales)
    w, x = read(kind, tensors, backend.device), torch.eye(160).to(backend.device, dtype)
    assert torch.equal(w.dequantize().cpu(), real)
    for kernel in kernels(backend):
        y = twin8.linear(x, w, out_dtype=torch.float32, kernel=kernel)
        torch.testing.assert_close(y.T.cpu(), real, rtol=2**-22, atol=0)


def test_bf16_takes_mxfp4_scales_that_are_far_apart(backend):
    tensors, real = fp4_tensors("mxfp4", 70, 160, scales=(70, 170))
    w, x = read("mxfp4", tensors, backend.device), torch.eye(160).to(backend.device, BF16)
    assert torch.equal(w.dequantize().cpu(), real)
    for kernel in kernels(backend):
        assert torch.equal(twin8.linear(x, w, kernel=kernel).T.float().cpu(), real)


@pytest.mark.parametrize("k", [16500, 37])  # the first is more than the gather holds at a time
def test_activation_order_with_a_ragged_group_and_a_strided_input(backend, k):
    w, real = weight_of("reordered", 70, k, backend.device)
    x = backend.randn(2, 3, 2 * k).to(BF16)[..., 8 : 8 + k].requires_grad_()
    assert torch.equal(w.dequantize(), real)
    for kernel in kernels(backend):
        y = twin8.linear(x, w, out_dtype=torch.float32, kernel=kernel)
        torch.testing.assert_close(y, x.float() @ real.T, rtol=1e-4, atol=1e-4)
    (of_x,) = torch.autograd.grad(y.sum(), x)
    torch.testing.assert_close(of_x[0, 0].float(), real.sum(0), rtol=0.02, atol=0.01)


@pytest.mark.gpu
@each_kind
@pytest.mark.parametrize("m", [1, 16, 100, 300, 2500])
def test_every_height_on_a_gpu(kind, m):
    w, real = weight_of(kind, 1088, 2176, "cuda")
    x = torch.randn(m, 2176, device="cuda", dtype=BF16)
    expected = x.double() @ real.double().T
    for kernel in (None, "portable", "dequantize"):
        assert (twin8.linear(x, w, kernel=kernel) - expected).norm() < 5e-3 * expected.norm()


@each_kind
def test_each_expert_has_its_own_scales_and_order(backend, kind):
    orders = [1, -1, 2, 3]  # the second is the ordinary one
    made = [weight_of(kind, 70, 96, backend.device, *seeds) for seeds in enumerate(orders)]
    stack, reals = stack_of((w for w, _ in made), 4), torch.stack([real for _, real in made])
    x, experts = backend.randn(9, 96).to(BF16), [0, 0, 1, 1, 1, 3, 3, 3]
    offsets = torch.tensor([2, 5, 5, 8], dtype=torch.int32, device=backend.device)
    y = twin8.grouped_linear(x, stack, offsets, out_dtype=torch.float32)
    expected = (reals[experts] @ x[:8, :, None].float())[..., 0]
    torch.testing.assert_close(y[:8], expected, rtol=1e-4, atol=1e-4)
    assert not y[8].any()

    held, other = (
        FrozenStack(stack, None, BF16),
        FrozenStack(stack_of([made[0][0]] * 4, 4), None, BF16),
    )
    other.load_state_dict(held.state_dict())
    assert torch.equal(other.quantized_weight.dequantize(), reals)


@each_kind
def test_the_members_give_the_real_values(kind):
    w, real = weight_of(kind, 70, 96)
    groups = torch.arange(96) // w.group_size if w.g_idx is None else w.g_idx
    zero = 0 if w.zero is None else w.zero[:, groups]
    assert torch.equal((w.codes().float() - zero) * w.scale[:, groups], real)


@each_kind
@pytest.mark.parametrize("arch", ["gfx942", "sm_90"])
def test_it_survives_each_way_of_storing_it(emulator, kind, arch):
    w, real = weight_of(kind, 70, 96)
    saved, state = io.BytesIO(), frozen(w).state_dict()
    torch.save(w, saved)
    with twin8.emulate(arch):
        layer = frozen(weight_of(kind, 70, 96, seed=1)[0])
        layer.load_state_dict(state)
        copies = torch.load(io.BytesIO(saved.getvalue())), layer.quantized_weight, w.to("cpu")
        copies += (pickle.loads(pickle.dumps(layer)).quantized_weight,)
    for copy in (*copies, tree_unflatten(*tree_flatten(w))):
        assert torch.equal(copy.dequantize(), real)


@pytest.mark.parametrize("kind", KINDS[:2])
def test_fp4_is_written_as_it_was_read(kind):
    tensors, _ = fp4_tensors(kind, 70, 96, scales=(1, 127))
    written = stored.tensors_of(read(kind, tensors), None)
    assert torch.equal(written["weight_packed"], tensors["weight_packed"])
    assert torch.equal(*(each["weight_scale"].view(torch.uint8) for each in (written, tensors)))
    if kind == "nvfp4":
        assert written["weight_global_scale"] == 1 / tensors["weight_scale_2"]


@each_kind
@pytest.mark.parametrize(("n", "is_concatenated"), [(64, True), (24, True), (24, False)])
def test_gate_and_up_join(kind, n, is_concatenated):
    parts, reals = zip(*(weight_of(kind, n, 96, seed=s, order_seed=5) for s in (0, 1)), strict=True)
    expected = torch.stack(reals, 0 if is_concatenated else 1).flatten(0, 1)
    assert torch.equal(joined(parts, is_concatenated).dequantize(), expected)


@pytest.mark.parametrize(
    ("kind", "orders", "count"),
    [("nvfp4", (0, 0), 1), ("reordered", (5, 5), 1), ("reordered", (5, 6), 2)],
)
def test_layers_share_a_gemm_only_if_they_share_an_order(kind, orders, count):
    made = [weight_of(kind, 64, 96, "cpu", *seeds) for seeds in enumerate(orders)]
    gemms, x = joining.gemms_of([frozen(w) for w, _ in made]), torch.randn(3, 96)
    assert len(gemms) == count
    y = torch.cat([m.multiply((x,), codes, s, None, x.dtype) for m, codes, s, _ in gemms], 1)
    torch.testing.assert_close(y, x @ torch.cat([real for _, real in made]).T)


@pytest.mark.parametrize(
    ("g_idx", "words"),
    [
        (torch.arange(64) // 16, "from 0 to 1, but ranges from 0 to 3"),
        (torch.arange(64) // 32 - 1, "ranges from -1"),
        (torch.arange(64) // 40, "each group 32 columns"),
        (torch.zeros(63, dtype=torch.int32), r"shape \[64\]"),
        (torch.zeros(64), "int32 or int64"),
    ],
)
def test_a_wrong_g_idx(g_idx, words):
    codes, scale = torch.zeros(2, 64, dtype=torch.int8), torch.ones(2, 2)
    with pytest.raises(ValueError, match=f"g_idx must .*{words}"):
        twin8.IntWeight.from_codes(codes, scale, 4, group_size=32, g_idx=g_idx)


@pytest.mark.parametrize(
    ("kind", "byte", "words"),
    [
        ("mxfp4", 255, "NaN"),
        ("mxfp4", 253, "overflows"),
        ("nvfp4", 0x7F, "NaN"),
        ("nvfp4", 0xB8, "negative"),
    ],
)
def test_a_wrong_fp4_scale(kind, byte, words):
    tensors, _ = fp4_tensors(kind, 4, 64)
    tensors["weight_scale"].view(torch.uint8)[3, 1] = byte
    with pytest.raises(ValueError, match=f"weight_scale has .*{words}"):
        read(kind, tensors)


def test_the_sample_of_version_2_loads():
    sample = torch.load(SAMPLES / "int-weight-v2.pt")
    assert sample.keys() == {*KINDS}
    for weight, real in sample.values():
        assert torch.equal(weight.dequantize(), real)
