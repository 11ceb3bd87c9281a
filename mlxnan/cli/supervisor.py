"""Checks a running program, reports what it finds, and has a finding stop the program."""

import hashlib
import os
import sys
import threading
from collections.abc import Callable, Hashable
from contextlib import ExitStack, suppress
from dataclasses import replace
from types import FrameType

from mlxnan.cli import debugger, process, startup, summary, with_plan
from mlxnan.cli.listeners import AuditListener, HeadroomListener
from mlxnan.cli.shared_run import NAMED, SHOWN, STOP, UNWRITTEN, SharedRun, Tally
from mlxnan.cli.stopping import Stopped, Stopper
from mlxnan.cli.watchdog import is_in_script
from mlxnan.containment import contained
from mlxnan.core import interrupts, ranks, threads
from mlxnan.core.source import Origin
from mlxnan.diagnose.fault import Fault
from mlxnan.diagnose.first_report import first_report
from mlxnan.diagnose.options import DiagnosisOptions
from mlxnan.graph.nodes import Evaluation, Node
from mlxnan.monitor import peers
from mlxnan.monitor.monitor import Listener, Monitor
from mlxnan.monitor.output import say, show
from mlxnan.monitor.policy import Policy
from mlxnan.monitor.suspects import Suspect
from mlxnan.record.patch import recording_everywhere
from mlxnan.record.state import ThreadState, paused, setting
from mlxnan.report import wording
from mlxnan.report.report import Report
from mlxnan.report.sections.process import Process
from mlxnan.report.sections.skips import Skips
from mlxnan.report.words import counted
from mlxnan.verify.verifier import Verifier

# Seconds. No daemon thread gets a turn to enter MLX between our last step and Python's shutdown.
_UNTIL_THE_END = 0.25


class _RunPolicy(Policy):
    """A policy that also leaves out what another process has reported."""

    is_new_to_the_run: Callable[[Hashable], bool]

    def should_report(self, key: Hashable) -> bool:
        return super().should_report(key) and self.is_new_to_the_run(key)


