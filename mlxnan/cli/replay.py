"""`mlxnan replay`: run a capture again, or audit the random draws of a program."""

import argparse
import sys
from dataclasses import replace
from pathlib import Path

from mlxnan.cli import launch, target
from mlxnan.cli import options as shared
from mlxnan.cli.options import UsageError

SUMMARY = "diagnose a capture again, or force a program's random draws to their extremes"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "mlxnan replay [options] (CAPTURE | script.py [args] | -m module [args])"
    parser.epilog = "Exit status: 0 nothing found, 1 a fault found, 2 bad usage or a bad capture."
    shared.add_to(parser)
    add = parser.add_argument_group("what if (for a capture)").add_argument
    add("--dtype", choices=("float16", "bfloat16", "float32", "float64"), help="run in this dtype")
    add("--device", choices=("cpu", "gpu"), help="run on this device")
    add("--no-compile", action="store_true", help="run as the Python would without mx.compile")
    add("--seed", type=int, metavar="N", help="run with other random keys")
    target.add_arguments(parser)


def run(options: argparse.Namespace) -> int:
    """Replay a capture or audit a program, and return the exit status."""
    path, options = target.capture_in(options)
    if path is not None:
        return _replay_capture(path, options)
    program = target.Target.of(options)
    if options.dtype or options.device or options.no_compile or options.seed is not None:
        raise UsageError(
            "--dtype, --device, --no-compile and --seed need a capture: "
            "make one with mlxnan bisect --capture DIR"
        )
    return launch.run(program, replace(shared.settings(options, program.name), audit=True))


def _replay_capture(path: Path, options: argparse.Namespace) -> int:
    from mlxnan.captures import files
    from mlxnan.cli import debugger
    from mlxnan.core import console
    from mlxnan.diagnose import what_if
    from mlxnan.diagnose.options import DiagnosisOptions
    from mlxnan.monitor import capture
    from mlxnan.report import text

    try:
        changes = capture.what_if_options(
            options.dtype, options.device, not options.no_compile, options.seed
        )
    except ValueError as error:
        raise UsageError(str(error)) from error
    settings = shared.settings(options, str(path))
    target.protect_capture(path, options.json, options.html)
    diagnosis = DiagnosisOptions(settings.budget, settings.repro)
    report, edited = what_if.diagnose_capture(files.read(path), changes, diagnosis)
    stdout = console.console_on(sys.stdout)  # no program runs here, which would own it
    with stdout.capture() as shown:
        text.print_report(report, stdout, settings.verbose)
    console.print_text(shown.get())
    if not settings.write(report):
        return 2
    if settings.pdb:
        debugger.open_on(report, edited.contents.evaluation, edited.contents.variables)
    return int(report.found)
