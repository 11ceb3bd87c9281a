"""Evaluates many arrays a piece at a time, so that neither memory nor waits grow with their number.

A piece is a fixed share of the program's own peak, so a larger model has larger pieces, not more.
"""

from collections.abc import Callable, Iterable, Iterator
from typing import TypeVar

import mlx.core as mx

K = TypeVar("K")

_PIECES_IN_THE_PEAK = 24
_LEAST_BYTES, _MOST_ARRAYS = 1 << 19, 20_000


def program_peak() -> int:
    """Return the most that MLX has held, which is at least what the failing step took."""
    return int(max(mx.get_peak_memory(), mx.get_active_memory()))


def piece_bytes() -> int:
    """Return the size of one piece."""
    return max(program_peak() // _PIECES_IN_THE_PEAK, _LEAST_BYTES)


def pieces(keys: Iterable[K], cost: Callable[[K], int]) -> Iterator[list[K]]:
    """Yield the keys in their order, in lists whose cost in bytes is about one piece."""
    most = piece_bytes()
    piece: list[K] = []
    size = 0
    for key in keys:
        piece.append(key)
        size += cost(key)
        if size >= most or len(piece) >= _MOST_ARRAYS:
            yield piece
            piece, size = [], 0
    if piece:
        yield piece
