# mypy: disable-error-code="untyped-decorator"
"""The benchmark's Triton baseline: one fused pass, with its tile autotuned for each shape."""

import torch
import triton
import triton.language as tl

_TILES = (
    (32, 64, 4),
    (64, 64, 4),
    (64, 128, 4),
    (64, 128, 8),
    (128, 64, 4),
    (128, 128, 4),
    (128, 128, 8),
    (128, 256, 8),
    (256, 128, 8),
)


@triton.autotune(
    [triton.Config({"ROWS": rows, "COLS": cols}, num_warps=warps) for rows, cols, warps in _TILES],
    key=["m", "n", "TRANSPOSE"],
)
@triton.jit
def _kernel(
    x: tl.tensor,
    q: tl.tensor,
    qt: tl.tensor,
    scale: tl.tensor,
    amax: tl.tensor,
    m: tl.tensor,
    n: tl.tensor,
    LIMIT: tl.constexpr,
    TRANSPOSE: tl.constexpr,
    ROWS: tl.constexpr,
    COLS: tl.constexpr,
) -> None:
    across = tl.cdiv(n, COLS)
    rows = tl.program_id(0) // across * ROWS + tl.arange(0, ROWS)
    cols = tl.program_id(0) % across * COLS + tl.arange(0, COLS)
    inside = (rows[:, None] < m) & (cols[None, :] < n)
    values = tl.load(x + rows[:, None] * n + cols[None, :], inside, other=0.0).to(tl.float32)
    codes = tl.clamp(values * tl.div_rn(1.0, tl.load(scale)), -LIMIT, LIMIT).to(q.dtype.element_ty)
    tl.store(q + rows[:, None] * n + cols[None, :], codes, inside)
    if TRANSPOSE:
        inside_transposed = (cols[:, None] < n) & (rows[None, :] < m)
        tl.store(qt + cols[:, None] * m + rows[None, :], tl.trans(codes), inside_transposed)
    tl.atomic_max(amax, tl.max(tl.abs(values)), sem="relaxed")


def cast(
    x: torch.Tensor,
    scale: torch.Tensor,
    amax: torch.Tensor,
    dtype: torch.dtype,
    limit: float,
    transpose: bool,
) -> tuple[torch.Tensor, ...]:
    m, n = x.shape
    q = x.new_empty((m, n), dtype=dtype)
    qt = q.new_empty((n, m)) if transpose else q

    def grid(tile: dict[str, int]) -> tuple[int]:
        return (triton.cdiv(m, tile["ROWS"]) * triton.cdiv(n, tile["COLS"]),)

    _kernel[grid](x, q, qt, scale, amax, m, n, limit, transpose)
    return (q, qt) if transpose else (q,)
