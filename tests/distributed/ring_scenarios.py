"""What each rank of a ring does. `python -m tests.distributed.ring_scenarios DEVICE FOLDER RANKS`.

Each prints the name of every scenario that it passes, and stops at the first that fails.
"""

import itertools
import math
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import twin8
from tests.distributed.launch import Scenarios
from tests.distributed.test_wire import with_rope
from tests.ops.attention.support import (
    assert_within,
    both_passes,
    errors,
    in_float64,
    operands,
    states,
)
from twin8.distributed import ring, shard_sequence, unshard_sequence
from twin8.ops.attention import op

scenario = Scenarios()

SAME = {"rtol": 1e-2, "atol": 1e-4}  # but for the order of a sum, which may move a last bit


def in_a_ring(given, group=None, lse_grad=None, **options):
    group = group or dist.group.WORLD
    *shares, lse_grad = (x if x is None else shard_sequence(x, group) for x in (*given, lse_grad))
    results = both_passes(*shares, group=group, lse_grad=lse_grad, **options)
    for of_sinks in results[5:]:
        dist.all_reduce(of_sinks, group=group)
    return [*(unshard_sequence(each, group) for each in results[:5]), *results[5:]]


def assert_like_one_rank(name, given, **options):
    expected, got = in_float64(*given, **options), in_a_ring(given, **options)
    assert [each.dtype for each in got] == [given[0].dtype] * 4 + [torch.float32]
    assert_within(got, expected)
    *ours, of_v = errors(got, expected)
    alone = errors(both_passes(*given, **options), expected)
    ratio = max(a / b for a, b in zip(ours, alone[:3], strict=True))
    print(f"error over one rank's, {name}, {options}: {ratio:.3f}", flush=True)
    print(f"error of v's gradient, {name}, {options}: {of_v:.4f}", flush=True)
    assert ratio <= 1.15
    assert of_v <= 0.012  # on one rank no FP8 operand enters it, so a ratio would say little


@scenario
def matches_one_rank(device, folder):
    chunks = 2 * dist.get_world_size()
    for (chunk, size, dtype), is_causal in itertools.product(
        [(128, 128, torch.bfloat16), (37, 64, torch.float16), (135, 64, torch.bfloat16)],
        (True, False),
    ):
        given = operands(device, chunks * chunk, heads=(4, 2), size=size, dtype=dtype)
        assert_like_one_rank(f"{chunk=}", given, is_causal=is_causal)


@scenario
def keys_with_a_large_common_part(device, folder):
    q, k, v, grad = operands(device, 560, heads=(4, 2))
    k = k + 30 * operands(device, 1, heads=(2, 2))[1]
    assert_like_one_rank("common part", [q, k, v, grad], is_causal=True)
    for is_causal in (True, False):
        given = with_rope(q), with_rope(k), v, grad
        assert_like_one_rank("common part after RoPE", given, is_causal=is_causal)


@scenario
def every_option(device, folder):
    sinks = torch.tensor([3.0, -1.0, 5.0, 1.0], device=device)
    for keys, options in [
        (96, {"is_causal": False, "sinks": sinks}),
        (96, {"is_causal": True, "sinks": sinks, "softcap": 1.5, "scale": 0.3}),
        (96, {"is_causal": True, "sinks": sinks, "window": 17}),
        (96, {"is_causal": True, "window": 40, "q_offset": 7}),
        (96, {"is_causal": True, "sinks": sinks, "window": 5, "q_offset": 30}),
        (96, {"is_causal": True, "sinks": sinks, "k_offset": 20}),
        *((208, {"is_causal": True, "q_offset": offset}) for offset in (0, 100, -20)),
    ]:
        given = operands(device, 96, keys, heads=(4, 2), size=72, batch=2, value_size=40)
        options["lse_grad"] = given[3][..., 0]
        assert_within(in_a_ring(given, **options), in_float64(*given, **options))


@scenario
def the_gradient_of_q_is_anchored(device, folder):
    q, k, v, grad = operands(device, 96, heads=(4, 2))
    given, sinks = (q / 30, k + 30, v, grad), torch.full((4,), 3.0, device=device)
    for options in ({"is_causal": False}, {"is_causal": True, "window": 30, "q_offset": 2}):
        options["lse_grad"] = grad[..., 0] / 30
        for each in (options, options | {"sinks": sinks}):
            expected = in_float64(*given, **each)
            alone = errors(both_passes(*given, **each), expected)[1]
            assert errors(in_a_ring(given, **each), expected)[1] <= 1.15 * alone


