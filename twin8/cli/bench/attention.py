"""The benchmark of attention, with its casts: dense, packed, padded and in a window."""

import functools
import itertools
import math
import random
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

import twin8
from twin8.cli.bench.rows import Contenders, Row
from twin8.cli.console import format_table, progress
from twin8.cli.gemms import check_result, time_gemms
from twin8.cli.timing import cold_copies
from twin8.common.errors import first_line

Tensor = torch.Tensor
Attend = Callable[[Tensor, Tensor, Tensor], Tensor]

MOST_ERROR = {"forward": 0.07, "both": 0.12}  # of each pass's results
_SCORES_AT_ONCE = 2**26
_FUSED = [SDPBackend.CUDNN_ATTENTION, SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION]


class Work(NamedTuple):
    tokens: int
    heads: int = 32
    head_size: int = 128
    is_causal: bool = True
    batch: int = 1
    group: int = 1  # the query heads of a key head
    value_size: int | None = None
    window: int | None = None
    softcap: float | None = None
    lengths: tuple[int, ...] = ()  # packed in a batch of one, or else each padded to `tokens`

    def __str__(self) -> str:
        parts = (
            f"{self.batch}x" * (self.batch > 1) + str(self.tokens),
            str(self.heads)
            + f":{self.heads // self.group}" * (self.group > 1)
            + f"x{self.head_size}"
            + f"/{self.value_size}" * bool(self.value_size),
            "causal" if self.is_causal else "full",
            self.lengths and ("packed" if self.is_packed else "padded"),
            self.window and f"window {self.window}",
            self.softcap and "softcap",
        )
        return ", ".join(part for part in parts if isinstance(part, str))

    @property
    def is_packed(self) -> bool:
        return bool(self.lengths) and self.batch == 1

    @property
    def sequences(self) -> list[tuple[int, int, int]]:
        """Each one's place in the batch, first token and end."""
        if self.is_packed:
            ends = itertools.accumulate(self.lengths, initial=0)
            return [(0, start, end) for start, end in itertools.pairwise(ends)]
        return [(i, 0, end) for i, end in enumerate(self.lengths or [self.tokens] * self.batch)]

    @property
    def flops(self) -> int:
        """The useful ones of the forward pass."""
        twice_the_scores = 0
        for _, start, end in self.sequences:
            hidden = max(end - start - (self.window or end), 0)
            twice_the_scores += (1 if self.is_causal else 2) * (end - start) ** 2 - hidden**2
        sizes = self.head_size + (self.value_size or self.head_size)
        return twice_the_scores * self.heads * sizes

    @property
    def shapes(self) -> list[tuple[int, int, int, int]]:
        """Of q, k, v and the output's gradient."""
        heads, key_heads = self.heads, self.heads // self.group
        size, value_size = self.head_size, self.value_size or self.head_size
        pairs = (heads, size), (key_heads, size), (key_heads, value_size), (heads, value_size)
        return [(self.batch, count, self.tokens, size) for count, size in pairs]

    def operands(self, data: Tensor) -> list[Tensor]:
        """Views with those shapes. With `lengths`, a token's heads lie together."""
        parts = zip(data.split([*map(math.prod, self.shapes)]), self.shapes, strict=True)
        if not self.lengths:
            return [x.view(shape) for x, shape in parts]
        return [x.view(b, tokens, h, size).transpose(1, 2) for x, (b, h, tokens, size) in parts]


def measure(where: torch.device, full: bool) -> tuple[dict[str, Any], str]:
    baselines, on_gpu = _works(where, full), where.type == "cuda"
    contenders: dict[Work, Contenders] = {}
    absent: dict[Work, dict[str, str]] = {}
    inputs = functools.cache(functools.partial(_inputs, where))  # works of one size share theirs
    for work in progress(list(baselines), "checking"):
        peer = None if baselines[work] else _in_bf16(work, where)
        contenders[work], absent[work] = _checked(work, peer, PASSES, inputs(_elements(work)))

    # All take turns together, since some are compared with one another.
    every = {(work, name): each for work in baselines for name, each in contenders[work].items()}
    times = time_gemms(every, rounds=15 if on_gpu else 1)
    rows = {
        work: _row(work, {name: times[work, name] for name in contenders[work]}, absent[work])
        for work in baselines
    }
    for work, baseline in baselines.items():
        rows[work] |= _comparison(work, baseline, times)

    header = ("tokens, heads, mask", "against", "forward us", "both us", "TFLOPS", *PASSES)
    notes = [
        "Results were checked first, and twin8's times include its casts. TFLOPS counts the "
        "forward pass's useful work.",
        "The last two columns are speed ratios, for the forward pass and for both passes. "
        f"bf16 is PyTorch's {_peer(where).name}.",
        *(f"{work}: lengths {list(work.lengths)}" for work in baselines if work.lengths),
        *(f"{w}: no {name}: {why}" for w in baselines for name, why in absent[w].items()),
    ]
    table = format_table(header, [_cells(row) for row in rows.values()], left=2)
    return {"results": list(rows.values())}, "\n".join([table, *notes])


