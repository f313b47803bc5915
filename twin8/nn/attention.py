"""`attention` and `varlen_attention`."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from twin8.backends.devices import device_of
from twin8.common.torch_compat import is_any_autocast_enabled, never_compiled
from twin8.distributed.ranks import check_group, check_on_every_rank
from twin8.distributed.ring import Ring, RingAttention
from twin8.nn import attention_checks, attention_state
from twin8.nn.operands import autocast_dtype
from twin8.nn.scaling import DelayedScaling
from twin8.ops.attention import op
from twin8.ops.attention.autograd import Attention
from twin8.ops.attention.plan import check_target
from twin8.ops.attention.problem import Operands, Options, band
from twin8.ops.checks import requires_grad
from twin8.runtime.cache import run

Tensor = torch.Tensor

_DIMS, _VARLEN_DIMS = ("batch", "heads", "tokens", "head size"), ("tokens", "heads", "head size")


class _Scoring(NamedTuple):
    is_causal: bool
    scale: float | None
    window: int | None
    softcap: float | None

    def options(self, q: Tensor, v: Tensor, offset: int | None) -> Options:
        """Without an offset, each sequence's last query and key are aligned."""
        rows, keys = q.shape[2], v.shape[2]
        room = (rows, keys) if offset is not None else (rows + keys, rows + keys)
        window = None if self.window is None else int(self.window)
        return Options(
            *(keys, v.shape[3], *band(self.is_causal, window, offset or 0, *room)),
            scale=int(q.shape[3]) ** -0.5 if self.scale is None else float(self.scale),
            softcap=float(self.softcap or 0),
            dtype=q.dtype,
            by_token=offset is None or bool(q.shape[1] > 1 and q.stride(1) < q.stride(2)),
        )


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    is_causal: bool = False,
    scale: float | None = None,
    window: int | None = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
    group: "dist.ProcessGroup | None" = None,
    return_lse: bool = False,
    state: Mapping[str, DelayedScaling] | torch.nn.ModuleDict | None = None,
    q_offset: int = 0,
    k_offset: int = 0,
) -> Any:
    """`softmax(q @ k.mT * scale) @ v`, with the probabilities and v in FP8, in q's dtype.

    Args:
        q: `[batch, heads, tokens, head size]`, in fp16 or bf16; on the CPU, also in fp32. A head
            size is a multiple of 8 up to 256.
        k, v: likewise, with any number of tokens. They may have fewer heads than q (GQA), and v
            may have another head size.
        is_causal: query `i` sees key `j` only if `q_offset + i >= k_offset + j`.
        scale: by default, one over the square root of q's head size.
        window: with `is_causal`, a query sees only this many keys, its own included.
        softcap: each score becomes `softcap * tanh(score / softcap)`.
        sinks: a logit for each head, which joins the softmax but has no value.
        group: its ranks all call this, each with its `twin8.distributed.shard_sequence`.
        return_lse: gives `(out, lse)`, with the fp32 log-sum-exp of each query's scores.
        state: delayed scaling, by the names "q", "k", "v" and "grad".
    """
    if is_any_autocast_enabled():
        q, k, v = _autocast(q), _autocast(k), _autocast(v)
    scoring = _Scoring(is_causal, scale, window, softcap)
    is_positive = scale is None or (type(scale) is float and scale > 0)
    if group is not None:
        results = _on_every_rank(group, q, k, v, scoring, sinks, state, q_offset, k_offset)
    elif is_positive and state is None and sinks is None and not _has_gradients(q, k, v):
        types = type(is_causal), type(window), type(softcap)
        results = run(_forward, (scoring, types), q, k, v, q_offset, k_offset)
    else:
        _check(q, k, v, scoring, sinks, state, q_offset, k_offset)
        results = _attend(q, k, v, scoring, sinks, state, q_offset - k_offset)
    return results if return_lse else results[0]


def varlen_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seq_q: Tensor,
    cu_seq_k: Tensor,
    max_q: int,
    max_k: int,
    *,
    is_causal: bool = False,
    scale: float | None = None,
    window: int | None = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
    return_lse: bool = False,
) -> Any:
    """`attention` within each of several sequences that lie one after another.

    Args:
        q, k, v: `[tokens, heads, head size]`.
        cu_seq_q, cu_seq_k: int32, on q's device: 0, and then where each sequence ends. Tokens
            outside every sequence see nothing, and are not seen.
        max_q, max_k: the longest lengths. The kernels do not rely on them.
        is_causal: it aligns each sequence's last query with its last key.
        return_lse: gives `(out, lse)`, where `lse` is `[heads, tokens]`.
    """
    if is_any_autocast_enabled():
        q, k, v = _autocast(q), _autocast(k), _autocast(v)
    scoring = _Scoring(is_causal, scale, window, softcap)
    attention_checks.check_tensors(q, k, v, _VARLEN_DIMS)
    attention_checks.check_bounds(q, cu_seq_q, cu_seq_k, max_q, max_k)
    attention_checks.check_scoring(*scoring)
    attention_checks.check_sinks(sinks, q)
    q, k, v = (x.unsqueeze(0).transpose(1, 2) for x in (q, k, v))
    out, lse = _attend(q, k, v, scoring, sinks, bounds=(cu_seq_q, cu_seq_k))
    out = out.transpose(1, 2).squeeze(0)
    return (out, lse.squeeze(0)) if return_lse else out


