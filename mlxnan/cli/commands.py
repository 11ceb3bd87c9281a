"""Parses the command line, and runs the command that it names."""

import argparse
import importlib
import sys

from mlxnan.cli.options import Parser, UsageError, require_mlx

_COMMANDS = ("bisect", "replay", "kernels", "plan", "run", "scan", "doctor", "demo")


def run(words: list[str]) -> int:
    """Run a command line, and return its status. Bad usage gets one line and status 2."""
    try:
        options = _parser(words[0] if words else "").parse_args(words)
        options.words = words
        return options.run(options)  # type: ignore[no-any-return]
    except (UsageError, ValueError) as error:
        # It is not imported, so that a program's own error does not load MLX.
        schema = sys.modules.get("mlxnan.captures.schema")
        if not isinstance(error, (UsageError, schema.Unusable) if schema else UsageError):
            raise
        from mlxnan.core.console import print_line

        print_line(f"mlxnan: {error}", sys.stderr)
        return 2


def _parser(named: str) -> Parser:
    parser = Parser(prog="mlxnan", description="The NaN debugger for MLX.")
    parser.add_argument("--version", action=_Version, nargs=0, help="show the version and exit")
    commands = parser.add_subparsers(title="commands", dest="command", required=True)
    for name in [named] if named in _COMMANDS else _COMMANDS:
        try:
            module = importlib.import_module(f"mlxnan.cli.{name}")
        except ImportError:
            require_mlx()  # which says what to install, if that is the cause
            raise
        summary = module.SUMMARY
        command = commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        command.set_defaults(run=module.run, parser=command)
        if hasattr(module, "add_arguments"):
            module.add_arguments(command)
    return parser


class _Version(argparse.Action):
    def __call__(self, parser: argparse.ArgumentParser, *args: object, **kwargs: object) -> None:
        from importlib.metadata import PackageNotFoundError, version

        try:
            print(f"mlxnan {version('mlxnan')}")
        except PackageNotFoundError:  # it runs from a checkout
            print("mlxnan, not installed")
        parser.exit()
