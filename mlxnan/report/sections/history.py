"""The calls before a failure: did the run diverge first, or fail at once?"""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Literal

from mlxnan.report.model import Row, Section, json_fields
from mlxnan.report.words import counted, number

Series = list[tuple[int, float]]


@dataclass(frozen=True)
class Point:
    """What one call gave, by name. All values are finite."""

    at: int
    scalars: Mapping[str, float]
    magnitudes: Mapping[str, float]  # the largest of each array; only some points have them


@dataclass(frozen=True)
class Growth:
    """A result that left its usual size before the failure."""

    name: str
    since: int  # the last point at which it had that size
    before: float
    until: int
    after: float


@dataclass(frozen=True)
class History(Section):
    """The results of the calls or evaluations before a failure."""

    json_field = "history"

    unit: Literal["call", "evaluation"]
    failed_at: int
    points: tuple[Point, ...]  # oldest first, and further apart the older they are
    growth: tuple[Growth, ...] = ()  # earliest first

    def __hash__(self) -> int:
        return hash((self.unit, self.failed_at, self.growth))

    def series(self) -> dict[str, Series]:
        """Return the values of each result, by its name."""
        found: dict[str, Series] = {}
        for point in self.points:
            for name, value in {**point.magnitudes, **point.scalars}.items():
                found.setdefault(name, []).append((point.at, value))
        return found

    def rows(self) -> Iterator[Row]:
        if self.growth:
            yield "History", ["It diverged first:", *map(self._grew, self.growth)]
        else:
            earlier = counted(self.failed_at - 1, self.unit)
            yield "History", [f"It failed at once: no result blew up in the {earlier} before."]

    def short_rows(self) -> Iterable[Row]:
        return self.rows() if self.growth else ()

    def _grew(self, growth: Growth) -> str:
        start = f"{number(growth.before)} at {self.unit} {growth.since:,}"
        end = f"{number(growth.after)} at {self.unit} {growth.until:,}"
        return f"{growth.name} grew from {start} to {end}."

    def as_json(self) -> dict[str, Any]:
        return json_fields(self, "unit failed_at growth points")
