"""`mlxnan bisect`: run an unchanged program, and stop it at the first bad result."""

import argparse
from dataclasses import replace
from typing import Any

from mlxnan.cli import launch, target
from mlxnan.cli import options as shared
from mlxnan.cli.settings import Settings


def add_to(commands: Any) -> None:
    parser = commands.add_parser(
        "bisect",
        help="run a program and name the line where its first NaN is born",
        usage="mlxnan bisect [options] (script.py | -m module) [args]",
        description="Run a program as python would, and stop at its first bad result. "
        "Exit status: 0 nothing found, 1 a fault found, 2 bad usage.",
        allow_abbrev=False,
    )
    shared.add_to(parser)
    add = parser.add_argument
    add("--capture", metavar="DIR", help="save the failing step under DIR, for `mlxnan replay`")
    add("--on-nan", choices=("raise", "warn"), default="raise", help="stop, or report and go on")
    add("--no-strict", action="store_true", help="do not check for silent faults")
    add("--headroom", action="store_true", help="give each module's distance from overflow")
    target.add_arguments(parser)
    parser.set_defaults(run=run)


def run(options: argparse.Namespace) -> int:
    program = target.Target.of(options)
    program.prepare()
    settings = replace(
        shared.settings(options, program.name),
        capture=None if options.capture is None else shared.writable_folder(options.capture),
        on_nan=options.on_nan,
        strict=not options.no_strict,
    )
    return launch.run(program, lambda: _supervisor(settings, options.headroom), settings)


def _supervisor(settings: Settings, headroom: bool) -> launch.Supervision:
    from mlxnan.cli.headroom import HeadroomListener
    from mlxnan.cli.supervisor import Supervisor

    return Supervisor(settings, [HeadroomListener()] if headroom else [])
