"""Cutting an array into blocks, which bounds temporaries and keeps offsets within 32 bits."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any


def blocks(array: Any, limit: int, offset: int = 0) -> Iterator[tuple[int, Any]]:
    """Views of at most `limit` elements in row-major order, each with its flat offset.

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


def find(array: Any, limit: int, first_in: Callable[[Any], int | None]) -> tuple[int, ...] | None:
    """The index in `array` of the first hit, where `first_in` gives a flat position in a block."""
    for offset, block in blocks(array, limit):
        position = first_in(block)
        if position is not None:
            return unravel(offset + position, array.shape)
    return None


def unravel(position: int, shape: Sequence[int]) -> tuple[int, ...]:
    """The index of a flat row-major position."""
    index = []
    for length in reversed(shape):
        position, coordinate = divmod(position, length)
        index.append(coordinate)
    return tuple(reversed(index))
