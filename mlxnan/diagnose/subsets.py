"""Replays a graph on some rows of its batch.

A recorded graph has its shapes baked in, so no row is cut out: a copy of another takes its place.
"""

from collections.abc import Sequence
from typing import NamedTuple

import mlx.core as mx
import numpy as np

from mlxnan.diagnose import masks
from mlxnan.diagnose.batch_axis import BatchAxis
from mlxnan.diagnose.births import Birth
from mlxnan.diagnose.evidence import Evidence
from mlxnan.diagnose.reruns import Replays


class _Outcome(NamedTuple):
    born: int  # bad elements at the origin
    spoiled: bool | None  # is a result bad? None if nothing asked


class Subsets:
    """The first of the rows that are kept is the one that is copied."""

    def __init__(self, evidence: Evidence, birth: Birth, axis: BatchAxis) -> None:
        self._seen, self._birth, self._axis = evidence.analysis.seen, birth, axis
        self._results = {self._seen.results[var]: mask for var, mask in evidence.alarming.items()}
        self._replays = Replays(self._seen)
        self._blends: dict[int, mx.array] = {}
        self._outcomes: dict[tuple[int | None, bytes], _Outcome] = {}

    def fails(self, kept: Sequence[int], row: int | None = None) -> bool:
        """Is the origin still bad, at `row` if given, and a result with it?"""
        outcome = self._outcome(kept, row, needs_results=False)
        return bool(outcome.born and outcome.spoiled)

    def is_finite(self, kept: Sequence[int]) -> bool:
        return not self._outcome(kept, None, needs_results=True).spoiled

    def fails_more(self, kept: Sequence[int]) -> bool:
        """Is more of the origin bad than with the whole batch?"""
        return self._outcome(kept, None, needs_results=False).born > masks.count(self._birth.mask)

    def blend(self, good: list[int]) -> None:
        """From now on use distinct rows, made from these, in place of copies."""
        self._blends = {
            i: _blends(self._by_row(self._seen.values[i]), good) for i in self._axis.given
        }
        self._outcomes.clear()

    def _by_row(self, array: mx.array) -> mx.array:
        return array.reshape(self._axis.size, -1)

    def _outcome(self, kept: Sequence[int], row: int | None, needs_results: bool) -> _Outcome:
        order = np.full(self._axis.size, kept[0])
        order[list(kept)] = kept
        key = row, order.tobytes()
        known = self._outcomes.get(key)
        if known is None or (needs_results and known.spoiled is None):
            known = self._outcomes[key] = self._replay(mx.array(order), row, needs_results)
        return known

    def _replay(self, order: mx.array, row: int | None, needs_results: bool) -> _Outcome:
        birth = self._birth
        now = self._replays.run(self._sources(order), [birth.signal, *self._results])

        mx.eval(now[birth.signal])  # so that MLX refuses here if it does, and not inside numpy

        def newly_bad(i: int, guilty: mx.array) -> mx.array:
            harmless = masks.bad(self._seen.values[i]) & ~guilty
            return masks.bad(now[i]) & ~harmless & ~self._arranged(harmless, order)

        if row is None:
            born = masks.count(newly_bad(birth.signal, birth.mask))
        else:
            born = masks.count(self._by_row(masks.bad(now[birth.signal]) & birth.mask)[row])
        if not born and not needs_results:
            return _Outcome(0, None)  # which often spares the backward pass
        return _Outcome(born, any(newly_bad(i, mask).any() for i, mask in self._results.items()))

    def _sources(self, order: mx.array) -> dict[int, mx.array]:
        values = self._seen.values
        if not self._blends:
            return {i: self._arranged(values[i], order) for i in self._axis.sources}
        is_kept = (order == mx.arange(self._axis.size))[:, None]
        return {
            i: mx.where(is_kept, self._by_row(values[i]), blends).reshape(values[i].shape)
            for i, blends in self._blends.items()
        }

    def _arranged(self, array: mx.array, order: mx.array) -> mx.array:
        has_rows = array.ndim and array.size and array.shape[0] % self._axis.size == 0
        return self._by_row(array)[order].reshape(array.shape) if has_rows else array


def _blends(rows: mx.array, good: list[int]) -> mx.array:
    """Rows that differ from one another, with each element between those of two good rows."""
    random = np.random.default_rng(0)
    one, other = (
        mx.take_along_axis(rows, mx.array(random.choice(good, rows.shape)), axis=0) for _ in "12"
    )
    if not masks.is_float(rows):
        return one
    share = mx.array(random.random(rows.shape, np.float32))
    blend = (share * one + (1 - share) * other).astype(rows.dtype)
    return mx.where(masks.bad(blend), one, blend)
