"""`ExpertParallel`. It imports DTensor, which is slow, so it is loaded at first use."""

from typing import Any

import torch
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import Shard, distribute_tensor
from torch.distributed.tensor.parallel import ParallelStyle

from twin8.distributed.experts import check_count, check_replaced

Module = torch.nn.Module


class ExpertParallel(ParallelStyle):
    """Gives each rank a run of a module's experts, and sends each token to its experts as FP8.

    Each rank calls the module with its own tokens, or with none. The experts' gradients are the
    mean over the ranks, as DDP and FSDP2 make the other parameters'. Convert or freeze the module,
    before or after `parallelize_module`.
    """

    def _apply(self, module: Module, device_mesh: DeviceMesh) -> Module:
        count = _count_of(module)
        check_count(count, device_mesh.size())
        own = dict(module.named_parameters(recurse=False))
        for name, parameter in own.items():
            if placements := getattr(parameter, "placements", None):
                raise ValueError(
                    f"ExpertParallel takes whole experts, but their {name} has the placements "
                    f"{placements}; apply it once, and before fully_shard"
                )
            if parameter.shape[:1] != (count,):
                raise ValueError(f"ExpertParallel cannot split {name}, which has no row per expert")

        def split(tensor: torch.Tensor, source: int | None) -> torch.Tensor:
            return distribute_tensor(tensor, device_mesh, [Shard(0)], src_data_rank=source)

        for name, parameter in own.items():
            share = split(parameter.detach(), self.src_data_rank)
            module.register_parameter(name, torch.nn.Parameter(share, parameter.requires_grad))
        if "down_proj" not in own:
            frozen: Any = module
            frozen._split_frozen(split(torch.empty(count, 0, dtype=frozen.down_proj._dtype), None))
        module.register_forward_pre_hook(check_replaced)
        return module


def _count_of(module: Any) -> int:
    shape: Any = getattr(getattr(module, "down_proj", None), "shape", ())
    if "has_gate" not in vars(module) or len(shape) != 3:
        raise TypeError(
            "ExpertParallel takes a module that follows transformers' experts interface, such as "
            f'"model.layers.*.mlp.experts", got {type(module).__name__}'
        )
    return int(shape[0])