class Supervisor(Monitor):
    """The monitor of a whole process. `launch.py` starts it with MLX, and finishes it at exit."""

    def __init__(self, run: SharedRun, found_status: int = 1, clean_status: int | None = None):
        settings = run.settings
        policy = _RunPolicy(self._found, settings.capture, settings.strict)
        policy.reports_once, policy.on_origin = settings.on_nan != "raise", self._announce
        policy.is_new_to_the_run = self._should_diagnose
        listeners: list[Listener] = [HeadroomListener()] if settings.headroom else []
        listeners += [AuditListener(settings.budget)] if settings.audit else []
        options = DiagnosisOptions(settings.budget, settings.repro)
        super().__init__(policy, listeners, from_start=True, sees_all=True, options=options)
        self.settings, self._run = settings, run
        self._found_status, self._clean_status = found_status, clean_status
        self._patches = ExitStack()
        self._ended_well, self._has_own_status = True, False
        self._cannot_compute = False
        self._applier = with_plan.install(settings.plan) if settings.plan else None
        self._begin()

    def _begin(self) -> None:
        """Set what a forked process does not take over from its parent."""
        self._status: int | None = None  # once set, it overrides the program's
        self._first: Report | None = None
        self._mark = ""  # of the fault that is being diagnosed
        self._name = os.urandom(8).hex()  # a process id is used again, and outlives `os.exec*`
        self._ops_before, self.arrays, self.evaluations = self.recorder.ops, 0, 0
        self._one_at_a_time = threading.RLock()
        self._is_finished = False
        self._skipper = self.start_skipping(self.policy) if self.settings.on_nan == "skip" else None
        self._written: Report | None = None  # by this process, to the files
        self._left: Suspect | None = None  # for the root to report, if this child is killed
        self._verifier = Verifier(self._options) if self.settings.verify else None
        is_verified = self._verifier is not None and not self._cannot_compute
        self.recorder.after_compiled_call = self._verify_call if is_verified else None
        # A child stops the others only once it has cleaned up, because its parent may then kill it.
        self._stopper = Stopper(None if self._run.is_root else self._run.stop)

    @property
    def is_stopped(self) -> bool:
        return self._status is not None

    def start(self, boundary: FrameType | None) -> None:
        """Record all threads. `boundary` is the frame that runs the program."""
        ThreadState.boundary = boundary
        self._patches.enter_context(recording_everywhere(self.recorder))
        if not self._run.is_root:
            self._post(is_complete=_may_be_killed())

    def forked(self) -> None:
        """Go on as a child. If MLX has run, its threads are gone now, and a check would hang."""
        if self.evaluations or self.recorder.waiting:
            self._cannot_compute, self.recorder.preview = True, None
            self.recorder.waiting.clear()
        self._begin()

    def __call__(self, evaluation: Evaluation) -> None:
        threads.note_use()
        with self._one_at_a_time:
            if self._is_finished or self._run.is_over:  # only a daemon comes so late
                return
            if self._cannot_compute:
                if evaluation.graph.nodes:
                    startup.note_unfollowed(
                        str(self._run.folder), "it was forked after MLX had run"
                    )
                return
            if self._status is not None:
                self._stopper.see(evaluation)
                return
            if self._run.has(STOP):
                self._stop()
            try:
                with process.original_stderr():
                    super().__call__(evaluation)
                    if self._verifier is not None and self._status is None:
                        wrong = self._verifier.check(evaluation, self.evaluations)
                        self._report_wrong(wrong, evaluation)
            finally:
                self._run.end_turn()
                if not self._run.is_root:
                    self._post(is_complete=_may_be_killed())

    def sound(self, fault: Fault, evaluation: Evaluation | None, number: int) -> bool:
        with process.original_stderr():  # a suspect value may be judged between evaluations
            return super().sound(fault, evaluation, number)

    def _verify_call(self, call: Node) -> None:
        with self._one_at_a_time:
            if self._verifier is not None and self._status is None and not self._is_finished:
                self._verifier.note_call(call)

    def _report_wrong(self, reports: list[Report], evaluation: Evaluation | None) -> None:
        """Report wrong finite values. An inner block's `on_nan` is not for them."""
        for report in reports:
            assert report.origin is not None
            fault = Fault(report.when or "", origin=Origin(report.origin))
            if self.settings.capture:
                report = report.with_notes(wording.NOT_SAVED_WHEN_FINITE)
            if self.settings.repro and report.kernel is None:
                report = report.with_notes(wording.ONLY_KERNELS_REPRODUCED)
            if self.policy.should_report(fault.key):
                self.faulty = evaluation
                try:
                    self.policy.act(report, fault)
                finally:
                    self.faulty = None

    def _with_listeners(self, report: Report) -> Report:
        report = super()._with_listeners(report)
        return self._verifier.add_to(report) if self._verifier and not report.found else report

    def _should_diagnose(self, key: Hashable) -> bool:
        """Return whether a fault is new. A rank has first to learn whether it is the origin."""
        self._mark = _mark_of(key)
        if self._is_one_of_the_ranks() or self._is_new():
            return True
        if self.settings.on_nan == "raise":
            self._stop()
        return False

    def _is_one_of_the_ranks(self) -> bool:
        return not self._run.is_root and ranks.own() is not None

    def _is_new(self) -> bool:
        """Wait for another process's diagnosis, and return whether this fault is still news."""
        self._run.take_turn()
        goes_on = self.settings.on_nan != "raise"
        return not (self._run.has(self._mark) if goes_on else self._run.reports())

    def _announce(self, report: Report) -> None:
        if self._is_new():
            self.policy.origin_line(report)
            if not self._run.reports():
                self.settings.write(self._labelled(report), is_draft=True)
            if not self._run.is_root:
                self._run.mark(NAMED)

    def _labelled(self, report: Report) -> Report:
        if self._run.is_root:
            return report
        label = Process(os.getpid(), startup.command_line())
        return replace(report, sections=(label, *report.sections))

    def _found(self, report: Report) -> None:
        process.flush()
        stops = self.settings.on_nan == "raise" or self.policy.is_stopping
        has_arrived = bool(self._is_one_of_the_ranks() and report.ranks and report.ranks.collective)
        if has_arrived and stops:  # the report of the rank where it was born is the better one
            peers.wait(report, self.policy.took)
        if self._is_new() or self.policy.is_stopping:
            is_the_origin = self._is_one_of_the_ranks() and not has_arrived
            self._publish(report, "\n", replaces=is_the_origin or self.policy.is_stopping)
        self._run.end_turn()
        if stops:
            self._status = self.status_of_findings()
        if self.settings.pdb and self.faulty is not None and self._run.is_root:
            debugger.open_on(report, self.faulty)
        if stops:
            if not has_arrived:
                peers.wait(report, self.policy.took)
            self._stop()

    def _publish(self, report: Report, lead: str = "", replaces: bool = False) -> None:
        """Show a finding, and write it to the files if it is the first or `replaces` that."""
        self._first, report = self._first or report, self._labelled(report)
        show(report, lead, self.settings.verbose)
        if replaces or not self._run.reports():
            self._write(report)
        self._run.mark(self._mark or SHOWN)

    def _write(self, report: Report) -> None:
        self._written = report
        awaits_skips = self._skipper is not None and not self._is_finished
        if not self.settings.write(report, is_draft=awaits_skips):
            self._run.mark(UNWRITTEN)

    @property
    def _has_skipped(self) -> bool:
        return bool(self._skipper and self._skipper.log.skips)

    def _list_skips(self) -> None:
        """Say which steps were skipped, and add them all to the report's files."""
        if self._skipper is None:
            return
        process.flush()
        if skips := tuple(self._skipper.log.skips):
            self._skipper.log.say()
        if self._written is not None:
            self._write(self._written.with_section(Skips(skips)) if skips else self._written)

    def _stop(self) -> None:
        self._status = self.status_of_findings() or self._found_status
        if self._run.is_root:
            self._run.stop()
        self._stopper.stop(self._status, len(self.recorder.registry.live()))

    def stop_with_the_run(self) -> None:
        """Stop the main thread after a child's fault, unless it is ending already."""
        if self._status is None and is_in_script(sys._getframe()):
            self._stop()

    def status_of_findings(self) -> int | None:
        """Return the exit status if any process has reported a fault."""
        if not self._run.reports() and not self._run.has(NAMED):
            return None
        return 2 if self._run.has(UNWRITTEN) else self._found_status

    def _tally(self, is_complete: bool) -> Tally:
        ops, unseen = self.recorder.ops - self._ops_before, len(self.recorder.unseen)
        command, reads = startup.command_line(), self.recorder.reads
        return Tally(command, self.arrays, ops, reads, unseen, self.recorder.failed, is_complete)

    def _post(self, is_complete: bool) -> None:
        self._run.post(self._name, self._tally(is_complete))
        if (tested := self._suspects.first_tested()) is not self._left:
            self._left = tested
            with contained("writing the finding out"):
                left = None
                if tested is not None:
                    report = self._labelled(first_report(tested.without_replay()))
                    left = _mark_of(tested.facts.key), report
                self._run.leave(self._name, left)

    def before_exec(self) -> None:
        """Make the last checks and publish the counts, before `os.exec*` ends this program."""
        self.conclude_suspects()
        self._post(is_complete=True)

    def finish(self, ended_well: bool, has_own_status: bool) -> int | None:
        """Make the last checks, and return the status if that is ours to set."""
        self._ended_well, self._has_own_status = ended_well, has_own_status
        with suppress(Stopped):
            interrupts.undelivered.error = None
            if isinstance(getattr(sys, "last_value", None), KeyboardInterrupt):
                self.catch_up()  # the program might yet have dealt with what is suspect
            else:
                self.conclude_suspects()
                if self._verifier is not None and self._status is None:
                    with paused(), process.original_stderr():
                        self._report_wrong(self._verifier.conclude(), None)
        self._stopper.end()
        try:
            # A daemon thread may be in mid-diagnosis.
            with self._one_at_a_time, process.original_stderr(), setting(recorder=None):
                self._is_finished = True
                self._list_skips()
                if self._run.is_root:
                    self._end_run()
                else:
                    self._end_child()
        finally:
            threads.park_the_others()
            threads.wait_until_gone()
            sys.setswitchinterval(_UNTIL_THE_END)
            self._patches.close()
        return self._status

    def _end_child(self) -> None:
        self._post(is_complete=True)
        if self._status is not None:
            process.flush()
            self._run.stop()
        elif self.evaluations and self._first is None:
            report = self.summary()
            if report.found:
                self._publish(report)
            elif _has_rows(report):
                show(self._labelled(report), verbose=self.settings.verbose)

    def _end_run(self) -> None:
        self._run.take_turn()  # a child may be in mid-diagnosis
        self._run.relay()
        if self._status is not None:
            return
        process.flush()
        for mark, report in self._run.left():
            self._mark = mark
            if self._is_new():
                self._publish(report, "\n")
        self._status = self.status_of_findings()
        if self._status is None:
            self._status = self.conclude()
        elif not self._run.reports():
            say("a child process ended before it could finish its report")
        elif self.settings.on_nan != "raise" and not self._has_skipped:
            tally = f"{counted(self._run.reports(), 'fault')} reported above"
            if self._verifier is None:
                say(tally)
            else:
                show(self._verifier.add_to(Report(True, tally)), "\n", self.settings.verbose)
        elif self._verifier is not None and self._has_skipped:
            show(self._verifier.add_to(Report(True, "the run has ended")), "\n")
        if self._status:  # the launcher would kill ranks that are still at work
            peers.wait(self._first, self.policy.took, all_go_on=True)
        else:
            peers.leave()

    def conclude(self) -> int | None:
        """Report on a run that raised no alarm, and return its status if that is ours to set."""
        own, children = self._tally(is_complete=True), self._run.tallies()
        unfollowed = self._run.unfollowed()
        for line in self._applier.unused() if self._applier and not children else ():
            say(line)
        headline = summary.headline(own, children, unfollowed, self._ended_well)
        notes = filter(None, (self.note_on_training(), *self.notes))
        report = Report(False, headline, unseen=tuple(self.recorder.unseen))
        report = self._with_listeners(report.with_notes(*notes))
        if _has_rows(report):
            show(report, verbose=self.settings.verbose)
        else:
            say(report.headline)
        tallies = [own, *children]
        if not self.settings.write(report) or any(tally.has_failed for tally in tallies):
            return 2
        if summary.is_empty(tallies, unfollowed) and not self._has_own_status:
            return 2
        return self._found_status if report.found else self._clean_status


def _mark_of(key: Hashable) -> str:
    return SHOWN + hashlib.sha256(repr(key).encode()).hexdigest()


def _has_rows(report: Report) -> bool:
    return bool(report.hazards or report.notes) or any(
        next(iter(part.rows()), None) for part in report.sections
    )


def _may_be_killed() -> bool:
    """Return whether this is a worker that a healthy parent kills, as a `Pool` does."""
    module = sys.modules.get("multiprocessing.process")
    own = module and module.current_process()
    # A worker does not know what it is while it imports the main module.
    return bool(own and (own.daemon or getattr(own, "_inheriting", False)))
