"""The steps that a run has skipped, and the limits past which it is no longer training."""

from mlxnan.core.source import Place
from mlxnan.diagnose.fault import Fault
from mlxnan.history.divergence import Finding
from mlxnan.monitor.output import say
from mlxnan.report.sections.skips import NotSkipped, Skip, Skips

# A run that only skips has stopped training, and must not look as if it went on.
MOST_IN_A_ROW = 25
# Nor is one that climbs again and again, with no batch to blame, and fewer healthy steps between.
MOST_RETURNS, _PROGRESS = 3, 100
_SUSPICIOUS = 3  # the failure in a row at which to ask whether the weights are ruined


class SkipLog:
    """What has been skipped so far."""

    def __init__(self) -> None:
        self.skips: list[Skip] = []
        self.origins: dict[Place, None] = {}
        self.total = self.in_a_row = self._returns = 0

    @property
    def may_repeat(self) -> bool:
        """Whether the next fault of a known origin may be skipped without a diagnosis."""
        return bool(self.origins) and self.in_a_row + 1 not in (_SUSPICIOUS, MOST_IN_A_ROW)

    def add(self, skip: Skip, fault: Fault | None = None, climb: Finding | None = None) -> str | None:
        """Take a skip, and return why the run must stop if it must."""
        if climb is not None and climb.section.cause != "batch":
            last = next((s.step for s in reversed(self.skips) if s.back_to is not None), 0)
            self._returns = 1 if climb.section.since > last + _PROGRESS else self._returns + 1
        elif climb is None and fault is not None and fault.place is not None:
            if all(place.key != fault.key for place in self.origins):
                self.origins[fault.place] = None
        self.skips = [each for each in self.skips if each.step < (skip.back_to or skip.step + 1)]
        self.skips.append(skip)
        self.in_a_row += 1
        if self._returns >= MOST_RETURNS:
            self._returns = 0
            return NotSkipped.DIVERGES.value.format(times=MOST_RETURNS)
        if self.in_a_row >= MOST_IN_A_ROW:
            self.in_a_row = 0
            return NotSkipped.IN_A_ROW.value.format(times=MOST_IN_A_ROW)
        return None

    def say(self) -> None:
        """List the skips, as at the end of a run."""
        for line in Skips(tuple(self.skips)).summary(self.total) if self.skips else ():
            say(line)
