"""Quantize a Hugging Face model, and save it as a checkpoint that loads on NVIDIA and AMD."""

import argparse
import contextlib
import sys
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from twin8.cli import calibration_text
from twin8.cli.console import UsageError, check_writable, progress, progress_in_bytes, writing
from twin8.common.errors import some_of
from twin8.hf.checkpoint import companions, destination, methods, skeleton
from twin8.hf.checkpoint.experts import layout
from twin8.hf.checkpoint.experts.writing import UNLIKE, WHOLE_STACKS
from twin8.hf.checkpoint.load import config_of, read_model
from twin8.hf.checkpoint.names import owner_of
from twin8.hf.checkpoint.save import check_expressible, write_model
from twin8.hf.checkpoint.source import CONFIG, Source
from twin8.hf.checkpoint.streaming import StreamedWeights
from twin8.nn import freeze, selection
from twin8.nn.frozen.making import SCHEMES
from twin8.nn.moe.finding import stacked_experts
from twin8.nn.report import Report
from twin8.ops.int_gemm.weight import GROUP_SIZES

Batches = list[dict[str, torch.Tensor]]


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
    parser.add_argument(
        "--group-size",
        type=int,
        choices=GROUP_SIZES,
        help="the weights that share a scale; default: the most that fit in int4, a row in int8",
    )
    parser.add_argument(
        "--calibration",
        type=Path,
        metavar="FILE",
        help='plain text, or JSON Lines with "text" or "messages", on which the integers are made '
        "to keep the model's results; the model must then fit in memory",
    )
    parser.add_argument(
        "--samples",
        type=int,
        metavar="N",
        help=f"how many to calibrate on; default: {calibration_text.SAMPLES}",
    )
    parser.add_argument(
        "--sample-length",
        type=int,
        metavar="TOKENS",
        help=f"default: {calibration_text.LENGTH}, or the model's context if that is shorter",
    )


def run(options: argparse.Namespace) -> int:
    _check_flags(options)
    try:
        _quantize(options, destination.resolved(options.out))
    except ValueError as error:
        raise UsageError(str(error)) from None
    return 0


def _check_flags(options: argparse.Namespace) -> None:
    for flag, value in ("--group-size", options.group_size), ("--calibration", options.calibration):
        if value is not None and options.scheme == "fp8":
            raise UsageError(f"{flag} is for integers; add --scheme int4 or --scheme int8")
    for flag, value in ("--samples", options.samples), ("--sample-length", options.sample_length):
        if value is not None and options.calibration is None:
            raise UsageError(f"{flag} is for calibration; add --calibration FILE")
        if value is not None and not 0 < value < 2**31:
            raise UsageError(f"{flag} must be from 1 to 2**31 - 1, got {value}")


def _quantize(options: argparse.Namespace, out: Path) -> None:
    skeleton.library()
    source, scheme, group_size = Source(options.model), options.scheme, options.group_size
    with source.unchanged():
        told = config_of(source)
        if methods.told_in(told):
            raise UsageError(f"{source.name} is already quantized; give the original model")
        files = companions.read(source)
        _check_out(out, source, files)
        batches = _batches(options, source, told, files) if options.calibration else None
        before = sum(p.stat().st_size for p in {e.path for e in source.entries(told).values()})
        streamed = StreamedWeights(source, told)
        model, carried = streamed.model, streamed.unread
        fates = _fates(model, options)
        if batches:
            model, unread = read_model(source, told, torch.device("cpu"))
            carried = {each.name: each.read() for each in unread}
            fates = _fates(model, options)  # it can now find a weight that is not finite
    report = freeze.freeze_chosen(
        model,
        scheme,
        fates,
        {},
        lambda each: progress(each, "freezing" if batches else "planning"),
        group_size=group_size,
        calibration=batches,
    )
    with writing(out), _removed_if_left_empty(out):
        if batches:
            write_model(model, out, carried, files)
        else:
            with progress_in_bytes("quantizing", before) as streamed.on_read:
                write_model(model, out, carried, files, weights=streamed)

    _print_fates(model, report, scheme)
    if batches:
        tokens = sum(batch["input_ids"].numel() for batch in batches)
        print(f"Calibrated on {tokens:,} tokens of {options.calibration}.")
    if carried:
        print(
            f"Carried over {some_of(sorted(carried))}, which {type(model).__name__} does not read."
        )
    after = sum(path.stat().st_size for path in out.glob("model*.safetensors"))
    print(f"Wrote {out}: {_size(before)} before, {_size(after)} after ({after / before:.0%}).")


