"""Plans need no device, so every target's choices are checked everywhere."""

from itertools import product
from typing import NamedTuple

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tests.ops.cast.support import layer_arguments, on_meta
from tests.ops.support import UNPROVEN, assert_first_check_covers
from tests.support import E4M3
from twin8.common.target import Target
from twin8.ops import tuning
from twin8.ops.cast import op
from twin8.ops.tiles import TileConfig, general_config
from twin8.runtime.conformance import kernels_of
from twin8.runtime.plan import plan_of
from twin8.runtime.symbols import example

H100, MI300X = Target("sm_90", 132), Target("gfx942", 304)
SCALE = torch.empty((), device="meta")


class Planned(NamedTuple):
    """A cast-transpose."""

    exact: bool
    tile: tuple[int, ...]  # a TileConfig without its panel
    blocks: int
    specs: list


def planned(shape, target, dtype=torch.bfloat16, skipped=0, measured=False):
    x = torch.empty(shape[0] * shape[1] + skipped, dtype=dtype, device="meta")[skipped:].view(shape)
    call = op.cast_transpose.split((x, E4M3, 448.0, (), None if measured else SCALE, None))
    steps = plan_of(*call, target).steps
    defines = dict(steps[-1].spec.defines)
    tile = tuple(defines[name] for name in ("LOAD_BYTES", "STORE_BYTES", "WAVES", "TILE_COLS"))
    return Planned(defines["EXACT"], tile, example(steps[-1].grid[0]), [s.spec for s in steps])


@pytest.mark.parametrize(
    ("shape", "cus", "tile"),
    [
        ((2048, 12288), 304, (128, 128)),
        ((2048, 2048), 304, (64, 128)),
        ((2048, 2048), 228, (128, 128)),
        ((1024, 2048), 304, (64, 64)),
        ((1024, 2048), 228, (64, 128)),
        ((1024, 2048), 80, (128, 128)),
        ((768, 1024), 304, (64, 64)),
        ((768, 1024), 80, (64, 128)),
    ],
)
def test_gfx942_takes_the_largest_tile_that_fills_its_cus(shape, cus, tile):
    target = Target("gfx942", cus)
    for dtype, load_bytes in ((torch.bfloat16, 8), (torch.float32, 16)):
        chosen = planned(shape, target, dtype)
        config = TileConfig(*chosen.tile, 1)
        assert (config.tile_rows(dtype.itemsize, target), config.tile_cols) == tile
        assert (chosen.exact, config.load_bytes) == (True, load_bytes)


def test_tables_say_where_they_came_from():
    assert all(e.source.startswith("derived") for e in tuning.shipped_table(MI300X).entries)
    assert all("measured on NVIDIA H" in e.source for e in tuning.shipped_table(H100).entries)
    assert "heuristic" in tuning.shipped_table(Target("sm_80")).description


@pytest.mark.parametrize("target", [H100, MI300X, Target("sm_80"), Target("gfx950")], ids=str)
def test_what_no_tile_divides_gets_the_general_configuration(target):
    assert planned((2048, 12288), target).exact
    for chosen in (planned((4097, 12289), target), planned((2048, 12288), target, skipped=1)):
        assert (chosen.exact, chosen.tile) == (False, general_config(2, target)[:4])


def test_tuning_can_be_turned_off(tuning_folder, monkeypatch):
    monkeypatch.setenv("TWIN8_TUNED", "0")
    chosen = planned((2048, 12288), H100)
    assert (chosen.exact, chosen.tile) == (False, general_config(2, H100)[:4])


@pytest.mark.parametrize("target", [H100, MI300X], ids=str)
def test_token_counts_stay_out_of_the_compile_key(target):
    plans = [planned((tokens, 4096), target, measured=True) for tokens in range(2, 20000, 37)]
    assert len({spec for chosen in plans for spec in chosen.specs}) <= 9


@given(rows=st.integers(1, 2**17), cols=st.integers(2, 2**17), step=st.sampled_from([1, 64, 256]))
def test_tiles_cover_the_matrix_with_none_to_spare(rows, cols, step):
    rows, cols = rows + -rows % step, cols + -cols % step
    for target in (H100, MI300X):
        chosen = planned((rows, cols), target)
        config = TileConfig(*chosen.tile, 1)
        assert config.fault(2, target) is None
        down = len(range(0, rows, config.tile_rows(2, target)))
        assert chosen.blocks == down * len(range(0, cols, config.tile_cols))


