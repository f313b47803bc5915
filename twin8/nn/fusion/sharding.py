"""Gives a fused module's stages the sharding that its children's styles ask for.

The stages then make the collectives that the styles' hooks would have made.
"""

from collections.abc import Mapping, Sequence
from typing import Any

from twin8.distributed.collectives import Ranks
from twin8.distributed.styles import COLWISE, PREPARE, ROWWISE, SEQUENCE, SUMMED, Style
from twin8.nn.fusion.blocks import LoneMlp
from twin8.nn.fusion.frozen import FrozenProjection
from twin8.nn.fusion.patterns import DecoderLayer, require
from twin8.nn.fusion.stages import Mlp, Norm, Projection
from twin8.nn.parallel import Sharding

Styles = dict[int, Style]  # by the modules' slots

_SEQUENCE_DIM = 1
_UNUSUAL = "its tensor-parallel styles are not the usual column-parallel and row-parallel pairs"


def sharded(found: Any, styles: Mapping[int, Style]) -> Any:
    """It raises `MismatchError` unless every style is accounted for."""
    if not styles:
        return found
    meshes = [each.mesh for each in styles.values()]
    require(all(each == meshes[0] and each.ndim == 1 for each in meshes), "it spans several meshes")
    left = dict(styles)
    if isinstance(found, LoneMlp):
        gate, down = (styles.get(each.layers[0]) for each in found.mlp[::2])
        mesh = down.mesh if down and not down.gives_local else None
        found = LoneMlp(_mlp(found.mlp, left), mesh, bool(gate and gate.given.is_shard()))
    elif isinstance(found, DecoderLayer):
        found = _decoder_layer(found, left)
    require(not left, _UNUSUAL)
    return found


def _mlp(mlp: Mlp, styles: Styles) -> Mlp:
    gate_and_up, down = _pair(mlp.gate_and_up, mlp.down, styles)
    return Mlp(gate_and_up, mlp.act, down)


def _pair(first: Projection, second: Projection, styles: Styles) -> Sequence[Projection]:
    both: list[Any] = [styles.pop(slot, None) for slot in (*first.layers, *second.layers)]
    if not any(both):
        return first, second
    *columns, row = both
    require(all(both) and row.kind == ROWWISE and row.given.is_shard(-1), _UNUSUAL)
    token_dim = row.result.dim if type(row.result).__name__ == "Shard" else None
    require(row.result.is_replicate() or (token_dim is not None and token_dim >= 0), _UNUSUAL)
    for each in columns:
        is_usual = each.kind == COLWISE and each.result.is_shard(-1) and each.gives_local
        require(is_usual and (each.given.is_replicate() or each.given == row.result), _UNUSUAL)
    require(not (first.adapters or second.adapters), "it has adapters under tensor parallelism")
    is_frozen = isinstance(first, FrozenProjection)
    require(token_dim is None or not is_frozen, "it is frozen, and has sequence parallelism")
    ranks = Ranks.of(row.mesh)
    return [
        each._replace(sharding=Sharding(ranks, dim, token_dim))
        for dim, each in enumerate((first, second))
    ]


def _decoder_layer(layer: DecoderLayer, styles: Styles) -> DecoderLayer:
    before, after = layer.before, layer.after
    qkv, out = _pair(before.qkv, after.out, styles)
    mlp = after.mlp and _mlp(after.mlp, styles)
    token_dims = {each and each.token_dim for each in (out.sharding, mlp and mlp.down.sharding)}
    require(token_dims in ({None}, {_SEQUENCE_DIM}), "only a part of it has sequence parallelism")
    (token_dim,) = token_dims

    for slot, style in [*styles.items()]:
        if style.kind == PREPARE and style.result.is_replicate():
            given = style.given
            require(given.is_shard(token_dim) if token_dim else given.is_replicate(), _UNUSUAL)
            del styles[slot]

    def of_stream(norm: Norm | None) -> Any:
        if norm is None or token_dim is None:
            return norm
        style = styles.pop(norm.module, None)
        is_shared = style and style.kind == SEQUENCE and style.given.is_shard(token_dim)
        require(is_shared, "it has sequence parallelism, but a norm has no SequenceParallel")
        return norm._replace(is_partial=True)

    def of_heads(norm: Norm) -> Norm:
        if qkv.sharding is None or (style := styles.pop(norm.module, None)) is None:
            return norm
        require(style.kind == SUMMED or (style.kind == SEQUENCE and style.gives_local), _UNUSUAL)
        if style.kind == SEQUENCE:
            return norm._replace(is_partial=True)
        return norm._replace(summed_over=qkv.sharding.ranks)

    head_norms = tuple(map(of_heads, before.head_norms))
    before = before._replace(norm=of_stream(before.norm), qkv=qkv, head_norms=head_norms)
    norms = {name: of_stream(getattr(after, name)) for name in ("after_out", "norm", "after_mlp")}
    return layer._replace(before=before, after=after._replace(out=out, mlp=mlp, **norms))
