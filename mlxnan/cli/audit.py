"""The listener of `mlxnan replay script.py`, which audits a healthy program's random draws."""

from contextlib import AbstractContextManager
from dataclasses import replace

from mlxnan.containment import contained
from mlxnan.diagnose import preparation
from mlxnan.graph.nodes import Evaluation, Graph
from mlxnan.graph.walk import walk
from mlxnan.report.report import Report
from mlxnan.report.sections.noise import Noise, once_in
from mlxnan.report.words import counted, location
from mlxnan.sampling.audit import Audit


class AuditListener:
    """Forces the draws of healthy evaluations to their extremes."""

    def __init__(self, seconds: float) -> None:
        self._audit = Audit(seconds, ready)

    def see(self, evaluation: Evaluation) -> None:
        with contained("the audit"):
            self._audit.see(evaluation)

    def add_to(self, report: Report) -> Report:
        if report.found:
            return report
        hazards, fixes, noise = self._audit.finish()
        report = replace(report, hazards=report.hazards + hazards, fixes=fixes).with_section(noise)
        if not hazards or (chance := hazards[0].probability) is None:
            return replace(report, headline=f"{report.headline}; {_summary(noise)}")
        headline = f"the draw at {location(hazards[0].frame)} fails {once_in(chance)}"
        note = f"This run was healthy: {_summary(noise)}."
        return replace(report, found=True, headline=headline, notes=(*report.notes, note))


def _summary(noise: Noise) -> str:
    audited = sum(draw.evaluations > 0 for draw in noise.audited)
    missed = sum(not draw.evaluations and bool(draw.problem) for draw in noise.audited)
    summary = f"{counted(audited, 'random draw')} audited"
    return f"{summary}, {missed:,} could not be" if missed else summary


def ready(graph: Graph) -> AbstractContextManager[None]:
    """Make a graph replayable, unless a healthy program's Python would have to run once more."""
    if any(node.needs_user_python for node in walk(graph.nodes)):
        raise ValueError("the step calls a function that was compiled before recording began")
    return preparation.replayable(graph)
