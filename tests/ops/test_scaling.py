"""Delayed scaling, on every backend."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import twin8
from tests.support import INF, NAN, hex_of


def cast(state, x):
    return twin8.quantize(x, state.fmt, scale=state.scale, amax=state.amax)


def test_one_state_means_the_same_on_either_vendor(backend):
    state = twin8.DelayedScaling(device=backend.device)
    assert cast(state, backend.tensor([1, -8])).dequantize().tolist() == [1, -8]
    cast(state, backend.tensor([1]))  # a smaller microbatch must not lower it
    state.update()
    assert (state.amax, state.history[0], state.scale) == (0, 8, backend.tensor(8 / 448))
    assert hex_of(cast(state, backend.tensor([4, -8, 9]))) == "76 FE 7E"


AMAXES = st.sampled_from([0.0, NAN, INF, 2.0**-140, 2.0**-20, 0.75, 3.0, 448.0, 2.0**127])


@settings(max_examples=40)
@given(
    amaxes=st.lists(AMAXES, max_size=8),
    fmt=st.sampled_from(["e4m3", "e5m2"]),
    length=st.sampled_from([1, 2, 3, 300]),
    margin=st.sampled_from([-1, 0, 2, 32]),
)
def test_any_run_of_steps(backend, amaxes, fmt, length, margin):
    state = twin8.DelayedScaling(fmt, length, margin).to(backend.device)
    history, scale = [0.0] * length, 1.0
    for amax in amaxes:
        state.amax.fill_(amax)
        state.update()
        if 0 < amax < INF:
            history = [amax, *history[:-1]]
            scale = max(*history, 2**-100) * 2**margin / {"e4m3": 448, "e5m2": 57344}[fmt]
        assert (state.amax.item(), state.history.tolist()) == (0, history)
        assert state.scale == backend.tensor(min(scale, 2.0**125))


def test_a_long_history_moves_as_a_whole(backend):
    state = twin8.DelayedScaling(history=1024, device=backend.device)
    state.history.copy_(torch.arange(1024) + 2)
    state.amax.fill_(1)
    state.update()
    assert state.history.tolist() == list(range(1, 1025))
    assert state.scale == backend.tensor(1024 / 448)


@pytest.mark.parametrize("count", [100, 300])
def test_many_states_share_a_launch(backend, launches, count):
    states = [twin8.DelayedScaling(history=1 + i % 3, device=backend.device) for i in range(count)]
    for i, state in enumerate(states):
        state.amax.fill_(448 * (i + 1))
    twin8.update_scales([torch.nn.ModuleList(states), states[0]])
    assert [state.scale.item() for state in states] == list(range(1, count + 1))
    assert len(launches) == (backend.name != "reference") * (
        3 if backend.fnuz and count > 127 else 1
    )


@pytest.mark.gpu
@pytest.mark.heavy
def test_whole_steps_replay_in_a_graph():
    state, x = twin8.DelayedScaling(history=2, device="cuda"), torch.ones(128, 128, device="cuda")
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        q, _, dbias = twin8.cast_transpose_dbias(x, "e4m3", scale=state.scale, amax=state.amax)
        state.update()
        ((by_row, _),) = twin8.multi_cast_transpose([x], scaling="row")
    for value, expected_scale in ((896, 1), (448, 2), (224, 2), (224, 1)):
        x.fill_(value)
        graph.replay()
        assert q.scale == expected_scale * 448 / twin8.get_format("e4m3", "cuda").max
        assert (dbias == 128 * value).all()
        assert torch.equal(by_row.dequantize(), x)
