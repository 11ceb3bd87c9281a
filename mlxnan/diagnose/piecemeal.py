"""Evaluates the many arrays of a replay a few at a time, so that MLX can free them as it goes."""

from collections.abc import Iterator

import mlx.core as mx

_MOST_BYTES = 4 << 20
_MOST_ARRAYS = 2000


def in_pieces(pending: dict[int, mx.array]) -> Iterator[dict[int, mx.array]]:
    """Empties `pending`, in order. An array lives on only while something else needs it."""
    piece: dict[int, mx.array] = {}
    size = 0
    for i in list(pending):
        piece[i] = pending.pop(i)
        size += piece[i].nbytes
        if size >= _MOST_BYTES or len(piece) >= _MOST_ARRAYS or not pending:
            mx.eval(list(piece.values()))
            yield piece
            piece, size = {}, 0