def beside_pytorch(work: Work, backward: bool, where: torch.device, rounds: int) -> Row:
    """One row, of the forward pass or of both, which does without a peer that PyTorch lacks."""
    passes, inputs = ["both" if backward else "forward"], _inputs(where, _elements(work))
    contenders, absent = _checked(work, _in_bf16(work, where), passes, inputs)
    return _row(work, time_gemms(contenders, rounds), absent) | {"peer": _peer(where).name}


def _works(where: torch.device, full: bool) -> dict[Work, Work | None]:
    """Each with the work of twin8's that it is compared with, or None for PyTorch's."""
    dense = Work(4096, 32, batch=4, group=4)
    if where.type != "cuda":
        dense = dense._replace(tokens=64, heads=8, head_size=64)
    longest, shortest = dense.tokens, dense.tokens // 8
    long = dense._replace(tokens=4 * longest, batch=1)
    seeded, packed = random.Random(0), list[int]()
    while sum(packed) < long.tokens - longest // 4:
        packed.append(seeded.randint(shortest, longest))
    padded = tuple(longest - (longest - shortest) * i // 3 for i in range(4))
    usual = {
        dense: None,
        long: None,
        long._replace(tokens=sum(packed), lengths=tuple(packed)): dense,
        dense._replace(lengths=padded): None,
        long._replace(window=longest // 4): long,
    }
    more = {
        dense._replace(tokens=longest // 2, batch=1): None,
        dense._replace(tokens=longest // 2, batch=8): None,
        dense._replace(is_causal=False): None,
        dense._replace(head_size=64): None,
        dense._replace(heads=dense.heads // 2, head_size=256): None,
        dense._replace(heads=dense.heads // 2, head_size=192, value_size=128, group=1): None,
        dense._replace(softcap=50.0): dense,
        dense._replace(heads=8, group=8): None,
    }
    return usual | more if full else usual


def _comparison(work: Work, baseline: Work | None, times: dict[tuple[Work, str], float]) -> Row:
    if baseline is None:
        against = "SDPA with a mask" if work.lengths else "bf16"
        theirs = {name: times.get((work, f"bf16 {name}")) for name in PASSES}
    elif work.is_packed:
        against = f"our FLOP/s at {baseline.batch}x{baseline.tokens}"
        theirs = {name: times[baseline, name] * work.flops / baseline.flops for name in PASSES}
    else:
        against = f"ours with no {'window' if work.window else 'softcap'}"
        theirs = {name: times[baseline, name] for name in PASSES}
    ratios = {name: round(us / times[work, name], 3) for name, us in theirs.items() if us}
    return {"against": against, "speed": ratios}


def _row(work: Work, times: dict[str, float], absent: dict[str, str]) -> Row:
    us = {name: round(time, 2) for name, time in times.items()}
    return {"name": str(work), "flops": work.flops, "us": us, "absent": absent}


def _cells(row: Row) -> list[str]:
    return [
        *(row["name"], row["against"], *(f"{row['us'][name]:.0f}" for name in PASSES)),
        f"{row['flops'] / row['us']['forward'] / 1e6:.0f}",
        *(f"{row['speed'][name]:.3f}" if name in row["speed"] else "-" for name in PASSES),
    ]


def _elements(work: Work) -> int:
    return sum(map(math.prod, work.shapes))


def _inputs(where: torch.device, elements: int) -> list[Tensor]:
    data = torch.randn(elements, dtype=torch.bfloat16, device=where)
    return cold_copies(data) if data.is_cuda else [data]


def _checked(
    work: Work, peer: Attend | None, passes: Iterable[str], inputs: list[Tensor]
) -> tuple[Contenders, dict[str, str]]:
    """The contenders, and the reason for each pass that the peer cannot run."""
    out, *gradients = _in_fp32(work, *work.operands(inputs[0]))
    ours, contenders, absent = _in_fp8(work, out.device), Contenders(), {}
    for name, (prefix, attend) in itertools.product(passes, (("", ours), ("bf16 ", peer))):
        if attend is None:
            continue
        call = functools.partial(_call, PASSES[name], attend, work)
        try:
            results = call(inputs[0])
        except RuntimeError as error:
            if attend is ours:
                raise
            absent[prefix + name] = first_line(error)
            continue
        source = f"{prefix}attention at {work}, {name}"
        for got, expected in zip(results, [out] if name == "forward" else gradients, strict=True):
            if attend is peer and work.lengths:  # it computes the padding too
                for i, _, end in work.sequences:
                    got[i, :, end:] = 0
            check_result(got, expected, source, MOST_ERROR[name])
        contenders[prefix + name] = call, inputs
    return contenders, absent


def _call(run: Callable[..., Sequence[Tensor]], attend: Attend, work: Work, data: Tensor) -> Any:
    return run(attend, work.operands(data))


def _in_fp8(work: Work, where: torch.device) -> Attend:
    options: dict[str, Any] = {n: getattr(work, n) for n in ("is_causal", "window", "softcap")}
    if not work.lengths:
        return functools.partial(twin8.attention, **options)
    cu_seq_q, cu_seq_k = (
        torch.tensor([0, *itertools.accumulate(each)], dtype=torch.int32, device=where)
        for each in zip(*_varlen_lengths(work), strict=True)
    )
    bounds = cu_seq_q, cu_seq_k, max(work.lengths), max(work.lengths)

    def attend(*operands: Tensor) -> Any:
        q, k, v = (x.transpose(1, 2).flatten(0, 1) for x in operands)
        out = twin8.varlen_attention(q, k, v, *bounds, **options)
        return out.unflatten(0, (work.batch, work.tokens)).transpose(1, 2)

    return attend


def _varlen_lengths(work: Work) -> Iterator[tuple[int, int]]:
    """Of queries and keys. Padding is a sequence without keys, and another without queries."""
    for length in work.lengths:
        yield length, length
        if not work.is_packed:
            yield from ((work.tokens - length, 0), (0, work.tokens - length))


def _peer(where: torch.device) -> SDPBackend:
    is_nvidia = where.type == "cuda" and torch.version.hip is None
    return SDPBackend.CUDNN_ATTENTION if is_nvidia else SDPBackend.FLASH_ATTENTION


def _in_bf16(work: Work, where: torch.device) -> Attend:
    backend, mask = _peer(where), None
    if work.lengths:
        token = torch.arange(work.tokens, device=where)
        is_real = token < torch.tensor(work.lengths, device=where)[:, None]
        mask = ((is_real[:, :, None] == is_real[:, None]) & (token[:, None] >= token))[:, None]

    def attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        if mask is not None and backend != SDPBackend.CUDNN_ATTENTION:  # no other has masks and GQA
            k, v = (x.repeat_interleave(work.group, 1) for x in (k, v))
        is_causal, is_grouped = work.is_causal and mask is None, k.shape[1] < q.shape[1]
        # With a mask PyTorch chooses, but never its unfused path, which would flatter us.
        with sdpa_kernel(backend if mask is None else _FUSED):
            return F.scaled_dot_product_attention(
                q, k, v, mask, is_causal=is_causal, enable_gqa=is_grouped
            )

    return attend


def _in_fp32(work: Work, *operands: Tensor) -> list[Tensor]:
    """The output and the three gradients, by the formula, for a few queries at a time."""
    *given, of_out = operands
    out, *gradients = (torch.zeros_like(x, dtype=torch.float32) for x in (of_out, *given))
    step = max(_SCORES_AT_ONCE // (work.heads * work.tokens), 1)
    for i, start, end in work.sequences:
        for top in range(start, end, step):
            rows = slice(top, min(top + step, end))
            first = max(start, top - work.window + 1) if work.window else start
            keys = slice(first, rows.stop if work.is_causal else end)
            parts = rows, keys, keys
            leaves = [
                x[i, :, s].float().requires_grad_() for x, s in zip(given, parts, strict=True)
            ]
            result = _formula(work, top - first, *leaves)
            out[i, :, rows] = result.detach()
            found = torch.autograd.grad(result, leaves, of_out[i, :, rows].float())
            for total, part, each in zip(gradients, parts, found, strict=True):
                total[i, :, part] += each
    return [out, *gradients]


def _formula(work: Work, offset: int, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    rows, keys = q.shape[1], k.shape[1]
    stacked = q.reshape(len(k), -1, work.head_size) * work.head_size**-0.5
    scores: Tensor = (stacked @ k.mT).view(-1, rows, keys)
    if work.softcap:
        scores = (scores / work.softcap).tanh() * work.softcap
    if work.is_causal:
        is_seen = q.new_ones((rows, keys), dtype=torch.bool).tril(offset)
        is_seen = is_seen.triu(offset - work.window + 1) if work.window else is_seen
        scores = scores.where(is_seen, -torch.inf)
    return (scores.softmax(2).view(len(k), -1, keys) @ v).view(len(q), rows, -1)


def _forward(attend: Attend, operands: Sequence[Tensor]) -> Sequence[Tensor]:
    return (attend(*operands[:3]),)


def _both(attend: Attend, operands: Sequence[Tensor]) -> Sequence[Tensor]:
    leaves = [each.detach().requires_grad_() for each in operands[:3]]
    return torch.autograd.grad(attend(*leaves), leaves, operands[3])


PASSES = {"forward": _forward, "both": _both}
