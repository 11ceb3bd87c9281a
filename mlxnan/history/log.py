"""Keeps a bounded history of healthy calls or evaluations, for the report of a later one."""

import math
import statistics
from collections import deque
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any, Literal

import mlx.core as mx

from mlxnan import checks
from mlxnan.containment import contained
from mlxnan.report.report import Report
from mlxnan.report.sections.history import Growth, History, Point, Series

Named = Iterable[tuple[str, mx.array]]

MOST_SCALARS = 8  # of one call
_RECENT = 64  # calls whose scalars are all kept
_MOST_SAMPLES = 64  # calls whose magnitudes are kept, however old
# A sample costs a tiny step several calls' time, so few are taken while the scalars hold still.
_LONGEST_GAP = 128
_MOST_ARRAYS = 8  # in a report
# Divergence is growth by this factor, to at least this size.
_FACTOR, _LARGE = 30, 1000


class HistoryLog:
    """The scalars of recent calls, and the magnitudes of ever sparser older ones."""

    def __init__(self, unit: Literal["call", "evaluation"] = "call") -> None:
        self._unit = unit
        self._recent: deque[tuple[int, list[str], list[Any]]] = deque(maxlen=_RECENT)
        self._samples: list[Point] = []
        self._peaks: dict[str, float] = {}
        self._gap = self._countdown = 1
        self._ceiling = 0.0  # a scalar above it has doubled since the last sample

    @property
    def last(self) -> int:
        """The number of the call that was noted last, or 0."""
        return self._recent[-1][0] if self._recent else 0

    def note(self, at: int, names: list[str], scalars: list[Any]) -> bool:
        """Add a call's scalar results. True if it is time for a `sample` of that call."""
        self._recent.append((at, names, scalars))
        self._countdown -= 1
        for value in scalars:
            if self._ceiling < abs(value) < math.inf:
                return True
        return self._countdown <= 0

    def sample(self, arrays: Named) -> None:
        """Measure the arrays of the call that was noted last."""
        at, names, scalars = self._recent[-1]
        point = Point(at, _finite(zip(names, scalars, strict=True)), _magnitudes(arrays))
        # Against its peak, because a momentum swings widely from one sample to the next.
        peaks = {name: self._peaks.get(name, x) for name, x in point.magnitudes.items()}
        is_growing = any(x > 4 * peaks[name] for name, x in point.magnitudes.items())
        self._peaks |= {name: max(x, peaks[name]) for name, x in point.magnitudes.items()}
        self._gap = max(self._gap // 4, 2) if is_growing else min(2 * self._gap, _LONGEST_GAP)
        self._countdown = self._gap
        # It sinks slowly, or a noisy loss would pass it again and again.
        self._ceiling = max([self._ceiling * 0.9, *(2 * abs(x) for x in point.scalars.values())])
        self._samples.append(point)
        if len(self._samples) > _MOST_SAMPLES:
            del self._samples[_most_crowded([sample.at for sample in self._samples])]

    def add_to(self, report: Report, at: int, before: Callable[[], Named]) -> Report:
        """Add the history to the report of call `at`. `before` gives what that started from."""
        with contained("the history"):
            if len(points := self._points(at, before)) > 1:
                return report.with_section(self._history(at, points))
        return report

    def _points(self, failed_at: int, before: Callable[[], Named]) -> list[Point]:
        recent = [Point(at, _finite(zip(n, x, strict=True)), {}) for at, n, x in self._recent]
        points: dict[int, Point] = {}
        for new in self._samples + recent:  # the outputs of one call may be evaluated apart
            old = points.get(new.at, new)
            both = {**old.scalars, **new.scalars}, {**old.magnitudes, **new.magnitudes}
            points[new.at] = Point(new.at, *both)
        earlier = [points[at] for at in sorted(points) if at < failed_at]
        if earlier and not earlier[-1].magnitudes:
            earlier[-1] = replace(earlier[-1], magnitudes=_magnitudes(before()))
        return [point for point in earlier if point.scalars or point.magnitudes]

    def _history(self, failed_at: int, points: list[Point]) -> History:
        whole = History(self._unit, failed_at, tuple(points))
        series, sampled = whole.series(), {point.at for point in self._samples}
        grown = filter(None, (_growth(name, values, sampled) for name, values in series.items()))
        growth = sorted(grown, key=lambda g: (g.since, -g.after / g.before))
        scalars = {name for point in points for name in point.scalars}
        largest = sorted(series, key=lambda name: -series[name][-1][1])
        arrays = [name for name in [g.name for g in growth] + largest if name not in scalars]
        shown = list(dict.fromkeys(arrays))[:_MOST_ARRAYS]
        kept = ({n: p.magnitudes[n] for n in shown if n in p.magnitudes} for p in points)
        points = [replace(p, magnitudes=some) for p, some in zip(points, kept, strict=True)]
        # The first array and the first scalar to grow are reported. The rest follow from them.
        first = {g.name in scalars: g for g in reversed(growth)}.values()
        return replace(whole, points=tuple(points), growth=tuple(g for g in growth if g in first))


def is_scalar(array: mx.array) -> bool:
    """Return whether an array is one float, as a loss is."""
    return bool(array.size == 1 and mx.issubdtype(array.dtype, mx.floating))


def _finite(values: Iterable[tuple[str, float]]) -> dict[str, float]:
    return {name: value for name, value in values if math.isfinite(value)}


def _magnitudes(arrays: Named) -> dict[str, float]:
    found, named = {}, list(arrays)
    for (name, _), counts in zip(
        named, checks.statistics_of_each([x for _, x in named]), strict=True
    ):
        if counts.finite_min is not None and counts.finite_max is not None:
            found[name] = float(max(abs(counts.finite_min), abs(counts.finite_max)))
    return found


def _most_crowded(times: list[int]) -> int:
    """Return the position whose removal leaves the smallest gap for its age. Both ends stay."""
    inner = range(1, len(times) - 1)
    return min(inner, key=lambda i: (times[i + 1] - times[i - 1]) / (times[-1] - times[i] + 1))


def _growth(name: str, series: Series, sampled: set[int]) -> Growth | None:
    until, after = series[-1]
    if abs(after) < _LARGE:
        return None
    # The recent calls are left out of what is usual, as they may all be part of the growth.
    history = [(at, abs(value)) for at, value in series if at in sampled and value]
    # Healthy weights drift too. Beside a steep rise, a wider drift still counts as usual.
    least = min((size for _, size in history), default=abs(after))
    drift = min(max((abs(after) / least) ** 0.05, 2), 10)
    for since, before in reversed(series):
        earlier = [size for at, size in history if at <= since]
        if before and (not earlier or abs(before) <= drift * statistics.median(earlier)):
            break
    else:
        return None
    # A running total grows with the number of calls, and is healthy.
    if abs(after / before) < max(_FACTOR, 4 * until / since):
        return None
    return Growth(name, since, before, until, after)
