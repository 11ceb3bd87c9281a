"""`mlxnan replay`: run a capture again, or audit the random draws of a program."""

import argparse
from pathlib import Path
from typing import Any

from mlxnan.cli import launch, target
from mlxnan.cli import options as shared
from mlxnan.cli.settings import Settings
from mlxnan.cli.usage import UsageError


def add_to(commands: Any) -> None:
    parser = commands.add_parser(
        "replay",
        help="diagnose a capture again, or force a program's random draws to their extremes",
        usage="mlxnan replay [options] CAPTURE\n"
        "       mlxnan replay [options] (script.py | -m module) [args]",
        description="Diagnose a capture without its script, or find the random draws that can make "
        "a healthy program fail. Exit status: 0 nothing found, 1 a fault found, 2 bad usage or a "
        "capture that cannot be used.",
        allow_abbrev=False,
    )
    shared.add_to(parser)
    add = parser.add_argument_group("what if (for a capture)").add_argument
    add("--dtype", choices=("float16", "bfloat16", "float32", "float64"), help="run in this dtype")
    add("--device", choices=("cpu", "gpu"), help="run on this device")
    add("--no-compile", action="store_true", help="run as the Python would without mx.compile")
    add("--seed", type=int, metavar="N", help="run with other random keys")
    target.add_arguments(parser)
    parser.set_defaults(run=run, parser=parser)


def run(options: argparse.Namespace) -> int:
    path, options = target.capture_in(options)
    if path is not None:
        return _replay_capture(path, options)
    program = target.Target.of(options)
    program.prepare()
    if options.dtype or options.device or options.no_compile or options.seed is not None:
        raise UsageError(
            "--dtype, --device, --no-compile and --seed need a capture: "
            "make one with mlxnan bisect --capture DIR"
        )
    settings = shared.settings(options, program.name)
    return launch.run(program, lambda: _auditor(settings), settings)


def _auditor(settings: Settings) -> launch.Supervision:
    from mlxnan.cli.audit import AuditListener
    from mlxnan.cli.supervisor import Supervisor

    return Supervisor(settings, [AuditListener(settings.budget)])


def _replay_capture(path: Path, options: argparse.Namespace) -> int:
    from mlxnan.captures import files
    from mlxnan.cli import debugger
    from mlxnan.core import console
    from mlxnan.diagnose import what_if
    from mlxnan.monitor import capture
    from mlxnan.report import page, text

    try:
        changes = capture.changes_from(
            options.dtype, options.device, not options.no_compile, options.seed
        )
    except ValueError as error:
        raise UsageError(str(error)) from error
    settings = shared.settings(options, str(path))
    target.spare_capture(path, options.json, options.html)
    report, staged = what_if.diagnose_capture(
        files.read(path), changes, settings.diagnosis_options()
    )
    text.print_report(report, console.stdout_console(), settings.verbose)
    try:
        if settings.json is not None:
            settings.json.write_json(report.to_dict())
        if settings.html is not None:
            settings.html.write(page.as_page(report))
    except OSError as error:
        raise UsageError(f"cannot write the report: {error}") from error
    if settings.pdb:
        debugger.open_on(report, staged.contents.evaluation, staged.contents.variables)
    return int(report.found)
