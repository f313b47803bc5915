"""What a user would run without twin8: the same cast, with the same amax."""

import functools
import importlib
import importlib.util
from collections.abc import Callable
from typing import Any

import torch

from twin8.cli.timing import Contender
from twin8.common.errors import first_line
from twin8.common.formats import Format
from twin8.common.tensor import Fp8Tensor

Tensor = torch.Tensor
Cast = Callable[[Tensor, Tensor, Tensor, torch.dtype, float, bool], tuple[Tensor, ...]]

NAMES = ("eager", "torch.compile", "Triton")


def _in_pytorch(
    x: Tensor, scale: Tensor, amax: Tensor, dtype: torch.dtype, limit: float, transpose: bool
) -> tuple[Tensor, ...]:
    amax.copy_(torch.maximum(amax, x.abs().max().float()))
    q = (x.float() * (1 / scale)).clamp(-limit, limit).to(dtype)
    return (q, q.T.contiguous()) if transpose else (q,)


class Peers:
    def __init__(self, transpose: bool, where: torch.device, compilers: bool = True) -> None:
        self.transpose = transpose
        self.notes: list[str] = []
        self.absent: dict[str, str] = {}
        self._casts: dict[str, Cast] = {"eager": _in_pytorch}
        if not compilers:
            return
        if where.type != "cuda":
            self.notes.append("torch.compile and Triton are timed on a GPU only.")
        elif importlib.util.find_spec("triton") is None:
            self.notes.append("torch.compile and Triton were left out: Triton is not installed.")
        else:
            self._casts |= {
                "torch.compile": torch.compile(_in_pytorch, dynamic=False, fullgraph=True),
                "Triton": importlib.import_module("twin8.cli.bench.triton_cast").cast,
            }

    def ready(self, x: Tensor, q: Fp8Tensor, fmt: Format, amax: Tensor) -> dict[str, Contender]:
        """The peers that run here and give `q`. One that does not is dropped, with a note."""
        arguments = (q.scale, amax, fmt.dtype, fmt.max, self.transpose)
        contenders: dict[str, Contender] = {}
        for name, cast in list(self._casts.items()):
            contender = functools.partial(_call, cast, arguments)
            try:
                _check(contender(x), q, x)
            except Exception as error:  # other people's compilers fail in many ways
                self.absent[name] = reason = first_line(error)
                self.notes.append(f"{name} was left out from {list(x.shape)} on: {reason}")
                del self._casts[name]
            else:
                contenders[name] = contender
        return contenders


def _call(cast: Callable[..., Any], arguments: tuple[object, ...], x: Tensor) -> Any:
    return cast(x, *arguments)


def _check(results: tuple[Tensor, ...], q: Fp8Tensor, x: Tensor) -> None:
    """Peers may approximate the reciprocal, and treat Inf and NaN in their own way."""
    for result, transposed in zip(results, (False, True), strict=False):
        codes = result.view(torch.uint8).T if transposed else result.view(torch.uint8)
        check_few_differ((codes != q.data.view(torch.uint8)) & x.isfinite())


def check_few_differ(differing: Tensor) -> None:
    if differing.sum() > 0.02 * differing.numel():
        raise ValueError("its result differs from the reference")
