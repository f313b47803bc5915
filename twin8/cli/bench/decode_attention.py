"""The benchmark of decode attention, with Llama-3-8B's heads, beside SDPA on a bf16 cache."""

from typing import Any

import torch
import torch.nn.functional as F

import twin8
from twin8.cli.bench.rows import Row
from twin8.cli.console import format_table, progress
from twin8.cli.gemms import check_result
from twin8.cli.timing import cold_copies, time_in_turns
from twin8.ops.decode import decode_attention

Tensor = torch.Tensor

_HEADS, _KV_HEADS, _HEAD_SIZE = 32, 8, 128
_SHAPES, _ON_A_CPU = ((1, 32768), (16, 8192), (16, 1024), (1, 256)), ((2, 64),)  # batch and keys
_MOST_ERROR = {"bf16": 0.01, "fp8": 0.06}


def measure(where: torch.device) -> tuple[dict[str, Any], str]:
    shapes = _SHAPES if where.type == "cuda" else _ON_A_CPU
    rows = [_row(*shape, where) for shape in progress(shapes, "timing")]
    cells = [
        (row["name"], f"{us['sdpa']:.1f}", *(f"{us['sdpa'] / us[n]:.2f}" for n in _MOST_ERROR))
        for row in rows
        for us in [row["us"]]
    ]
    table = format_table(("batch x keys", "SDPA us", "bf16 cache", "FP8 cache"), cells)
    legend = (
        f"One query of {_HEADS} heads over {_KV_HEADS} KV heads of {_HEAD_SIZE}; speed ratios to "
        f"SDPA. The FP8 cache takes {rows[0]['fp8_memory']:.3f} of the memory."
    )
    return {"results": rows}, f"{table}\nResults were checked first. {legend}"


def _row(batch: int, keys: int, where: torch.device) -> Row:
    q = torch.randn(batch, _HEADS, _HEAD_SIZE, dtype=torch.bfloat16, device=where)
    real = torch.randn(2, batch, _KV_HEADS, keys, _HEAD_SIZE, dtype=q.dtype, device=where)
    rest = q.new_tensor(keys, dtype=torch.int32), None, _HEAD_SIZE**-0.5, None, None
    rounded = twin8.quantize(real, scaling="row")
    # One tensor holds both, so that the scales rotate through memory too.
    fp8 = torch.cat([x.flatten().view(torch.uint8) for x in (rounded.data, rounded.scale)])

    def sdpa(kv: Tensor) -> Tensor:
        return F.scaled_dot_product_attention(q[:, :, None], kv[0], kv[1], enable_gqa=True)[:, :, 0]

    def in_bf16(kv: Tensor) -> Any:
        return decode_attention(q, kv[0], kv[1], None, None, *rest)

    def in_fp8(both: Tensor) -> Any:
        codes = both[: real.numel()].view(rounded.dtype).view(real.shape)
        scales = both[real.numel() :].view(torch.float32).view(rounded.scale.shape)
        return decode_attention(q, *codes, *scales, *rest)

    name, copies = f"{batch} x {keys}", cold_copies(real)
    contenders: dict[str, Any] = {"bf16": (in_bf16, copies), "fp8": (in_fp8, cold_copies(fp8))}
    for cache, (attend, inputs) in contenders.items():
        check_result(attend(inputs[0]), sdpa(real), f"{name} in {cache}", _MOST_ERROR[cache])
    times = time_in_turns({**contenders, "sdpa": (sdpa, copies)}, rounds=9)
    return {"name": name, "us": times, "fp8_memory": fp8.nbytes / real.nbytes}