@scenario
def what_a_mask_hides_has_no_effect(device, folder):
    """Token 48 starts a chunk, and token 51 lies within it."""
    if dist.get_world_size() > 2:  # more ranks would add only time
        return
    given, rows = operands(device, 96, batch=2), torch.arange(96, device=device)
    for options in ({}, {"window": 30}, {"k_offset": 26}):
        clean = in_a_ring(given, is_causal=True, **options)
        for token, i, bad in [
            *((48, 1, torch.nan), (51, 1, -torch.inf), (51, 1, 1e4)),
            *((48, 2, torch.inf), (51, 2, torch.nan), (51, 2, 1e30)),
        ]:
            changed = [x.clone() for x in given]
            changed[i][0, 0, token, 5] = bad
            got = in_a_ring(changed, is_causal=True, **options)
            behind = rows - token - options.get("k_offset", 0)
            sees = (behind >= 0) & (behind < options.get("window", 96))
            torch.testing.assert_close(got[0][0, :, ~sees], clean[0][0, :, ~sees], **SAME)
            torch.testing.assert_close(got[0][1], clean[0][1], rtol=0, atol=0)
            assert got[1][0, :, ~sees].isfinite().all()
            assert (got[0][0, :, sees].isfinite() == math.isfinite(bad)).all()


@scenario
def a_window_skips_hidden_chunks(device, folder):
    given = operands(device, 32)
    with (
        mock.patch.object(op, "attend", wraps=op.attend) as forward,
        mock.patch.object(op, "gradients", wraps=op.gradients) as backward,
    ):
        both_passes(*given, is_causal=True, window=17, group=dist.group.WORLD)
    # Each chunk sees itself and the one before.
    assert forward.call_count == backward.call_count == 4 - (dist.get_rank() == 0)


@scenario
def nothing_to_attend_to(device, folder):
    for (rows, keys, batch), is_causal in itertools.product(
        [(16, 0, 1), (0, 16, 1), (16, 16, 0)], (True, False)
    ):
        given = operands(device, rows, keys, batch=batch)
        *got, lse = both_passes(*given, is_causal=is_causal, group=dist.group.WORLD)
        assert [x.shape for x in got] == [x.shape for x in (given[3], *given[:3])]
        assert not any(x.any() for x in got)
        assert lse.isneginf().all()


@scenario
def both_passes_round_with_one_delayed_scale(device, folder):
    q, k, v, grad = operands(device, 16)
    state, found = states(device), []
    for is_updated in (False, True):
        out = twin8.attention(q.requires_grad_(), k, v, state=state, group=dist.group.WORLD)
        if is_updated:
            state["v"].amax.fill_(1e6)
            twin8.update_scales(state)
        found += torch.autograd.grad(out, q, grad)
    torch.testing.assert_close(*found, **SAME)


@scenario
def emulated_gfx942(device, folder):
    if device == "cpu" and dist.get_world_size() == 2:
        given = operands(device, 4 * 131)
        with twin8.emulate("gfx942"):
            got = in_a_ring(given, is_causal=True)
        assert_within(got, in_float64(*given, is_causal=True))


@scenario
def an_outlier_in_any_step_reaches_every_rank(device, folder):
    chunks = 2 * dist.get_world_size()
    for chunk, is_causal in itertools.product(range(chunks), (True, False)):
        given, state = operands(device, 8 * chunks), states(device)
        for i, x in enumerate(given):
            x[0, 0, (chunk + i) % chunks * 8 + 3, 5] = -100 - i
        in_a_ring(given, state=state, is_causal=is_causal)
        assert [each.amax.item() for each in state.values()] == [100, 101, 102, 103]

    given = operands(device, 8 * chunks)
    state = states(device, margin=dist.get_rank())  # each rank rounds v, so they need not agree
    in_a_ring(given, state=state)
    twin8.update_scales(state, dist.group.WORLD)
    assert_within(in_a_ring(given, state=state), in_float64(*given))
    given[1][0, 0, -1, 0] = torch.nan
    in_a_ring(given, state=state)
    assert not state["k"].amax.isfinite()


