"""The benchmarks of the scalings and of the fused casts."""

import functools
import importlib.util
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

import twin8
from twin8.cli.bench import formulas, peers
from twin8.cli.bench.rows import Row, copies, describe_rows, difference_from_reference, make_row
from twin8.cli.console import progress
from twin8.cli.timing import Contender, cold_copies
from twin8.common.errors import KernelError, first_line
from twin8.common.formats import given_scale_factor
from twin8.common.tensor import BY_ROW, Block, Fp8Tensor, scaling_of
from twin8.ops.cast import reference
from twin8.ops.cast.problem import PLAIN, Fusion, Operands, Recipe
from twin8.runtime.conformance import first_difference

Tensor = torch.Tensor

_GPU_SHAPES = ((16384, 8192), (8192, 28672), (2048, 12288))
_CPU_SHAPES = ((768, 1024),)
_BLOCKS: tuple[Block, ...] = (BY_ROW, (1, 128), (128, 128))
_PEER = "torch.compile"


class Variant(NamedTuple):
    """A matrix of the benchmark's shape is x, the gradient or, for the gated ops, [gate | up]."""

    name: str
    transpose: bool
    fusion: Fusion = PLAIN
    block: Block = ()
    measured: bool = True

    @property
    def fmt(self) -> str:
        return "e5m2" if self.fusion.kind in ("dbias", "dglu") else "e4m3"


SCALINGS = [
    Variant(f"{op} by {scaling_of(block)}", op == "cast_transpose", block=block)
    for op in ("quantize", "cast_transpose")
    for block in _BLOCKS
]
FUSED = [
    Variant("dbias", True, Fusion("dbias")),
    Variant("dbias, gelu", True, Fusion("dbias", "gelu")),
    Variant("dglu, silu", True, Fusion("dglu", "silu")),
    Variant("glu, silu", False, Fusion("glu", "silu")),
    Variant("glu, silu, transposed", True, Fusion("glu", "silu")),
    Variant("rms norm", False, Fusion("rms", eps=1e-6)),
    Variant("rms norm, transposed", True, Fusion("rms", eps=1e-6)),
    Variant("layer norm", False, Fusion("layer", eps=1e-6)),
    Variant("layer norm, transposed", True, Fusion("layer", eps=1e-6)),
]


def measure(
    op: str, loaders: Sequence[Callable[[], Tensor]] | None, where: torch.device, full: bool
) -> tuple[dict[str, Any], str]:
    """The results as data, and as text. Without `loaders`, on random bf16 matrices."""
    shapes = _GPU_SHAPES if where.type == "cuda" else _CPU_SHAPES
    normal = functools.partial(torch.randn, dtype=torch.bfloat16, device=where)
    loaders = loaders or [functools.partial(normal, shape) for shape in shapes]
    timers: list[Callable[[Tensor, list[str]], Row]]
    timers = [functools.partial(_time_cast, variant) for variant in _variants(op, full)]
    if op == "scalings":
        timers += [functools.partial(_time_dequantize, block) for block in _BLOCKS]
    notes: list[str] = []
    work = [(timer, load) for timer in timers for load in loaders]
    rows = [
        timer(load().to(where).flatten(0, -2), notes) for timer, load in progress(work, "timing")
    ]
    return {"results": rows}, "\n".join([describe_rows(rows, [_PEER]), *dict.fromkeys(notes)])


def _variants(op: str, full: bool) -> list[Variant]:
    if op == "scalings":
        return SCALINGS
    variants = [v._replace(name=f"{v.name}, given scale", measured=False) for v in FUSED]
    variants += [v._replace(name=f"{v.name}, measured") for v in FUSED]
    if full:
        variants += [
            v._replace(name=f"{v.name}, by {scaling_of(block)}", block=block)
            for block in _BLOCKS
            for v in FUSED
        ]
    return variants


