"""The calls before a failure: did the run diverge first, or fail at once?"""

import math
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

    @staticmethod
    def from_json(data: Any) -> "History":
        """Read back what `as_json` gave. Raises ValueError, TypeError or KeyError otherwise."""
        if data["unit"] not in ("call", "evaluation"):
            raise ValueError(f"a history counts calls or evaluations, not {data['unit']!r}")
        points = tuple(
            Point(_typed(p["at"], int), _by_name(p["scalars"]), _by_name(p["magnitudes"]))
            for p in _typed(data["points"], list)
        )
        growth = tuple(
            Growth(
                _typed(g["name"], str),
                _typed(g["since"], int),
                _finite(g["before"]),
                _typed(g["until"], int),
                _finite(g["after"]),
            )
            for g in _typed(data["growth"], list)
        )
        return History(data["unit"], _typed(data["failed_at"], int), points, growth)


def _typed(value: Any, *kinds: type) -> Any:
    if type(value) not in kinds:
        raise TypeError(f"expected {kinds[0].__name__} in a history, not {type(value).__name__}")
    if type(value) is int and value.bit_length() > 64:
        raise ValueError("a number in a history is too large")
    return value


def _finite(value: Any) -> float:
    if not math.isfinite(_typed(value, float, int)):
        raise ValueError(f"a history holds finite numbers, not {value}")
    return float(value)


def _by_name(values: Any) -> dict[str, float]:
    return {_typed(name, str): _finite(value) for name, value in _typed(values, dict).items()}
