"""Weighted sums of rows, and their weights' gradients. An index outside x stands for zeros."""

import functools
import itertools
from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F

from twin8.common.formats import INPUT_KERNEL_NAMES
from twin8.common.target import Target
from twin8.common.tensor import ceil_div
from twin8.ops.views import aligned
from twin8.runtime.conformance import Case, noise
from twin8.runtime.op import Op
from twin8.runtime.plan import Steps, launch

Tensor = torch.Tensor

_THREADS, _VECTOR = 256, 8
_BF16, _F32 = torch.bfloat16, torch.float32
_ROWS = 23  # of a case


def _vector(cols: int) -> int:
    return 1 if cols % _VECTOR else _VECTOR


def _dense(*tensors: Any) -> Steps:
    dense = []
    for each in tensors:
        dense.append(each and (yield from aligned(each)))
    return dense


def _rows_of(x: Tensor, indices: Tensor) -> tuple[Tensor, Tensor]:
    """In fp32, with whether each exists."""
    exists = (indices >= 0) & (indices < len(x))
    return F.pad(x, (0, 0, 0, 1))[indices.where(exists, -1).long()].float(), exists


def _of_a_sum(got: Tensor, want: Tensor) -> Tensor:
    """Terms may cancel, so an error in fp32 follows the size of the largest result."""
    return ~got.isclose(want, torch.finfo(want.dtype).eps, 1e-5 * want.abs().max().item())


def _indices(*shape: int) -> Tensor:
    return (noise(*shape, seed=1).asinh().abs() * 9 - 2).int()


def _empty_sums(x: Any, indices: Any, factors: Any, ends: Any, dtype: torch.dtype) -> Any:
    return x.new_empty(((indices if ends is None else ends).shape[0], x.shape[1]), dtype=dtype)


def _plan_sums(target: Target, out: Any, *arguments: Any) -> Steps:
    x, indices, factors, ends = yield from _dense(*arguments[:4])
    cols, dtypes = int(x.shape[1]), (x.dtype, factors.dtype if factors else _F32, out.dtype)
    s = {"x": x, "indices": indices, "factors": factors, "ends": ends, "out": out}
    s |= {"rows": x.shape[0], "vectors_per_row": cols // _vector(cols), "sums": out.shape[0]}
    s["terms"] = indices.numel() if indices else x.shape[0]
    s["terms_per_sum"] = 0 if ends else indices.shape[1]
    names = map(INPUT_KERNEL_NAMES.__getitem__, dtypes)
    defines: dict[str, Any] = dict(zip(("INPUT", "FACTOR", "OUTPUT"), names, strict=True))
    defines |= {"VECTOR": _vector(cols), "BLOCKS_PER_SM": 2}  # registers for all its loads
    blocks = ceil_div(out.numel() // _vector(cols), _THREADS)
    yield launch(target, "routing/sum_rows.cu", blocks, _THREADS, defines, {"s": s})
    yield _case_of_sums(dtypes, 3 * _vector(cols), has_ends=bool(ends))


def _sums(x: Tensor, indices: Any, factors: Any, ends: Any, dtype: torch.dtype) -> Tensor:
    indices = torch.arange(len(x), device=x.device) if indices is None else indices
    terms, exists = _rows_of(x, indices)
    if factors is not None:
        terms = terms * factors.float().where(exists, 0)[..., None]
    if ends is None:
        return terms.sum(1).to(dtype)
    bounds = [0, *ends.clamp(min=0).tolist()]
    return torch.stack([terms[a:b].sum(0) for a, b in itertools.pairwise(bounds)]).to(dtype)


def _inputs_of_sums(dtypes: Any, cols: int, has_ends: bool) -> tuple[Any, ...]:
    shape = (30,) if has_ends else (5, 11)
    ends = torch.tensor([0, 1, 20, 20, 99], dtype=torch.int32, device="cpu") if has_ends else None
    x, factors = noise(_ROWS, cols).to(dtypes[0]), noise(*shape, seed=2).to(dtypes[1])
    return x, _indices(*shape), factors, ends, dtypes[2]


def _case_of_sums(dtypes: tuple[torch.dtype, ...], cols: int, has_ends: bool) -> Case:
    return Case(functools.partial(_inputs_of_sums, dtypes, cols, has_ends), _of_a_sum)


def _cases_of_sums(_: Target) -> Iterator[Case]:
    yield _case_of_sums((_BF16, _BF16, _BF16), 520, has_ends=False)
    yield _case_of_sums((_BF16, _F32, _F32), 24, has_ends=True)
    yield _case_of_sums((_F32, _F32, torch.float16), 13, has_ends=False)


# Sums of `factors[i] * x[indices[i]]`. Each row of the indices makes one sum. With `ends`, they are
# a list instead, or None for all of x's rows, and each sum's terms end where `ends` says.
sum_rows = Op(
    "sum_rows(Tensor x, Tensor? indices, Tensor? factors, Tensor? ends, ScalarType dtype) "
    "-> Tensor",
    results=_empty_sums,
    plan=_plan_sums,
    reference=_sums,
    cases=_cases_of_sums,
)


def _plan_dots(target: Target, out: Any, *arguments: Any) -> Steps:
    grad, x, positions = yield from _dense(*arguments[:3])
    cols, dtypes = int(x.shape[1]), (grad.dtype, x.dtype, out.dtype)
    given = {"grad": grad, "x": x, "positions": positions, "out": out, "slots": out.numel()}
    given |= {"slots_per_token": out.shape[1], "rows": x.shape[0]}
    names = map(INPUT_KERNEL_NAMES.__getitem__, dtypes)
    defines: dict[str, Any] = dict(zip(("GRAD", "INPUT", "OUTPUT"), names, strict=True))
    defines |= {"VECTOR": _vector(cols), "COLS": cols, "BLOCKS_PER_SM": 2}
    blocks = ceil_div(out.numel(), _THREADS // target.wave)
    yield launch(target, "routing/dot_rows.cu", blocks, _THREADS, defines, given)
    yield _case_of_dots(dtypes, cols)


def _dots(grad: Tensor, x: Tensor, positions: Tensor, dtype: torch.dtype) -> Tensor:
    rows, exists = _rows_of(x, positions)
    return (rows * grad[:, None]).sum(2).where(exists, 0).to(dtype)


def _inputs_of_dots(dtypes: Any, cols: int) -> tuple[Any, ...]:
    grad, x = noise(7, cols, seed=2).to(dtypes[0]), noise(_ROWS, cols).to(dtypes[1])
    return grad, x, _indices(7, 3), dtypes[2]


def _case_of_dots(dtypes: tuple[torch.dtype, ...], cols: int) -> Case:
    return Case(functools.partial(_inputs_of_dots, dtypes, cols), _of_a_sum)


# `grad[token] @ x[positions[token, choice]]`, for each choice of each token.
dot_rows = Op(
    "dot_rows(Tensor grad, Tensor x, Tensor positions, ScalarType dtype) -> Tensor",
    results=lambda grad, x, positions, dtype: grad.new_empty(positions.shape, dtype=dtype),
    plan=_plan_dots,
    reference=_dots,
    cases=lambda _: [_case_of_dots((_BF16,) * 3, 2056), _case_of_dots((_F32, _BF16, _F32), 77)],
)
