"""Quantize a Hugging Face model, and save it as a checkpoint that loads on NVIDIA and AMD."""

import argparse
from collections import Counter
from pathlib import Path
from typing import Any

from twin8.cli.console import UsageError, check_writable, progress, writing
from twin8.common.errors import first_line
from twin8.nn import freeze
from twin8.nn.checkpoint import companions, methods, skeleton
from twin8.nn.checkpoint.save import check_expressible, save
from twin8.nn.checkpoint.source import CONFIG, WEIGHTS_KEY, Source
from twin8.nn.frozen.making import SCHEMES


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
        _quantize(options.model, options.out.expanduser(), options.scheme, options.skip)
    except ValueError as error:
        raise UsageError(str(error)) from None
    return 0


def _quantize(name: str, out: Path, scheme: str, skip: list[str] | None) -> None:
    skeleton.library()
    source = Source(name)
    told = source.config()
    if methods.told_in(told):
        raise UsageError(f"{name} is already quantized; give the original model")
    _check_out(out)
    entries = source.entries(told)
    model = _original(source, told, len(entries))
    fates = freeze.fates_of(model, scheme, skip, 0)
    chosen = [layer for layer, reason in fates.items() if reason is None]
    check_expressible(model, chosen, "twin8.freeze can still quantize it in memory.")
    report = freeze.freeze_chosen(
        model, scheme, fates, {}, lambda each: progress(each, "quantizing")
    )
    files = companions.read(source)
    with writing(out):
        save(model, out)
        companions.write(out, files)

    print(f"Froze {len(report.converted)} of {len(fates)} linear layers to {scheme}.")
    for reason, count in Counter(report.skipped.values()).items():
        print(f"Skipped {count}: {reason}")
    if experts := sum(
        p.nbytes for n, p in model.named_parameters() if p.ndim == 3 and "expert" in n
    ):
        print(f"Left {_size(experts)} of experts, which are not linear layers.")
    before = sum(path.stat().st_size for path in {entry.path for entry in entries.values()})
    after = sum(path.stat().st_size for path in out.glob("model*.safetensors"))
    print(f"Wrote {out}: {_size(before)} before, {_size(after)} after ({after / before:.0%}).")


def _check_out(out: Path) -> None:
    if out.exists() and not out.is_dir():
        raise UsageError(f"{out} is a file, and a checkpoint is a folder")
    has_weights = any(out.glob("model*.safetensors")) or (out / CONFIG).exists()
    if has_weights and not methods.is_ours(Source(out).json(CONFIG) or {}):
        raise UsageError(f"{out} holds a model in another format, which would be lost")
    nearest = next(each for each in (out, *out.absolute().parents) if each.exists())
    check_writable(nearest / CONFIG)


def _original(source: Source, told: dict[str, Any], tensors: int) -> Any:
    """By transformers, which knows how to rearrange every model's older checkpoints."""
    model_class, config = skeleton.architecture(told, tensors)
    if named := told.get(WEIGHTS_KEY):
        setattr(config, WEIGHTS_KEY, named)
    options = {"use_safetensors": True, "output_loading_info": True, "dtype": "auto"}
    try:
        model, found = model_class.from_pretrained(source.folder, config=config, **options)
    except (OSError, RuntimeError) as error:
        raise UsageError(f"transformers cannot load {source.name}: {first_line(error)}") from None
    if missing := sorted(found["missing_keys"]):
        raise UsageError(f"{source.name} is missing {len(missing)} tensors, such as {missing[0]}")
    if scales := sorted(key for key in found["unexpected_keys"] if "scale" in key):
        raise UsageError(f"{source.name} is already quantized: it has {scales[0]}")
    skeleton.give_generation_config(model, source)
    return model


def _size(count: int) -> str:
    unit, power = ("GB", 9) if count >= 1e9 else ("MB", 6) if count >= 1e6 else ("kB", 3)
    return f"{count / 10**power:.1f} {unit}"
