"""Self-test, tune and benchmark this GPU within a time limit, and write one file to send us."""

import argparse
import math
import os
from pathlib import Path

import torch

from twin8.cli.console import UsageError, check_writable
from twin8.cli.survey.report import Report, is_replaceable
from twin8.cli.survey.runner import Runner
from twin8.cli.survey.worker import Worker, catching_signals

_MOST_MINUTES = 24 * 60


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--minutes",
        type=_minutes,
        default=15.0,
        metavar="N",
        help="end within this time (default: 15); the most useful work comes first",
    )
    parser.add_argument(
        "--out",
        type=Path,
        default=Path("twin8-survey.json"),
        metavar="FILE",
        help="write the report here (default: %(default)s)",
    )


def run(options: argparse.Namespace) -> int:
    # Only children open the GPU, since that too may crash or hang.
    if not torch.cuda.is_available():
        raise UsageError("a survey needs kernels on a GPU, and none was found")
    if os.environ.get("TWIN8_KERNELS") == "0":
        raise UsageError("TWIN8_KERNELS=0 turns the kernels off; unset it to survey them")
    check_writable(options.out)
    if options.out.exists() and not is_replaceable(options.out):
        raise UsageError(f"{options.out} exists and is not a survey's report; give another --out")

    report = Report(options.out.absolute(), options.minutes)
    with catching_signals() as is_interrupted, Worker(is_interrupted) as worker:
        runner = Runner(worker, report, 60 * options.minutes)
        try:
            runner.run()
        finally:
            report.save()
        print(f"\n{report.summary()}\n")
        print(f"Tuning table: {runner.table or 'unchanged, since nothing was tuned'}")
        print(f"Report:       {report.path} (nothing was sent anywhere; please send us this file)")
        return 130 if report.ending == "interrupted" else int(report.has_failed)


def _minutes(text: str) -> float:
    try:
        minutes = float(text)
    except ValueError:
        minutes = math.nan
    if not 0 < minutes <= _MOST_MINUTES:
        raise argparse.ArgumentTypeError(
            f"expected a number above 0 and up to {_MOST_MINUTES}; got {text!r}"
        )
    return minutes
