"""What each rank of a ring does. `python -m tests.distributed.ring_scenarios DEVICE FOLDER RANKS`.

Each prints the name of every scenario that it passes, and stops at the first that fails.
"""

import itertools
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import twin8
from tests.distributed.launch import Scenarios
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


def in_a_ring(given, group=None, lse_grad=None, **options):
    group = group or dist.group.WORLD
    *shares, lse_grad = (x if x is None else shard_sequence(x, group) for x in (*given, lse_grad))
    results = both_passes(*shares, group=group, lse_grad=lse_grad, **options)
    return [unshard_sequence(each, group) for each in results]


@scenario
def matches_one_rank(device, folder):
    chunks = 2 * dist.get_world_size()
    for (chunk, size, dtype), is_causal in itertools.product(
        [(128, 128, torch.bfloat16), (37, 64, torch.float16), (135, 64, torch.bfloat16)],
        (True, False),
    ):
        given = operands(device, chunks * chunk, heads=(4, 2), size=size, dtype=dtype)
        expected, got = (
            in_float64(*given, is_causal=is_causal),
            in_a_ring(given, is_causal=is_causal),
        )
        assert [each.dtype for each in got] == [dtype] * 4 + [torch.float32]
        assert_within(got, expected)
        alone = errors(both_passes(*given, is_causal=is_causal), expected)
        ratio = max(a / b for a, b in zip(errors(got, expected), alone, strict=True))
        print(f"error over one rank's, {chunk=}, {is_causal=}: {ratio:.3f}", flush=True)
        assert ratio <= 1.15


@scenario
def unequal_lengths_offsets_and_the_lse(device, folder):
    for offset in (0, 50, -20):
        given = operands(device, 48, 104, batch=2)
        options = {"is_causal": True, "q_offset": offset, "lse_grad": given[3][..., 0]}
        assert_within(in_a_ring(given, **options), in_float64(*given, **options))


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
    state = states(device, margin=dist.get_rank())  # scales travel, so they need not agree
    in_a_ring(given, state=state)
    twin8.update_scales(state, dist.group.WORLD)
    assert_within(in_a_ring(given, state=state), in_float64(*given))
    given[1][0, 0, -1, 0] = torch.nan
    in_a_ring(given, state=state)
    assert not state["k"].amax.isfinite()


@scenario
def sends_half_of_bf16_and_works_meanwhile(device, folder):
    world, ranks = dist.group.WORLD, dist.get_world_size()
    for chunk, size in ((256, 128), (20, 64)):
        q, k, v, _ = operands(device, 2 * chunk, heads=(4, 2), size=size)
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
            twin8.attention(q, k, v, is_causal=True, group=world)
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
