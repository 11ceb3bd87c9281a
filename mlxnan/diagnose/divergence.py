"""Asks whether a training run diverged, and if so leads the report with that."""

from collections.abc import Callable
from dataclasses import replace

from mlxnan.containment import contained
from mlxnan.core import progress
from mlxnan.core.source import Place
from mlxnan.diagnose import preparation
from mlxnan.diagnose.fault import Fault
from mlxnan.diagnose.options import DiagnosisOptions
from mlxnan.graph.devices import device_for
from mlxnan.graph.ops import DOMAINS
from mlxnan.graph.walk import walk
from mlxnan.history import divergence
from mlxnan.history.call_training import CallTraining
from mlxnan.history.divergence import Finding
from mlxnan.history.training import Run
from mlxnan.history.training_steps import gradients_in
from mlxnan.record.recorder import variable_names
from mlxnan.replay.limits import bearable_budget
from mlxnan.report.report import Report
from mlxnan.report.sections.divergence import Divergence
from mlxnan.report.sections.history import Growth
from mlxnan.report.sections.upstream import Upstream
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
    is_overflow = place is None or _is_an_overflow(place)
    with contained("looking for a divergence"):
        if (known := run()) is not None:
            return _ask(
                _traced(known),
                options,
                lambda run: divergence.find(run, is_overflow, variable_names),
            )
    return None


def _is_an_overflow(place: Place) -> bool:
    return place.kind == "inf" and place.op not in DOMAINS


def note_at_the_end(run: Callable[[], Run | None], options: DiagnosisOptions) -> str | None:
    """Return the note for a run that blew up and stayed finite. The thread must be paused."""
    with contained("looking for a divergence"):
        known = run()
        if known is None or not any(model.in_trouble for model in known.models.values()):
            return None
        # Without an alarm, the program's Python must not run again.
        may_trace = not any(node.needs_user_python for node in walk(known.graph.nodes))
        known = _traced(known) if may_trace else Run.without_steps(known.models)
        found = _ask(
            known, options, lambda run: divergence.find_in_a_finite_run(run, variable_names)
        )
        if found is not None:
            return found.section.as_a_note([f.change for f in found.fixes if f.verdict == "cures"])
    return None


def note_without_replay(training: CallTraining) -> str | None:
    """Return the same note from a guard's losses alone. It may be asked for inside any MLX call."""
    with contained("looking for a divergence"):
        if not training.has_failed and any(m.course.has_blown_up for m in training.models.values()):
            found = divergence.find_in_a_finite_run(Run.without_steps(training.models), dict)
            return None if found is None else f"{found.section.as_a_note([])} {_FOR_THE_CAUSE}"
    return None


def _traced(run: Run) -> Run:
    """Trace what was compiled before the recording, and forget those calls that do not train."""
    guessed = {g.key for n in run.numbers if n.needs_user_python for g in gradients_in(n)}
    preparation.add_missing_traces(run.graph)
    numbers = {node: number for node, number in run.numbers.items() if gradients_in(node)}
    wrong = guessed - {gradient.key for node in numbers for gradient in gradients_in(node)}
    models = {key: model for key, model in run.models.items() if key not in wrong}
    return replace(run, models=models, numbers=numbers)


def _ask(
    run: Run, options: DiagnosisOptions, find: Callable[[Run], Finding | None]
) -> Finding | None:
    budget = bearable_budget(options.seconds * _SHARE)
    with progress.tracking(), budget.enforced(), device_for(run.graph):
        progress.stage("replaying the last training steps")
        return find(run)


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
    # With a root cause, the headline has a verb of its own.
    start = "It ended in" if report.section(Upstream) is None else "In the end,"
    why = " ".join(filter(None, (f"{start} {report.headline}.", report.why)))
    if report.inside_op and (place := report.origin):  # MLX is not to blame for such operands
        what = f"{place.dtype} overflow" if _is_an_overflow(place) else spelled(place.value)
        why = f"It ended in {what} inside {place.name}."
    return replace(report, headline=section.headline, why=why, sections=(section, *others))
