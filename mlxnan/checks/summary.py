"""The statistics of an array, and how they add up from its blocks."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from mlxnan.checks.blocks import blocks, unravel


@dataclass(frozen=True)
class Statistics:
    """What is not finite in an array, and the range of what is.

    `first_bad` is the first NaN or Inf in row-major order. It is `()` for a bad scalar, so
    compare it with None. The range is None without a finite value, and exact ints for integers.

    A complex element counts once: as NaN if either part is NaN, else as +Inf if either part is
    +Inf, else as -Inf if either part is. The range covers both parts of the finite elements.
    """

    size: int
    nan: int
    posinf: int
    neginf: int
    first_bad: tuple[int, ...] | None
    finite_min: float | None
    finite_max: float | None


class Tally(NamedTuple):
    """The statistics of one block. `first_bad` is a flat position within it."""

    nan: int = 0
    posinf: int = 0
    neginf: int = 0
    first_bad: int | None = None
    finite_range: tuple[float, float] | None = None


def summarize(array: Any, limit: int, tally_of: Callable[[Any], Tally]) -> Statistics:
    """Add up `tally_of` over blocks of at most `limit` elements."""
    tallies = {offset: tally_of(block) for offset, block in blocks(array, limit)}
    bad = [offset + t.first_bad for offset, t in tallies.items() if t.first_bad is not None]
    ends = [end for t in tallies.values() for end in t.finite_range or ()]
    return Statistics(
        size=array.size,
        nan=sum(t.nan for t in tallies.values()),
        posinf=sum(t.posinf for t in tallies.values()),
        neginf=sum(t.neginf for t in tallies.values()),
        first_bad=unravel(bad[0], array.shape) if bad else None,
        finite_min=min(ends, default=None),
        finite_max=max(ends, default=None),
    )
