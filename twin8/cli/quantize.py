"""Quantize a Hugging Face model, and save it as a checkpoint that loads on NVIDIA and AMD."""

import argparse
from collections import Counter
from pathlib import Path

import torch

from twin8.cli.console import UsageError, check_writable, progress, writing
from twin8.common.errors import some_of
from twin8.hf.checkpoint import companions, destination, methods, skeleton
from twin8.hf.checkpoint.experts import layout
from twin8.hf.checkpoint.experts.writing import UNLIKE, WHOLE_STACKS
from twin8.hf.checkpoint.load import config_of, read_model
from twin8.hf.checkpoint.names import owner_of
from twin8.hf.checkpoint.save import check_expressible, write_model
from twin8.hf.checkpoint.source import CONFIG, Source
from twin8.nn import freeze, selection
from twin8.nn.frozen.making import SCHEMES
from twin8.nn.moe.finding import stacked_experts


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help="a folder, or a name on the hub")
    parser.add_argument("out", metavar="OUT", type=Path, help="the folder to write")
    parser.add_argument("--scheme", choices=SCHEMES, default="fp8", help="default: fp8")
    parser.add_argument(
        "--skip",
        action="append",
        metavar="GLOB",
        help="leave these layers too, as in '*.down_proj'; it may be repeated",
    )


def run(options: argparse.Namespace) -> int:
    try:
        _quantize(options.model, destination.resolved(options.out), options.scheme, options.skip)
    except ValueError as error:
        raise UsageError(str(error)) from None
    return 0


def _quantize(name: str, out: Path, scheme: str, skip: list[str] | None) -> None:
    skeleton.library()
    source = Source(name)
    with source.unchanged():
        told = config_of(source)
        if methods.told_in(told):
            raise UsageError(f"{name} is already quantized; give the original model")
        files = companions.read(source)
        _check_out(out, source, files)
        before = sum(
            path.stat().st_size for path in {e.path for e in source.entries(told).values()}
        )
        model, unread = read_model(source, told, torch.device("cpu"))
        carried = {each.name: each.read() for each in unread}
    fates = _fates(model, scheme, skip)
    report = freeze.freeze_chosen(
        model, scheme, fates, {}, lambda each: progress(each, "quantizing")
    )
    with writing(out):
        write_model(model, out, carried, files)

    stacked = stacked_experts(model)
    frozen = [each for each in report.converted if each in stacked]
    counts = f"{len(report.converted) - len(frozen)} of {len(fates.keys() - stacked)} linear layers"
    counts += f" and the experts of {len(frozen)} of {len(stacked)} MoE blocks" * bool(frozen)
    print(f"Froze {counts} to {scheme}.")
    print(f"They hold {report._share:.1%} of the parameters.")
    for reason, count in Counter(report.skipped.values()).items():
        print(f"Skipped {count}: {reason}")
    left = (model.get_submodule(each) for each in stacked if each not in frozen)
    if experts := sum(p.nbytes for each in left for p in each.parameters(recurse=False)):
        print(f"Left {_size(experts)} of experts in their own precision.")
    if carried:
        print(
            f"Carried over {some_of(sorted(carried))}, which {type(model).__name__} does not read."
        )
    after = sum(path.stat().st_size for path in out.glob("model*.safetensors"))
    print(f"Wrote {out}: {_size(before)} before, {_size(after)} after ({after / before:.0%}).")


def _fates(model: torch.nn.Module, scheme: str, skip: list[str] | None) -> dict[str, str | None]:
    """Those of `freeze`, except that experts which would be saved dequantized are left alone."""
    fates = freeze.fates_of(model, scheme, skip, 0)
    layers, experts = selection.chosen(model, fates)
    rebuilt = check_expressible(model, layers, "twin8.freeze can still quantize it in memory.")
    writable = {*map(owner_of, layout.published(model, rebuilt, experts))}
    fates |= {name: WHOLE_STACKS for name in experts if name not in writable}
    if scheme != "fp8" and any(fates[name] for name in stacked_experts(model)):
        fates |= {name: UNLIKE for name in experts if fates[name] is None}
    selection.check_any(fates, "freeze")
    return fates


def _check_out(out: Path, source: Source, files: dict[str, bytes]) -> None:
    with writing(out):
        if out.exists() and out.samefile(source.folder):
            raise UsageError(f"{out} is the original model's own folder; choose another")
        earlier = destination.earlier_in(out, files, with_companions=True)
        if earlier.config and not methods.is_ours(earlier.config):
            raise UsageError(f"{out} holds a model in another format, which would be lost")
        nearest = next(each for each in (out, *out.parents) if each.exists())
    check_writable(nearest / CONFIG)


def _size(count: int) -> str:
    unit, power = ("GB", 9) if count >= 1e9 else ("MB", 6) if count >= 1e6 else ("kB", 3)
    return f"{count / 10**power:.1f} {unit}"