def test_a_grid_past_the_targets_limit_is_refused():
    with pytest.raises(ValueError, match=r"too large: .* gfx942 runs at most 8388607"):
        planned((2**31, 2), MI300X)


PLAIN, RMS, ROW = ("plain", None), ("rms", None), (1, 0)
PASSES = [
    (PLAIN, ROW, False, True, "cast_rows"),
    (PLAIN, ROW, True, True, "clear measure cast_transpose"),
    (PLAIN, (1, 128), False, True, "cast_rows"),
    (PLAIN, (1, 128), True, True, "cast_transpose"),
    (PLAIN, (128, 128), True, True, "cast_transpose"),
    (PLAIN, (32, 32), True, True, "clear measure cast_transpose"),
    (("dbias", None), (), True, False, "cast_transpose sum_columns"),
    (("glu", "silu"), (), True, False, "cast_transpose"),
    (("glu", "silu"), ROW, False, True, "cast_rows"),
    (RMS, (), True, False, "cast_rows transpose"),
    (RMS, (), True, True, "clear cast_rows cast_transpose"),
    (RMS, (), False, True, "clear cast_rows cast_transpose"),
    (RMS, (1, 128), False, True, "cast_rows"),
    (RMS, ROW, True, True, "clear cast_rows measure cast_transpose"),
]


@pytest.mark.parametrize("target", [H100, MI300X, Target("sm_89", 142)], ids=lambda t: t.arch)
@pytest.mark.parametrize("shape", [(4096, 4096), (1001, 1368)], ids=str)
@pytest.mark.parametrize(("fusion", "block", "transpose", "measured", "kernels"), PASSES)
def test_passes_and_their_first_check(target, shape, fusion, block, transpose, measured, kernels):
    x = torch.empty(shape, dtype=torch.bfloat16, device="meta")
    weight = torch.empty(shape[1], device="meta") if fusion == RMS else None
    given = {"kind": fusion[0], "act": fusion[1], "weight": weight, "transpose": transpose}
    arguments = layer_arguments(x, block=block, scale=None if measured else SCALE, **given)
    plan = plan_of(*op.layer_cast.split(arguments), target)
    specs = [step.spec for step in plan.steps]
    assert [spec.name for spec in specs] == kernels.split()
    assert len(plan.cases) == target.is_unproven
    assert all(kernels_of(*case, target) == specs for case in plan.cases)


each_unproven = pytest.mark.parametrize("target", UNPROVEN, ids=lambda target: target.arch)
each_width = pytest.mark.parametrize("cols", [4096, 1368, 197])


@each_unproven
@each_width
@pytest.mark.parametrize("block", [(), ROW, (128, 128)], ids=str)
def test_the_first_check_of_joined_weights(target, cols, block):
    for heights, transpose in product([(1024, 256, 256), (75, 75)], [False, True]):
        x, *joined = parts = [on_meta(rows, cols) for rows in heights]
        if not transpose:  # as dgrad casts them again
            x_t, *others = (each.T for each in parts)
            flipped = layer_arguments(x_t, block=block, joined=others, join_dim=1)
            assert_first_check_covers(op.layer_cast, flipped, target)
        arguments = layer_arguments(x, block=block, joined=joined, transpose=transpose)
        assert_first_check_covers(op.layer_cast, arguments, target)


@each_unproven
@each_width
@pytest.mark.parametrize("block", [(), ROW, (1, 128)], ids=str)
def test_the_first_check_of_a_norm_behind_a_residual(target, cols, block):
    x, branch = on_meta(2, 500, cols, dtype=torch.float32), on_meta(2, 500, cols)
    norm = {"kind": "rms", "weight": on_meta(cols), "branch": branch, "zero_centred": True}
    for transpose in (False, True):
        arguments = layer_arguments(x, block=block, transpose=transpose, padded=transpose, **norm)
        assert_first_check_covers(op.layer_cast, arguments, target)


@each_unproven
@each_width
def test_the_first_check_of_a_result_that_is_not_fp8(target, cols):
    x, wide = on_meta(2, 500, cols), on_meta(2, 500, 2 * cols)
    for arguments in (
        layer_arguments(x, x.dtype, kind="rms", weight=on_meta(cols), branch=x.float()),
        layer_arguments(wide, x.dtype, kind="glu", act="silu"),
        layer_arguments(x, x.dtype, kind="dglu", act="silu", act_input=wide),
    ):
        assert_first_check_covers(op.layer_cast, arguments, target)
