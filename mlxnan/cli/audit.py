"""`mlxnan replay script.py`."""

from collections.abc import Iterator
from dataclasses import replace

from mlxnan.cli.settings import Settings
from mlxnan.cli.supervisor import Supervisor
from mlxnan.containment import contained
from mlxnan.diagnose import preparation
from mlxnan.graph.devices import device_for
from mlxnan.graph.nodes import Evaluation, Graph
from mlxnan.graph.walk import walk
from mlxnan.record import collectives
from mlxnan.report.report import Report
from mlxnan.report.sections.noise import Noise, once_in
from mlxnan.report.words import counted, location
from mlxnan.sampling.audit import Audit


class Auditor(Supervisor):
    """Also forces the draws of healthy evaluations to their extremes."""

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        self._audit = Audit(settings.budget, ready)

    def __call__(self, evaluation: Evaluation) -> None:
        with self._one_at_a_time:
            super().__call__(evaluation)
            with contained("the audit"):
                if self._status is None:
                    self._audit.see(evaluation)

    def last_report(self) -> Report:
        report = super().last_report()
        hazards, fixes, noise = self._audit.finish()
        report = replace(report, hazards=report.hazards + hazards, fixes=fixes, noise=noise)
        if not hazards or (chance := hazards[0].probability) is None:
            return replace(report, headline=f"{report.headline}; {_summary(noise)}")
        headline = f"the draw at {location(hazards[0].frame)} fails {once_in(chance)}"
        note = f"This run was healthy: {_summary(noise)}."
        return replace(report, found=True, headline=headline, notes=(*report.notes, note))


def _summary(noise: Noise) -> str:
    audited = sum(draw.evaluations > 0 for draw in noise.audited)
    missed = sum(not draw.evaluations and bool(draw.problem) for draw in noise.audited)
    return f"{counted(audited, 'random draw')} audited" + f", {missed:,} could not be" * (
        missed > 0
    )


def ready(graph: Graph) -> Iterator[None]:
    """A healthy program's Python must not run once more than it would."""
    if any(node.late_trace and not node.options["is_pure"] for node in walk(graph.nodes)):
        raise ValueError("the step calls a function that was compiled before recording began")
    preparation.add_missing_traces(graph)
    collectives.fill_in(graph)
    with device_for(graph):
        yield
