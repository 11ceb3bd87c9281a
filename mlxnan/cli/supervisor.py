"""Checks a running program, reports what it finds, and has a finding stop the program."""

import os
import sys
import threading
from contextlib import ExitStack, suppress
from types import FrameType

from mlxnan.cli import debugger, process
from mlxnan.cli.listeners import AuditListener, HeadroomListener
from mlxnan.cli.options import Settings
from mlxnan.cli.stopping import Stopped, Stopper
from mlxnan.core import interrupts, threads
from mlxnan.diagnose.options import DiagnosisOptions
from mlxnan.graph.nodes import Evaluation
from mlxnan.monitor import peers
from mlxnan.monitor.monitor import Listener, Monitor
from mlxnan.monitor.output import say, show
from mlxnan.monitor.policy import Policy, say_origin
from mlxnan.record.patch import recording_everywhere
from mlxnan.record.state import ThreadState, setting
from mlxnan.report.report import Report
from mlxnan.report.words import counted

# Seconds. No daemon thread gets a turn to enter MLX between our last step and Python's shutdown.
_UNTIL_THE_END = 0.25


class Supervisor(Monitor):
    """The monitor of a whole process. `launch.py` starts it with MLX, and finishes it at exit."""

    def __init__(self, settings: Settings, found_status: int = 1, clean_status: int | None = None):
        policy = Policy(self._found, settings.capture, settings.strict)
        policy.reports_once, policy.on_origin = settings.on_nan == "warn", self._announce
        listeners: list[Listener] = [HeadroomListener()] if settings.headroom else []
        listeners += [AuditListener(settings.budget)] if settings.audit else []
        options = DiagnosisOptions(settings.budget, settings.repro)
        super().__init__(policy, listeners, from_start=True, sees_all=True, options=options)
        self.settings = settings
        self._found_status, self._clean_status = found_status, clean_status
        self._status: int | None = None  # once set, it overrides the program's
        self._first: Report | None = None
        self._findings, self._is_written = 0, True
        self._one_at_a_time = threading.RLock()
        self._patches = ExitStack()
        self._ended_well, self._is_finished = True, False
        self._stopper = Stopper()

    @property
    def is_stopped(self) -> bool:
        return self._status is not None

    def start(self, boundary: FrameType) -> None:
        """Record all threads. `boundary` is the frame that runs the program."""
        ThreadState.boundary = boundary
        os.register_at_fork(after_in_child=_stop_recording)
        self._patches.enter_context(recording_everywhere(self.recorder))

    def __call__(self, evaluation: Evaluation) -> None:
        threads.note_use()
        with self._one_at_a_time:
            if self._is_finished:  # only a daemon thread comes so late
                return
            if self._status is not None:
                self._stopper.see(evaluation)
                return
            with process.original_stderr():
                super().__call__(evaluation)

    def _announce(self, report: Report) -> None:
        say_origin(report)
        if self._first is None:
            self.settings.write(report)

    def _found(self, report: Report) -> None:
        process.flush()
        show(report, "\n", self.settings.verbose)
        self._findings += 1
        if self._first is None:
            self._first, self._is_written = report, self.settings.write(report)
        if self.settings.on_nan != "warn":
            self._status = self.status_of_findings()
        if self.settings.pdb and self.faulty is not None:
            debugger.open_on(report, self.faulty)
        if self._status is not None:
            peers.wait(report, self.policy.took)
            self._stopper.stop(self._status, len(self.recorder.registry.live()))

    def status_of_findings(self) -> int | None:
        """Return the exit status if a fault was reported."""
        return None if self._first is None else self._found_status if self._is_written else 2

    def finish(self, ended_well: bool) -> int | None:
        """Make the last checks, and return the status if that is ours to set."""
        self._ended_well = ended_well
        with suppress(Stopped):
            interrupts.undelivered.error = None
            self.catch_up()
        self._stopper.end()
        try:
            # A daemon thread may be in mid-diagnosis.
            with self._one_at_a_time, process.original_stderr(), setting(recorder=None):
                self._is_finished = True
                if self._status is None:
                    self._end_run()
        finally:
            threads.park_the_others()
            threads.wait_until_gone()
            sys.setswitchinterval(_UNTIL_THE_END)
            self._patches.close()
        return self._status

    def _end_run(self) -> None:
        process.flush()
        if self._findings:
            say(f"{counted(self._findings, 'fault')} reported above")
        self._status = self.status_of_findings() if self._findings else self.conclude()
        if self._status:  # the launcher would kill ranks that are still at work
            peers.wait(self._first, self.policy.took, all_go_on=True)
        else:
            peers.leave()

    def conclude(self) -> int | None:
        """Report on a run that raised no alarm, and return its status if that is ours to set."""
        caveat = "" if self._ended_well else " before the program ended"
        if any(name.startswith("multiprocessing.popen_") for name in list(sys.modules)):
            caveat += "; its child processes were not checked"
        report = self.summary(caveat)
        if report.hazards or any(next(iter(section.rows()), None) for section in report.sections):
            show(report, verbose=self.settings.verbose)
        else:
            say(report.headline)
        if not self.settings.write(report) or self.recorder.failed:
            return 2
        return self._found_status if report.found else self._clean_status


def _stop_recording() -> None:
    ThreadState.recorder = None
