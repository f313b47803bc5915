"""Routing, the gather in a cast, and the combine, against loops over the choices."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import twin8
from tests.ops.cast.support import layer_arguments
from twin8.ops.cast.op import layer_cast
from twin8.ops.routing.combine import dot_rows, sum_rows
from twin8.ops.routing.route import Routes, route

BF16, F32 = torch.bfloat16, torch.float32


def choices_of(backend, tokens, each, experts, seed=0):
    """Some are of no expert, as under expert parallelism."""
    seeded = torch.Generator().manual_seed(seed)
    return torch.randint(-1, experts + 1, (tokens, each), generator=seeded).to(backend.device)


@settings(max_examples=12)
@given(
    tokens=st.sampled_from([1, 2, 63, 128, 129, 700]),
    each=st.integers(1, 4),
    experts=st.sampled_from([1, 5, 128, 200]),
    multiple=st.sampled_from([1, 128]),
    seed=st.integers(0, 9),
)
def test_each_expert_gets_its_tokens_in_their_order(backend, tokens, each, experts, multiple, seed):
    choices, weights = choices_of(backend, tokens, each, experts, seed), backend.randn(tokens, each)
    routes = Routes(*route(choices, weights, experts, multiple))

    rows, ends, positions = [], [], [-1] * choices.numel()
    chosen, factors = choices.flatten().tolist(), weights.flatten().tolist()
    for expert in range(experts):
        start = len(rows)
        for slot in (slot for slot, choice in enumerate(chosen) if choice == expert):
            positions[slot] = len(rows)
            rows.append((slot // each, factors[slot]))
        while len(rows) % multiple or (multiple > 1 and len(rows) == start):
            rows.append((0, 0.0))
        ends.append(len(rows))
    rows += [(0, 0.0)] * (len(routes.sources) - len(rows))
    assert routes.offsets.tolist() == ends
    assert routes.positions.flatten().tolist() == positions
    assert [*zip(routes.sources.tolist(), routes.factors.tolist(), strict=True)] == rows


def test_a_choice_is_not_cut_to_32_bits(backend):
    choices = torch.tensor([[2**32 + 1, 1]], device=backend.device)
    assert Routes(*route(choices, None, 2, 1)).positions.tolist() == [[-1, 0]]


@pytest.mark.parametrize(
    ("choices", "experts", "error", "message"),
    [
        (torch.zeros(2, 2), 4, TypeError, "int32 or int64"),
        (torch.zeros(4, dtype=torch.int64), 4, TypeError, r"\[tokens, choices\]"),
        (torch.zeros(2, 2, dtype=torch.int64), 1025, ValueError, "1 to 1024 experts"),
    ],
)
def test_wrong_choices_are_refused(backend, choices, experts, error, message):
    with pytest.raises(error, match=message):
        route(choices.to(backend.device), None, experts, 1)


@pytest.mark.parametrize("transpose", [False, True])
@pytest.mark.parametrize("scaling", ["tensor", "row", (1, 128)], ids=str)
@pytest.mark.parametrize("kind", ["gather", "weighted_gather"])
def test_a_gathering_cast_equals_a_cast_of_the_gathered_rows(backend, kind, scaling, transpose):
    x, sources = backend.randn(40, 300, dtype=BF16)[:, 4:260], choices_of(backend, 150, 1, 38)
    sources, factors = sources.flatten().int() + 1, backend.randn(150) if "w" in kind else None
    rows = x[sources.long()].float() * (1 if factors is None else factors[:, None])
    expected = twin8.cast_transpose(rows, scaling=scaling)
    block = {"tensor": (), "row": (1, 0)}.get(scaling, scaling)
    options = {"kind": kind, "block": block, "transpose": transpose, "factors": factors}
    got = layer_cast(*layer_arguments(x, expected[0].dtype, sources=sources, **options))
    for codes, own in zip(got[0:4:2], expected[: 1 + transpose], strict=False):
        assert torch.equal(codes.view(torch.uint8), own.data.view(torch.uint8))
    assert torch.equal(got[1], expected[0].scale)


@pytest.mark.parametrize("width", [13, 264])
def test_the_combine_and_its_weights_gradients(backend, width):
    rows, positions = backend.randn(50, width, dtype=BF16), choices_of(backend, 9, 10, 49).int()
    weights, grad = backend.randn(9, 10, seed=1), backend.randn(9, width, seed=2)
    weights[positions < 0] = torch.nan
    exact = weights.double().requires_grad_()
    expected = torch.stack(
        [
            sum(exact[t, j] * rows[row].double() for j, row in enumerate(own) if row >= 0)
            for t, own in enumerate(positions.tolist())
        ]
    )
    got = sum_rows(rows, positions, weights, None, F32), dot_rows(grad, rows, positions, F32)
    want = expected.float(), torch.autograd.grad(expected, exact, grad.double())[0].float()
    torch.testing.assert_close(got, want, rtol=1e-5, atol=1e-5 * want[1].abs().max())


def test_the_sum_of_each_groups_rows(backend):
    x, ends = backend.randn(430, 24), [0, 1, 301, 301, 430]
    got = sum_rows(x, None, None, x.new_tensor(ends, dtype=torch.int32), F32)
    want = [each.double().sum(0).float() for each in x.tensor_split(ends[:-1])]
    torch.testing.assert_close(got, torch.stack(want), rtol=1e-5, atol=1e-3)
