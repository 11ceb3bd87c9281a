"""Replays in which some taps are given other arrays, up to a count."""

from collections.abc import Iterable

import mlx.core as mx

from mlxnan import compat
from mlxnan.containment import Containment, suppressed
from mlxnan.core.budget import Budget
from mlxnan.graph import ops
from mlxnan.graph.nodes import Graph, Node
from mlxnan.graph.ops import HIDE_MLX_OPS
from mlxnan.graph.walk import walk
from mlxnan.replay import limits
from mlxnan.replay.tapped_run import TappedRun

_MOST_REPLAYS = 48
_ALWAYS = 4  # replays, however long they take
_MOST_SECONDS = 20.0


class _TooCostly(Exception):
    """A search has used up its replays."""


def until_out_of_replays() -> Containment:
    """Leave the block when the replays run out, or MLX refuses one, as for a singular matrix."""
    return suppressed(_TooCostly, RuntimeError)


def crashing_op(graph: Graph) -> str | None:
    """Return the first op that could end the process on other values, whatever we do."""
    return next((ops.display_name(node) for node in walk(graph.nodes) if _may_crash(node)), None)


def _may_crash(node: Node) -> bool:
    """Return whether an op may crash. An opaque one may hold a gather or a call of LAPACK."""
    is_hidden = node.op == "opaque" and node.options["name"] in HIDE_MLX_OPS
    return is_hidden or compat.may_crash_on_other_values(node.op)


class Replays:
    """The replays of one search. It has a budget of its own, to leave time for later ones."""

    def __init__(self, tapped: TappedRun) -> None:
        self._tapped, self._count, self._budget = tapped, 0, Budget(_MOST_SECONDS)

    def run(self, changed: dict[int, mx.array], wanted: Iterable[int]) -> dict[int, mx.array]:
        """Return the wanted taps, lazily, when the changed ones have other arrays."""
        is_late = self._count >= _ALWAYS and not self._budget.left
        if is_late or self._count >= _MOST_REPLAYS:
            raise _TooCostly
        self._count += 1
        found = dict.fromkeys(wanted)
        size = sum(self._tapped.values[i].nbytes for i in (*found, *changed))
        limits.room_for_an_experiment().require(size)

        def edit(i: int, array: mx.array) -> mx.array:
            array = changed.get(i, array)
            if i in found:
                found[i] = array
            return array

        self._tapped.replay(edit)
        return found
