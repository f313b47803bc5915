"""Ring attention: each rank keeps its queries, and passes keys and values to the next."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from twin8.distributed.sequence import chunks_of
from twin8.distributed.wire import Codec, start_passing
from twin8.ops.attention import op, tiles
from twin8.ops.attention.problem import Operands, Options, Result, band
from twin8.ops.attention.reference import anchors
from twin8.ops.attention.rounding import within_range

Tensor = torch.Tensor


class _Pair(NamedTuple):
    """A chunk of this rank's queries, and a chunk of the keys of one step."""

    of_q: int
    of_k: int
    options: Options
    is_first: bool  # each chunk of queries has one such pair, even if it is hidden


class Ring(NamedTuple):
    group: "dist.ProcessGroup"
    is_causal: bool
    window: int | None
    offset: int  # q_offset - k_offset, for the whole sequence
    of_rank: Options  # its band is not used

    @property
    def chunks(self) -> int:
        """How many a rank has. Only a causal mask needs two, to balance the work."""
        return 2 if self.is_causal else 1

    def split(self, x: Tensor | None) -> Sequence[Any]:
        return [None] * self.chunks if x is None else x.tensor_split(self.chunks, 2)

    def codec(self, q: Tensor, k: Tensor, v: Tensor) -> Codec:
        has_window = self.window is not None and self.window < k.shape[2] * self.group.size()
        cuts_chunks = self.is_causal and (has_window or self.offset or q.shape[2] != k.shape[2])
        return Codec(k, v, exact_keys=bool(cuts_chunks))

    def pairs(self, step: int, rows_of_rank: int) -> Iterator[_Pair]:
        """Those of a step that the mask does not wholly hide. Their results are partial."""
        rank, ranks = self.group.rank(), self.group.size()
        rows, keys = rows_of_rank // self.chunks, self.of_rank.keys // self.chunks
        window = None if self.window is None else int(self.window)
        options = self.of_rank._replace(keys=keys, dtype=torch.float32, is_partial=True)
        for i, of_q in enumerate(chunks_of(rank, ranks)[: self.chunks]):
            for j, of_k in enumerate(chunks_of((rank - step) % ranks, ranks)[: self.chunks]):
                offset = int(self.offset) + of_q * rows - of_k * keys
                first, last = band(self.is_causal, window, offset, rows, keys)
                if (is_first := step == 0 and i == j) or (last > -rows and first < keys):
                    yield _Pair(i, j, options._replace(first=first, last=last), is_first)

    def steps(
        self, own: Sequence[Tensor], sinks: Tensor | None, message: Tensor, delayed: op.Delayed
    ) -> Iterator[list[tuple[_Pair, Operands]]]:
        """Yields the work of each step. The next step's keys and values are in flight meanwhile."""
        (q, k, v), codec, last = own, self.codec(*own), self.group.size() - 1
        for step in range(last + 1):
            arrival = start_passing(message, self.group) if step < last else None
            pairs = list(self.pairs(step, q.shape[2]))
            if step and pairs:
                k, v = codec.decode(message)
            made = {
                j: op.tiles_of(self.split(k)[j], self.split(v)[j], None, delayed)
                for j in sorted({pair.of_k for pair in pairs})
            }
            every = (Operands(self.split(q)[pair.of_q], *made[pair.of_k]) for pair in pairs)
            yield [
                (pair, operands._replace(sinks=sinks) if pair.is_first else operands)
                for pair, operands in zip(pairs, every, strict=True)
            ]
            if arrival:
                message = arrival()

    def anchor(self, of_q: Tensor, excess: Tensor, k: Tensor) -> None:
        """Corrects q's gradient as `Gradients` says, along own keys that each query sees."""
        rows, keys = of_q.shape[2] // self.chunks, k.shape[2] // self.chunks
        row = torch.arange(rows, device=k.device)
        first, last = row.new_zeros((self.chunks, rows)), row.new_full((self.chunks, rows), -1)
        for i, j, options, _ in self.pairs(0, of_q.shape[2]):
            left, right = (
                (row + options.first).clamp(min=0),
                (row + options.last).clamp(max=keys - 1),
            )
            first[i] = first[i].where(left > right, left + j * keys)
            last[i] = last[i].where(left > right, right + j * keys)
        along = anchors(k, first.flatten(), last.flatten())
        by_group = k.shape[1], of_q.shape[1] // k.shape[1]
        of_q.unflatten(1, by_group).addcmul_(
            excess.unflatten(1, by_group)[..., None], along[:, :, None], value=-self.of_rank.scale
        )


class RingAttention(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None, ring: Ring, state: Any
    ) -> Any:
        # The backward pass rounds v again, perhaps after the state has been updated.
        scale, history = (None if each is None else each.clone() for each in state)
        message = ring.codec(q, k, v).encode(k, v)
        partial: list[Any] = [None] * ring.chunks
        for work in ring.steps((q, k, v), sinks, message, (scale, history)):
            for (i, _, options, _), operands in work:
                partial[i] = op.attend(operands, options, partial[i])

        out = tiles.empty_real(q, (*q.shape[:3], v.shape[3]), q.dtype, ring.of_rank.by_token)
        for chunk, result in zip(ring.split(out), partial, strict=True):
            chunk.copy_(within_range(result.out, q.dtype))
        lse = torch.cat([result.lse for result in partial], 2)
        ctx.ring = ring
        ctx.save_for_backward(q, k, v, sinks, message, scale, history, out, lse)
        ctx.set_materialize_grads(False)
        return out, lse

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, of_out: Tensor | None, of_lse: Tensor | None) -> Any:
        """The gradients of k and v go round a step behind them, and end at their own rank."""
        ring: Ring = ctx.ring
        q, k, v, sinks, message, scale, history, out, lse = ctx.saved_tensors
        of_out = torch.zeros_like(out) if of_out is None else of_out
        results = list(map(Result, ring.split(out), ring.split(lse)))
        given = list(zip(results, ring.split(of_out), ring.split(of_lse), strict=True))
        sizes, arrival = [k.shape[3], v.shape[3]], None
        of_q = torch.zeros_like(q, dtype=torch.float32)
        score_sums, of_sinks = torch.zeros_like(lse), torch.zeros_like(lse)
        for work in ring.steps((q, k, v), sinks, message, (scale, history)):
            of_kv = of_q.new_zeros((*k.shape[:3], sum(sizes)))
            totals = of_q, *of_kv.split(sizes, 3), score_sums, of_sinks
            for (i, j, options, _), operands in work:
                found = op.gradients(operands, options, *given[i])
                for total, chunk, part in zip(totals, (i, j, j, i, i), found, strict=True):
                    ring.split(total)[chunk].add_(part)
            arrival = start_passing(of_kv.add_(arrival()) if arrival else of_kv, ring.group)

        if k.numel() and not ring.of_rank.softcap:
            ring.anchor(of_q, score_sums - (0 if of_lse is None else of_lse), k)
        assert arrival is not None
        gradients = (each.to(q.dtype) for each in (of_q, *arrival().split(sizes, 3)))
        return *gradients, None if sinks is None else of_sinks.sum((0, 2)), None, None
