"""Operands and kernel names for the tests of GEMMs."""

import torch

import twin8
from twin8.backends.devices import device_for
from twin8.common.tensor import block_of
from twin8.ops import families
from twin8.ops.gemm.op import fp8_linear

F32, F16, BF16 = torch.float32, torch.float16, torch.bfloat16
SCALINGS = [
    ("tensor", "tensor"),
    ("row", "row"),
    ("tensor", "row"),
    ("row", "tensor"),
    ((1, 128), (128, 128)),
    ((128, 128), "row"),
    ("row", (128, 128)),
]
OF_WGRAD = (1, 128), (1, 128)  # only the blockwise recipe may ask for these


def any_linear(x, w, bias=None, out_dtype=F32, fast_accum=False, kernel=None, over_tokens=False):
    """The op beneath `twin8.linear`."""
    tensors, blocks = (
        (x.data, x.scale, w.data, w.scale, bias),
        map(block_of, (x.scaling, w.scaling)),
    )
    return fp8_linear(*tensors, *blocks, None, out_dtype, fast_accum, kernel, over_tokens)


def with_strided_scales(q):
    """Column-major and misaligned, with a NaN between any two."""
    rows, cols = q.scale.shape
    scale = q.scale.new_full((cols, rows, 2), torch.nan)[..., 1].T
    return twin8.Fp8Tensor(q.data, scale.copy_(q.scale), q.scaling)


def own_families(backend):
    if backend.name == "reference":
        return ["reference"]
    own = families.own_families("linear", device_for(backend.device).target)
    return [each.name for each in own] or ["dequantize"]


def tiles_of(name, op="linear"):
    return families.parse(name, op).family.variants()


def kernels(backend):
    """What a user gets, and each of twin8's own families."""
    return [None, *own_families(backend), "dequantize"] if backend.name == "gpu" else [None]


def operands(backend, m, n, k, scalings=("row", "row"), fmts=("e4m3", "e4m3"), seed=0):
    """Sizes differ by row and along K, so that a scale from the wrong place shows."""

    def operand(rows, scaling, fmt, seed):
        sizes = torch.linspace(0.5, 2, rows)[:, None] * torch.linspace(2, 0.5, k)
        real = backend.randn(rows, k, dtype=F32, seed=seed) * sizes.to(backend.device)
        return twin8.quantize(real * max(k, 1) ** -0.25, fmt, scaling=scaling)

    return tuple(map(operand, (m, n), scalings, fmts, (2 * seed, 2 * seed + 1)))


def ones(backend, rows, k):
    data = torch.ones(rows, k).to(twin8.get_format("e4m3", backend.device).dtype)
    return twin8.Fp8Tensor(data, torch.ones(rows, 1), "row").to(backend.device)
