"""What travels round the ring: k and v as int8, with 16-bit scales. Every vendor reads it alike."""

import math
from collections.abc import Callable

import torch
import torch.distributed as dist

from twin8.distributed.key_centres import centres, fitted
from twin8.ops.attention.rounding import within_range

Tensor = torch.Tensor

_LARGEST_CODE = 127
_TINY = torch.finfo(torch.bfloat16).tiny
_OUTLIER = 4  # times the typical key's amax: such a key has no say in the centre
_LEAST_SPREAD = 1 / 8  # of a channel over the widest; it bounds the error of outliers


def start_passing(tensor: Tensor, group: "dist.ProcessGroup") -> Callable[[], Tensor]:
    """Starts a send to the next rank. Call the result to wait for the previous rank's tensor."""
    by_host = tensor.is_cuda and "cuda:gloo" in dist.get_backend_config(group)
    sent = tensor.cpu() if by_host else tensor
    received = torch.empty_like(sent)
    after, before = (
        dist.get_global_rank(group, (group.rank() + i) % group.size()) for i in (1, -1)
    )
    transfers = dist.batch_isend_irecv(
        [
            dist.P2POp(dist.isend, sent, after, group),
            dist.P2POp(dist.irecv, received, before, group),
        ]
    )

    def arrival(in_flight: Tensor = sent) -> Tensor:  # the default keeps the send buffer alive
        for transfer in transfers:
            transfer.wait()
        return received.to(tensor.device)

    return arrival


class Codec:
    """Packs and unpacks a rank's k and v. Every rank's have the shapes of these.

    A key's code depends on the other keys of its chunk. So if a mask may hide only some of them,
    ask for `exact_keys`, which travel in their own dtype.
    """

    def __init__(self, k: Tensor, v: Tensor, exact_keys: bool) -> None:
        batch, heads, tokens, size = k.shape
        chunks = 1 if tokens % 2 else 2  # positions jump between the two that a rank has
        self._dtype, self._exact_keys = k.dtype, exact_keys or not k.numel()
        self._chunked = batch, heads, chunks, tokens // chunks, size
        of_channels, of_tokens = (batch, heads, chunks, 1, size), (*self._chunked[:4], 1)
        of_k = [
            (of_channels, k.dtype),
            (of_channels, torch.float32),
            *[(of_channels, torch.bfloat16)] * 3,
            (of_tokens, torch.bfloat16),
            (self._chunked, torch.int8),
        ]
        # In this order, and with head sizes that are multiples of 8, each field is aligned.
        self._fields: list[tuple[tuple[int, ...], torch.dtype]] = [
            *([(k.shape, k.dtype)] if self._exact_keys else of_k),
            ((*v.shape[:3], 1), torch.bfloat16),
            (v.shape, torch.int8),
        ]

    def encode(self, k: Tensor, v: Tensor) -> Tensor:
        sizes = self._sizes()
        message = k.new_empty(sum(sizes), dtype=torch.uint8)
        of_k = [k] if self._exact_keys else _encoded_keys(k.reshape(self._chunked))
        parts = *of_k, *_encoded(v.to(torch.float32, copy=True))
        for field, part in zip(self._views(message), parts, strict=True):
            field.copy_(part)
        return message

    def decode(self, message: Tensor) -> tuple[Tensor, Tensor]:
        *of_k, scales, codes = self._views(message)
        v = self._narrowed(codes * scales.float())
        if self._exact_keys:
            return of_k[0], v
        first, frequency, of_cos, of_sin, spreads, scales, codes = of_k
        k = centres(frequency, of_cos, of_sin, codes.shape[3])
        k = self._narrowed(k.addcmul_(codes * scales.float(), spreads))
        k[..., :1, :] = first
        return k.flatten(2, 3), v

    def _sizes(self) -> list[int]:
        return [math.prod(shape) * dtype.itemsize for shape, dtype in self._fields]

    def _views(self, message: Tensor) -> list[Tensor]:
        parts = zip(message.split(self._sizes()), self._fields, strict=True)
        return [part.view(dtype).view(shape) for part, (shape, dtype) in parts]

    def _narrowed(self, real: Tensor) -> Tensor:
        return within_range(real, self._dtype).to(self._dtype)


def _encoded(rows: Tensor) -> tuple[Tensor, Tensor]:
    """Each row's scale, and its codes in place. A row that is not finite decodes to all NaN."""
    amax = torch.linalg.vector_norm(rows, torch.inf, -1, keepdim=True)
    scales = (amax / _LARGEST_CODE).clamp(min=_TINY).bfloat16()
    return scales, rows.div_(scales).round_().clamp_(-_LARGEST_CODE, _LARGEST_CODE).nan_to_num_(0)


def _encoded_keys(k: Tensor) -> list[Tensor]:
    """A key is its centre, plus its codes times a scale of its own and one for each channel.

    The first key travels as it is: a sequence's is unlike the rest, and most queries weigh it.
    """
    amax = torch.linalg.vector_norm(k, torch.inf, -1, keepdim=True).float()
    typical = amax.log().nan_to_num(torch.nan, torch.nan, torch.nan).nanmean(-2, keepdim=True).exp()
    counts = amax <= _OUTLIER * typical
    counts[..., 0, :] = False
    centre = fitted(k.where(counts, 0).float(), counts)
    rest = centres(*centre, k.shape[-2]).neg_().add_(k)
    spreads = torch.linalg.vector_norm(rest.where(counts, 0), torch.inf, -2, keepdim=True)
    spreads = (
        (spreads / spreads.amax(-1, keepdim=True)).nan_to_num(1).clamp(min=_LEAST_SPREAD).bfloat16()
    )
    return [k[..., :1, :], *centre, spreads, *_encoded(rest.div_(spreads))]
