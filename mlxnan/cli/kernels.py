"""`mlxnan kernels`: list the fused kernels of a program or a capture."""

import argparse
from typing import Any

from mlxnan.cli import launch, target
from mlxnan.cli.report_file import ReportFile
from mlxnan.cli.settings import Settings


def add_to(commands: Any) -> None:
    summary = "map each fused kernel of a program or a capture to its ops and source lines"
    parser = commands.add_parser(
        "kernels",
        help=summary,
        description=summary,
        usage="mlxnan kernels [--json FILE] (CAPTURE | script.py [args] | -m module [args])",
        allow_abbrev=False,
    )
    parser.add_argument("--json", metavar="FILE", help="also write the map to FILE")
    target.add_arguments(parser)
    parser.set_defaults(run=run, parser=parser)


def run(options: argparse.Namespace) -> int:
    path, options = target.capture_in(options)
    program = target.Target(str(path), []) if path else target.Target.of(options)
    if path is None:
        program.prepare()
    file = None if options.json is None else ReportFile(options.json, program.name)
    if path is None:
        return launch.run(program, lambda: _mapper(file))
    target.spare_capture(path, options.json)
    from mlxnan.cli.mapper import show_capture

    return show_capture(path, file)


def _mapper(file: ReportFile | None) -> launch.Supervision:
    from mlxnan.cli.mapper import Mapper

    return Mapper(Settings(file, strict=False))