class Setting:
    """A variant on one matrix. Its large inputs lie in one tensor, so that they rotate together."""

    def __init__(self, variant: Variant, matrix: Tensor) -> None:
        (rows, cols), kind = matrix.shape, variant.fusion.kind
        if kind in ("glu", "dglu") and cols % 2:
            matrix, cols = torch.nn.functional.pad(matrix, (0, 1)), cols + 1
        grad_cols = {"dglu": cols // 2, "dbias": cols if variant.fusion.act else 0}.get(kind, 0)
        self.variant, self.shape, self._grad_size = variant, (rows, cols), rows * grad_cols
        self.inputs = torch.cat([matrix.new_empty(self._grad_size).normal_(), matrix.flatten()])
        fmt = twin8.get_format(variant.fmt, matrix.device)
        self.recipe = Recipe(fmt, variant.block, variant.transpose, variant.fusion)
        weight, bias = matrix.new_empty(2, cols).normal_()
        self._weight = weight.clone() if variant.fusion.is_norm else None
        self._bias = bias.clone() if kind == "layer" else None
        self._scale = self._amax = None
        if not variant.measured:  # as under delayed scaling
            self._scale = self.run(self.inputs)[0].scale / given_scale_factor(fmt)
            self._amax = torch.zeros_like(self._scale)

    def operands(self, inputs: Tensor) -> Operands:
        matrix = inputs[self._grad_size :].view(self.shape)
        if self._grad_size:
            grad = inputs[: self._grad_size].view(len(matrix), -1)
            return Operands(grad, self._scale, self._amax, matrix)
        return Operands(matrix, self._scale, self._amax, None, self._weight, self._bias)

    def run(self, inputs: Tensor) -> tuple[Any, ...]:
        x, scale, amax, act_input, weight, bias, *_ = self.operands(inputs)
        (kind, act, eps, *_), transpose = self.variant.fusion, self.variant.transpose
        ops: dict[str, tuple[Callable[..., Any], dict[str, Any]]] = {
            "plain": (twin8.cast_transpose if transpose else twin8.quantize, {}),
            "dbias": (twin8.cast_transpose_dbias, {"act": act, "act_input": act_input}),
            "dglu": (twin8.cast_transpose_dglu, {"act": act, "act_input": act_input}),
            "glu": (twin8.glu_quantize, {"act": act, "transpose": transpose}),
        }
        norm = {"weight": weight, "bias": bias, "norm": kind, "eps": eps, "transpose": transpose}
        op, options = ops.get(kind, (twin8.norm_quantize, norm))
        scaling = scaling_of(self.variant.block)
        result = op(x, fmt=self.variant.fmt, scaling=scaling, scale=scale, amax=amax, **options)
        return result if transpose else (result,)

    def least_bytes(self) -> int:
        """Every result written once, and the inputs read again only where a scale must wait."""
        _, transpose, fusion, block, measured = self.variant
        x = self.operands(self.inputs).x
        results = self.recipe.empty_results(Operands(x.to("meta")))
        written = sum(each.nbytes for each in results if each is not None)
        # A tile of a norm waits for its rows, so a second pass reads x, or q if the scale is given.
        if fusion.is_norm and transpose:
            return written + x.nbytes + (x.nbytes if measured else x.numel())
        spans_rows = fusion.is_norm and block == (128, 128)
        twice = measured and (not block or spans_rows or (block == BY_ROW and transpose))
        return written + self.inputs.nbytes * (1 + twice)


def _time_cast(variant: Variant, matrix: Tensor, notes: list[str]) -> Row:
    setting = Setting(variant, matrix)
    results, operands = setting.run(setting.inputs), setting.operands(setting.inputs)
    if fault := difference_from_reference(results, setting.recipe, operands):
        raise KernelError(f"wrong result for {variant.name} {list(matrix.shape)}: {fault}")
    inputs, moved = cold_copies(setting.inputs), setting.least_bytes()
    contenders: dict[str, tuple[Contender, list[Tensor]]] = {"twin8": (setting.run, inputs)}

    def peer(cast: Callable[..., list[Tensor]], each: Tensor) -> list[Tensor]:
        given = setting.operands(each)
        return cast(setting.recipe, given._replace(scale=None if variant.measured else scale))

    scale = results[0].scale
    if ready := _compiled(formulas.cast, peer, inputs[0], results[0].data, notes):
        contenders[_PEER] = (ready, inputs)
    contenders |= copies(moved, matrix.device)
    return make_row(variant.name, setting.shape, matrix.dtype, variant.fmt, moved, contenders)


def _time_dequantize(block: Block, matrix: Tensor, notes: list[str]) -> Row:
    name, dtype = f"dequantize by {scaling_of(block)}", matrix.dtype
    q = twin8.quantize(matrix, scaling=scaling_of(block))

    def ours(codes: Tensor) -> Tensor:
        return Fp8Tensor(codes.view(q.dtype), q.scale, q.scaling).dequantize(dtype)

    def peer(dequantize: Callable[..., list[Tensor]], codes: Tensor) -> list[Tensor]:
        return dequantize(codes.view(q.dtype), q.scale, block, dtype)

    inputs = cold_copies(q.data.view(torch.uint8))
    expected = reference.dequantize(q.data, q.scale, block, dtype)
    if fault := first_difference({"real": ours(inputs[0])}, {"real": expected}):
        raise KernelError(f"wrong result for {name} {list(matrix.shape)}: {fault}")
    moved = q.data.nbytes + q.scale.nbytes + matrix.nbytes
    contenders = {"twin8": (ours, inputs), **copies(moved, matrix.device)}
    if ready := _compiled(formulas.dequantize, peer, inputs[0], expected, notes):
        contenders[_PEER] = (ready, inputs)
    return make_row(name, matrix.shape, dtype, "e4m3", moved, contenders)


def _compiled(
    formula: Callable[..., list[Tensor]],
    call: Callable[[Callable[..., list[Tensor]], Tensor], list[Tensor]],
    sample: Tensor,
    expected: Tensor,
    notes: list[str],
) -> Contender | None:
    """The peer, if it runs here and its first result is ours but for its own rounding."""
    if not sample.is_cuda or importlib.util.find_spec("triton") is None:
        notes.append(f"{_PEER} is timed only on a GPU, with Triton.")
        return None
    torch.compiler.reset()  # every variant compiles the same function anew
    peer = functools.partial(call, torch.compile(formula, dynamic=False, fullgraph=True))
    try:
        peers.check_few_differ(peer(sample)[0].view(torch.uint8) != expected.view(torch.uint8))
    except Exception as error:  # other people's compilers fail in many ways
        notes.append(f"{_PEER} was left out for {list(expected.shape)}: {first_line(error)}")
        return None
    return peer