def _batches(
    options: argparse.Namespace, source: Source, told: dict[str, Any], files: dict[str, bytes]
) -> Batches:
    path, count = options.calibration.expanduser(), options.samples or calibration_text.SAMPLES
    text = calibration_text.text_of(path)
    model_class, config = skeleton.architecture(told)
    if model_class.main_input_name != "input_ids":
        raise UsageError(
            f"{model_class.__name__} takes {model_class.main_input_name}, not text; give such "
            "inputs to twin8.freeze(calibration=...)"
        )
    length = calibration_text.length_for(config, options.sample_length)
    tokenizer = calibration_text.tokenizer_of(source, config, files)
    samples = calibration_text.samples_of(path, text, tokenizer, count, length)
    highest = max(int(each.max()) for each in samples)
    if highest >= (known := getattr(config.get_text_config(), "vocab_size", highest + 1)):
        raise UsageError(
            f"the tokenizer of {source.name} gives token {highest}, but the model has only {known}"
        )
    if len(samples) < count:
        print(
            f"{path} fills only {len(samples)} of {count} samples of {length} tokens. More text "
            "may give a better model.",
            file=sys.stderr,
        )
    names = ["input_ids", *["decoder_input_ids"] * config.is_encoder_decoder]
    return [dict.fromkeys(names, each) for each in samples]


@contextlib.contextmanager
def _removed_if_left_empty(out: Path) -> Iterator[None]:
    """A bad weight is found only after the folder is made."""
    made = [each for each in (out, *out.parents) if not each.exists()]
    try:
        yield
    except BaseException:
        with contextlib.suppress(OSError):
            for each in made:
                each.rmdir()
        raise


def _print_fates(model: torch.nn.Module, report: Report, scheme: str) -> None:
    stacked = stacked_experts(model)
    frozen = [each for each in report.converted if each in stacked]
    counts = f"{len(report.converted) - len(frozen)} of {report._layers} linear layers"
    counts += f" and the experts of {len(frozen)} of {len(stacked)} MoE blocks" * bool(frozen)
    print(f"Froze {counts} to {scheme}.")
    print(f"They hold {report._share:.1%} of the parameters.")
    for reason, count in Counter(report.skipped.values()).items():
        print(f"Skipped {count}: {reason}")
    left = (model.get_submodule(each) for each in stacked if each not in frozen)
    if experts := sum(p.nbytes for each in left for p in each.parameters(recurse=False)):
        print(f"Left {_size(experts)} of experts in their own precision.")


def _fates(model: torch.nn.Module, options: argparse.Namespace) -> dict[str, str | None]:
    """Those of `freeze`, except that experts which would be saved dequantized are left alone."""
    fates = freeze.fates_of(model, options.scheme, options.skip, 0, options.group_size)
    layers, experts = selection.chosen(model, fates)
    remedy = "twin8.freeze can still quantize it in memory."
    rebuilt = check_expressible(model, layers, remedy, needs_values=False)
    writable = {*map(owner_of, layout.published(model, rebuilt, experts))}
    fates |= {name: WHOLE_STACKS for name in experts if name not in writable}
    if options.scheme != "fp8" and any(fates[name] for name in stacked_experts(model)):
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
