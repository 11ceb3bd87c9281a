"""The one path from a fault to `on_nan`: is it new, explain it, add its history, save it, act."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial

from mlxnan.containment import contained
from mlxnan.diagnose import divergence
from mlxnan.diagnose.early_origin import Tell
from mlxnan.diagnose.explain import explain
from mlxnan.diagnose.fault import Fault
from mlxnan.diagnose.first_report import first_report
from mlxnan.diagnose.options import DEFAULT_OPTIONS, DiagnosisOptions
from mlxnan.diagnose.saved_capture import save_capture
from mlxnan.graph.nodes import Evaluation
from mlxnan.history.divergence import Finding
from mlxnan.history.training import Run
from mlxnan.monitor.policy import Policy
from mlxnan.report.report import Report


@dataclass(frozen=True)
class Alarm:
    """A fault, with what its caller knows beside it."""

    fault: Fault
    evaluation: Evaluation | None = None  # to save as a capture. None if its inputs are gone.
    add_history: Callable[[Report], Report] = lambda report: report
    training: Callable[[], Run | None] = lambda: None  # the steps that led to it
    # Undoes what `on_nan="skip"` must, and adds that to the report.
    respond: Callable[[Report, Finding | None], Report] = lambda report, climb: report

    def climb(self, options: DiagnosisOptions) -> Finding | None:
        """Return the divergence that led to the fault, if there was one."""
        return divergence.before(self.fault, self.training, options)

    def with_note(self, note: str) -> "Alarm":
        """Return the alarm with one more note for its report."""
        return replace(self, fault=replace(self.fault, notes=(*self.fault.notes, note)))


def teller(policies: Sequence[Policy]) -> Tell | None:
    """Return what shows an origin as soon as it is known, if the policy that would awaits one."""
    first = next((policy for policy in policies if policy.on_origin), None)
    return first.tell_origin if first is not None and first.awaits_an_origin else None


def sound(
    alarm: Alarm | None, policies: Sequence[Policy], options: DiagnosisOptions = DEFAULT_OPTIONS
) -> bool:
    """Report a fault to each policy to which it is new, and return whether there was one.

    The policy may raise, as `on_nan="raise"` does. The thread must be paused.
    """
    if alarm is None:
        return False
    fault, find_climb = alarm.fault, cache(partial(alarm.climb, options))
    for policy in policies:
        policy.notice_fault(fault, find_climb)
    policies = [policy for policy in policies if policy.should_report(fault.key)]
    if not (policies := [p for p in policies if not p.knows_the_climb(fault, find_climb)]):
        return False
    announcers = [policy.on_origin for policy in policies if policy.on_origin]
    if announcers and fault.replayed and not fault.is_from_another_rank:
        with contained("writing the finding out"):  # the process may not outlive the experiments
            announcers[0](first_report(fault))
    climb = find_climb()
    report = alarm.add_history(explain(fault, options, has_diverged=climb is not None))
    if climb is not None:
        report = replace(divergence.lead_with(report, climb.section), fixes=tuple(climb.fixes))
        for policy in policies:
            policy.note_climb(climb)
    for folder in dict.fromkeys(policy.captures for policy in policies if policy.captures):
        report = save_capture(report, alarm.evaluation, folder, options.budget_for(fault), climb)
    report = alarm.respond(report, climb)
    for policy in policies:
        policy.act(report, fault)
    return True
