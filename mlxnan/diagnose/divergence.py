"""Asks whether a training run diverged, and if so leads the report with that."""

from collections.abc import Callable
from dataclasses import replace

from mlxnan.containment import contained
from mlxnan.core import progress
from mlxnan.diagnose import preparation
from mlxnan.diagnose.fault import Fault
from mlxnan.diagnose.options import DiagnosisOptions
from mlxnan.graph.devices import device_for
from mlxnan.graph.nodes import Graph
from mlxnan.graph.ops import DOMAINS
from mlxnan.graph.walk import walk
from mlxnan.history import divergence
from mlxnan.history.divergence import Finding
from mlxnan.history.training import CallTraining, Run
from mlxnan.record.recorder import variable_names
from mlxnan.replay.limits import bearable_budget
from mlxnan.report.report import Report
from mlxnan.report.sections.divergence import Divergence
from mlxnan.report.sections.history import Growth
from mlxnan.report.words import spelled

_SHARE = 2 / 3  # of the budget. The rest is for the last step's fault.
_FOR_THE_CAUSE = "Under `mlxnan bisect` those steps are replayed, to find the cause and a cure."


def before(
    fault: Fault, run: Callable[[], Run | None], options: DiagnosisOptions
) -> Finding | None:
    """Return the divergence that led to a fault, if there was one. The thread must be paused."""
    place = fault.place
    is_from_outside = place is not None and place.kind in ("input", "index")
    if is_from_outside or fault.compile_only or fault.is_from_another_rank:
        return None
    is_overflow = place is None or (place.kind == "inf" and place.op not in DOMAINS)
    with contained("looking for a divergence"):
        if (known := run()) is not None:
            return _ask(known, options, lambda: divergence.find(known, is_overflow, variable_names))
    return None


def note_at_the_end(run: Callable[[], Run | None], options: DiagnosisOptions) -> str | None:
    """Return the note for a run that blew up and stayed finite. The thread must be paused."""
    with contained("looking for a divergence"):
        known = run()
        if known is None or not any(model.in_trouble for model in known.models.values()):
            return None
        found = _ask(known, options, lambda: divergence.find_in_a_finite_run(known, variable_names))
        if found is not None:
            return found.section.as_a_note([f.change for f in found.fixes if f.verdict == "cures"])
    return None


def note_without_replay(training: CallTraining) -> str | None:
    """Return the same note from a guard's losses alone. It may be asked for inside any MLX call."""
    with contained("looking for a divergence"):
        if not training.has_failed and any(m.course.has_blown_up for m in training.models.values()):
            found = divergence.find_in_a_finite_run(
                Run(training.models, Graph({}, []), {}, False, 0), dict
            )
            return None if found is None else f"{found.section.as_a_note([])} {_FOR_THE_CAUSE}"
    return None


def _ask(run: Run, options: DiagnosisOptions, find: Callable[[], Finding | None]) -> Finding | None:
    late = [node for node in walk(run.graph.nodes) if node.late_trace is not None]
    traced = Graph(run.graph.inputs, late)
    preparation.add_missing_traces(traced)
    budget = bearable_budget(options.seconds * _SHARE)
    with progress.tracking(), budget.enforced(), device_for(run.graph):
        progress.stage("replaying the last training steps")
        return find()


def lead_with(report: Report, section: Divergence) -> Report:
    """Return the report with the divergence as its headline, and the last fault as a detail."""
    history, losses = report.history, [s for s in section.steps if s.loss is not None]
    if history is not None and not history.growth and losses and section.usual_loss is not None:
        last = losses[-1]
        assert last.loss is not None
        grown = Growth("the loss", section.since - 1, section.usual_loss, last.step, last.loss)
        report = report.with_section(replace(history, growth=(grown,)))
    # Once the weights are ruined, the rows that fail and the last draws are innocent.
    others = tuple(each for each in report.sections if each not in (report.batch, report.noise))
    why = " ".join(filter(None, (f"It ended in {report.headline}.", report.why)))
    if report.inside_op and report.origin is not None:  # MLX is not to blame for such operands
        why = f"It ended in {spelled(report.origin.value)} inside {report.origin.name}."
    return replace(report, headline=section.headline, why=why, sections=(section, *others))
