"""What twin8 adds to torch.distributed."""

import importlib
from typing import TYPE_CHECKING, Any

from twin8.distributed.batch import shard_batch
from twin8.distributed.sequence import shard_sequence, unshard_sequence

if TYPE_CHECKING:
    from twin8.distributed.expert_parallel import ExpertParallel

__all__ = ["ExpertParallel", "shard_batch", "shard_sequence", "unshard_sequence"]


def __getattr__(name: str) -> Any:
    if name != "ExpertParallel":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return importlib.import_module("twin8.distributed.expert_parallel").ExpertParallel
