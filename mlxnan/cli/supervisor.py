"""Runs a program under a watcher, and sees to it that a finding ends the program."""

import _thread
import atexit
import gc
import io
import multiprocessing
import os
import signal
import sys
import threading
import time
from contextlib import ExitStack, suppress
from types import TracebackType
from typing import Any

from mlxnan import checks
from mlxnan.cli import debugger
from mlxnan.cli.settings import Settings
from mlxnan.cli.target import Target
from mlxnan.graph.nodes import Window
from mlxnan.guard import inquiry
from mlxnan.guard.policy import Policy
from mlxnan.guard.watcher import Watcher
from mlxnan.record.patch import recording_everywhere
from mlxnan.record.state import ThreadState, thread
from mlxnan.report import page, terminal
from mlxnan.report.data import Report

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
        super().__init__(policy, from_start=True, sees_all=True, effort=settings.effort)
        self.settings = settings
        self._found_status, self._clean_status = found_status, clean_status
        self._status: int | None = None  # once set, it overrides the program's
        self._one_at_a_time = threading.RLock()
        self._patches = ExitStack()
        self._pid = os.getpid()
        self._ended_well = True
        self._returned: int | None = None  # the status that Python will exit with, if it is ours
        self._stopped: set[int] = set()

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
                _trim_traceback()
                raise
        self._returned = self._status or 0
        return self._returned

    def begin(self) -> None:
        """If the program is killed, an older report must not pass for this run's."""
        self.write(Report(False, "the run has not ended, or was killed"))

    def __call__(self, window: Window) -> None:
        with self._one_at_a_time:
            if self._status is None:
                super().__call__(window)
            elif threading.get_ident() not in self._stopped or _has_nan(window):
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
        _flush()
        console = terminal.stderr_console()
        with suppress(OSError, ValueError):  # the program may have closed it
            console.print()
            terminal.show(report, console)
        self._status = self._found_status if self.write(report) else 2
        if self.settings.pdb and self._window is not None:
            debugger.open_on(report, self._window)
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
        _exit(self._status or 0)

    def write(self, report: Report) -> bool:
        try:
            if self.settings.json is not None:
                self.settings.json.write_json(report.to_dict())
            if self.settings.html is not None:
                self.settings.html.write(page.as_page(report))
        except OSError as error:
            say(f"cannot write the report: {error}")
            return False
        return True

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
            _flush()
            self._status = self.conclude()
        if self._status not in (None, self._returned):
            _exit(self._status or 0)

    def conclude(self) -> int | None:
        """The last words of a run that raised no alarm, and its status if that is ours to set."""
        report = self.last_report()
        if report.hazards or any(report.sections.values()):
            with suppress(OSError, ValueError):
                terminal.show(report, terminal.stderr_console())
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


def _has_nan(window: Window) -> bool:
    bad = inquiry.bad_values(window)
    return any(v.is_result and checks.statistics(v.held.array).nan for v in bad)


def _stop_recording() -> None:
    ThreadState.recorder = None


def say(line: str) -> None:
    with suppress(OSError, ValueError):
        terminal.stderr_console().print(terminal.literal(f"mlxnan: {line}"), soft_wrap=True)


def _flush() -> None:
    for stream in (sys.stdout, sys.stderr, sys.__stdout__, sys.__stderr__):
        with suppress(AttributeError, OSError, ValueError):
            stream.flush()  # type: ignore[union-attr]


def _flush_all(files: list[Any], done: Any) -> None:
    _flush()
    for file in files:
        with suppress(Exception):
            if file.writable():
                file.flush()
    done.release()


def _exit(status: int) -> None:
    """An exit handler has no other way to set the status. This does what Python then skips."""
    for child in multiprocessing.active_children():
        child.terminate()
    files = [item for item in gc.get_objects() if issubclass(type(item), io.IOBase)]
    # On another thread, because a file that some thread is stuck in would hold us too.
    done = _thread.allocate_lock()
    done.acquire()
    try:
        _thread.start_new_thread(_flush_all, (files, done))
    except RuntimeError:  # Python starts no thread while it shuts down
        _flush_all(files, done)
    done.acquire(timeout=2)
    os._exit(status)


def _trim_traceback() -> None:
    """Python will print the error and set the status, for Ctrl-C too. We only trim our frames."""
    hook = sys.excepthook

    def trimmed(kind: Any, value: BaseException, trace: TracebackType | None) -> None:
        trace = _without_our_frames(trace)
        hook(kind, value.with_traceback(trace), trace)

    sys.excepthook = trimmed


def _without_our_frames(trace: TracebackType | None) -> TracebackType | None:
    entries: list[TracebackType] = []
    while trace is not None:
        if trace.tb_frame.f_code is Target.run.__code__:
            entries = []  # all before it is the command
        elif str(trace.tb_frame.f_globals.get("__name__")).partition(".")[0] != "mlxnan":
            entries.append(trace)
        trace = trace.tb_next
    for entry in reversed(entries):
        trace = TracebackType(trace, entry.tb_frame, entry.tb_lasti, entry.tb_lineno)
    return trace