@scenario
def sends_half_of_bf16_and_works_meanwhile(device, folder):
    world, ranks = dist.group.WORLD, dist.get_world_size()
    for chunk, window in ((256, None), (300, 10**6)):  # such a window hides nothing
        q, k, v, _ = operands(device, 2 * chunk, heads=(2, 1), size=128)
        events = mock.Mock()
        events.pass_on.side_effect = lambda *given, start=ring.start_passing, events=events: (
            mock.Mock(side_effect=start(*given), parent=events, name="wait")
        )
        events.attend.side_effect = op.attend
        with (
            mock.patch.object(ring, "start_passing", events.pass_on),
            mock.patch.object(op, "attend", events.attend),
            mock.patch.object(dist, "batch_isend_irecv", wraps=dist.batch_isend_irecv) as batches,
            mock.patch.object(dist, "all_gather", wraps=dist.all_gather) as gathers,
        ):
            twin8.attention(q, k, v, is_causal=True, window=window, group=world)
        sent = sum(call.args[0][0].tensor.nbytes for call in batches.call_args_list)
        sent += sum(call.args[1].nbytes * (ranks - 1) for call in gathers.call_args_list)
        share = sent / ((ranks - 1) * (k.nbytes + v.nbytes))
        print(f"traffic over bf16's, {chunk=}: {share:.4f}", flush=True)
        assert 0.5 <= share <= 0.52
        works = ["attend"] * 2  # the same on every rank, and one more for a rank's own keys
        expected = ["pass_on", "attend", *works, *["wait", "pass_on", *works] * (ranks - 2)]
        assert [call[0] for call in events.method_calls] == [*expected, "wait", *works]


@scenario
def disagreement_raises_on_every_rank(device, folder):
    world, is_odd = dist.group.WORLD, dist.get_rank() == dist.get_world_size() - 1
    usual = operands(device, 16)[:3]
    for given, options, words in [
        (operands(device, 18)[:3], {}, r"16, 64\].*has q \[1, 2, 18, 64\]"),
        (operands(device, 16, 20)[:3], {}, r"k \[1, 1, 20, 64\]"),
        (operands(device, 16, heads=(2, 2))[:3], {}, r"k \[1, 2, 16, 64\]"),
        ([x.half() for x in usual], {}, "float16"),
        ([usual[0].clone().requires_grad_(), *usual[1:]], {}, "gradients=True"),
        (usual, {"is_causal": True}, "is_causal=True"),
        (usual, {"softcap": 2}, "softcap=2.0"),
        (usual, {"sinks": usual[0][0, :, 0, 0]}, "sinks=True"),
        (usual, {"state": states(device)}, r"state=\['grad'"),
        (usual, {"scale": 10**400}, "scale must be finite"),
        ([None, *usual[1:]], {}, "q must be a float32"),
        ([*usual[:2], usual[2][:, :, 1:]], {}, "k and v must have one shape"),
    ]:
        with pytest.raises((TypeError, ValueError), match=words):
            twin8.attention(*(given if is_odd else usual), group=world, **options if is_odd else {})
    with pytest.raises(ValueError, match="two equal chunks"):
        twin8.attention(*operands(device, 15)[:3], group=world, is_causal=True)
    with pytest.raises(ValueError, match="length of 15 must be a multiple of"):
        shard_sequence(usual[0][:, :, 1:], world)
    with pytest.raises(ValueError, match="like arguments"):
        unshard_sequence(usual[0][:, :, 2 * is_odd :], world)


@scenario
def in_a_compiled_model(device, folder):
    def attend(*given, **options):
        out, lse = twin8.attention(*given, group=dist.group.WORLD, **options)
        return unshard_sequence(out, dist.group.WORLD)[:, :, :16] * 2, lse

    given, compiled = operands(device, 16), torch.compile(attend, backend="aot_eager")
    got, expected = (both_passes(*given, each, is_causal=True) for each in (compiled, attend))
    assert torch.equal(got[0], expected[0])
    assert max(errors(got, expected)) < 1e-2


@scenario
def sharding_and_back(device, folder):
    world, rank, ranks = dist.group.WORLD, dist.get_rank(), dist.get_world_size()
    positions = torch.arange(2 * ranks, device=device)
    assert shard_sequence(positions, world, 0).tolist() == [rank, 2 * ranks - 1 - rank]
    x = torch.randn(2, 16, 3, generator=torch.Generator().manual_seed(0)).to(device)
    own = shard_sequence(x, world, -2).requires_grad_()
    whole = unshard_sequence(own, world, 1)
    assert torch.equal(whole, x)
    assert torch.equal(torch.autograd.grad(whole, own, x)[0], own)


@scenario
def only_the_group_takes_part(device, folder):
    """Of the even ranks, and of the odd ones. With two ranks, each is alone."""
    parity = dist.get_rank() % 2
    group = [dist.new_group(range(first, dist.get_world_size(), 2)) for first in (0, 1)][parity]
    given, state = operands(device, 32 + 8 * parity), states(device)
    got = in_a_ring(given, group, state=state, is_causal=True)
    assert_within(got, in_float64(*given, is_causal=True))
    assert [each.amax for each in state.values()] == [x.abs().max() for x in given]


if __name__ == "__main__":
    scenario.run_on_every_rank()
