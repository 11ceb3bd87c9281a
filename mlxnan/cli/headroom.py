"""`bisect --headroom`."""

import time
from collections.abc import Callable
from dataclasses import replace

from mlxnan.cli.settings import Settings
from mlxnan.cli.supervisor import Supervisor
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


class HeadroomSupervisor(Supervisor):
    """Also measures the evaluations before the first fault."""

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        self._meter, self._allowance = HeadroomMeter(), MeasuringSchedule()

    def __call__(self, evaluation: Evaluation) -> None:
        with self._one_at_a_time:
            super().__call__(evaluation)
            if self._findings or not computes(evaluation):
                return
            if not self._allowance.offer(
                _kind(evaluation), lambda: self._meter.measure(evaluation)
            ):
                self._meter.skip()

    def alarm(self, report: Report, evaluation: Evaluation) -> None:
        if not self._findings and (headroom := self._meter.headroom()).measured:
            report = replace(report, headroom=replace(headroom, before_fault=True))
        super().alarm(report, evaluation)

    def last_report(self) -> Report:
        return self._meter.added_to(super().last_report())


def _kind(evaluation: Evaluation) -> object:
    """The same for each step of a loop."""
    nodes = evaluation.graph.nodes
    return len(nodes).bit_length(), nodes[-1].site.stack
