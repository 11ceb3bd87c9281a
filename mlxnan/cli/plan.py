"""`mlxnan plan`: find the smallest set of changes with which a program works in half precision.

Each run of the program has a process of its own, so that only one model is in memory at a time.
"""

import argparse
import os
import shlex
import signal
import subprocess
import sys
import tempfile
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

from mlxnan.cli import launch, target
from mlxnan.cli import options as shared
from mlxnan.cli.options import ReportFile, Settings, UsageError
from mlxnan.cli.rounds import MOST_RUNS, Round
from mlxnan.core.budget import DEFAULT_SECONDS
from mlxnan.core.console import print_line
from mlxnan.planning import file
from mlxnan.report import plan as plan_text
from mlxnan.report.plan import Outcome

if TYPE_CHECKING:
    from mlxnan.cli.shared_run import SharedRun
    from mlxnan.cli.supervisor import Supervisor

SUMMARY = "find the least that must be float32 for a program to work in float16"
_ENDING = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "mlxnan plan [options] (CAPTURE | script.py [args] | -m module [args])"
    parser.description = f"Run a program up to {MOST_RUNS} times, and {SUMMARY}."
    parser.epilog = "Exit status: 0 the plan works, 1 none was found, 2 bad usage."
    add = parser.add_argument
    add("--out", metavar="FILE", default="plan.json", help="where to write it (default: plan.json)")
    close = "how far from float32 a result may be (default: 0.01, which is 1%%)"
    add("--tolerance", metavar="SHARE", type=_share, default=0.01, help=close)
    budget = "time for measuring a run, and for the search after it (default: %(default)s)"
    add("--budget", metavar="SECONDS", type=shared.seconds, default=DEFAULT_SECONDS, help=budget)
    add("--round", help=argparse.SUPPRESS)
    target.add_arguments(parser)


def _share(text: str) -> float:
    with suppress(ValueError):
        share = float(text[:-1]) / 100 if text.endswith("%") else float(text)
        if 0 < share < 1:
            return share
    raise argparse.ArgumentTypeError(f"expected a share such as 0.01 or 1%, and got {text!r}")


def run(options: argparse.Namespace) -> int:
    """Find a plan, write and print it, and return the exit status."""
    capture, options = target.capture_in(options)
    program = target.Target(str(capture), []) if capture else target.Target.of(options)
    if options.round is not None:
        return _run_here(program, Round.load(Path(options.round)))
    out = ReportFile(options.out, program.name)
    _protect_other_files(options.out)
    if capture is not None:
        target.protect_capture(capture, options.out)
        from mlxnan.cli.planner import plan_capture

        outcome: Outcome | int = plan_capture(capture, options.tolerance, options.budget)
    else:
        outcome = _run_in_turn(options)
    if isinstance(outcome, int):
        return outcome
    if outcome.is_finite:
        try:
            out.write(file.as_text(outcome.plan))
        except OSError as error:
            raise UsageError(f"cannot write {options.out}: {error.strerror}") from error
    words = [*(["-m"] if program.is_module else []), program.name, *program.args]
    command = ["mlxnan", "run", "--plan", options.out, *(["PROGRAM"] if capture else words)]
    for line in plan_text.lines(outcome, shlex.join(command)):
        print_line(line)
    return 0 if outcome.is_close and outcome.has_ended_well else 1


def _protect_other_files(path: str) -> None:
    """Refuse to replace a file that is no plan: the default name may well be taken."""
    if os.path.isfile(path) and os.path.getsize(path):
        try:
            file.read(path)
        except file.PlanError as error:
            raise UsageError(f"{path} exists and is no plan: name another with --out") from error


def _run_in_turn(options: argparse.Namespace) -> Outcome | int:
    """Run the program until a run confirms its plan. Return a status if one has no outcome."""
    stdin_at = None
    with suppress(OSError):
        stdin_at = os.lseek(0, 0, os.SEEK_CUR)
    with tempfile.TemporaryDirectory(prefix="mlxnan-plan-") as folder:
        turn = Round(Path(folder), options.tolerance, options.budget)
        command = [*target.interpreter(), "-m", "mlxnan", "plan", "--round", folder]
        while True:
            turn.save()
            how = "as it is" if turn.last is None else "with the plan"
            print(f"mlxnan: run {turn.number} of at most {MOST_RUNS}, {how}", file=sys.stderr)
            status = _wait_for([*command, *options.words[1:]])
            if (outcome := turn.outcome()) is None:
                return status or 2
            if outcome.is_final:
                return outcome
            turn = turn.after(outcome)
            if stdin_at is not None:
                os.lseek(0, stdin_at, os.SEEK_SET)


def _wait_for(command: list[str]) -> int:
    """Run a command. At Ctrl-C or a request to end, wait while it cleans up, and then end too."""
    with subprocess.Popen(command) as child:
        received: list[int] = []

        def handle(number: int, frame: object) -> None:
            received.append(number)
            if number != signal.SIGINT:  # which the terminal sends to the child too
                child.send_signal(number)

        earlier = {number: signal.signal(number, handle) for number in _ENDING}
        try:
            status = child.wait()
        finally:
            for number, handler in earlier.items():
                signal.signal(number, handler)
    if received:
        raise SystemExit(128 + received[0])
    if status < 0:
        print(f"mlxnan: the program was killed by signal {-status}", file=sys.stderr)
    return status if status >= 0 else 128 - status


def _run_here(program: target.Target, turn: Round) -> int:
    def make(run: "SharedRun") -> "Supervisor":
        from mlxnan.cli.planner import Planner

        return Planner(run, turn)

    return launch.run(program, Settings(strict=False), make, follows=False)
