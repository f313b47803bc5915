"""What twin8 adds to torch.distributed."""

from twin8.distributed.sequence import shard_sequence, unshard_sequence

__all__ = ["shard_sequence", "unshard_sequence"]
