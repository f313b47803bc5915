"""Every form of the Hopper kernel, which the emulator cannot run."""

import pytest
import torch

import twin8
from tests.conformance.test_linear import operands
from tests.support import Backend, assert_product, exact_product
from twin8.backends.devices import device_for
from twin8.ops.gemm.kernel import CLUSTERS, tiles_of

pytestmark = pytest.mark.gpu

SCALINGS = {"fast": ("row", "row"), "precise": ("row", "row"), "block": ((1, 128), (128, 128))}
FORMS = [
    (tile, mode)
    for tile in tiles_of("hopper")
    for mode in SCALINGS
    if mode == "fast" or not (tile.pingpong and tile.cols > 128)
]


@pytest.fixture
def hopper():
    where = torch.device("cuda:0")
    if device_for(where).target.arch != "sm_90":
        pytest.skip("needs an H100 or H200")
    return Backend("gpu", where)


@pytest.mark.parametrize(("tile", "mode"), FORMS, ids=str)
def test_every_tile(hopper, tile, mode):
    """With several tiles a block, ragged edges, and both ways out."""
    for number, (shape, splits, out_dtype) in enumerate(
        [
            ((2901, 3096, 656), 1, torch.bfloat16),
            ((2100, 3001, 100), 1, torch.float16),
            ((700, 1030, 2448), 7, torch.float32),
            ((1, 520, 3200), 1, torch.bfloat16),
        ]
    ):
        cluster = CLUSTERS[(number + FORMS.index((tile, mode))) % len(CLUSTERS)]
        kernel = str(tile._replace(cluster=cluster, splits=splits, panel=3))
        arguments = *operands(hopper, *shape, SCALINGS[mode]), hopper.randn(shape[1])
        options = {"out_dtype": out_dtype, "fast_accum": mode == "fast", "kernel": kernel}
        assert twin8.linear_kernel(*arguments, **options) == kernel
        y = twin8.linear(*arguments, **options)
        assert_product(y, exact_product(*arguments), 2e-3 if mode == "fast" else 5e-4)
        assert torch.equal(y, twin8.linear(*arguments, **options))
