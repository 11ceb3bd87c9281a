"""What looks at healthy evaluations: for `bisect --headroom`, and for `replay script.py`."""

import time
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import replace
from functools import partial

from mlxnan.containment import contained
from mlxnan.diagnose import preparation
from mlxnan.diagnose.headroom_meter import HeadroomMeter, computes
from mlxnan.graph.nodes import Evaluation, Graph
from mlxnan.graph.walk import walk
from mlxnan.report.report import Report
from mlxnan.report.sections.noise import Noise, once_in
from mlxnan.report.words import counted, location
from mlxnan.sampling.audit import Audit

FREE_SECONDS = 10.0  # so a short program is measured whole
SHARE = 0.2  # of the program's own time, after that
_MOST_KINDS = 32


class MeasuringSchedule:
    """Spreads measurements over a run, so that they take a fixed share of its time."""

    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock = clock
        self._started, self._spent = clock(), 0.0
        self._kinds: set[object] = set()

    def offer(self, kind: object, measure: Callable[[], None]) -> bool:
        """Measure if there is time, or if it is the first of its kind, as a validation pass is."""
        now = self._clock()
        is_first = kind not in self._kinds and len(self._kinds) < _MOST_KINDS
        earned = FREE_SECONDS + SHARE * (now - self._started - self._spent)
        if is_first:
            self._kinds.add(kind)
        elif self._spent > earned:
            return False
        measure()
        self._spent += self._clock() - now
        return True


class HeadroomListener:
    """Measures the evaluations before the first fault, as often as its schedule allows."""

    def __init__(self) -> None:
        self._meter, self._schedule = HeadroomMeter(), MeasuringSchedule()

    def see(self, evaluation: Evaluation) -> None:
        measure = partial(self._meter.measure, evaluation)
        if computes(evaluation) and not self._schedule.offer(_kind(evaluation), measure):
            self._meter.skip()

    def add_to(self, report: Report) -> Report:
        if not report.found:
            return self._meter.added_to(report)
        headroom = replace(self._meter.headroom(), before_fault=True)
        return report.with_section(headroom if headroom.measured else None)


def _kind(evaluation: Evaluation) -> object:
    """Return a key that is the same for each step of a loop."""
    nodes = evaluation.graph.nodes
    return len(nodes).bit_length(), nodes[-1].site.stack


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
