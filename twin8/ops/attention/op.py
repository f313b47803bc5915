"""The ops of attention's forward pass, and the real values of its operands."""

from collections.abc import Callable
from typing import Any

import torch

from twin8.backends.devices import device_of, stores_fnuz
from twin8.backends.launcher import Device
from twin8.common.errors import REFERENCE_HINT, SetupError
from twin8.common.formats import resolve_format
from twin8.ops import conformance
from twin8.ops.attention import launch, tiles
from twin8.ops.attention.problem import Operands, Options, Result
from twin8.ops.attention.tiles import Tiles
from twin8.ops.gemm.kernel import own_family
from twin8.ops.memo import Memo
from twin8.ops.outputs import dense
from twin8.ops.reference import attention as reference
from twin8.ops.registry import define_op
from twin8.ops.views import WIDEST_LOAD, aligned

Tensor = torch.Tensor

TILES_SCHEMA = ", ".join(f"Tensor {name}_codes, Tensor {name}_terms" for name in "qkv")
OPTIONS_SCHEMA = (
    "SymInt rows, SymInt keys, SymInt shift, float scale, ScalarType dtype, bool by_token"
)
MEASURED = (None,) * 6

_prepared: Memo[Any] = Memo()


def rounded(q: Tensor, k: Tensor, v: Tensor, states: tuple[Tensor | None, ...]) -> Operands:
    """`states` has a delayed scale and its history for each."""
    encoding = resolve_format("e4m3", stores_fnuz(q.device)).dtype
    return Operands.of(_round_op(q, k, v, encoding, *states))


def attend(operands: Operands, options: Options, earlier: Result | None = None) -> Result:
    """With `earlier`, in fp32 and of the same layout, it is attention over the keys of both."""
    merges = (None, None) if earlier is None else earlier
    return Result(*_attend_op(*operands.tensors(), *merges, *options))


def values(x: Tiles, is_v: bool, tokens: int, dtype: torch.dtype, by_token: bool) -> Tensor:
    device, shape = device_of(x.codes), (*x.codes.shape[:2], tokens, x.head_size)
    # An emulation may have begun or ended since they were rounded.
    if (
        device is None
        or dtype == torch.float32
        or x.codes.dtype != launch.encoding_of(device.target)
    ):
        return tiles.laid_out(reference.values(x, is_v, tokens, dtype), dtype, by_token)
    key = device, shape, dtype, by_token, is_v
    run = _prepared.get(key) or _prepared.remember(key, launch.PreparedValues(*key))
    return run(x)  # type: ignore[no-any-return]


def checked_encoding(x: Tensor) -> torch.dtype:
    """That of its tiles. It raises now what a first launch would."""
    if (device := device_of(x)) is not None:
        _check_target(device)
    return resolve_format("e4m3", stores_fnuz(x.device)).dtype


def _check_target(device: Device) -> None:
    if not device.target.multiplies_fp8:
        raise SetupError(
            f"attention needs a GPU that multiplies in FP8 (sm_89, gfx942 or later), and this is "
            f"{device.target.arch}; use scaled_dot_product_attention. {REFERENCE_HINT}"
        )


def _prepare(
    key: object,
    device: Device,
    where: torch.device,
    case: conformance.Case,
    make: Callable[[], Any],
) -> Any:
    _check_target(device)
    made = make()
    return (
        _prepared.remember(key, made) if conformance.passes_first_use(device, where, case) else made
    )


def _round(q: Tensor, k: Tensor, v: Tensor, encoding: torch.dtype, *states: Tensor | None) -> Any:
    device = device_of(q)
    if device is None or q.dtype == torch.float32 or not (q.numel() and k.numel()):
        return reference.rounded((q, k, v), encoding, states).tensors()
    real = _with_aligned_rows(q), _with_aligned_rows(k), _with_aligned_rows(v)
    key = device, q.dtype, q.shape, k.shape, real[0].stride(), real[1].stride(), real[2].stride()
    if (run := _prepared.get(key)) is None:
        case = conformance.TilesCase(q.shape[3], q.dtype)
        run = _prepare(key, device, q.device, case, lambda: launch.PreparedRound(device, real))
    return tuple(run(real, states))


def _with_aligned_rows(x: Tensor) -> Tensor:
    of_batch, of_head, of_token, of_channel = x.stride()
    starts = x.data_ptr() | (of_batch | of_head | of_token) * x.itemsize
    return x if of_channel == 1 and starts % WIDEST_LOAD == 0 else aligned(x)


def _fake_round(q: Tensor, k: Tensor, v: Tensor, encoding: torch.dtype, *_: object) -> Any:
    return tuple(tiles.empty(q, b) for x in (q, k, v) for b in tiles.buffers_for(x.shape, encoding))


def _attend(*arguments: Any) -> Any:
    operands, options = Operands.of(arguments[:6]), Options(*arguments[8:])
    earlier = None if arguments[6] is None else Result(*arguments[6:8])
    q, k = operands.q.codes, operands.k.codes
    device = device_of(q)
    if device is None or not (q.numel() and k.numel()):
        out, lse = reference.attend(operands, options, earlier)
        return tiles.laid_out(out, options.dtype, options.by_token), lse
    key = device, q.shape, k.shape, options
    if (run := _prepared.get(key)) is None:
        problem = device, own_family(device.target), operands, options
        case = conformance.AttentionCase(problem[1], operands.q.head_size, options.dtype, shift=500)
        run = _prepare(key, device, q.device, case, lambda: launch.PreparedAttention(*problem))
    return tuple(run(operands, earlier))


def _fake_attend(*arguments: Any) -> Any:
    q, options = Operands.of(arguments[:6]).q, Options(*arguments[8:])
    shape = (*q.codes.shape[:2], options.rows, q.head_size)
    out = tiles.empty(q.codes, tiles.real_buffer(shape, options.dtype, options.by_token))
    return out, tiles.empty(q.codes, dense(shape[:3], torch.float32))


_STATES_SCHEMA = ", ".join(f"Tensor? {name}_scale, Tensor? {name}_history" for name in "qkv")
_round_op = define_op(
    f"attention_round(Tensor q, Tensor k, Tensor v, ScalarType encoding, {_STATES_SCHEMA})"
    f" -> ({', '.join(['Tensor'] * 6)})",
    _round,
    _fake_round,
)
_attend_op = define_op(
    f"attention({TILES_SCHEMA}, Tensor? earlier_out, Tensor? earlier_lse, {OPTIONS_SCHEMA})"
    " -> (Tensor, Tensor)",
    _attend,
    _fake_attend,
)
