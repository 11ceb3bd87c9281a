"""Runs a program under a watcher, and sees to it that a finding ends the program."""

import _thread
import atexit
import os
import signal
import sys
import threading
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from typing import Any

from mlxnan import checks
from mlxnan.cli import debugger, ending
from mlxnan.cli.report_file import ReportFile, json_text
from mlxnan.cli.settings import Settings
from mlxnan.cli.target import Target
from mlxnan.graph.nodes import Window
from mlxnan.guard import peers
from mlxnan.guard.policy import Origins, Policy
from mlxnan.guard.rendering import rendered, say, show
from mlxnan.guard.watcher import Watcher
from mlxnan.inquiry import examining
from mlxnan.record.patch import recording_everywhere
from mlxnan.record.state import ThreadState, thread
from mlxnan.report import page
from mlxnan.report.whole import Report
from mlxnan.report.words import counted

# How long a stopped program's `finally` blocks and exit handlers may take.
GRACE_SECONDS = 10
# Hardly any program uses it, and it does nothing by default.
_STOP_SIGNAL = signal.SIGURG


class Stopped(SystemExit):
    """Unwinds the program quietly. `except Exception` does not catch it."""


class Supervisor(Watcher):
    """Ends in an exit handler, because threads and the program's own handlers outlive `run`."""

    def __init__(
        self,
        settings: Settings,
        found_status: int = 1,
        clean_status: int | None = None,
    ) -> None:
        policy = Policy(self._found, settings.capture, settings.strict)
        if settings.on_nan == "warn":
            policy.origins = Origins()
        super().__init__(policy, from_start=True, sees_all=True, effort=settings.effort)
        self.settings = settings
        self._found_status, self._clean_status = found_status, clean_status
        self._status: int | None = None  # once set, it overrides the program's
        self._first: Report | None = None
        self._findings, self._is_written = 0, True
        self._one_at_a_time = threading.RLock()
        self._patches = ExitStack()
        self._pid = os.getpid()
        self._ended_well = True
        self._returned: int | None = None  # the status that Python will exit with, if it is ours
        self._stopped: set[int] = set()
        self._has_threads = False

    def run(self, program: Target) -> int:
        self.begin()
        atexit.register(self._finish)
        signal.signal(_STOP_SIGNAL, self._stop)
        os.register_at_fork(after_in_child=_stop_recording)
        self._patches.enter_context(recording_everywhere(self.recorder))
        try:
            program.run()
        except SystemExit:
            if self._status is None:
                raise
        except BaseException:
            if self._status is None:
                self._ended_well = False
                ending.trim_traceback()
                raise
        self._returned = self._status or self._status_of_findings() or 0
        return self._returned

    def begin(self) -> None:
        """If the program is killed, an older report must not pass for this run's."""
        self.write(Report(False, "the run has not ended, or was killed"))

    def __call__(self, window: Window) -> None:
        with self._one_at_a_time:
            self._has_threads |= threading.current_thread() is not threading.main_thread()
            if self._status is None:
                super().__call__(window)
            elif threading.get_ident() not in self._stopped or _is_harmful(window):
                self._stop()  # once stopped, a thread may still save what is healthy

    def _stop(self, *signal_arguments: Any) -> None:
        if self._status is not None:
            self._stopped.add(threading.get_ident())
            raise Stopped(self._status)

    def alarm(self, report: Report, window: Window) -> None:
        self._window: Window | None = window
        try:
            super().alarm(report, window)
        finally:
            self._window = None

    def _found(self, report: Report) -> None:
        ending.flush()
        show(report, lead="\n")
        self._findings += 1
        if self._first is None:
            self._first, self._is_written = report, self.write(report)
        if self.settings.on_nan != "warn":
            self._status = self._status_of_findings()
        if self.settings.pdb and self._window is not None:
            debugger.open_on(report, self._window)
        if self._status is not None:
            peers.wait(report, self.policy.took)
            self._stop_all()

    def _status_of_findings(self) -> int | None:
        return None if self._first is None else self._found_status if self._is_written else 2

    def _stop_all(self) -> None:
        # The program may catch `Stopped`, or be waiting for the thread that it ends.
        threading.excepthook = lambda _: None
        with suppress(RuntimeError):  # at shutdown, when the end is near anyway
            _thread.start_new_thread(self._exit_after_grace, ())
        main = threading.main_thread()
        if threading.current_thread() is not main and main.is_alive() and main.ident:
            signal.pthread_kill(main.ident, _STOP_SIGNAL)
        self._stop()

    def _exit_after_grace(self) -> None:
        time.sleep(GRACE_SECONDS)
        ending.exit_now(self._status or 0)

    def write(self, report: Report) -> bool:
        views = (self.settings.json, _as_json), (self.settings.html, page.as_page)
        written = [_write(file, view, report) for file, view in views if file is not None]
        return all(written)

    def _finish(self) -> None:
        if os.getpid() != self._pid:
            return
        with suppress(Stopped):
            signal.signal(_STOP_SIGNAL, signal.SIG_IGN)
            thread.undelivered = None
            self.catch_up()
        with self._one_at_a_time:  # a daemon thread may be in mid-diagnosis
            self._patches.close()
        if self._status is None:
            ending.flush()
            self._status = self._sum_up() if self._findings else self.conclude()
            if self._status:  # the launcher would kill ranks that are still at work
                peers.wait(self._first, self.policy.took, all_go_on=True)
            else:
                peers.leave()
        # MLX can abort when Python ends under a thread that used it, which would lose our status.
        if self._status is not None and (self._status != self._returned or self._has_threads):
            ending.exit_now(self._status or 0)

    def _sum_up(self) -> int | None:
        say(f"{counted(self._findings, 'fault')} reported above")
        return self._status_of_findings()

    def conclude(self) -> int | None:
        """The last words of a run that raised no alarm, and its status if that is ours to set."""
        report = self.last_report()
        sections = filter(None, report.sections.values())
        if report.hazards or any(next(iter(section.rows()), None) for section in sections):
            show(report)
        else:
            say(report.headline)
        if not self.write(report) or self.recorder.failed:
            return 2
        return self._found_status if report.found else self._clean_status

    def last_report(self) -> Report:
        summary = self.summary() + ("" if self._ended_well else " before the program ended")
        if any(name.startswith("multiprocessing.popen_") for name in sys.modules):
            summary += "; its child processes were not checked"
        return Report(False, summary, unseen=tuple(self.recorder.unseen))


def _as_json(report: Report) -> str:
    return json_text(report.to_dict())


def _write(file: ReportFile, view: Callable[[Report], str], report: Report) -> bool:
    if (text := rendered(view, report)) is None:
        return False
    try:
        file.write(text)
    except OSError as error:
        say(f"cannot write the report: {error}")
        return False
    return True


def _is_harmful(window: Window) -> bool:
    """One without values has an index out of range."""
    if not window.values or (window.inspection and next(window.inspection.swallows(), None)):
        return True
    bad = examining.bad_values(window)
    return any(v.is_result and checks.statistics(v.held.array).nan for v in bad)


def _stop_recording() -> None:
    ThreadState.recorder = None
