"""What the kernels of every GEMM share: how they cut a problem, their arguments and split-K."""

from typing import Any, NamedTuple

import torch

from twin8.common.formats import INPUT_KERNEL_NAMES
from twin8.common.target import Target
from twin8.common.tensor import ceil_div
from twin8.ops.activation import ACTIVATIONS
from twin8.ops.families import Family, Variant
from twin8.ops.gemm.problem import K_TILE, Gemm, has_blocks, pitches, scale_grid
from twin8.runtime.plan import Launch, Steps, launch

Defines = dict[str, int | str]

_BIAS_DTYPES = (None, torch.float32, torch.float16, torch.bfloat16)
_FINISH_THREADS, _FINISH_RUN = 256, 4


class Cut(NamedTuple):
    """How a kernel divides a problem."""

    down: int  # tiles, or clusters of them
    across: int
    splits: int
    steps_per_split: int

    @property
    def pieces(self) -> int:
        return self.down * self.across * self.splits


def cut(gemm: Gemm, variant: Variant) -> Cut:
    """No split is empty, so there may be fewer than the variant asks for."""
    steps = ceil_div(gemm.k, K_TILE)
    if not variant.rows:
        return Cut(1, 1, 1, steps)
    steps_per_split = ceil_div(steps, variant.splits)
    return Cut(
        ceil_div(gemm.m, variant.rows * variant.cluster[0]),
        ceil_div(gemm.n, variant.cols * variant.cluster[1]),
        ceil_div(steps, steps_per_split) if variant.splits > 1 else 1,
        steps_per_split,
    )


class GemmFamily(Family):
    op = "linear"
    recodes = True  # it reads only the target's own encoding

    def absence(self, target: Target) -> str | None:
        if self.op == "linear" and self.recodes and not target.multiplies_fp8:
            return f"{target.arch} has no FP8 tensor cores"
        return super().absence(target)

    def is_default(self, gemm: Gemm) -> bool:
        """Whether it may be chosen without being asked for."""
        return True

    def fault(self, gemm: Gemm, variant: Variant) -> str | None:
        """Why this variant cannot run the problem, or None."""
        return None

    def candidates(self, gemm: Gemm) -> list[Variant]:
        """Each tile, with the clusters and splits that may suit the problem."""
        return self.variants()

    def cycles(self, gemm: Gemm, variant: Variant) -> float:
        """An estimate, which only has to rank the candidates."""
        return 0

    def steps(self, gemm: Gemm, variant: Variant, out: Any) -> Steps:
        """With split-K, the kernel leaves fp32 partial sums, and a second one runs the epilogue."""
        splits = cut(gemm, variant).splits
        partials = out.new_empty((splits, gemm.m, gemm.n), torch.float32) if splits > 1 else None
        defines = _epilogue(gemm, partials is not None)
        defines |= {"TILE_ROWS": variant.rows, "TILE_COLS": variant.cols}
        yield self.mainloop(gemm, variant, defines, argument(gemm, variant, out, partials))
        if partials:
            yield finish(gemm, variant, out, partials)

    def mainloop(self, gemm: Gemm, variant: Variant, defines: Defines, p: Any) -> Launch:
        """`defines` and `p` are what every GEMM kernel takes."""
        raise NotImplementedError


def finish(gemm: Gemm, variant: Variant, out: Any, partials: Any) -> Launch:
    blocks = ceil_div(gemm.m * ceil_div(gemm.n, _FINISH_RUN), _FINISH_THREADS)
    defines, arguments = _epilogue(gemm, False), {"p": argument(gemm, variant, out, partials)}
    return launch(gemm.target, "gemm/gemm_finish.cu", blocks, _FINISH_THREADS, defines, arguments)


def _epilogue(gemm: Gemm, partial: bool) -> Defines:
    x_block, w_block, act, out_dtype, *_ = gemm.options
    return {
        **{"X_BLOCKS": has_blocks(x_block), "W_BLOCKS": has_blocks(w_block), "PARTIAL": partial},
        "ACTIVATION": ACTIVATIONS[None if partial else act],
        "OUTPUT": INPUT_KERNEL_NAMES[torch.float32 if partial else out_dtype],
    }


def argument(gemm: Gemm, variant: Variant, out: Any, partials: Any) -> dict[str, Any]:
    """`Gemm` in gemm.cuh."""
    (_, x_scale, _, w_scale, bias), (x_block, w_block, *_) = gemm.tensors, gemm.options
    down, across, splits, steps_per_split = cut(gemm, variant)
    panel = min(ceil_div(variant.panel, variant.cluster[1]), across)
    return {
        **gemm.tensors._asdict(),
        **dict(zip(("x_pitch", "w_pitch"), pitches(gemm), strict=True)),
        **{"x_grid": scale_grid(x_scale, x_block), "w_grid": scale_grid(w_scale, w_block)},
        **{"out": out, "partials": partials, "rows": gemm.m, "cols": gemm.n, "k": gemm.k},
        "bias_stride": bias and bias.stride(0),
        "bias_dtype": _BIAS_DTYPES.index(bias and bias.dtype),
        **{"splits": splits, "steps_per_split": steps_per_split},
        "order": {"down": down, "across": across, "panel": panel},
    }
