"""`mlxnan bisect`: run an unchanged program, and stop it at the first bad result."""

import argparse
from typing import Any

from mlxnan.cli import target
from mlxnan.cli.report_file import ReportFile
from mlxnan.cli.supervisor import Supervisor
from mlxnan.cli.target import Target


def add_to(commands: Any) -> None:
    parser = commands.add_parser(
        "bisect",
        help="run a program and name the line where its first NaN is born",
        usage="mlxnan bisect [--json FILE] (script.py | -m module) [args]",
        description="Run a program as python would, and stop at its first bad result. "
        "Exit status: 0 nothing found, 1 a fault found, 2 bad usage.",
        allow_abbrev=False,
    )
    parser.add_argument("--json", metavar="FILE", help="also write the report to FILE")
    target.add_arguments(parser)
    parser.set_defaults(run=run)


def run(options: argparse.Namespace) -> int:
    program = Target.of(options)
    program.prepare()
    file = None if options.json is None else ReportFile(options.json, program.name)
    return Supervisor(file).run(program)
