"""`attention`."""

import numbers
from collections.abc import Mapping
from typing import Any

import torch
import torch.distributed as dist

from twin8.backends.devices import device_of, stores_fnuz
from twin8.common.formats import dtype_name, resolve_format
from twin8.common.tensor import describe
from twin8.common.torch_compat import is_any_autocast_enabled, never_compiled
from twin8.distributed.ranks import check_group, check_on_every_rank
from twin8.distributed.ring import Ring, RingAttention
from twin8.nn import attention_state
from twin8.nn.operands import autocast_dtype
from twin8.nn.scaling import DelayedScaling
from twin8.ops import checks
from twin8.ops.attention import op
from twin8.ops.attention.backward import WithGradients
from twin8.ops.attention.plan import check_target
from twin8.ops.attention.problem import Options, shift_for
from twin8.ops.attention.tiles import HEAD_SIZES, MOST_TOKENS
from twin8.ops.checks import requires_grad
from twin8.runtime.cache import run
from twin8.runtime.symbols import example

Tensor = torch.Tensor

_LARGEST_SCALE = 2.0**100


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    is_causal: bool = False,
    scale: float | None = None,
    group: "dist.ProcessGroup | None" = None,
    return_lse: bool = False,
    state: Mapping[str, DelayedScaling] | torch.nn.ModuleDict | None = None,
    q_offset: int = 0,
    k_offset: int = 0,
) -> Any:
    """`softmax(q @ k.mT * scale) @ v`, with both GEMMs in FP8 and the result in q's dtype.

    Args:
        q: `[batch, heads, tokens, 64 or 128]`, in fp16 or bf16; on the CPU, also in fp32.
        k, v: likewise, with any number of tokens. They may have fewer heads than q (GQA).
        is_causal: query `i` sees key `j` only if `q_offset + i >= k_offset + j`.
        scale: by default, one over the square root of the head size.
        group: its ranks all call this, each with its `twin8.distributed.shard_sequence`.
        return_lse: gives `(out, lse)`, with the fp32 log-sum-exp of each query's scores.
        state: delayed scales in place of measured ones, by the names "q", "k", "v" and "grad".
    """
    if is_any_autocast_enabled():
        q, k, v = _autocast(q), _autocast(k), _autocast(v)
    given = q, k, v, is_causal, scale, state, q_offset, k_offset
    if group is not None:
        return _on_every_rank(group, return_lse, *given)
    is_positive = scale is None or (type(scale) is float and scale > 0)
    if is_positive and state is None and not _has_gradients(q, k, v):
        results = run(_forward, (is_causal, scale, type(is_causal)), q, k, v, q_offset, k_offset)
        return results if return_lse else results[0]
    _check(*given)
    return _attend(None, return_lse, *given)


def _forward(is_causal: Any, scale: Any, _: type, q: Tensor, k: Tensor, v: Tensor, *at: Any) -> Any:
    """Inference, as one plan. The unused type keeps True and 1 apart in the plan's key."""
    _check(q, k, v, is_causal, scale, None, *at)
    options = _options(q, k, is_causal, scale, at[0] - at[1])
    return (*op.attend(op.rounded(q, k, v, op.MEASURED), options),)


def _options(q: Tensor, k: Tensor, is_causal: bool, scale: float | None, offset: int) -> Options:
    rows, keys = q.shape[2], k.shape[2]
    scale = q.shape[3] ** -0.5 if scale is None else scale
    by_token = bool(q.shape[1] > 1 and q.stride(1) < q.stride(2))
    return Options(rows, keys, shift_for(is_causal, offset, rows, keys), scale, q.dtype, by_token)


@never_compiled
def _on_every_rank(group: "dist.ProcessGroup", return_lse: bool, *given: Any) -> Any:
    check_group(group)
    check_on_every_rank(lambda: _described(group, *given), group)
    return _attend(group, return_lse, *given)


def _attend(
    group: "dist.ProcessGroup | None",
    return_lse: bool,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *others: Any,
) -> Any:
    is_causal, scale, state, q_offset, k_offset = others
    scale, offset = None if scale is None else float(scale), q_offset - k_offset
    if scale is not None and scale <= 0:  # the kernels find the largest score before they scale it
        q, scale = (-q, -scale) if scale else (q * 0, 1.0)
    options = _options(q, k, is_causal, scale, offset)
    scales = op.MEASURED if state is None else attention_state.scales_in(state)

    if group is None or group.size() == 1:
        operands = op.rounded(q, k, v, scales)
        slots = None if state is None else operands.amaxes()[None]
        if _has_gradients(q, k, v):
            out, lse = WithGradients.apply(q, k, v, options, return_lse, *operands.tensors())  # type: ignore[no-untyped-call]
        else:
            out, lse = op.attend(operands, options)
    else:
        slots = None if state is None else q.new_zeros((group.size(), 3), dtype=torch.float32)
        out, lse = RingAttention.apply(
            q, k, v, Ring(group, is_causal, offset, options), scales, slots
        )  # type: ignore[no-untyped-call]
    if state is not None and slots is not None:
        out = attention_state.record(state, slots, out, group)
    return (out, lse) if return_lse else out


