"""Runs a program, and starts to check it when it imports MLX."""

import atexit
import os
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from types import FrameType
from typing import TYPE_CHECKING, Any

from mlxnan.cli import process, startup
from mlxnan.cli.import_hook import ImportHook
from mlxnan.cli.options import Settings, UsageError, require_mlx
from mlxnan.cli.shared_run import STOP, SharedRun
from mlxnan.cli.startup import Hooks
from mlxnan.cli.successor import Successor
from mlxnan.cli.target import Target
from mlxnan.core import interrupts
from mlxnan.core.exit_status import set_status
from mlxnan.failures import first_line
from mlxnan.report.report import Report

if TYPE_CHECKING:  # it imports MLX and numpy
    from mlxnan.cli.supervisor import Supervisor

Make = Callable[[SharedRun], "Supervisor"]


def _supervisor(run: SharedRun) -> "Supervisor":
    from mlxnan.cli.supervisor import Supervisor

    return Supervisor(run)


def run(program: Target, settings: Settings, make: Make = _supervisor, follows: bool = True) -> int:
    """Run the program under the supervisor that `make` gives. Return its status or raise.

    With `follows`, the Python processes that it starts are checked too.
    """
    # If the program is killed, an older report must not pass for this run's.
    for file, view in settings.report_files(is_draft=True):
        with suppress(OSError):  # the last write will say so
            file.write(view(Report(False, "the run has not ended, or was killed")))
    shared = SharedRun(settings)
    launch = _Launch(shared, make)
    if follows:
        hooks = Hooks(str(shared.folder))
        hooks.install()
        launch.follow(hooks)
    return launch.run(program)


def join(hooks: Hooks) -> ImportHook:
    """Check this process as a child of the run that `hooks` belong to."""
    launch = _Launch(SharedRun.load(hooks.folder), _supervisor)
    launch.follow(hooks)
    return launch.join(hooks)


def resume(hooks: Hooks) -> int:
    """Be the root of a run again, after `os.exec*`."""
    return _Launch(SharedRun.load(hooks.folder), _supervisor).run(Successor(hooks))


class _Launch:
    """One process of a run. It ends in an exit handler, as threads and others outlive `run`."""

    def __init__(self, shared: SharedRun, make: Make) -> None:
        self._shared, self._make = shared, make
        self._hook = ImportHook(self._start)
        self._supervisor: Supervisor | None = None
        self._has_started = self._has_failed = False
        self._ended_well = True
        self._has_own_status = self._is_finished = False
        self._boundary: FrameType | None = None
        os.register_at_fork(after_in_child=self._forked)

    def follow(self, hooks: Hooks) -> None:
        """Take part when this process starts another, or ends without its exit handlers."""
        hooks.prepare = self._shared.open
        hooks.before_exec, hooks.before_exit = self._before_exec, self._before_exit
        os.register_at_fork(before=self._shared.open)

    def join(self, hooks: Hooks) -> ImportHook:
        """Wait for MLX in a child, whose program Python is already running."""
        process.write_to(self._shared.messages())
        process.reserve_signal(self._wake)
        hooks.at_exit = self._finish
        self._hook.install()
        return self._hook

    def run(self, program: Target | Successor) -> int:
        self._boundary = sys._getframe()
        process.keep_stderr()
        process.reserve_signal(self._wake)
        atexit.register(self._finish)  # first, so that it runs last
        self._hook.install()
        try:
            program.run()
        except BaseException as error:
            is_exit = isinstance(error, SystemExit)
            self._has_own_status = process.is_failure(error)
            if self._supervisor is None or not self._supervisor.is_stopped:
                self._ended_well = is_exit
                process.trim_traceback()
                if isinstance(error, KeyboardInterrupt) and self._shared.is_root:
                    self._start_anyway()  # later, an `exec` would make Python forget the Ctrl-C
                if is_exit or not self._status():
                    raise
                # Python would end itself by SIGINT after a Ctrl-C, and the status would be lost.
                sys.excepthook(type(error), error, error.__traceback__)
        return self._status()

    def _status(self) -> int:
        if not self._shared.is_root:  # a fork, which gets its status as it finishes
            return 0
        return (self._supervisor and self._supervisor.status_of_findings()) or 0

    def _wake(self) -> None:
        """In the root, show what children have said, and stop if one has asked for that."""
        self._shared.relay()
        if self._shared.is_root and not self._is_finished and self._shared.has(STOP):
            if not self._hook.is_importing:
                self._start_anyway()
            if self._supervisor is not None:
                self._supervisor.stop_with_the_run()

    def _forked(self) -> None:
        process.write_to(self._shared.messages())
        if self._supervisor is not None:
            self._supervisor.forked()

    def _before_exec(self, path: Any, args: Any) -> list[Any] | None:
        """Publish what was checked. In the root, return the command that goes on with the run."""
        if self._supervisor is not None:
            self._supervisor.before_exec()
        if not self._shared.is_root:
            return None
        self._shared.relay()
        self._shared.save()
        return [sys.executable, self._shared.folder / "sitecustomize.py", path, *args]

    def _before_exit(self) -> int | None:
        """Finish before `os._exit`, by which `multiprocessing` ends a fork."""
        if not self._shared.is_root:
            return self._conclude()
        # Another thread may be ending the program because the main one hangs.
        is_main = threading.current_thread() is threading.main_thread()
        if is_main and self._supervisor and not self._supervisor.is_stopped:
            with suppress(SystemExit):  # which a finding raises
                self._supervisor.conclude_suspects()
        self._shared.relay()
        status = self._status()
        self._shared.close()
        return status

    def _start(self) -> None:
        if self._has_started:
            return
        self._has_started = True
        try:
            require_mlx()
            supervisor = self._make(self._shared)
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
        if self._shared.is_root:
            process.write_stderr(f"mlxnan: {problem}\n")
        else:
            startup.note_unfollowed(str(self._shared.folder), problem)

    def _finish(self) -> None:
        try:
            if (status := self._conclude()) is not None:
                set_status(status)
        finally:
            if self._shared.is_root:
                self._shared.close()
            self._hook.end()

    def _conclude(self) -> int | None:
        if self._is_finished:
            return None
        self._is_finished = True
        if not self._shared.is_root:
            return self._supervisor.finish(True, False) if self._supervisor else None
        self._start_anyway()
        if self._supervisor is None:  # if it has not failed, it was interrupted
            return 2 if self._has_failed else None
        return self._supervisor.finish(self._ended_well, self._has_own_status)

    def _start_anyway(self) -> None:
        """Import MLX for a program that never did, so that it gets its report too."""
        if not self._has_started:
            with suppress(ImportError):  # `_start` says what to install
                __import__("mlx.core")
            self._start()
