"""Ring attention: each rank keeps its queries, and passes keys and values to the next."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from twin8.distributed.sequence import chunks_of
from twin8.distributed.wire import Message, start_passing
from twin8.ops.attention import backward, op, tiles
from twin8.ops.attention.problem import Operands, Options, Result, shift_for
from twin8.ops.attention.reference import within_range
from twin8.ops.attention.tiles import Tiles

Tensor = torch.Tensor


class Ring(NamedTuple):
    group: "dist.ProcessGroup"
    is_causal: bool
    offset: int  # q_offset - k_offset, for the whole sequence
    of_rank: Options  # its shift is not used

    @property
    def chunks(self) -> int:
        """How many a rank has. Only a causal mask needs two, to balance the work."""
        return 2 if self.is_causal else 1

    def split(self, x: Tensor | None) -> Sequence[Any]:
        return [None] * self.chunks if x is None else x.tensor_split(self.chunks, 2)

    def steps(self, own: Sequence[Operands]) -> Iterator[Sequence[tuple[Tiles, Tiles]]]:
        """Yields each ring step's chunks of k and v. The next ones are in flight meanwhile."""
        form = Message(own, self.of_rank.keys // self.chunks)
        message, here = form.of_own(), [(chunk.k, chunk.v) for chunk in own]
        for _ in range(self.group.size() - 1):
            arrival = start_passing(message, self.group)
            yield here
            here = form.read(message := arrival())
        yield here

    def pairs(self, step: int) -> Iterator[tuple[int, int, Options]]:
        """Each chunk of queries with each of the step's chunks of keys that it may see."""
        rank, ranks = self.group.rank(), self.group.size()
        rows, keys = self.of_rank.rows // self.chunks, self.of_rank.keys // self.chunks
        for i, of_q in enumerate(chunks_of(rank, ranks)[: self.chunks]):
            for j, of_k in enumerate(chunks_of((rank - step) % ranks, ranks)[: self.chunks]):
                shift = shift_for(
                    self.is_causal, self.offset + of_q * rows - of_k * keys, rows, keys
                )
                if shift > -rows or (step == 0 and i == j):  # so that each chunk has a result
                    yield i, j, self.of_rank._replace(rows=rows, keys=keys, shift=shift)


class RingAttention(torch.autograd.Function):
    """If `slots` is given, it receives the amax of q, k and v at each ring step."""

    @staticmethod
    def forward(
        ctx: Any, q: Tensor, k: Tensor, v: Tensor, ring: Ring, states: Any, slots: Tensor | None
    ) -> Any:
        chunks = zip(ring.split(q), ring.split(k), ring.split(v), strict=True)
        own = [op.rounded(*chunk, states) for chunk in chunks]
        partial: list[Any] = [None] * ring.chunks
        for step, here in enumerate(ring.steps(own)):
            for i, j, options in ring.pairs(step):
                in_fp32 = options._replace(dtype=torch.float32)
                partial[i] = op.attend(Operands(own[i].q, *here[j]), in_fp32, partial[i])
            if slots is not None:
                of_chunks = [
                    Operands(mine.q, *kv).amaxes() for mine, kv in zip(own, here, strict=True)
                ]
                slots[step] = torch.stack(of_chunks).amax(0)

        out = tiles.empty_real(q, q.shape, q.dtype, ring.of_rank.by_token)
        can_overflow = q.dtype == torch.float16
        for chunk, result in zip(ring.split(out), partial, strict=True):
            chunk.copy_(within_range(result.out, q.dtype) if can_overflow else result.out)
        lse = torch.cat([result.lse for result in partial], 2)
        ctx.ring = ring
        ctx.save_for_backward(out, lse, *(each for chunk in own for each in chunk.tensors()))
        ctx.set_materialize_grads(False)
        return out, lse

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, of_out: Tensor | None, of_lse: Tensor | None) -> Any:
        """The gradients of k and v go round a step behind them, and end at their own rank."""
        ring: Ring = ctx.ring
        out, lse, *saved = ctx.saved_tensors
        own = [Operands.of(saved[first : first + 6]) for first in range(0, len(saved), 6)]
        grads = list(zip(ring.split(of_out), ring.split(of_lse), strict=True))
        results = list(map(Result, ring.split(out), ring.split(lse)))
        kv_shape = 2, *own[0].k.codes.shape[:2], ring.of_rank.keys, out.shape[3]
        of_q, arrival = torch.zeros_like(out, dtype=torch.float32), None
        for step, here in enumerate(ring.steps(own)):
            of_kv = of_q.new_zeros(kv_shape)
            for i, j, options in ring.pairs(step):
                found = backward.gradients(
                    grads[i], results[i], Operands(own[i].q, *here[j]), options
                )
                for total, chunk, part in zip((of_q, *of_kv), (i, j, j), found, strict=True):
                    ring.split(total)[chunk].add_(part)
            arrival = start_passing(of_kv.add_(arrival()) if arrival else of_kv, ring.group)
        assert arrival is not None
        return of_q.to(out.dtype), *arrival().to(out.dtype), None, None, None
