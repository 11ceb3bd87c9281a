"""Runs a program, and starts to check it when it imports MLX."""

import atexit
import os
import sys
from collections.abc import Callable
from contextlib import suppress
from types import FrameType
from typing import Protocol

from mlxnan.cli import ending, imports, stop_signal, streams
from mlxnan.cli.import_hook import ImportHook
from mlxnan.cli.settings import Settings
from mlxnan.cli.target import Target
from mlxnan.cli.usage import UsageError, require_mlx
from mlxnan.failures import first_line
from mlxnan.report.report import Report


class Supervision(Protocol):
    """What checks the program. Making one imports MLX and numpy."""

    @property
    def is_stopped(self) -> bool: ...

    def start(self, boundary: FrameType) -> None: ...

    def status_of_findings(self) -> int | None: ...

    def finish(self, ended_well: bool) -> int | None: ...


def run(program: Target, make: Callable[[], Supervision], reports: Settings | None = None) -> int:
    """Run the program, and return its status or raise its error."""
    if reports is not None:
        _mark_as_running(reports)
    return _Launch(make).run(program)


def _mark_as_running(settings: Settings) -> None:
    """If the program is killed, an older report must not pass for this run's."""
    report = Report(False, "the run has not ended, or was killed")
    with suppress(OSError):  # the last write will say so
        if settings.json is not None:
            settings.json.write_json(report.to_dict())
        if settings.html is not None:
            from mlxnan.report import page

            settings.html.write(page.as_page(report))


class _Launch:
    """Ends in an exit handler, because threads and the program's own handlers outlive `run`."""

    def __init__(self, make: Callable[[], Supervision]) -> None:
        self._make = make
        self._hook = ImportHook(self._start)
        self._supervision: Supervision | None = None
        self._has_started = self._has_failed = False
        self._ended_well = True
        self._pid = os.getpid()

    def run(self, program: Target) -> int:
        self._boundary = sys._getframe()
        streams.keep_stderr()
        stop_signal.reserve()
        atexit.register(self._finish)  # first, so that it runs last
        self._hook.install()
        try:
            program.run()
        except BaseException as error:
            is_exit = isinstance(error, SystemExit)
            if self._supervision is None or not self._supervision.is_stopped:
                self._ended_well = is_exit
                ending.trim_traceback()
                if isinstance(error, KeyboardInterrupt):
                    self._start_anyway()  # later, an `exec` would make Python forget the Ctrl-C
                if is_exit or not self._status():
                    raise
                # Python would end itself by SIGINT after a Ctrl-C, and the status would be lost.
                sys.excepthook(type(error), error, error.__traceback__)
        return self._status()

    def _status(self) -> int:
        return (self._supervision and self._supervision.status_of_findings()) or 0

    def _start(self) -> None:
        if self._has_started or os.getpid() != self._pid:
            return
        self._has_started = True
        try:
            require_mlx()
            supervision = self._make()
            supervision.start(self._boundary)
            self._supervision = supervision
        except UsageError as error:
            self._give_up(str(error))
        except Exception as error:
            self._give_up(f"the program is not checked: {first_line(error)}. Please report this.")

    def _give_up(self, problem: str) -> None:
        self._has_failed = True
        streams.write(f"mlxnan: {problem}\n")

    def _finish(self) -> None:
        try:
            if os.getpid() == self._pid and (status := self._conclude()) is not None:
                ending.set_status(status)
        finally:
            self._hook.remove()
            imports.end()
            for handler in reversed(self._hook.exit_handlers):
                handler()

    def _conclude(self) -> int | None:
        self._start_anyway()
        if self._supervision is None:  # if it has not failed, it was interrupted
            return 2 if self._has_failed else None
        return self._supervision.finish(self._ended_well)

    def _start_anyway(self) -> None:
        """A program that never imported MLX gets its report too."""
        if not self._has_started:
            with suppress(ImportError):  # `_start` says what to install
                __import__("mlx.core")
            self._start()
