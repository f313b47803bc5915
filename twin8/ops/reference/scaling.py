"""The definition of a step of delayed scaling."""

import torch

from twin8.common.formats import LARGEST_SCALE, LEAST_AMAX

Tensor = torch.Tensor


@torch.no_grad()
def update_scales(
    scales: list[Tensor],
    amaxes: list[Tensor],
    histories: list[Tensor],
    divisors: list[float],
    agreed: Tensor | None,
) -> None:
    for i, (scale, history) in enumerate(zip(scales, histories, strict=True)):
        amax = (amaxes[i] if agreed is None else agreed[i]).reshape(())
        counts = (amax > 0) & amax.isfinite()
        pushed = torch.cat([amax[None], history[:-1]])
        peak = pushed.abs().amax().clamp(min=LEAST_AMAX)
        updated = (peak / peak.new_full((), divisors[i])).clamp(max=LARGEST_SCALE)
        history.copy_(pushed.where(counts, history))
        scale.copy_(updated.where(counts, scale))
        amaxes[i].zero_()
