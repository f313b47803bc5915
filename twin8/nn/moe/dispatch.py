"""Takes each token to the ranks that hold its experts, and brings their results back.

What a GEMM will round to FP8 travels as FP8: tokens on the way out, and the gradients of results.
What is summed on arrival travels unrounded: results, and the gradients of tokens.
"""

import zlib
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
import torch.nn.functional as F

from twin8.common.tensor import Block, ceil_div
from twin8.distributed.ranks import check_on_every_rank
from twin8.nn.casts import MEASURED, Casts, Prologue, unscaled
from twin8.nn.functions import check_first_order
from twin8.nn.moe.routed import routes_of
from twin8.ops.cast.dequantize import dequantize
from twin8.ops.routing.combine import dot_rows, sum_rows
from twin8.ops.routing.route import Routes

Tensor = torch.Tensor


class ExpertRanks(NamedTuple):
    """Each holds a run of the experts, as `Shard(0)` cuts them."""

    group: "dist.ProcessGroup"
    device: torch.device  # this one's
    experts: int  # on all of them
    averages: bool  # divides the experts' gradients by the number of ranks


class Wire(NamedTuple):
    """How rows travel."""

    width: int
    dtype: torch.dtype
    block: Block  # of the scales
    rounds_tokens: bool


class _Exchange(NamedTuple):
    ranks: ExpertRanks
    wire: Wire
    routes: Routes
    sent: list[int]  # rows, by rank
    received: list[int]

    @property
    def divisor(self) -> int:
        """Gradients are divided by it on their way out, and multiplied on their way back."""
        return self.ranks.group.size() if self.ranks.averages else 1

    def out(self, x: Tensor, gather: Prologue, as_fp8: bool) -> Tensor:
        wire = self.wire
        if not as_fp8:
            return self._out(unscaled(x, gather, wire.dtype)[0])
        codes, scale = Casts(wire.block, "e4m3", wire.dtype).input(x, MEASURED, False, gather).q
        arrived = self._out(codes.view(torch.uint8))  # gloo takes no FP8
        return dequantize(arrived, codes.dtype, self._out(scale), wire.block, wire.dtype)  # type: ignore[no-any-return]

    def back(self, rows: Tensor) -> Tensor:
        """Rows past those that were sent are of no expert, and nothing reads them."""
        home = rows.new_empty((len(self.routes.sources), rows.shape[1]))
        filled = home[: sum(self.sent)]
        dist.all_to_all_single(
            filled, rows.contiguous(), self.sent, self.received, self.ranks.group
        )
        return home

    def _out(self, rows: Tensor) -> Tensor:
        arrived, leaving = (
            rows.new_empty((sum(self.received), rows.shape[1])),
            rows[: sum(self.sent)],
        )
        dist.all_to_all_single(arrived, leaving, self.received, self.sent, self.ranks.group)
        return arrived


def dispatched(
    run_own: Callable[[Tensor, Tensor], Tensor],
    ranks: ExpertRanks,
    wire: Wire,
    check: Callable[[], None],
    x: Tensor,
    choices: Tensor,
    weights: Tensor,
) -> Tensor:
    """The experts' output for this rank's tokens. If `check` raises on any rank, all do.

    `run_own(rows, choices)` runs this rank's experts, which it numbers from 0, on one choice a row.
    """
    routes, counts, sent, received, any_learns = _agreed(ranks, wire, check, x, choices, weights)
    exchange = _Exchange(ranks, wire, routes, sent, received)
    if any_learns and not x.requires_grad:  # every rank must take part in the backward pass
        x = x.detach().requires_grad_()
    rows = _Dispatch.apply(exchange, x)  # type: ignore[no-untyped-call]
    if len(rows):
        own = torch.arange(counts.numel(), dtype=torch.int32, device=x.device) % counts.shape[1]
        results = run_own(
            rows, own.repeat_interleave(counts.flatten(), output_size=len(rows))[:, None]
        )
    else:  # a row that nothing reads gives the weights their gradients of zeros
        results = run_own(F.pad(rows, (0, 0, 0, 1)), counts.new_zeros((1, 1)))[:0]
    return _Combine.apply(exchange, results, weights, x.dtype)  # type: ignore[no-any-return,no-untyped-call]


def _agreed(
    ranks: ExpertRanks,
    wire: Wire,
    check: Callable[[], None],
    x: Tensor,
    choices: Tensor,
    weights: Tensor,
) -> tuple[Any, ...]:
    """Exchanges the count of rows for each expert, in the call's one wait for the GPU.

    Beside them goes a checksum of all that ranks must agree on, so that none is left waiting.
    """
    size, each = ranks.group.size(), ceil_div(ranks.experts, ranks.group.size())
    grad_mode = "on" if torch.is_grad_enabled() else "off"
    told = f"{ranks.experts} experts, rows of {wire}, and gradients {grad_mode}"

    def routed() -> Routes:
        check()
        return routes_of(choices, weights, ranks.experts, has_wgrad=False)

    try:
        routes, checksum = routed(), zlib.crc32(told.encode()) >> 1
        counts = routes.offsets.diff(prepend=routes.offsets.new_zeros(1))
    except (TypeError, ValueError):  # it is raised again below
        checksum, counts = -1, torch.zeros(ranks.experts, dtype=torch.int32, device=ranks.device)
    learns = checksum >= 0 and torch.is_grad_enabled() and x.requires_grad
    counts = F.pad(counts, (0, size * each - ranks.experts)).view(size, each)
    leaving = F.pad(F.pad(counts, (0, 1), value=checksum), (0, 1), value=int(learns))
    arrived = torch.empty_like(leaving)
    dist.all_to_all_single(arrived, leaving, group=ranks.group)
    mine, theirs = torch.stack((leaving, arrived)).tolist()
    if checksum < 0 or any(header[each] != checksum for header in theirs):
        check_on_every_rank(lambda: routed() and told, ranks.group)
    sent, received = ([sum(header[:each]) for header in headers] for headers in (mine, theirs))
    return routes, arrived[:, :each], sent, received, any(header[-1] for header in theirs)


class _Dispatch(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, exchange: _Exchange, x: Tensor) -> Tensor:
        ctx.exchange, ctx.dtype = exchange, x.dtype
        gather = Prologue("gather", sources=exchange.routes.sources)
        return exchange.out(x, gather, exchange.wire.rounds_tokens)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        exchange, positions = ctx.exchange, ctx.exchange.routes.positions
        factors = torch.full_like(positions, exchange.divisor, dtype=torch.float32)
        return None, sum_rows(exchange.back(grad), positions, factors, None, ctx.dtype)


class _Combine(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, exchange: _Exchange, results: Tensor, weights: Tensor, dtype: torch.dtype
    ) -> Any:
        rows = exchange.back(results)
        ctx.exchange, ctx.dtype = exchange, weights.dtype
        # Each rank saves something here, so that checkpointing repeats this exchange on all.
        ctx.save_for_backward(rows if ctx.needs_input_grad[2] else rows.new_empty(0))
        return sum_rows(rows, exchange.routes.positions, weights, None, dtype)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        check_first_order()
        exchange, routes, (rows,) = ctx.exchange, ctx.exchange.routes, ctx.saved_tensors
        of_results = of_weights = None
        if ctx.needs_input_grad[1]:
            factors = routes.factors / exchange.divisor
            gather = Prologue("weighted_gather", sources=routes.sources, factors=factors)
            of_results = exchange.out(grad.contiguous(), gather, as_fp8=True)
        if ctx.needs_input_grad[2]:
            of_weights = dot_rows(grad, rows, routes.positions, ctx.dtype)
        return None, of_results, of_weights, None
