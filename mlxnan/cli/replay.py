"""`mlxnan replay`: run a capture again, or audit the random draws of a program."""

import argparse
from typing import Any

from mlxnan.cli import options as shared
from mlxnan.cli import target
from mlxnan.cli.audit import Auditor


def add_to(commands: Any) -> None:
    parser = commands.add_parser("replay", allow_abbrev=False)
    shared.add_to(parser)
    target.add_arguments(parser)
    parser.set_defaults(run=run)


def run(options: argparse.Namespace) -> int:
    program = target.Target.of(options)
    program.prepare()
    return Auditor(shared.settings(options, program.name)).run(program)
