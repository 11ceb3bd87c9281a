"""Follows the loss of a run, and says from which step it is off course."""

import math
import statistics
from collections.abc import Iterable

from mlxnan.report.sections.history import Series

_RATE = 0.1  # of the moving averages
_NOISE = 6  # a loss is off course when it has doubled, and risen by so many times its noise
_CALM = 4  # steps back on course that end a climb
_PLATEAU = 32  # steps after which a loss that has stopped moving is the new course
_BEFORE, _MOST = 256, 1024  # losses kept from before a climb, and in all
_FIRST = 4  # losses that set the scale of the run
_FLOOR = 10  # a loss is falling when it is below zero by so many times that scale, or 1
_BLOWN = 10


class Course:
    """The usual level of a loss, and the climb or fall that is under way."""

    def __init__(self, scale: float | None = None) -> None:
        self.points: Series = []
        self.scale = scale or 0.0  # the size of the first losses
        self.level = math.nan  # the lowest moving average so far
        self.noise = 0.0  # the usual change from one step to the next
        self._left: int | None = None  # the position in `points` at which it left its course
        self._unscaled = _FIRST if scale is None else 0
        self._average = self._last = self._floor = math.nan
        self._calm = self._off = 0

    @staticmethod
    def of(points: Iterable[tuple[int, float]], scale: float | None = None) -> "Course":
        """Return the course of some losses, each with its step."""
        course = Course(scale)
        for step, loss in points:
            course.add(step, loss)
        return course

    @property
    def is_off(self) -> bool:
        """Whether the loss has left its course, and not come back."""
        return self._left is not None

    @property
    def margin(self) -> float:
        """How far above its level the loss may go."""
        return max(abs(self.level), _NOISE * self.noise)

    def add(self, step: int, loss: float) -> bool:
        """Take the loss of the next step, and return `is_off`. This is on a guard's hot path."""
        if not math.isfinite(loss):
            return self.is_off
        points = self.points
        points.append((step, loss))
        if len(points) == 1:
            self.level = self._average = self._last = loss
            self.scale = max(self.scale, abs(loss)) if self._unscaled else self.scale
            self._floor = min(2 * loss, -_FLOOR * max(self.scale, 1))
        elif self._floor <= loss and (loss <= self.level or loss <= self.level + self.margin):
            self._follow(loss)
        else:
            self._leave()
        return self._left is not None

    def _follow(self, loss: float) -> None:
        self.noise += _RATE * (abs(loss - self._last) - self.noise)
        self._average += _RATE * (loss - self._average)
        self._last = loss
        if self._average < self.level:
            self.level = self._average
        if self._unscaled:
            self._unscaled, self.scale = self._unscaled - 1, max(self.scale, abs(loss))
        if self._left is not None:
            self._calm += 1
            if self._calm >= _CALM:
                self._left = None
        elif len(self.points) > 2 * _BEFORE:
            del self.points[:_BEFORE]

    def _leave(self) -> None:
        if self._left is None:
            del self.points[:-_BEFORE]
            self._left, self._off = len(self.points) - 1, 0
        self._calm, self._off = 0, self._off + 1
        if len(self.points) > _MOST:
            del self.points[_MOST // 2 : -_PLATEAU : 2]
        if self._off % _PLATEAU == 0 and not self.has_blown_up:
            losses = [loss for _, loss in self.points[self._left :]]
            half = len(losses) // 2
            old, new = statistics.median(losses[:half]), statistics.median(losses[half:])
            if abs(new) <= 1.05 * abs(old):  # as when the data has become harder
                self.level = self._average = self._last = new
                self._floor, self._left = min(self._floor, _FLOOR * new), None

    @property
    def recent(self) -> float:
        """The typical loss of the last few steps."""
        return statistics.median(loss for _, loss in self.points[-5:])

    @property
    def is_falling(self) -> bool:
        """Whether the loss is far below zero, and shows no sign of a floor."""
        if self._left is None:
            return False
        losses = [loss for _, loss in self.points[max(self._left - 1, 0) :]]
        last, earlier = min(losses[-3:]), losses[(len(losses) - 1) * 2 // 3]
        is_below = 2 * sum(loss < self._floor for loss in losses[1:]) >= len(losses) - 1
        return is_below and last < 1.1 * min(earlier, 0)

    @property
    def has_blown_up(self) -> bool:
        """Whether the loss has stayed far worse than at the start, or is falling far below it."""
        if self._left is None or len(self.points) - self._left < 3:
            return False
        if self.is_falling:
            return self.recent < _BLOWN * self._floor
        return self.recent > max(2 * self.scale, self.level + 4 * self.margin)

    @property
    def height(self) -> float:
        """The furthest that the climb or fall has gone, in margins."""
        if self._left is None:
            return 0.0
        furthest = max(abs(loss - self.level) for _, loss in self.points[self._left :])
        return furthest / max(self.scale if self.is_falling else self.margin, 1e-30)

    def start(self) -> tuple[int, float]:
        """Return the first step off course, and the usual loss before it."""
        assert self._left is not None
        at, losses = self._left, [loss for _, loss in self.points]
        if self.is_falling:
            while at > 1 and losses[at - 1] < -2 * self.scale:
                at -= 1
            return self.points[at][0], losses[at - 1]
        # A blip from which the loss came back is no part of the climb.
        for i in range(at + 1, len(losses) - 1):
            if losses[i] > self.level + _BLOWN * self.margin or losses[at] > _BLOWN * self.margin:
                break
            if losses[i] <= self.level + self.margin < losses[i + 1]:
                at = i + 1
        # A slow climb began before it crossed the margin.
        is_slow = losses[at] < self.level + 3 * self.margin
        while is_slow and at > 1 and losses[at - 1] > max(losses[at - 2], self._above_level):
            at -= 1
        return self.points[at][0], statistics.median_low(losses[max(at - 5, 0) : at])

    @property
    def _above_level(self) -> float:
        return self.level + self.margin / 20
