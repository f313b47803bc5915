"""Plans need no device, so every target's choices are checked everywhere."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from twin8.ops.cast_plan import plan

from tests.support import E4M3
from twin8.backends.launcher import Launcher
from twin8.common.formats import Format
from twin8.common.target import Target
from twin8.ops import conformance, tuning
from twin8.ops.cast.problem import PLAIN, CastProblem, Fusion, Recipe
from twin8.ops.tiles import general_config
from twin8.ops.views import Layout

H100, MI300X = Target("sm_90", 132), Target("gfx942", 304)


def planned(shape, target, dtype=torch.bfloat16, misalignment=0, measured=False):
    layout = Layout(shape, (shape[1], 1), dtype.itemsize, misalignment)
    problem = CastProblem(Recipe(Format(E4M3, 448.0)), layout, dtype, measured)
    return plan(problem, target, tuning.table_for(target))


@pytest.mark.parametrize(
    ("shape", "units", "tile"),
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
def test_gfx942_takes_the_largest_tile_that_fills_its_units(shape, units, tile):
    target = Target("gfx942", units)
    for dtype, load_bytes in ((torch.bfloat16, 8), (torch.float32, 16)):
        chosen = planned(shape, target, dtype)
        assert (chosen.tile.tile_rows(dtype.itemsize, target), chosen.tile.tile_cols) == tile
        assert (chosen.exact, chosen.tile.load_bytes) == (True, load_bytes)


def test_tables_say_where_they_came_from():
    assert all(e.source.startswith("derived") for e in tuning.shipped_table(MI300X).entries)
    assert all("measured on NVIDIA H" in e.source for e in tuning.shipped_table(H100).entries)
    assert "heuristic" in tuning.shipped_table(Target("sm_80")).description


@pytest.mark.parametrize("target", [H100, MI300X, Target("sm_80"), Target("gfx950")], ids=str)
def test_what_no_tile_divides_gets_the_general_configuration(target):
    assert planned((2048, 12288), target).exact
    for chosen in (planned((4097, 12289), target), planned((2048, 12288), target, misalignment=2)):
        assert (chosen.exact, chosen.tile) == (False, general_config(2, target))


def test_tuning_can_be_turned_off(tuning_folder, monkeypatch):
    monkeypatch.setenv("TWIN8_TUNED", "0")
    chosen = planned((2048, 12288), H100)
    assert (chosen.exact, chosen.tile) == (False, general_config(2, H100))


@pytest.mark.parametrize("target", [H100, MI300X], ids=str)
def test_token_counts_stay_out_of_the_compile_key(target):
    plans = [planned((tokens, 4096), target, measured=True) for tokens in range(2, 20000, 7)]
    assert len({step.launch.spec for chosen in plans for step in chosen.steps}) <= 9


@given(rows=st.integers(1, 2**17), cols=st.integers(2, 2**17), step=st.sampled_from([1, 64, 256]))
def test_tiles_cover_the_matrix_with_none_to_spare(rows, cols, step):
    rows, cols = rows * step, cols * step
    for target in (H100, MI300X):
        chosen = planned((rows, cols), target)
        assert chosen.tile.fault(2, target) is None
        down = len(range(0, rows, chosen.tile.tile_rows(2, target)))
        assert chosen.steps[0].launch.blocks == down * len(range(0, cols, chosen.tile.tile_cols))


def test_a_grid_past_the_targets_limit_is_refused():
    class Untouched:
        target = MI300X

    with pytest.raises(ValueError, match=r"too large: .* gfx942 runs at most 8388607"):
        Launcher(Untouched(), planned((2**31, 2), MI300X).steps[0].launch)


RMS, ROW = Fusion("rms"), (1, 0)
PASSES = [
    (PLAIN, ROW, False, True, "cast_rows"),
    (PLAIN, ROW, True, True, "clear measure cast_transpose"),
    (PLAIN, (1, 128), False, True, "cast_rows"),
    (PLAIN, (1, 128), True, True, "cast_transpose"),
    (PLAIN, (128, 128), True, True, "cast_transpose"),
    (PLAIN, (32, 32), True, True, "clear measure cast_transpose"),
    (Fusion("dbias"), (), True, False, "cast_transpose sum_columns"),
    (Fusion("glu", "silu"), (), True, False, "cast_transpose"),
    (Fusion("glu", "silu"), ROW, False, True, "cast_rows"),
    (RMS, (), True, False, "cast_rows transpose"),
    (RMS, (), True, True, "clear cast_rows cast_transpose"),
    (RMS, (), False, True, "clear cast_rows cast_transpose"),
    (RMS, (1, 128), False, True, "cast_rows"),
    (RMS, ROW, True, True, "clear cast_rows measure cast_transpose"),
]


@pytest.mark.parametrize("target", [H100, MI300X], ids=lambda target: target.arch)
@pytest.mark.parametrize("shape", [(4096, 4096), (1001, 1368)], ids=str)
@pytest.mark.parametrize(("fusion", "block", "transpose", "measured", "kernels"), PASSES)
def test_passes_and_their_first_check(target, shape, fusion, block, transpose, measured, kernels):
    recipe = Recipe(Format(E4M3, 448.0), block, transpose, fusion)
    layout, weight = Layout(shape, (shape[1], 1), 2), torch.float32 if fusion == RMS else None
    problem = CastProblem(recipe, layout, torch.bfloat16, measured, None, weight)
    chosen = plan(problem, target, tuning.table_for(target))
    specs = [step.launch.spec for step in chosen.steps]
    assert [spec.name for spec in specs] == kernels.split()
    assert conformance.kernels_of(conformance.case_like(problem, chosen), target) == specs
