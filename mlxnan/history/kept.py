"""Decides which steps are held for a replay, and keeps them within a bound of memory.

A segment holds the state from before its first step, and of later steps only their batches.
"""

from dataclasses import dataclass, field
from typing import Any, Generic, TypeVar

import mlx.core as mx

from mlxnan.replay import limits

T = TypeVar("T")

# While the loss is on course: the larger of these bytes and this share of the peak memory.
HEALTHY_BYTES, HEALTHY_SHARE = 4 << 20, 0.01
# Once it is not: the smaller of these bytes and this share of what the peak leaves free.
MOST_BYTES, FREE_SHARE = 4 << 30, 0.25
MOST_STEPS = 256
BYTES_AN_OP = 1024  # of the record itself


@dataclass(slots=True)
class Segment(Generic[T]):
    """Steps in a row, which can be replayed from the first."""

    entries: list[T] = field(default_factory=list)
    steps: int = 0
    size: int = 0  # the bytes that would be free without it
    held: dict[Any, int] = field(default_factory=dict)  # the size of each array that it holds
    made: set[Any] = field(default_factory=set)  # what it can compute again
    start: list[mx.array] = field(default_factory=list)  # the operands of a guard's first call


class KeptSteps(Generic[T]):
    """The last few steps of a healthy run if they are small, and those since a sign of trouble."""

    def __init__(self) -> None:
        self.segments: list[Segment[T]] = []
        self.is_full = False  # later steps are missing
        self._healthy_bytes = HEALTHY_BYTES
        self._most_bytes: float | None = None

    def segment(self, state_bytes: int, in_trouble: bool, length: int) -> Segment[T] | None:
        """Return the segment for the next step, or None if it is not to be kept.

        A healthy run starts a new one after `length` steps. Call `settle` once the step is in it.
        """
        segments = self.segments
        if in_trouble:
            if self.is_full:
                return None
        else:
            if self.is_full:
                self.clear()
            self._most_bytes = None
            if segments and segments[-1].steps < length:
                return segments[-1]
            del segments[:-1]
            self._healthy_bytes = max(HEALTHY_BYTES, int(HEALTHY_SHARE * mx.get_peak_memory()))
            if state_bytes > self._healthy_bytes:
                segments.clear()
                return None
        if not in_trouble or not segments:
            segments.append(Segment())
        return segments[-1]

    def settle(self, in_trouble: bool) -> None:
        """Let go of what passes the bound: old steps of a healthy run, and new ones of another."""
        segments = self.segments
        size = segments[0].size + segments[1].size if len(segments) > 1 else segments[0].size
        if not in_trouble:
            while size > self._healthy_bytes:
                size -= segments.pop(0).size
        elif segments[-1].steps > MOST_STEPS or not self._fits(size):
            self.is_full = True
            segments[-1].entries.pop()
            if not segments[-1].entries:
                segments.pop()

    def _fits(self, size: int) -> bool:
        if size <= self._healthy_bytes:
            return True
        if self._most_bytes is None:
            spare = limits.free_memory() - (mx.get_peak_memory() - mx.get_active_memory())
            self._most_bytes = min(MOST_BYTES, FREE_SHARE * spare)
        return size <= self._most_bytes

    def clear(self) -> None:
        """Let go of every step."""
        self.segments.clear()
        self.is_full = False

    def entries(self) -> list[T]:
        """Return what is kept, oldest first."""
        return [entry for segment in self.segments for entry in segment.entries]
