"""What travels round the ring: the codes of k and v without their padding, then the scales."""

from collections.abc import Callable, Sequence

import torch
import torch.distributed as dist

from twin8.ops.attention.problem import Operands
from twin8.ops.attention.tiles import TOKENS, Tiles, places

Tensor = torch.Tensor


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


class Message:
    """Packs and unpacks a rank's k and v. Every rank's chunks have the shapes of `own`."""

    def __init__(self, own: Sequence[Operands], keys: int) -> None:
        self._own = [x for chunk in own for x in (chunk.k, chunk.v)]
        like = self._own[0]
        self._head_bytes, self._whole_tiles = keys * like.head_size, keys // TOKENS
        self._in_last_tile = None
        if keys % TOKENS:
            of_each = (places(like.head_size, is_v, like.codes.device) for is_v in (False, True))
            self._in_last_tile = [each[: keys % TOKENS].flatten() for each in of_each]

    def of_own(self) -> Tensor:
        codes = [self._stripped(x.codes.view(torch.uint8), i) for i, x in enumerate(self._own)]
        terms = [x.terms.flatten().view(torch.uint8) for x in self._own]
        return torch.cat([*(each.flatten() for each in codes), *terms])

    def read(self, message: Tensor) -> list[tuple[Tiles, Tiles]]:
        """Each chunk's k and v."""
        like, count = self._own[0], len(self._own)
        heads = like.codes.shape[:2]
        parts = message.split(
            [heads.numel() * self._head_bytes] * count + [like.terms.nbytes] * count
        )
        every = [
            Tiles(
                self._padded(parts[i].view(*heads, self._head_bytes), i).view(like.codes.dtype),
                parts[count + i].view(torch.float32).view(like.terms.shape),
            )
            for i in range(count)
        ]
        return list(zip(every[::2], every[1::2], strict=True))

    def _stripped(self, codes: Tensor, i: int) -> Tensor:
        if self._in_last_tile is None:
            return codes
        return torch.cat(
            [codes[:, :, :-1].flatten(2), codes[:, :, -1, self._in_last_tile[i % 2]]], 2
        )

    def _padded(self, stripped: Tensor, i: int) -> Tensor:
        shape = self._own[0].codes.shape
        if self._in_last_tile is None:
            return stripped.view(shape)
        codes, whole = stripped.new_zeros(shape), self._whole_tiles * shape[3]
        codes.flatten(2)[:, :, :whole] = stripped[:, :, :whole]
        codes[:, :, -1, self._in_last_tile[i % 2]] = stripped[:, :, whole:]
        return codes
