"""The `twin8` command."""

import argparse
import sys
from collections.abc import Sequence

import torch

import twin8
from twin8.cli import bench, compile, info, quantize, selftest, survey, tune
from twin8.cli.console import UsageError
from twin8.common.errors import KernelError, SetupError
from twin8.common.target import UnknownTargetError

_COMMANDS = {
    each.__name__.rpartition(".")[2]: each
    for each in (info, quantize, bench, compile, selftest, survey, tune)
}


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="twin8", description=twin8.__doc__)
    parser.add_argument("--version", action="version", version=f"twin8 {twin8.__version__}")
    commands = parser.add_subparsers(dest="command", required=True)
    for name, module in _COMMANDS.items():
        module.add_arguments(
            commands.add_parser(name, help=module.__doc__, description=module.__doc__)
        )
    options = parser.parse_args(argv)
    try:
        return int(_COMMANDS[options.command].run(options))
    except (UsageError, UnknownTargetError) as error:
        print(f"twin8 {options.command}: {error}", file=sys.stderr)
        return 2
    except (SetupError, KernelError, torch.OutOfMemoryError) as error:
        print(f"twin8 {options.command}: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
