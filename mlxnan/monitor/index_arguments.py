"""Tells a guard which calls have labels or ids that it has not yet seen to be in range.

The check of a call's indices takes a partial replay. So a guard keeps, for each argument that
leads to a gather or a scatter, the interval that has passed, and later calls cost two reductions.
"""

from collections.abc import Hashable
from typing import Any

import mlx.core as mx
import numpy as np

from mlxnan.core.search import shortest_prefix
from mlxnan.graph import indexing, trees
from mlxnan.graph.nodes import Evaluation, Node, Var
from mlxnan.graph.walk import Visit, follow
from mlxnan.record.calls import Args, Kwargs
from mlxnan.silent import liveness
from mlxnan.silent.liveness import INTEGERS
from mlxnan.silent.spans import Screen, Span

_LARGEST = 2**31 - 1


class IndexArguments:
    """The intervals that have passed, by the shapes of a call's arguments and by position."""

    def __init__(self, shapeless: bool) -> None:
        self.may_have_any = True  # so that a function with none pays nothing
        self._shapeless = shapeless
        self._passed: dict[Hashable, dict[int, Span]] = {}

    def are_new(self, args: Args, kwargs: Kwargs) -> bool:
        """Return whether a call needs the check. This evaluates its integer arguments."""
        arrays = trees.arrays((args, kwargs))
        if (passed := self._passed.get(self._key(arrays))) is None:
            has_any = any(array.dtype in INTEGERS for array in arrays)
            self.may_have_any = has_any or bool(self._passed)
            return has_any
        for i, (low, high) in passed.items():
            least, greatest = _span(arrays[i])
            if least < low or greatest > high:
                return True
        return False

    def gathers(self, evaluation: Evaluation, count: int) -> dict[Visit, set[int]]:
        """Return the ops that are indexed by the first `count` operands, with their positions."""
        call, found = evaluation.graph.nodes[-1], {}

        def transfer(visit: Visit, given: list[Any]) -> set[int] | None:
            positions: set[int] = set().union(*filter(None, given))
            if positions and indexing.takes_indices(visit.node.op):
                found[visit] = positions
            is_float = mx.issubdtype(visit.node.outputs[0].dtype, mx.inexact)
            return None if is_float else positions

        integers = {var: {i} for i, var in enumerate(call.inputs[:count]) if var.dtype in INTEGERS}
        if integers:
            follow(evaluation.graph, integers, transfer)
        return found

    def add(self, evaluation: Evaluation, count: int, gathers: dict[Visit, set[int]]) -> None:
        """Note that a call has passed, and widen its intervals to what is sure to pass too."""
        call = evaluation.graph.nodes[-1]
        arrays = [evaluation.graph.inputs[var].array for var in call.inputs[:count]]
        positions: set[int] = set().union(*gathers.values())
        earlier = self._passed.get(key := self._key(arrays))
        if earlier is None or earlier.keys() != positions:
            earlier = _proven(evaluation, call, gathers, positions)
        spans = {i: (*_span(arrays[i]), *earlier.get(i, ())) for i in positions}
        self._passed[key] = {i: (min(ends), max(ends)) for i, ends in spans.items()}
        self.may_have_any = any(self._passed.values())

    def _key(self, arrays: list[mx.array]) -> Hashable:
        return len(arrays) if self._shapeless else tuple([array.shape for array in arrays])


def _span(array: mx.array) -> Span:
    values = np.asarray(array)
    return (int(values.min()), int(values.max())) if values.size else (0, 0)


def _proven(
    evaluation: Evaluation, call: Node, gathers: dict[Visit, set[int]], positions: set[int]
) -> dict[int, Span]:
    """Return intervals from 0 that interval analysis clears, as for an offset that only grows."""
    live = [top for top in liveness.behind([call], evaluation.wanted) if top.node is call]
    known: dict[Var, Any] = dict.fromkeys(call.inputs)

    def is_clear(highs: dict[int, int]) -> bool:
        for i in positions:
            call.inputs[i].span = 0, highs.get(i, 0)
        suspects = (Screen(known, True).suspects(top, may_evaluate=False) for top in live)
        return all(gathers.keys().isdisjoint(found.gathers) for found in suspects)

    if not positions or not is_clear({}):
        return {}
    highs = {i: shortest_prefix(_LARGEST, lambda n: not is_clear({i: n})) - 1 for i in positions}  # noqa: B023
    return {i: (0, high) for i, high in highs.items()} if is_clear(highs) else {}
