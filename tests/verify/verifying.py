"""Runs a function under the checks of `--verify`, in this process."""

from mlxnan.diagnose.options import DEFAULT_OPTIONS
from mlxnan.monitor.monitor import Monitor, running
from mlxnan.monitor.policy import Policy
from mlxnan.record.state import paused
from mlxnan.report.report import Report
from mlxnan.report.sections.verify import Verified, Wrong
from mlxnan.verify.verifier import Verifier


class _Verifying(Monitor):
    def __init__(self):
        super().__init__(Policy("raise"))
        self.verifier, self.reports = Verifier(DEFAULT_OPTIONS), []
        self.recorder.after_compiled_call = self.verifier.note_call

    def __call__(self, evaluation):
        super().__call__(evaluation)
        if not self.reports:
            self.reports += self.verifier.check(evaluation, self.evaluations)


def verify(program):
    """The first finding, or else the summary."""
    monitor = _Verifying()
    with running(monitor):
        program()
    with paused():
        reports = monitor.reports or monitor.verifier.conclude()
    return reports[0] if reports else monitor.verifier.add_to(Report(False, "nothing found"))


def wrong(program):
    """The report of a program that must have a finding, and its section."""
    report = verify(program)
    assert report.found and report.origin.kind == "wrong", report
    lines = str(report).splitlines()
    assert len(lines) <= 30 and max(map(len, lines)) <= 80
    return report, report.section(Wrong)


def verified(program):
    """What was checked in a program that must have no finding."""
    report = verify(program)
    assert not report.found and not report.notes, report
    assert not report.section(Verified).unfinished
    return report.section(Verified)
