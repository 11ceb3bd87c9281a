"""`mlxnan demo`: diagnose a training run that really fails."""

import argparse
from importlib.resources import files
from typing import Any

from mlxnan.cli import launch
from mlxnan.cli.options import add_verbose
from mlxnan.cli.settings import Settings
from mlxnan.cli.supervisor import Supervisor
from mlxnan.cli.target import Target
from mlxnan.monitor.output import say


def add_to(commands: Any) -> None:
    summary = "train a small mixture of experts that turns to NaN, and diagnose it"
    parser = commands.add_parser("demo", help=summary, description=summary)
    add_verbose(parser)
    parser.set_defaults(run=run)


def run(options: argparse.Namespace) -> int:
    program = Target(str(files("mlxnan") / "examples" / "moe_gumbel.py"), [])
    program.prepare()
    settings = Settings(verbose=options.verbose)
    say("this model will turn to NaN. For your own, run: mlxnan bisect train.py")
    return launch.run(program, lambda: Supervisor(settings, found_status=0, clean_status=2))
