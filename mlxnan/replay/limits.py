"""The limits of size, memory and time within which a diagnosis stays."""

import itertools
from collections.abc import Iterator

import mlx.core as mx

from mlxnan.core import budget, ranks
from mlxnan.core.budget import Budget
from mlxnan.graph import devices
from mlxnan.graph.nodes import Graph
from mlxnan.graph.ops import display_name
from mlxnan.graph.walk import walk
from mlxnan.replay import memory
from mlxnan.replay.taps import Tap
from mlxnan.report.words import location

MOST_OPS = 200_000
# Of the free memory, for the arrays that are kept. Each later replay needs about a step's worth.
_SHARE = 0.5
_BYTES_AN_OP = 60_000  # of the graphs of one replay, for an op under grad
_ALWAYS_THERE = 16 << 20  # a diagnosis as small as this does not ask
# In seconds. Metal ends a process whose GPU has waited about 5 s for a collective.
_LONGEST_PAUSE_ON_METAL = 3.0


class TooLarge(Exception):
    """A replay would pass a limit. The message is for the user."""


def bearable_budget(seconds: float, started: float | None = None) -> Budget:
    """Return a budget of `seconds`, or a shorter one if other ranks cannot wait that long."""
    if ranks.own() and mx.metal.is_available() and mx.default_device() == mx.Device(mx.gpu):
        seconds = min(seconds, _LONGEST_PAUSE_ON_METAL)
    return Budget(seconds, started)


def check_length(graph: Graph) -> None:
    """Raise `TooLarge` if the graph has too many ops to search."""
    ops = sum(1 for _ in itertools.islice(walk(graph.nodes), MOST_OPS + 1))
    most = MOST_OPS
    if ops * _BYTES_AN_OP > _ALWAYS_THERE:
        most = min(most, int(max(memory.free(), _ALWAYS_THERE) / _BYTES_AN_OP))
    if ops > most:
        where = " in the free memory" if most < MOST_OPS else ""
        raise TooLarge(
            f"This evaluation has more than {most:,} ops, which is the most that mlxnan searches"
            f"{where}. Evaluate more often to get the origin."
        )


def check_count(arrays: int) -> None:
    """Raise `TooLarge` if the device cannot keep so many arrays, and those of a replay too."""
    if arrays > _SHARE * memory.most_buffers():
        raise TooLarge(
            f"This evaluation has {arrays:,} arrays, and the GPU can hold only "
            f"{memory.most_buffers():,.0f} at once. Evaluate more often to get the origin."
        )


class Room:
    """A share of the free memory, for what is allocated from now on."""

    def __init__(self, share: float = _SHARE) -> None:
        self._share, self._before = share, mx.get_active_memory()
        self._bytes: float | None = None

    def has_space(self, size: int = 0) -> bool:
        """Return whether `size` more bytes fit beside what has been taken."""
        taken = mx.get_active_memory() - self._before
        if self._bytes is None and taken + size > _ALWAYS_THERE:
            self._bytes = max(self._share * (memory.free() + taken), _ALWAYS_THERE)
        return self._bytes is None or taken + size <= self._bytes

    def require(self, size: int) -> None:
        """Raise `TooLarge` unless `size` more bytes fit."""
        if not self.has_space(size):
            raise TooLarge("An experiment would not fit in the free memory.")


def room_for_an_experiment() -> Room:
    """Return the memory for one replay that keeps nothing. The rest is for steps inside ops."""
    return Room(0.75)


def shortage(first: Tap | None) -> TooLarge:
    """Return the error for a search that does not fit. It names `first`, the first NaN seen."""
    text = "Searching for the origin would take over half the free memory. Try a smaller batch."
    if first is None or first.visit is None or (frame := first.visit.site.frame) is None:
        return TooLarge(text)
    module = f" in {name}" if (name := first.visit.site.module_name) else ""
    op = ("the gradient of " if first.backward else "") + display_name(first.visit.node)
    return TooLarge(
        f"{text} The first NaN on the way to the result is in {op}{module}, at "
        f"{location(frame)}. No replay has shown that it is the cause."
    )


_BATCH_BYTES = 4 << 20
_BATCH_ARRAYS = 2000


def eval_in_batches(
    pending: dict[int, mx.array], room: Room | None = None
) -> Iterator[dict[int, mx.array]]:
    """Evaluate and yield `pending` in pieces, emptying it, so that arrays are freed early.

    Raises `TooLarge` before a piece that does not fit in `room`.
    """
    piece: dict[int, mx.array] = {}
    size = 0
    for i in list(pending):
        piece[i] = pending.pop(i)
        size += piece[i].nbytes
        if size >= _BATCH_BYTES or len(piece) >= _BATCH_ARRAYS or not pending:
            budget.check()
            if room is not None:
                room.require(size)
            devices.evaluate(list(piece.values()))
            yield piece
            piece, size = {}, 0
