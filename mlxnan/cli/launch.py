"""Runs a program, and starts to check it when it imports MLX."""

import atexit
import os
import sys
from collections.abc import Callable
from contextlib import suppress
from typing import TYPE_CHECKING

from mlxnan.cli import imports, process
from mlxnan.cli.import_hook import ImportHook
from mlxnan.cli.options import Settings, UsageError, require_mlx
from mlxnan.cli.target import Target
from mlxnan.core import interrupts
from mlxnan.failures import first_line
from mlxnan.report.report import Report

if TYPE_CHECKING:  # it imports MLX and numpy
    from mlxnan.cli.supervisor import Supervisor

Make = Callable[[Settings], "Supervisor"]


def _supervisor(settings: Settings) -> "Supervisor":
    from mlxnan.cli.supervisor import Supervisor

    return Supervisor(settings)


def run(program: Target, settings: Settings, make: Make = _supervisor) -> int:
    """Run the program under the supervisor that `make` gives. Return its status or raise."""
    # If the program is killed, an older report must not pass for this run's.
    for file, view in settings.report_files():
        with suppress(OSError):  # the last write will say so
            file.write(view(Report(False, "the run has not ended, or was killed")))
    return _Launch(lambda: make(settings)).run(program)


class _Launch:
    """One run. It ends in an exit handler, because threads and other handlers outlive `run`."""

    def __init__(self, make: Callable[[], "Supervisor"]) -> None:
        self._make = make
        self._hook = ImportHook(self._start)
        self._supervisor: Supervisor | None = None
        self._has_started = self._has_failed = False
        self._ended_well = True
        self._pid = os.getpid()

    def run(self, program: Target) -> int:
        self._boundary = sys._getframe()
        process.keep_stderr()
        process.reserve_signal()
        atexit.register(self._finish)  # first, so that it runs last
        self._hook.install()
        try:
            program.run()
        except BaseException as error:
            is_exit = isinstance(error, SystemExit)
            if self._supervisor is None or not self._supervisor.is_stopped:
                self._ended_well = is_exit
                process.trim_traceback()
                if isinstance(error, KeyboardInterrupt):
                    self._start_anyway()  # later, an `exec` would make Python forget the Ctrl-C
                if is_exit or not self._status():
                    raise
                # Python would end itself by SIGINT after a Ctrl-C, and the status would be lost.
                sys.excepthook(type(error), error, error.__traceback__)
        return self._status()

    def _status(self) -> int:
        return (self._supervisor and self._supervisor.status_of_findings()) or 0

    def _start(self) -> None:
        if self._has_started or os.getpid() != self._pid:
            return
        self._has_started = True
        try:
            require_mlx()
            supervisor = self._make()
            supervisor.start(self._boundary)
            self._supervisor = supervisor
        except UsageError as error:
            self._give_up(str(error))
        except Exception as error:
            if interrupts.is_interrupt(error):
                self._give_up("the program is not checked: it interrupted its import of MLX")
                raise
            self._give_up(f"the program is not checked: {first_line(error)}. Please report this.")

    def _give_up(self, problem: str) -> None:
        self._has_failed = True
        process.write_stderr(f"mlxnan: {problem}\n")

    def _finish(self) -> None:
        try:
            if os.getpid() == self._pid and (status := self._conclude()) is not None:
                process.set_status(status)
        finally:
            self._hook.remove()
            imports.end()
            for handler in reversed(self._hook.exit_handlers):
                handler()

    def _conclude(self) -> int | None:
        self._start_anyway()
        if self._supervisor is None:  # if it has not failed, it was interrupted
            return 2 if self._has_failed else None
        return self._supervisor.finish(self._ended_well)

    def _start_anyway(self) -> None:
        """Import MLX for a program that never did, so that it gets its report too."""
        if not self._has_started:
            with suppress(ImportError):  # `_start` says what to install
                __import__("mlx.core")
            self._start()
