"""Holds training steps for a replay, within a bound of memory.

A healthy run's last few steps are held as they are, which costs no time. From a sign of trouble on
they become a segment, which has the state from before its first step, and of the rest the batches.
"""

from collections import deque
from collections.abc import Callable
from typing import Generic, Protocol, TypeVar

import mlx.core as mx

from mlxnan.replay import limits

# While the loss is on course: the larger of these bytes and this share of the peak memory.
HEALTHY_BYTES, HEALTHY_SHARE = 4 << 20, 0.01
# Once it is not: the smaller of these bytes and this share of what the peak leaves free.
MOST_BYTES, FREE_SHARE = 4 << 30, 0.25
MOST_STEPS = 256
BYTES_AN_OP = 1024  # of the record itself

T = TypeVar("T")
T_contra = TypeVar("T_contra", contravariant=True)


class Segment(Protocol[T_contra]):
    """Steps in a row, which can be replayed from the first."""

    steps: int
    size: int  # the bytes that would be free without it

    def add(self, item: T_contra) -> None:
        """Take the next step, or part of one, and keep only what cannot be computed again."""

    def drop_last(self) -> None:
        """Let go of what was added last. Nothing is added afterwards."""


S = TypeVar("S", bound=Segment)  # type: ignore[type-arg]


class KeptSteps(Generic[T, S]):
    """The last few steps of a healthy run if they are small, or those since a sign of trouble."""

    def __init__(self, new_segment: Callable[[], S]) -> None:
        self._new_segment = new_segment
        self._recent: deque[tuple[T, int]] = deque()
        self._recent_bytes = 0
        self._climb: S | None = None
        self._most_bytes: float | None = None
        self.is_full = False  # later steps are missing

    def add_healthy(self, item: T, size: int, most: int) -> None:
        """Hold an item of `size` bytes among the last `most`. This is on a guard's hot path."""
        if self._climb is not None:
            self.clear()
        recent = self._recent
        recent.append((item, size))
        size += self._recent_bytes
        while len(recent) > most or (size > HEALTHY_BYTES and size > _healthy_bytes()):
            size -= recent.popleft()[1]
        self._recent_bytes = size

    def add_in_trouble(self, item: T) -> None:
        """Hold an item with those before it, unless that passes the bound."""
        if self.is_full:
            return
        climb = self._climb = self.segment()
        self._recent.clear()
        self._recent_bytes, size = 0, climb.size
        climb.add(item)
        if climb.steps > MOST_STEPS or not self._fits(climb.size):
            climb.drop_last()
            climb.size, self.is_full = size, True

    def _fits(self, size: int) -> bool:
        if size <= _healthy_bytes():
            return True
        if self._most_bytes is None:
            spare = limits.free_memory() - (mx.get_peak_memory() - mx.get_active_memory())
            self._most_bytes = min(MOST_BYTES, FREE_SHARE * spare)
        return size <= self._most_bytes

    def segment(self) -> S:
        """Return all that is held."""
        if self._climb is not None:
            return self._climb
        segment = self._new_segment()
        for item, _ in self._recent:
            segment.add(item)
        return segment

    def clear(self) -> None:
        """Let go of every step."""
        self._recent.clear()
        self._recent_bytes, self._climb, self._most_bytes, self.is_full = 0, None, None, False


def _healthy_bytes() -> float:
    return max(HEALTHY_BYTES, HEALTHY_SHARE * mx.get_peak_memory())
