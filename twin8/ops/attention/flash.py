"""PyTorch's flash attention backward, given the LSE in the base that it expects.

AOTriton, which ROCm builds use, took it in base 2 up to 0.10b. A version number cannot tell, since
PyTorch may be built with any AOTriton, or be switched to Composable Kernel while it runs.
"""

import math

import torch

from twin8.common.errors import REFERENCE_HINT, KernelError
from twin8.common.torch_compat import flash_attention_backward, is_capturing
from twin8.ops.attention.problem import Gradients, Result

Tensor = torch.Tensor

_PROBE_TOKENS, _PROBE_LSE = 128, 4.0

_lse_factors: dict[object, float] = {}


def gradients(
    grad: Tensor, q: Tensor, k: Tensor, v: Tensor, result: Result, is_causal: bool, scale: float
) -> Gradients:
    """The result's LSE is a natural logarithm."""
    factor = _lse_factor(q)
    if isinstance(factor, Tensor) or factor != 1:
        result = Result(result.out, result.lse * factor)
    return _backward(grad, q, k, v, result, is_causal, scale)


def _backward(
    grad: Tensor, q: Tensor, k: Tensor, v: Tensor, result: Result, is_causal: bool, scale: float
) -> Gradients:
    sizes, unused = (q.shape[2], k.shape[2]), q.new_empty(2, dtype=torch.long)  # dropout's state
    given = (grad, q, k, v, *result, None, None, *sizes, 0.0, is_causal, unused, unused[0])
    return flash_attention_backward(*given, scale=scale)


def _lse_factor(q: Tensor) -> Tensor | float:
    """The host cannot read a probe during a graph capture, so such a graph runs its own."""
    library = torch.backends.cuda.preferred_rocm_fa_library() if torch.version.hip else None
    key = q.device, library
    if key not in _lse_factors:
        probed = _probe(q)
        if is_capturing(q.device):
            return probed
        if math.isnan(factor := probed.item()):
            raise KernelError(
                f"the flash attention backward of PyTorch {torch.__version__} takes the LSE "
                f"neither in base e nor in base 2, so gradients would be wrong. {REFERENCE_HINT}"
            )
        _lse_factors[key] = factor
    return _lse_factors[key]


def _probe(like: Tensor) -> Tensor:
    """The factor, or NaN. With scores of zero, every probability is base ** -lse."""
    zeros = like.new_zeros(1, 1, _PROBE_TOKENS, like.shape[3])
    lse = like.new_full(zeros.shape[:3], _PROBE_LSE, dtype=torch.float32)
    of_v = _backward(zeros + 1, zeros, zeros, zeros, Result(zeros, lse), False, 1.0)[2]
    log_of_base = -(of_v.float().mean() / _PROBE_TOKENS).log() / _PROBE_LSE
    factor = torch.full_like(log_of_base, torch.nan)
    for known in (1.0, math.log(2)):
        factor = factor.masked_fill((log_of_base - known).abs() < 0.02, 1 / known)
    return factor
