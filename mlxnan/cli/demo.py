"""`mlxnan demo`: diagnose a training run that really fails."""

import argparse
from functools import partial
from importlib.resources import files

from mlxnan.cli import launch
from mlxnan.cli.options import Settings, add_verbose
from mlxnan.cli.supervisor import Supervisor
from mlxnan.cli.target import Target
from mlxnan.monitor.output import say

SUMMARY = "train a small mixture of experts that turns to NaN, and diagnose it"
add_arguments = add_verbose


def run(options: argparse.Namespace) -> int:
    """Run the example, and return 0 if its fault was found."""
    program = Target(str(files("mlxnan") / "examples" / "moe_gumbel.py"), []).prepared()
    settings = Settings(verbose=options.verbose)
    say("this model will turn to NaN. For your own, run: mlxnan bisect train.py")
    return launch.run(program, settings, partial(Supervisor, found_status=0, clean_status=2))
