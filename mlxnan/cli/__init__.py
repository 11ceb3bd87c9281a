"""The `mlxnan` command."""

import argparse
import sys
from collections.abc import Sequence
from importlib.metadata import version

from mlxnan.captures.contents import Unusable
from mlxnan.cli import bisect, demo, doctor, kernels, replay, scan
from mlxnan.cli.usage import Parser, UsageError
from mlxnan.report.terminal import literal


def main(argv: Sequence[str] | None = None) -> int:
    parser = Parser(prog="mlxnan", description="The NaN debugger for MLX.")
    parser.add_argument("--version", action=_Version, nargs=0, help="show the version and exit")
    commands = parser.add_subparsers(title="commands", dest="command", required=True)
    for command in (bisect, replay, kernels, scan, doctor, demo):
        command.add_to(commands)
    try:
        options = parser.parse_args(argv)
        return options.run(options)  # type: ignore[no-any-return]
    except (UsageError, Unusable) as error:
        print(f"mlxnan: {literal(str(error))}", file=sys.stderr)
        return 2


class _Version(argparse.Action):
    def __call__(self, parser: argparse.ArgumentParser, *args: object, **kwargs: object) -> None:
        print(f"mlxnan {version('mlxnan')}")
        parser.exit()
