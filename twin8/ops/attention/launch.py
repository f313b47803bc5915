"""Plans and runs the kernels of attention."""

import math
from collections.abc import Sequence

import torch

from twin8.backends.arguments import U32, Param
from twin8.backends.interface import Defines, KernelSpec
from twin8.backends.launcher import Device, Launch, Launcher
from twin8.common.formats import ENCODINGS, INPUT_KERNEL_NAMES, resolve_format
from twin8.common.target import Target, computes_in_fnuz
from twin8.common.tensor import ceil_div
from twin8.ops.attention import tiles
from twin8.ops.attention.problem import Operands, Options, Result
from twin8.ops.attention.tiles import TOKENS, Tiles
from twin8.ops.outputs import allocator, dense

Tensor = torch.Tensor

_TENSOR, _OPERAND = Param("3q2i", 8), Param("5Q", 8)  # `tiles::Tensor` and `tiles::Operand`
_ATTENTION = Param(f"10Q{_TENSOR.fields}2i3If", 8)
_CONVERTING_THREADS, _QUERY_WAVES, _STAGES = 256, 8, 4
_CACHED_BYTES = 2**24  # of k and v: a third of an H100's L2, whose halves hold copies


def encoding_of(target: Target) -> torch.dtype:
    return resolve_format("e4m3", computes_in_fnuz(target.arch)).dtype


class PreparedRound:
    def __init__(self, device: Device, operands: Sequence[Tensor]) -> None:
        self._buffers = [tiles.buffers_for(x.shape, encoding_of(device.target)) for x in operands]
        counts = [math.prod(codes.shape[:3]) for codes, _ in self._buffers]
        params = (*[_OPERAND] * 3, *[_TENSOR] * 3, U32, U32)
        q = operands[0]
        spec = _converting("attention_round", device.target, q.shape[3], q.dtype, 0, params)
        shapes = (number for x in operands for number in _tensor(x.shape, x.stride()))
        self._launch = Launcher(device, Launch(spec, sum(counts), (*shapes, *counts[:2])))

    def __call__(self, operands: Sequence[Tensor], states: Sequence[Tensor | None]) -> list[Tensor]:
        """`states` has a scale and a history for each. It gives the codes and terms of each."""
        empty = allocator(operands[0])
        made = [empty(*buffer) for pair in self._buffers for buffer in pair]
        q, k, v = operands
        self._launch(
            q, *made[:2], *states[:2], k, *made[2:4], *states[2:4], v, *made[4:], *states[4:]
        )
        return made


class PreparedValues:
    def __init__(
        self, device: Device, shape: Sequence[int], dtype: torch.dtype, by_token: bool, is_v: bool
    ) -> None:
        self._out = tiles.real_buffer(shape, dtype, by_token)
        spec = _converting("attention_values", device.target, shape[3], dtype, 3, (_TENSOR, U32))
        blocks = shape[0] * shape[1] * ceil_div(shape[2], TOKENS)
        values = (*_tensor(shape, self._out.strides), is_v)
        self._launch = Launcher(device, Launch(spec, blocks, values))

    def __call__(self, x: Tiles) -> Tensor:
        real = allocator(x.codes)(*self._out)
        self._launch(*x, real)
        return real


class PreparedAttention:
    def __init__(self, device: Device, family: str, operands: Operands, options: Options) -> None:
        (q, k, _), (batch, heads, q_tiles, _) = operands, operands.q.codes.shape
        shape = batch, heads, options.rows, q.head_size
        self._out = tiles.real_buffer(shape, options.dtype, options.by_token)
        self._lse = dense(shape[:3], torch.float32)
        heads_a_key, kv_bytes = heads // k.codes.shape[1], 2 * math.prod(k.codes.shape[2:])
        together = min(max(_CACHED_BYTES // kv_bytes, 1) * heads_a_key, batch * heads)
        values = (
            *_tensor(shape, self._out.strides),
            *(options.keys, options.shift, batch * heads, heads_a_key, together, options.scale),
        )
        spec = _attending(family, device.target, q.head_size, options.dtype)
        self._launch = Launcher(device, Launch(spec, batch * heads * q_tiles, values))

    def __call__(self, operands: Operands, earlier: Result | None) -> Result:
        """`earlier` is in fp32, and laid out as the result is."""
        (q, k, v), empty = operands, allocator(operands.q.codes)
        result = Result(empty(*self._out), empty(*self._lse))
        given = q.codes, k.codes, v.codes, q.terms, k.terms, v.terms
        self._launch(*given, *(earlier or (None, None)), *result)
        return result


def _attending(family: str, target: Target, head_size: int, dtype: torch.dtype) -> KernelSpec:
    defines = (*_defines(target, head_size), ("OUTPUT", INPUT_KERNEL_NAMES[dtype]))
    if family == "portable":
        defines, threads = (*defines, ("WAVES", _QUERY_WAVES)), _QUERY_WAVES * target.wave
        return KernelSpec("attention", "attention.cu", defines, 0, (_ATTENTION,), threads)
    tile_bytes, ones_bytes, barrier_bytes = TOKENS * head_size, 8 * TOKENS, 1024
    shared_bytes = tile_bytes + _STAGES * (2 * tile_bytes + ones_bytes) + barrier_bytes
    defines += (("STAGES", _STAGES), ("SHARED_BYTES", shared_bytes), ("BLOCKS_A_UNIT", 1))
    path, threads = "sm90/attention_hopper.cu", (_QUERY_WAVES + 4) * target.wave
    return KernelSpec("attention_hopper", path, defines, 0, (_ATTENTION,), threads, shared_bytes)


def _converting(
    name: str,
    target: Target,
    head_size: int,
    dtype: torch.dtype,
    pointers: int,
    params: tuple[Param, ...],
) -> KernelSpec:
    waves = ("WAVES", _CONVERTING_THREADS // target.wave)
    defines = (*_defines(target, head_size), ("INPUT", INPUT_KERNEL_NAMES[dtype]), waves)
    defines += (("BLOCKS_A_UNIT", 4),)  # some load while others convert
    return KernelSpec(name, f"{name}.cu", defines, pointers, params, _CONVERTING_THREADS)


def _defines(target: Target, head_size: int) -> Defines:
    encoding = ENCODINGS[encoding_of(target)]
    return ("HEAD", head_size), ("ENCODING", encoding.kernel_name), ("NATIVE_FP8", 1)


def _tensor(shape: Sequence[int], strides: Sequence[int]) -> tuple[int, ...]:
    return (*strides[:3], *shape[1:3])
