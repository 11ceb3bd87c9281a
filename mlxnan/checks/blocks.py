"""Cuts an array into blocks, and adds up their statistics.

Blocks bound the size of temporaries, and keep offsets within 32 bits.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple


def blocks(array: Any, limit: int, offset: int = 0) -> Iterator[tuple[int, Any]]:
    """Yield views of at most `limit` elements in row-major order, each with its flat offset.

    Takes an MLX or a numpy array, and gives nothing for an empty one. It slices existing axes,
    because MLX cannot flatten 2**31 elements and flattening a strided array would copy it.
    """
    if array.size <= limit:
        if array.size:
            yield offset, array
        return
    rows = array.shape[0]
    if rows == 1:
        yield from blocks(array.squeeze(0), limit, offset)
        return
    row_size = array.size // rows
    step = max(1, limit // row_size)
    for start in range(0, rows, step):
        stop = min(start + step, rows)
        yield from blocks(array[start:stop], limit, offset + start * row_size)


def unravel(position: int, shape: Sequence[int]) -> tuple[int, ...]:
    """Return the index of a flat row-major position."""
    index = []
    for length in reversed(shape):
        position, coordinate = divmod(position, length)
        index.append(coordinate)
    return tuple(reversed(index))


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
    return add_up({offset: tally_of(block) for offset, block in blocks(array, limit)}, array.shape)


def add_up(tallies: dict[int, Tally], shape: Sequence[int]) -> Statistics:
    """Combine the tallies of an array's blocks, given by flat offset and in order."""
    bad = [offset + t.first_bad for offset, t in tallies.items() if t.first_bad is not None]
    ends = [end for t in tallies.values() for end in t.finite_range or ()]
    return Statistics(
        size=math.prod(shape),
        nan=sum(t.nan for t in tallies.values()),
        posinf=sum(t.posinf for t in tallies.values()),
        neginf=sum(t.neginf for t in tallies.values()),
        first_bad=unravel(bad[0], shape) if bad else None,
        finite_min=min(ends, default=None),
        finite_max=max(ends, default=None),
    )
