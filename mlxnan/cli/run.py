"""`mlxnan run`: run an unchanged program with a plan, and record nothing."""

import argparse
import atexit
import os
from typing import TYPE_CHECKING

from mlxnan.cli import process, target, with_plan
from mlxnan.cli.import_hook import ImportHook
from mlxnan.cli.options import require_mlx
from mlxnan.core.exit_status import set_status
from mlxnan.core.precision_plan import Plan

if TYPE_CHECKING:  # it imports MLX
    from mlxnan.planning.automatic import Applier

SUMMARY = "run a program with the changes of a plan, at full speed"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "mlxnan run --plan FILE (script.py | -m module) [args]"
    parser.epilog = "Exit status: the program's own, or 2 if the plan does not fit it."
    parser.add_argument("--plan", metavar="FILE", required=True, help="what `mlxnan plan` wrote")
    target.add_arguments(parser)


def run(options: argparse.Namespace) -> int:
    """Run the program. It ends as under `python`, unless the plan does not fit."""
    plan = with_plan.read(options.plan)
    _Run(plan).run(target.Target.of(options))
    return 0


class _Run:
    def __init__(self, plan: Plan) -> None:
        self._plan, self._hook = plan, ImportHook(self._start)
        self._applier: Applier | None = None
        self._has_failed, self._pid = False, os.getpid()

    def run(self, program: target.Target) -> None:
        process.keep_stderr()
        atexit.register(self._finish)  # first, so that it runs last
        self._hook.install()
        try:
            program.run()
        except BaseException as error:
            self._has_failed = process.is_failure(error)
            process.trim_traceback()
            raise

    def _start(self) -> None:
        require_mlx()
        self._applier = with_plan.install(self._plan)

    def _finish(self) -> None:
        try:
            self._conclude()
        finally:
            self._hook.end()

    def _conclude(self) -> None:
        """Say what the plan had no effect on. Its threads have ended by now."""
        if not self._has_failed and self._plan and os.getpid() == self._pid:
            if self._applier is None:
                with_plan.say("the plan was not applied: the program's own process imported no MLX")
            for line in self._applier.unused() if self._applier else ():
                with_plan.say(line)
            if self._applier is None or not self._applier.has_applied:
                set_status(2)
