"""`mlxnan kernels`: list the fused kernels of a program or a capture."""

import argparse
from typing import TYPE_CHECKING

from mlxnan.cli import launch, target
from mlxnan.cli.options import ReportFile, Settings
from mlxnan.cli.shared_run import SharedRun

if TYPE_CHECKING:
    from mlxnan.cli.supervisor import Supervisor

SUMMARY = "map each fused kernel of a program or a capture to its ops and source lines"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "mlxnan kernels [--json FILE] (CAPTURE | script.py [args] | -m module [args])"
    parser.add_argument("--json", metavar="FILE", help="also write the map to FILE")
    target.add_arguments(parser)


def run(options: argparse.Namespace) -> int:
    """Print the kernels, and return the exit status."""
    path, options = target.capture_in(options)
    program = target.Target(str(path), []) if path else target.Target.of(options)
    file = None if options.json is None else ReportFile(options.json, program.name)
    if path is None:
        return launch.run(program, Settings(), lambda run: _mapper(run, file), follows=False)
    target.protect_capture(path, options.json)
    from mlxnan.cli.mapper import show_capture

    return show_capture(path, file)


def _mapper(run: SharedRun, file: ReportFile | None) -> "Supervisor":
    from mlxnan.cli.mapper import Mapper

    run.settings = Settings(file, strict=False)
    return Mapper(run)
