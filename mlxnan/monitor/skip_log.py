"""The steps that a run has skipped, and the limits past which it is no longer training."""

from collections.abc import Hashable, Iterable
from dataclasses import replace

from mlxnan.core.source import Origin
from mlxnan.diagnose import repeat
from mlxnan.diagnose.fault import Fault
from mlxnan.graph.nodes import Graph
from mlxnan.history.divergence import Finding
from mlxnan.history.training import Model
from mlxnan.monitor.output import say_to_the_user
from mlxnan.report.sections.skips import NotSkipped, Skip, Skips

# A run that only skips has stopped training, and must not look as if it went on.
MOST_IN_A_ROW = 25
# Nor is one that climbs again and again, with no batch to blame, and fewer healthy steps between.
MOST_RETURNS, _PROGRESS = 3, 100
_SUSPICIOUS = 3  # failures in a row, at which the weights may be to blame and not the batches


class SkipLog:
    """What has been skipped so far. A `unit` is a step, or a call of a guard."""

    def __init__(self, unit: str = "step") -> None:
        self._unit = unit
        self.skips: list[Skip] = []
        self._known: dict[Hashable, Origin] = {}  # by key
        self.total = self.in_a_row = self._returns = 0

    @property
    def is_at_the_limit(self) -> bool:
        """Whether one more skip stops the run."""
        return self.in_a_row + 1 >= MOST_IN_A_ROW

    @property
    def may_repeat(self) -> bool:
        """Whether the next fault of a known origin may be skipped without a diagnosis."""
        return bool(self._known) and not self.is_at_the_limit

    def repeated_in(self, graph: Graph) -> Fault | None:
        """Return the fault of an earlier origin that fails in this graph too."""
        place = repeat.origin_among([origin.place for origin in self._known.values()], graph)
        if place is None:
            return None
        return Fault("", origin=replace(self._known[place.key], place=place))

    def suspects_the_weights(self, models: Iterable[Model]) -> bool:
        """Return whether to ask of a repeat if a climb has ruined the weights."""
        is_off_course = self.in_a_row > 0 and any(model.in_trouble for model in models)
        return is_off_course or self.in_a_row + 1 == _SUSPICIOUS

    def add(self, skip: Skip, fault: Fault | None = None, climb: Finding | None = None) -> str:
        """Take a skip. Return why the run must stop, or nothing."""
        if climb is not None and skip.back_to is not None and climb.section.cause != "batch":
            last = next((s.step for s in reversed(self.skips) if s.back_to is not None), 0)
            self._returns = 1 if climb.section.since > last + _PROGRESS else self._returns + 1
        elif skip.back_to is None and fault is not None and fault.origin and fault.place:
            place = replace(fault.place, shape=(), index=())  # a repeat fails at another element
            self._known[fault.key] = replace(fault.origin, place=place)
        while skip.back_to is not None and self.skips and self.skips[-1].step >= skip.back_to:
            skip = replace(skip, ruined=(*self.skips.pop().ruined, *skip.ruined))
        if not self.skips or self.skips[-1].step != skip.step:  # a GAN has two of each number
            self.skips.append(skip)
        self.in_a_row = self.in_a_row + 1 if skip.back_to is None else 0
        if climb is not None and self.in_a_row >= _SUSPICIOUS:
            self.in_a_row = 0
            return NotSkipped.NOT_KEPT.value
        if self._returns >= MOST_RETURNS:
            self._returns = 0
            return NotSkipped.DIVERGES.value.format(times=MOST_RETURNS)
        if self.in_a_row >= MOST_IN_A_ROW:
            self.in_a_row = 0
            return NotSkipped.IN_A_ROW.value.format(times=MOST_IN_A_ROW, unit=self._unit)
        return ""

    def forget_file(self, file: str) -> None:
        """Stop calling a file ruined, as it has been written again."""
        for i, skip in enumerate(self.skips):
            if file in skip.ruined:
                self.skips[i] = replace(skip, ruined=tuple(x for x in skip.ruined if x != file))

    def say(self) -> None:
        """List the skips, as at the end of a run."""
        for line in Skips(tuple(self.skips)).summary(self.total, self._unit) if self.skips else ():
            say_to_the_user(line)
