"""`GatedMLP`."""

import contextlib
from typing import Any

import torch

from twin8.common.torch_compat import children_of, has_global_hooks, hook_count, local_part
from twin8.distributed.dtensor import is_distributed
from twin8.distributed.styles import postponing, style_of
from twin8.nn.frozen.layer import FrozenLinear
from twin8.nn.fusion import blocks
from twin8.nn.fusion.guards import interception_of
from twin8.nn.fusion.patterns import MismatchError
from twin8.nn.fusion.sharding import sharded
from twin8.nn.fusion.stages import Mlp, Projection
from twin8.nn.fusion.stream import Stream
from twin8.nn.linear import Linear
from twin8.nn.operands import result_dtype
from twin8.ops import checks
from twin8.ops.activation import activate

Tensor = torch.Tensor

PROJECTIONS = ("gate_proj", "up_proj", "down_proj")

# The fused path stands in for these, and so may run only while nobody has patched them.
_LINEAR_FORWARD, _FROZEN_FORWARD = Linear.forward, FrozenLinear.forward


class GatedMLP(torch.nn.Module):
    """`down_proj(act(gate_proj(x)) * up_proj(x))`, of three `Linear`s without bias.

    One GEMM serves gate and up, and `act(gate) * up` exists only in FP8. While a child has a hook
    or has been replaced, as by an adapter, it calls the three in turn.

    Args:
        act: "silu", "gelu" (the tanh form), "relu" or None.
    """

    __module__ = "twin8.nn"  # saved models name the class, so this must never change

    def __init__(
        self,
        hidden: int,
        intermediate: int,
        *,
        act: str | None = "silu",
        recipe: str = "rowwise",
        device: Any = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        checks.check_activation(act)
        torch.nn.Module.__init__(self)
        self._twin8_act = act
        self.gate_proj = Linear(hidden, intermediate, False, device, dtype, recipe=recipe)
        self.up_proj = Linear(hidden, intermediate, False, device, dtype, recipe=recipe)
        self.down_proj = Linear(intermediate, hidden, False, device, dtype, recipe=recipe)

    def forward(self, x: Tensor) -> Tensor:
        block = self._whole_block() if self._can_fuse() else self._sharded_block()
        if block and (y := self._fused(x, block, _projections(self))) is not None:
            return y
        gated = activate(self._twin8_act, self.gate_proj(x)) * self.up_proj(x)
        return self.down_proj(gated)  # type: ignore[no-any-return]

    def extra_repr(self) -> str:
        return f"act={self._twin8_act!r}"

    def register_forward_pre_hook(self, hook: Any, **options: Any) -> Any:
        return super().register_forward_pre_hook(postponing(hook), **options)

    def _gathers_tokens(self) -> bool:
        block = None if torch.compiler.is_compiling() else self._sharded_block()
        sharding = block.mlp.down.sharding if block else None
        return sharding is not None and sharding.token_dim is not None

    def _whole_block(self) -> blocks.LoneMlp:
        return blocks.LoneMlp(Mlp(Projection((0, 1)), self._twin8_act, Projection((2,))))

    def _sharded_block(self) -> blocks.LoneMlp | None:
        """If its children's only hooks are those of tensor parallelism."""
        gate, up, _ = layers = _projections(self)
        if torch.compiler.is_compiling() or Linear.forward is not _LINEAR_FORWARD:
            return None
        if not can_join([*layers]) or has_global_hooks():
            return None
        if gate.bias is not None or up.bias is not None:
            return None
        styles: dict[int, Any] = dict(enumerate(map(style_of, layers)))
        for layer, style in zip(layers, styles.values(), strict=True):
            if style is None or interception_of(layer)[0] != style.hooks:
                return None
        with contextlib.suppress(MismatchError):
            return sharded(self._whole_block(), styles)  # type: ignore[no-any-return]
        return None

    def _can_fuse(self) -> bool:
        gate, up, down = _projections(self)
        if type(down) is FrozenLinear:  # the other two are then called as they are
            is_bare = FrozenLinear.forward is _FROZEN_FORWARD and not is_intercepted(down)
            return is_bare and down._can_gate() and not has_global_hooks()
        if Linear.forward is not _LINEAR_FORWARD or not can_join([gate, up, down]):
            return False
        is_bare = not (is_intercepted(gate) or is_intercepted(up) or is_intercepted(down))
        return is_bare and gate.bias is None and up.bias is None and not has_global_hooks()

    def _fused(self, x: Tensor, block: blocks.LoneMlp, modules: Any) -> Tensor | None:
        """`modules` holds the block's, by their slots. None means that x is not sharded to suit."""
        (gate, up), down = block.mlp.gate_and_up.layers, modules[block.mlp.down.layers[0]]
        if type(down) is FrozenLinear:
            return down._gated(modules[gate](x), modules[up](x), block.mlp.act)
        weight, sharding = modules[gate].weight, block.mlp.down.sharding
        if sharding is None:
            return blocks.apply(block, modules, result_dtype(x, weight), x)[0]  # type: ignore[no-any-return]
        is_whole = not (is_distributed(x) or block.takes_share)
        if (is_whole and sharding.token_dim is not None) or not (
            stream := Stream.of(sharding, x, None)
        ):
            return None
        x = stream.entered()
        (y,) = blocks.apply(block, modules, result_dtype(x, local_part(weight)), x)
        return stream.left(y, block.mesh)  # type: ignore[no-any-return]


def can_join(layers: list[Any]) -> bool:
    """Whether they are all converted, and to one recipe."""
    for layer in layers:
        if type(layer) is not Linear or layer._recipe != layers[0]._recipe:
            return False
    return True


def _projections(mlp: GatedMLP) -> tuple[Any, Any, Any]:
    modules = children_of(mlp)
    return modules.get("gate_proj"), modules.get("up_proj"), modules.get("down_proj")


def is_intercepted(module: torch.nn.Module) -> bool:
    """Whether it has a hook or a patched `forward`, which the fused path would skip."""
    return hook_count(module) > 0 or "forward" in module.__dict__
