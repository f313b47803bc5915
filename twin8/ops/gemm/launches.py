"""What the kernels of every GEMM share: their arguments, their epilogue and split-K."""

from typing import Any

import torch

from twin8.common.formats import INPUT_KERNEL_NAMES
from twin8.common.target import Target
from twin8.common.tensor import ceil_div
from twin8.ops.activation import ACTIVATIONS
from twin8.ops.families import Family, Variant
from twin8.ops.gemm.problem import Gemm, has_blocks, pitches, scale_grid
from twin8.ops.gemm.scheduler import cut, scheduler_of
from twin8.runtime.plan import Launch, Steps, launch

Defines = dict[str, int | str]

_BIAS_DTYPES = (None, torch.float32, torch.float16, torch.bfloat16)
_FINISH_THREADS, _FINISH_RUN = 256, 4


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
    x_block, w_block, act, out_dtype, *_, groups = gemm.options
    return {
        **{"X_BLOCKS": has_blocks(x_block), "W_BLOCKS": has_blocks(w_block), "PARTIAL": partial},
        "GROUPING": "kDense" if not groups else "kByRows" if groups.stacks else "kByK",
        "RESIDUAL": gemm.tensors.has_residual and not partial,
        "ACTIVATION": ACTIVATIONS[None if partial else act],
        "OUTPUT": INPUT_KERNEL_NAMES[torch.float32 if partial else out_dtype],
    }


def argument(gemm: Gemm, variant: Variant, out: Any, partials: Any) -> dict[str, Any]:
    """`Gemm` in gemm.cuh."""
    (_, x_scale, _, w_scale, bias), (x_block, w_block, *_) = gemm.tensors, gemm.options
    bias = None if gemm.tensors.has_residual else bias
    return {
        **gemm.tensors._asdict(),
        **dict(zip(("x_pitch", "w_pitch"), pitches(gemm), strict=True)),
        **{"x_grid": scale_grid(x_scale, x_block), "w_grid": scale_grid(w_scale, w_block)},
        **{"out": out, "partials": partials, "rows": gemm.m, "cols": gemm.n, "k": gemm.k},
        "bias_stride": bias and bias.stride(0),
        "bias_dtype": _BIAS_DTYPES.index(bias and bias.dtype),
        "scheduler": scheduler_of(gemm, variant),
        **_of_groups(gemm),
    }


def _of_groups(gemm: Gemm) -> dict[str, Any]:
    """The stacks start where the first group's tensors do, and tell the emulator their ends."""
    groups, names = gemm.options.groups, ("w", "w_scale", "bias")
    stacks = dict(zip(names, groups.stacks, strict=False)) if groups else {}
    strides = dict.fromkeys(names, 0)
    for name, stack in stacks.items():
        strides[name] = stack and stack.stride(0) * (stack.itemsize if name == "bias" else 1)
    w_rows, w_k = groups.tma_strides(pitches(gemm)[1]) if groups else (0, 0)
    return stacks | {"of_group": strides | {"w_rows": w_rows, "w_k": w_k}}