def _has_gradients(q: Tensor, k: Tensor, v: Tensor) -> bool:
    return torch.is_grad_enabled() and (requires_grad(q) or requires_grad(k) or requires_grad(v))


def _autocast(x: Tensor) -> Tensor:
    if not (isinstance(x, Tensor) and x.is_floating_point() and x.itemsize in (2, 4)):
        return x
    dtype = autocast_dtype(x)
    return x if dtype is None else x.to(dtype)


def _check(
    q: Tensor, k: Tensor, v: Tensor, is_causal: object, scale: Any, state: object, *offsets: object
) -> None:
    for name, x in (("q", q), ("k", k), ("v", v)):
        checks.check_input(name, x)
        if x.ndim != 4:
            raise ValueError(
                f"{name} must be [batch, heads, tokens, head size], got {list(x.shape)}"
            )
        if x.dtype != q.dtype:
            raise TypeError(f"{name} is {x.dtype}, but q is {q.dtype}; give all three one dtype")
        checks.check_device(name, x, q.device)
    if q.dtype == torch.float32 and q.is_cuda:
        raise TypeError(
            "q, k and v must be float16 or bfloat16 on a GPU; convert them, or use autocast"
        )
    _check_shapes(q.shape, k.shape, v.shape)
    if not isinstance(is_causal, bool):
        raise TypeError(f"is_causal must be True or False, got {describe(is_causal)}")
    if scale is not None:
        if isinstance(scale, bool) or not isinstance(scale, (float, int, numbers.Real)):
            raise TypeError(f"scale must be a number or None, got {describe(scale)}")
        if not -_LARGEST_SCALE <= scale <= _LARGEST_SCALE:  # type: ignore[operator]
            raise ValueError(f"scale must be finite, and at most 2**100 in size; got {scale}")
    for offset in map(example, offsets):
        if isinstance(offset, bool) or not isinstance(offset, (int, torch.SymInt)):
            raise TypeError(f"q_offset and k_offset must be integers, got {describe(offset)}")
    if state is not None:
        attention_state.check(state, q.device)


def _check_shapes(q: torch.Size, k: torch.Size, v: torch.Size) -> None:
    if k != v:
        raise ValueError(f"k and v must have one shape, got {list(k)} and {list(v)}")
    if q[0] != k[0] or q[3] != k[3]:
        raise ValueError(f"q and k must have one batch and head size, got {list(q)} and {list(k)}")
    if q[3] != HEAD_SIZES[0] and q[3] != HEAD_SIZES[1]:
        remedy = "; pad it with zeros, and give the scale" * (q[3] < HEAD_SIZES[1])
        raise ValueError(f"the head size must be 64 or 128, got {q[3]}{remedy}")
    if k[1] == 0 or q[1] % k[1]:
        raise ValueError(f"q's {q[1]} heads must be a multiple of the {k[1]} of k and v")
    if q[2] > MOST_TOKENS or k[2] > MOST_TOKENS:
        raise ValueError(f"a device takes at most 2**29 tokens, got {max(q[2], k[2])}")


def _described(group: "dist.ProcessGroup", q: Tensor, k: Tensor, v: Tensor, *others: Any) -> str:
    """All that the ranks must agree on."""
    _check(q, k, v, *others)
    is_causal, scale, state, q_offset, k_offset = others
    if f"{q.device.type}:" not in (backends := dist.get_backend_config(group)):
        raise ValueError(f"q is on {q.device}, and the group's backends are {backends}")
    if is_causal and group.size() > 1 and (q.shape[2] % 2 or k.shape[2] % 2):
        raise ValueError(
            "with is_causal, a rank must have the two equal chunks that shard_sequence gives, but "
            f"has {q.shape[2]} queries and {k.shape[2]} keys"
        )
    if (device := device_of(q)) is not None:
        check_target(device.target)
    encoding = resolve_format("e4m3", stores_fnuz(q.device)).dtype
    return (
        f"q {list(q.shape)} and k {list(k.shape)} in {q.dtype} on {q.device.type} "
        f"({dtype_name(encoding)}), is_causal={is_causal}, "
        f"scale={None if scale is None else float(scale)}, offset={q_offset - k_offset}, "
        f"state={None if state is None else sorted(state)}, gradients={_has_gradients(q, k, v)}"
    )
