"""Evaluates the many arrays of a replay a few at a time, so that MLX can free them as it goes."""

from collections.abc import Iterator

import mlx.core as mx

from mlxnan import budget
from mlxnan.diagnose.limits import Room
from mlxnan.graph import devices

_MOST_BYTES = 4 << 20
_MOST_ARRAYS = 2000


def in_pieces(
    pending: dict[int, mx.array], room: Room | None = None
) -> Iterator[dict[int, mx.array]]:
    """Empties `pending`, in order. An array lives on only while something else needs it.

    Raises `TooLarge` before a piece that does not fit in `room`.
    """
    piece: dict[int, mx.array] = {}
    size = 0
    for i in list(pending):
        piece[i] = pending.pop(i)
        size += piece[i].nbytes
        if size >= _MOST_BYTES or len(piece) >= _MOST_ARRAYS or not pending:
            budget.check()
            if room is not None:
                room.require(size)
            devices.evaluate(list(piece.values()))
            yield piece
            piece, size = {}, 0
