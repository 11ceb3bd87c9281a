"""`mlxnan bisect`: run an unchanged program, and stop it at the first bad result."""

import argparse
from dataclasses import replace

from mlxnan.cli import launch, target, with_plan
from mlxnan.cli import options as shared

SUMMARY = "run a program and name the line where its first NaN is born"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "mlxnan bisect [options] (script.py | -m module) [args]"
    parser.description = "Run a program as python would, and stop at its first bad result."
    parser.epilog = "Exit status: 0 nothing found, 1 a fault found, 2 bad usage or nothing checked."
    shared.add_to(parser)
    add = parser.add_argument
    add("--capture", metavar="DIR", help="save the failing step under DIR, for `mlxnan replay`")
    on_nan = "stop; report and go on; or also undo each bad training step"
    add("--on-nan", choices=("raise", "warn", "skip"), default="raise", help=on_nan)
    add("--no-strict", action="store_true", help="do not check for silent faults")
    add("--headroom", action="store_true", help="give each module's distance from overflow")
    add("--verify", action="store_true", help="also look for results that are finite but wrong")
    add("--plan", metavar="FILE", help="apply what `mlxnan plan` wrote, and check the result")
    target.add_arguments(parser)


def run(options: argparse.Namespace) -> int:
    """Run the program under a supervisor, and return the exit status."""
    program = target.Target.of(options)
    settings = replace(
        shared.settings(options, program.name),
        capture=None if options.capture is None else shared.writable_folder(options.capture),
        on_nan=options.on_nan,
        strict=not options.no_strict,
        headroom=options.headroom,
        verify=options.verify,
        plan=None if options.plan is None else with_plan.read(options.plan),
    )
    for file in filter(None, (settings.json, settings.html)):
        if options.plan is not None and file.is_same(options.plan):
            raise shared.UsageError(f"the report would overwrite the plan {options.plan}")
    return launch.run(program, settings)
