"""The backward pass of a norm whose forward was fused into a cast, by PyTorch's own kernels."""

import torch

from twin8.common.torch_compat import HAS_RMS_NORM_BACKWARD, rms_norm_backward

Tensor = torch.Tensor
aten = torch.ops.aten


def norm_gradients(
    grad: Tensor, x: Tensor, weight: Tensor, bias: Tensor | None, kind: str, eps: float
) -> tuple[Tensor, Tensor, Tensor | None]:
    """The gradients of x, the weight and the bias. The rows' statistics are recomputed."""
    if not x.numel():
        return torch.zeros_like(x), torch.zeros_like(weight), bias if bias is None else bias * 0
    dtype = x.dtype if x.dtype == weight.dtype and x.is_cuda else torch.float32
    grad, x, weight = (each.to(dtype).contiguous() for each in (grad, x, weight))
    width = [x.shape[-1]]
    if kind == "layer":
        bias = None if bias is None else bias.to(dtype)
        _, mean, inverse = aten.native_layer_norm(x, width, None, None, eps)
        wanted = [True, True, bias is not None]
        return aten.native_layer_norm_backward(grad, x, width, mean, inverse, weight, bias, wanted)  # type: ignore[no-any-return]

    length = torch.linalg.vector_norm(x, dim=-1, keepdim=True, dtype=torch.float32)
    inverse = (length.square() / width[0] + eps).rsqrt()
    if HAS_RMS_NORM_BACKWARD and x.is_cuda:
        of_x, of_weight = rms_norm_backward(grad, x, width, inverse, weight, [True, True])
        return of_x, of_weight, None
    normed, weighted = x * inverse, grad.float() * weight
    of_x = (weighted - normed * (weighted * normed).mean(-1, keepdim=True)) * inverse
    return of_x, (grad * normed).reshape(-1, width[0]).sum(0), None
