"""The listener of `bisect --headroom`, which measures each layer's distance from overflow."""

import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial

from mlxnan.diagnose.headroom_meter import HeadroomMeter, computes
from mlxnan.graph.nodes import Evaluation
from mlxnan.report.report import Report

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
