"""The launches of attention: rounding to tiles, the way back, and the forward pass itself."""

import math
from typing import Any

import torch

from twin8.common.errors import REFERENCE_HINT, SetupError
from twin8.common.formats import ENCODINGS, INPUT_KERNEL_NAMES
from twin8.common.target import Target
from twin8.ops.attention import cases
from twin8.ops.attention.problem import Operands, Options
from twin8.ops.attention.tiles import TOKENS, encoding_of
from twin8.ops.families import Family, own_families
from twin8.ops.views import WIDEST_LOAD, aligned
from twin8.runtime.plan import Launch, NothingToLaunchError, Steps, launch

Defines = dict[str, int | str]

_CONVERTING_THREADS = 256
_CACHED_BYTES = 2**24  # of k and v: a third of an H100's L2, whose halves hold copies


class Portable(Family):
    op, name, rank = "attention", "portable", 1

    def launch(self, target: Target, blocks: int, defines: Defines, a: Any) -> Launch:
        # Either vendor's 256 threads have the registers for 128 queries: 32 a wave on AMD.
        defines |= {"WAVES_PER_SIMD": 2}
        return launch(target, "attention/attention.cu", blocks, 256, defines, {"a": a})


class Hopper(Family):
    op, name, rank, only_on = "attention", "hopper", 0, "sm_90"

    def launch(self, target: Target, blocks: int, defines: Defines, a: Any) -> Launch:
        stages, tile_bytes, ones_bytes = 4, TOKENS * int(defines["HEAD"]), 8 * TOKENS
        shared = tile_bytes + stages * (2 * tile_bytes + ones_bytes) + 1024  # the last for barriers
        defines |= {"STAGES": stages, "SHARED_BYTES": shared, "BLOCKS_PER_SM": 1}
        path, threads = "attention/sm90/attention_hopper.cu", 3 * 4 * target.wave  # warpgroups
        return launch(target, path, blocks, threads, defines, {"a": a}, dynamic_shared_bytes=shared)


def check_target(target: Target) -> None:
    if not target.multiplies_fp8:
        raise SetupError(
            f"attention needs a GPU that multiplies in FP8 (sm_89, gfx942 or later), and this is "
            f"{target.arch}; use scaled_dot_product_attention. {REFERENCE_HINT}"
        )


def rounding(target: Target, made: Any, q: Any, k: Any, v: Any, _: Any, *states: Any) -> Steps:
    if q.dtype == torch.float32 or not k.numel():
        raise NothingToLaunchError
    check_target(target)
    arguments, counts = dict[str, Any](), [math.prod(codes.shape[:3]) for codes in made[::2]]
    for i, (name, x) in enumerate(zip("qkv", (q, k, v), strict=True)):
        starts = x.data_ptr(), *(step * x.itemsize for step in x.stride()[:3])
        if x.stride(3) != 1 or any(start % WIDEST_LOAD for start in starts):
            x = yield from aligned(x)
        parts = x, *made[2 * i : 2 * i + 2], *states[2 * i : 2 * i + 2]
        arguments[name] = dict(
            zip(("real", "tiles", "terms", "scale", "history"), parts, strict=True)
        )
        arguments[f"{name}_shape"] = _tensor(x)
    arguments |= {"q_tiles": counts[0], "k_tiles": counts[1]}
    yield _converting("attention_round", target, sum(counts), q, arguments)
    yield cases.rounding(int(q.shape[3]), q.dtype, target)


def real_values(target: Target, out: Any, codes: Any, terms: Any, is_v: bool, *_: Any) -> Steps:
    # An emulation may have begun or ended since they were rounded.
    if out.dtype == torch.float32 or codes.dtype != encoding_of(target):
        raise NothingToLaunchError
    arguments = {"all_tiles": codes, "terms": terms, "out": out}
    arguments |= {"shape": _tensor(out), "by_channel": is_v}
    yield _converting("attention_values", target, math.prod(codes.shape[:3]), out, arguments)
    yield cases.real_values(int(out.shape[3]), out.dtype, is_v, target)


def attending(
    target: Target,
    made: Any,
    operands: Operands,
    earlier: Any,
    options: Options,
    kernel: str | None,
) -> Steps:
    (out, lse), (q, k, v), head_size = made, operands, int(operands.q.head_size)
    if not k.codes.numel():
        raise NothingToLaunchError
    check_target(target)
    family = next(each for each in own_families("attention", target) if kernel in (None, each.name))
    all_heads, gqa_group = math.prod(out.shape[:2]), int(out.shape[1]) // int(k.codes.shape[1])
    cached_heads = max(_CACHED_BYTES // (2 * math.prod(k.codes.shape[2:])), 1) * gqa_group
    a = {
        **{"q": q.codes, "k": k.codes, "v": v.codes},
        **{"q_terms": q.terms, "k_terms": k.terms, "v_terms": v.terms},
        **{"earlier_out": earlier[0], "earlier_lse": earlier[1], "out": out, "lse": lse},
        **{"shape": _tensor(out), "keys": options.keys, "shift": options.shift},
        **{"all_heads": all_heads, "gqa_group": gqa_group, "scale": options.scale},
        "heads_together": min(cached_heads, all_heads),
    }
    defines = _defines(target, head_size) | {"OUTPUT": INPUT_KERNEL_NAMES[out.dtype]}
    yield family.launch(target, math.prod(q.codes.shape[:3]), defines, a)
    yield cases.Attending(family.name, head_size, out.dtype, encoding_of(target)).case()


def _converting(name: str, target: Target, blocks: int, real: Any, arguments: Any) -> Launch:
    defines = _defines(target, real.shape[3]) | {"INPUT": INPUT_KERNEL_NAMES[real.dtype]}
    defines["BLOCKS_PER_SM"] = 4  # some load while others convert
    return launch(target, f"attention/{name}.cu", blocks, _CONVERTING_THREADS, defines, arguments)


def _defines(target: Target, head_size: int) -> Defines:
    encoding = ENCODINGS[encoding_of(target)]
    return {"HEAD": head_size, "ENCODING": encoding.kernel_name, "NATIVE_FP8": 1}


def _tensor(x: Any) -> dict[str, int]:
    """`tiles::Tensor` in attention_tiles.cuh."""
    names = "batch_stride", "head_stride", "token_stride", "heads", "tokens"
    return dict(zip(names, (*x.stride()[:3], int(x.shape[1]), x.shape[2]), strict=True))
