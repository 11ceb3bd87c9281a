"""`mlxnan bisect`: run an unchanged program, and stop it at the first bad result."""

import argparse
import math
import os
from contextlib import suppress
from pathlib import Path
from typing import Any

from mlxnan.cli import target
from mlxnan.cli.supervisor import Supervisor
from mlxnan.cli.usage import UsageError
from mlxnan.guard.effort import USUAL_EFFORT, Effort


def add_to(commands: Any) -> None:
    parser = commands.add_parser(
        "bisect",
        help="run a program and name the line where its first NaN is born",
        usage="mlxnan bisect [options] (script.py | -m module) [args]",
        description="Run a program as python would, and stop at its first bad result. "
        "Exit status: 0 nothing found, 1 a fault found, 2 bad usage.",
        allow_abbrev=False,
    )
    parser.add_argument("--json", metavar="FILE", help="also write the report to FILE")
    parser.add_argument("--repro", metavar="DIR", help="write DIR/repro.py, in plain MLX")
    parser.add_argument(
        "--budget",
        metavar="SECONDS",
        type=_seconds,
        default=USUAL_EFFORT.budget,
        help="time for isolating a wrong kernel (default: %(default)s)",
    )
    target.add_arguments(parser)
    parser.set_defaults(run=run)


def run(options: argparse.Namespace) -> int:
    program, file = target.prepared(options)
    repro = None if options.repro is None else _folder(options.repro, program.name)
    return Supervisor(file, Effort(options.budget, repro)).run(program)


def _seconds(text: str) -> float:
    with suppress(ValueError):
        if 0 <= float(text) < math.inf:
            return float(text)
    raise argparse.ArgumentTypeError(f"expected a number of seconds, 0 or more, and got {text!r}")


def _folder(name: str, script: str) -> Path:
    """It is made only when there is something to put in it."""
    folder = Path(name).absolute()
    nearest = next(path for path in (folder, *folder.parents) if os.path.lexists(path))
    if not nearest.is_dir() or not os.access(nearest, os.W_OK | os.X_OK):
        raise UsageError(f"cannot write in {name}: {nearest} is not a writable folder")
    if (folder / "repro.py").resolve() == Path(script).resolve():
        raise UsageError(f"the reproducer would overwrite the script {script}")
    return folder
