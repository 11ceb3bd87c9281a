"""Replays that run free from some changed signals, within a limit."""

import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

import mlx.core as mx

from mlxnan import compat
from mlxnan.diagnose.observation import Observation
from mlxnan.graph.nodes import Graph, walk

_MOST_REPLAYS = 48
_ALWAYS = 4  # replays, however long they take
_MOST_SECONDS = 20.0


class _TooCostly(Exception):
    """A question has used up its replays."""


@contextmanager
def while_answered() -> Iterator[None]:
    """Leave the block when the replays run out, or MLX refuses one, as for a singular matrix."""
    try:
        yield
    except (_TooCostly, RuntimeError):
        compat.finish_failed_evaluation()


def crashing_op(graph: Graph) -> str | None:
    """The first op with which this MLX could abort the process, if it ran on other values."""
    ops = (node.op for node in walk(graph.nodes))
    return next(filter(compat.may_crash_on_other_values, ops), None)


class Replays:
    """The replays of one question."""

    def __init__(self, seen: Observation) -> None:
        self._seen, self._count, self._started = seen, 0, time.monotonic()

    def run(self, changed: dict[int, mx.array], wanted: Iterable[int]) -> dict[int, mx.array]:
        """The wanted signals, lazily, when the changed ones have other arrays."""
        is_late = self._count >= _ALWAYS and time.monotonic() - self._started > _MOST_SECONDS
        if is_late or self._count >= _MOST_REPLAYS:
            raise _TooCostly
        self._count += 1
        found = dict.fromkeys(wanted)

        def edit(i: int, array: mx.array) -> mx.array:
            array = changed.get(i, array)
            if i in found:
                found[i] = array
            return array

        self._seen.replay(edit)
        return found
