"""Chooses integer weights that keep each layer's outputs on example data, a block at a time."""

import functools
import warnings
from collections.abc import Iterator, Mapping, Sequence

import torch
from tqdm import tqdm

from twin8.common.errors import some_of
from twin8.distributed.dtensor import is_distributed
from twin8.nn.calibration.batches import Batch
from twin8.nn.calibration.experts import ExpertInputs
from twin8.nn.calibration.layers import LinearInputs
from twin8.nn.calibration.replay import Replay, Watcher
from twin8.nn.frozen.making import Grid, grid_of, width_of
from twin8.nn.moe.finding import follows_interface
from twin8.nn.report import shown
from twin8.nn.selection import weights_of
from twin8.ops.int_gemm.weight import IntWeight

Module = torch.nn.Module
Weights = dict[Module, list[IntWeight]]  # on the CPU, in the order of `weights_of`


def calibrate(
    model: Module,
    layers: Mapping[Module, str],
    scheme: str,
    group_size: int | None,
    batches: Sequence[Batch],
) -> tuple[Weights, dict[str, str]]:
    """The weights of those layers that the batches reach, and a note on each layer, by name.

    It leaves the model as it is.
    """
    for layer, name in layers.items():
        if weights_of(layer)[0].is_meta:
            raise ValueError(f"calibration needs real weights, but {shown(name)} is on meta")
        if is_distributed(weights_of(layer)[0]):
            raise NotImplementedError(
                f"calibration needs whole weights, but {shown(name)} is sharded; calibrate first"
            )
    grids = {m: grid_of(scheme, group_size, width_of(m), follows_interface(m)) for m in layers}
    weights, tokens, waiting = Weights(), {layer: [0] for layer in layers}, dict(layers)
    replay = Replay(model, batches, weights)
    with replay.prepared(layers), tqdm(desc="calibrating", total=len(layers), leave=False) as bar:
        for block, count in _blocks_in_order(replay, len(batches), waiting):
            names = {each: waiting.pop(each) for each in block.modules() if each in waiting}
            for layer, own, seen in _calibrate_block(replay, block, count, names, grids):
                weights[layer], tokens[layer] = [each.to("cpu") for each in own], seen
            replay.residence.release()  # the block comes back with its new weights
            bar.update(len(names))

    if not any(map(any, tokens.values())):
        raise ValueError("no token of the calibration data reaches a layer that is to be frozen")
    if unseen := [shown(name) for layer, name in layers.items() if 0 in tokens[layer]]:
        warnings.warn(
            f"no calibration token reached {some_of(unseen)}, or some of the experts there, so "
            "those weights were rounded to nearest; the report has details",
            stacklevel=4,
        )
    return weights, {name: _note(layer, tokens[layer]) for layer, name in layers.items()}


def _blocks_in_order(
    replay: Replay, batches: int, waiting: Mapping[Module, str]
) -> Iterator[tuple[Module, int]]:
    """With how often a batch calls each. The first batch usually reaches them all.

    A block with no layer to calibrate has a turn too, so that it comes to the GPU only once more.
    """
    for index in range(batches):
        if not waiting:
            return
        blocks = [*replay.survey(index).items()]
        due = [
            i for i, (each, _) in enumerate(blocks) if not waiting.keys().isdisjoint(each.modules())
        ]
        if due:
            yield from blocks[due[0] if index else 0 : due[-1] + 1]


def _calibrate_block(
    replay: Replay,
    block: Module,
    count: int,
    names: Mapping[Module, str],
    grids: Mapping[Module, Grid],
) -> list[tuple[Module, list[IntWeight], list[int]]]:
    """Each layer that ran, its weights, and how many tokens it saw, or each of its experts."""
    experts = {each: ExpertInputs(each, names[each]) for each in names if follows_interface(each)}
    linears = LinearInputs({each: name for each, name in names.items() if each not in experts})
    watchers: dict[Module, Watcher] = {
        each: experts[each].watch if each in experts else functools.partial(linears.watch, each)
        for each in names
    }
    replay.run_through(block, count, watchers)
    with torch.autocast("cpu", enabled=False), torch.autocast("cuda", enabled=False):
        found = [(layer, [weight], [tokens]) for layer, weight, tokens in linears.quantized(grids)]
        found += [(layer, *each.quantized(grids[layer])) for layer, each in experts.items()]
    return [(layer, weights, tokens) for layer, weights, tokens in found if weights]


def _note(layer: Module, tokens: Sequence[int]) -> str:
    if not (seen := [count for count in tokens if count]):
        return "rounded to nearest: it saw no calibration token"
    least, most, width = min(seen), max(seen), max(each.shape[-1] for each in weights_of(layer))
    note = f"calibrated on {least:,}" + f" to {most:,}" * (most > least) + " tokens"
    note += " an expert" * follows_interface(layer)
    note += f" (fewer than its width of {width} make a singular Hessian)" * (least < width)
    if unseen := len(tokens) - len(seen):
        note += f"; {unseen} of {len(tokens)} saw none, and were rounded to nearest"
    return note