def _forward(scoring: _Scoring, _: object, q: Tensor, k: Tensor, v: Tensor, *at: Any) -> Any:
    """Inference, as one plan. The unused types keep True and 1 apart in the plan's key."""
    _check(q, k, v, scoring, None, None, *at)
    return (*op.attend(Operands(q, *op.tiles_of(k, v)), scoring.options(q, v, at[0] - at[1])),)


@never_compiled
def _on_every_rank(group: "dist.ProcessGroup", *given: Any) -> Any:
    check_group(group)
    check_on_every_rank(lambda: _described(group, *given), group)
    q, k, v, scoring, sinks, state, q_offset, k_offset = given
    return _attend(q, k, v, scoring, sinks, state, q_offset - k_offset, group)


def _attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    scoring: _Scoring,
    sinks: Tensor | None,
    state: Any = None,
    offset: int | None = None,
    group: "dist.ProcessGroup | None" = None,
    bounds: tuple[Tensor | None, Tensor | None] = (None, None),
) -> tuple[Tensor, Tensor]:
    given, scale = (q, k, v), scoring.scale
    if scale is not None and scale <= 0:  # the kernels find the largest score before they scale it
        q, scoring = -q if scale else q * 0, scoring._replace(scale=-scale or 1.0)
    options, delayed = scoring.options(q, v, offset), attention_state.of_values(state)
    sinks = None if sinks is None else sinks.float().contiguous()

    if group is not None and group.size() > 1:
        ring = Ring(group, scoring.is_causal, scoring.window, offset or 0, options)
        out, lse = RingAttention.apply(q, k, v, sinks, ring, delayed)  # type: ignore[no-untyped-call]
    else:
        operands = Operands(q, *op.tiles_of(k, v, bounds[1], delayed), *bounds, sinks)
        if _has_gradients(q, k, v, sinks):
            if torch.compiler.is_compiling():  # which cannot give the function one tensor twice
                k, v = k[:], v[:]
                operands = operands._replace(k_bounds=None if bounds[1] is None else bounds[1][:])
            out, lse = Attention.apply(k, v, options, *operands)  # type: ignore[no-untyped-call]
        else:
            out, lse = op.attend(operands, options)
    return out if state is None else attention_state.record(state, given, out, group), lse


def _has_gradients(*tensors: Tensor | None) -> bool:
    return torch.is_grad_enabled() and any(map(requires_grad, tensors))


def _autocast(x: Tensor) -> Tensor:
    if not (isinstance(x, Tensor) and x.is_floating_point() and x.itemsize in (2, 4)):
        return x
    dtype = autocast_dtype(x)
    return x if dtype is None else x.to(dtype)


def _check(
    q: Tensor, k: Tensor, v: Tensor, scoring: _Scoring, sinks: Any, state: Any, *offsets: Any
) -> None:
    attention_checks.check_tensors(q, k, v, _DIMS)
    attention_checks.check_scoring(*scoring)
    attention_checks.check_sinks(sinks, q)
    attention_checks.check_integers("q_offset and k_offset must be integers", *offsets)
    if state is not None:
        attention_state.check(state, q.device)


def _described(group: "dist.ProcessGroup", q: Tensor, k: Tensor, v: Tensor, *others: Any) -> str:
    """All that the ranks must agree on."""
    _check(q, k, v, *others)
    (is_causal, scale, window, softcap), sinks, state, q_offset, k_offset = others
    if f"{q.device.type}:" not in (backends := dist.get_backend_config(group)):
        raise ValueError(f"q is on {q.device}, and the group's backends are {backends}")
    if is_causal and group.size() > 1 and (q.shape[2] % 2 or k.shape[2] % 2):
        raise ValueError(
            "with is_causal, a rank must have the two equal chunks that shard_sequence gives, but "
            f"has {q.shape[2]} queries and {k.shape[2]} keys"
        )
    if (device := device_of(q)) is not None:
        check_target(device.target)
    scale, softcap = (None if each is None else float(each) for each in (scale, softcap))
    return (
        f"q {list(q.shape)}, k {list(k.shape)} and v {list(v.shape)} in {q.dtype} on "
        f"{q.device.type}, {is_causal=}, {scale=}, window={window}, {softcap=}, "
        f"sinks={sinks is not None}, offset={q_offset - k_offset}, "
        f"state={None if state is None else sorted(state)}, "
        f"gradients={_has_gradients(q, k, v, sinks)}"
    )
