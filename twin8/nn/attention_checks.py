"""Checks of the arguments of `attention` and `varlen_attention`."""

import numbers
from typing import Any

import torch

from twin8.common.tensor import describe
from twin8.ops import checks
from twin8.ops.attention.tiles import HEAD_MULTIPLE, MOST_TOKENS, WIDEST_HEAD
from twin8.runtime.symbols import example

Tensor = torch.Tensor

_LARGEST_SCALE = 2.0**100
_LEAST_CAP, _LARGEST_CAP = 2.0**-20, 2.0**40


def check_tensors(q: Tensor, k: Tensor, v: Tensor, dims: tuple[str, ...]) -> None:
    for name, x in (("q", q), ("k", k), ("v", v)):
        checks.check_input(name, x)
        if x.ndim != len(dims):
            raise ValueError(f"{name} must be [{', '.join(dims)}], got {list(x.shape)}")
        if x.dtype != q.dtype:
            raise TypeError(f"{name} is {x.dtype}, but q is {q.dtype}; give all three one dtype")
        checks.check_device(name, x, q.device)
    if q.dtype == torch.float32 and q.is_cuda:
        raise TypeError(
            "q, k and v must be float16 or bfloat16 on a GPU; convert them, or use autocast"
        )
    _check_shapes(q.shape, k.shape, v.shape, dims.index("tokens"))


def _check_shapes(q: torch.Size, k: torch.Size, v: torch.Size, tokens: int) -> None:
    if k[:-1] != v[:-1]:
        raise ValueError(
            f"k and v must have one shape but for the head size, got {list(k)} and {list(v)}"
        )
    if q[:-3] != k[:-3] or q[-1] != k[-1]:
        what = "batch and head size" if tokens else "head size"
        raise ValueError(f"q and k must have one {what}, got {list(q)} and {list(k)}")
    for size in (q[-1], v[-1]):
        if size % HEAD_MULTIPLE or not 0 < size <= WIDEST_HEAD:
            remedy = "; pad it with zeros, and give the scale" * (0 < size < WIDEST_HEAD)
            raise ValueError(f"a head size must be a multiple of 8 up to 256, got {size}{remedy}")
    if k[1] == 0 or q[1] % k[1]:
        raise ValueError(f"q's {q[1]} heads must be a multiple of the {k[1]} of k and v")
    if q[tokens] > MOST_TOKENS or k[tokens] > MOST_TOKENS:
        raise ValueError(f"a device takes at most 2**29 tokens, got {max(q[tokens], k[tokens])}")


def check_scoring(is_causal: object, scale: Any, window: Any, softcap: Any) -> None:
    if not isinstance(is_causal, bool):
        raise TypeError(f"is_causal must be True or False, got {describe(is_causal)}")
    for name, number in (("scale", scale), ("softcap", softcap)):
        is_number = isinstance(number, (float, int, numbers.Real)) and not isinstance(number, bool)
        if not (number is None or is_number):
            raise TypeError(f"{name} must be a number or None, got {describe(number)}")
    if scale is not None and not -_LARGEST_SCALE <= scale <= _LARGEST_SCALE:
        raise ValueError(f"scale must be finite, and at most 2**100 in size; got {scale}")
    if softcap is not None and not _LEAST_CAP <= softcap <= _LARGEST_CAP:
        raise ValueError(
            f"softcap must be positive, from 2**-20 to 2**40, or None for no cap; got {softcap}"
        )
    if window is not None:
        check_integers("window must be an integer or None", _plain(window))
        if window < 1:
            raise ValueError(f"window must be at least 1, or None for no window; got {window}")
        if not is_causal:
            raise ValueError("a window counts back from each query, so it needs is_causal=True")


def check_integers(rule: str, *given: object) -> None:
    for each in map(example, given):
        if isinstance(each, bool) or not isinstance(each, (int, torch.SymInt)):
            raise TypeError(f"{rule}, got {describe(each)}")


def _plain(number: object) -> object:
    """Lengths often come from NumPy."""
    is_foreign = not isinstance(number, int) and isinstance(number, numbers.Integral)
    return int(number) if is_foreign else number  # type: ignore[call-overload]


def check_sinks(sinks: Any, q: Tensor) -> None:
    if sinks is None:
        return
    if not (isinstance(sinks, Tensor) and sinks.is_floating_point()):
        raise TypeError(f"sinks must be a floating-point tensor or None, got {describe(sinks)}")
    if sinks.shape != (q.shape[1],):
        raise ValueError(
            f"sinks must have one logit for each of q's {q.shape[1]} heads, got {list(sinks.shape)}"
        )
    checks.check_device("sinks", sinks, q.device)


def check_bounds(q: Tensor, cu_seq_q: Any, cu_seq_k: Any, max_q: Any, max_k: Any) -> None:
    """Their values stay on the device, so the kernels clamp them."""
    for name, bounds in (("cu_seq_q", cu_seq_q), ("cu_seq_k", cu_seq_k)):
        if not isinstance(bounds, Tensor) or bounds.dtype != torch.int32:
            raise TypeError(f"{name} must be an int32 tensor, got {describe(bounds)}")
        if bounds.ndim != 1 or not 1 <= bounds.shape[0] <= MOST_TOKENS:
            raise ValueError(
                f"{name} must list 0 and then the end of each sequence, got shape "
                f"{list(bounds.shape)}"
            )
        checks.check_device(name, bounds, q.device)
    if cu_seq_q.shape != cu_seq_k.shape:
        raise ValueError(
            f"cu_seq_q and cu_seq_k must have one length, got {len(cu_seq_q)} and {len(cu_seq_k)}"
        )
    check_integers("max_q and max_k must be integers", _plain(max_q), _plain(max_k))
    if max_q < 0 or max_k < 0:
        raise ValueError(f"max_q and max_k must not be negative, got {max_q} and {max_k}")
