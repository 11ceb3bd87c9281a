"""Tells a guard which calls have labels or ids that it has not yet seen to be in range.

The check of a call's indices takes a partial replay. So a guard keeps, for each argument that
leads to a gather or a scatter, the interval that has passed, and later calls cost two reductions.
"""

from collections.abc import Hashable, Sequence
from typing import Any

import mlx.core as mx
import numpy as np

from mlxnan.checks.dtypes import INTEGERS
from mlxnan.core.search import shortest_prefix
from mlxnan.graph import indexing, trees
from mlxnan.graph.nodes import Call, Evaluation, Var
from mlxnan.graph.walk import Visit, follow
from mlxnan.record.calls import Args, Kwargs
from mlxnan.silent import liveness
from mlxnan.silent.inspection import Inspection
from mlxnan.silent.spans import Screen, Span

_LARGEST = 2**31 - 1
_MOST_MARKERS = 8
_FEW = 256  # elements, of which Python finds the least sooner than numpy
_CONSTANTS = int, float, str, type(None)
_ARRAYS_ONLY = frozenset({mx.array})


class IndexArguments:
    """The intervals that have passed, by the form of a call's arguments and by position."""

    def __init__(self, shapeless: bool) -> None:
        self.may_have_any = True  # so that a function with none pays nothing
        self.sees_new_traces = True  # `check` is called for each, so `are_new` need not look out
        self._shapeless = shapeless
        self._passed: dict[Hashable, dict[int, Span]] = {}
        # The names, shapes and dtypes of all operands of the trace for which they passed.
        self._operands: dict[Hashable, object] = {}
        # By position: what is out of range but masked, such as a label of -100.
        self._markers: dict[int, set[int]] = {}

    def are_new(self, args: Args, kwargs: Kwargs) -> bool:
        """Return whether a call needs the check. This evaluates its integer arguments."""
        key, arrays = self._form(args, kwargs)
        if (passed := self._passed.get(key)) is None:
            if any(array.dtype in INTEGERS for array in arrays):
                return True
            self._passed[key] = passed = {}
        for i, (low, high) in passed.items():
            least, greatest = self._span(arrays, i)
            if least < low or greatest > high:
                return True
        return False

    def check(self, call: Call, evaluation: Evaluation) -> Inspection | None:
        """Check a call that has not run, and return the inspection if an index is out of range."""
        key, arrays = self._form(*call)
        gathers, inspection = _gathers(evaluation, len(arrays)), None
        if gathers:
            inspection = Inspection(evaluation.graph, evaluation.wanted, only_indices=True)
            if inspection.bad_index is not None:
                return inspection
            for found in inspection.discarded:
                outside = set(np.unique(found.indices[found.outside]).tolist())
                for i in gathers.get(found.visit, ()):
                    if len(markers := outside | self._markers.get(i, set())) <= _MOST_MARKERS:
                        self._markers[i] = markers
        positions: set[int] = set().union(*gathers.values())
        trace, earlier = evaluation.graph.nodes[-1].trace, self._passed.get(key)
        assert trace is not None
        operands = list(trace.body.names.values()), trace.kinds  # a table in the state may shrink
        if earlier is None or earlier.keys() != positions or operands != self._operands.get(key):
            earlier, self._operands[key] = _proven(evaluation, gathers, positions), operands
        spans = {i: (*self._span(arrays, i), *earlier.get(i, ())) for i in positions}
        self._passed[key] = {i: (min(ends), max(ends)) for i, ends in spans.items()}
        self.may_have_any = any(self._passed.values()) or not self.sees_new_traces
        return None

    def _form(self, args: Args, kwargs: Kwargs) -> tuple[Hashable, Sequence[mx.array]]:
        """Return what selects the trace of a call, and its arrays."""
        if not kwargs and not self._shapeless and _ARRAYS_ONLY.issuperset(map(type, args)):
            return tuple([(array.shape, array.dtype) for array in args]), args
        leaves = trees.leaves((args, kwargs))
        arrays = [leaf for leaf in leaves if isinstance(leaf, mx.array)]
        constants = tuple([leaf for leaf in leaves if isinstance(leaf, _CONSTANTS)])
        forms = [(x.ndim if self._shapeless else x.shape, x.dtype) for x in arrays]
        return (constants, *kwargs, *forms), arrays

    def _span(self, arrays: Sequence[mx.array], i: int) -> Span:
        array, markers = arrays[i], self._markers.get(i)
        if array.ndim == 1 and 0 < array.size <= _FEW and not markers:
            few = sorted(array.tolist())
            return few[0], few[-1]
        values = np.asarray(array)
        values = values[~np.isin(values, list(markers))] if markers else values
        return (int(values.min()), int(values.max())) if values.size else (0, 0)


def _gathers(evaluation: Evaluation, count: int) -> dict[Visit, set[int]]:
    """Return the ops that are indexed by the first `count` operands, with their positions."""
    call, found = evaluation.graph.nodes[-1], {}

    def transfer(visit: Visit, given: list[Any]) -> set[int] | None:
        positions: set[int] = set().union(*filter(None, given))
        if positions and indexing.takes_indices(visit.node.op):
            found[visit] = positions
        is_float = all(mx.issubdtype(var.dtype, mx.inexact) for var in visit.node.outputs)
        return None if is_float else positions

    integers = {var: {i} for i, var in enumerate(call.inputs[:count]) if var.dtype in INTEGERS}
    if integers:
        follow(evaluation.graph, integers, transfer)
    return found


def _proven(
    evaluation: Evaluation, gathers: dict[Visit, set[int]], positions: set[int]
) -> dict[int, Span]:
    """Return intervals from 0 that interval analysis clears, as for an offset that only grows."""
    call = evaluation.graph.nodes[-1]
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
