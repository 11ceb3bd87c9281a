"""Which rows of the batch are bad, and in what company.

A recorded graph has its shapes baked in, so no row is cut out: a copy of another takes its place.
"""

from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import replace

import mlx.core as mx
import numpy as np

from mlxnan.diagnose import batch_axis, masks
from mlxnan.diagnose.batch_axis import BatchAxis
from mlxnan.diagnose.evidence import Evidence
from mlxnan.diagnose.origin import Culprit
from mlxnan.diagnose.reruns import Replays, TooCostly, may_crash
from mlxnan.diagnose.search import earliest_enough
from mlxnan.diagnose.weights import value_of
from mlxnan.report.batch import Batch, Company
from mlxnan.report.data import Report

_MOST_ROWS_TRIED = 3


def add_batch(evidence: Evidence, report: Report) -> Report:
    if evidence.finding is None or report.origin is None or report.compile_only:
        return report
    origin = evidence.finding.origin
    if origin.birth.story is not None and report.origin.kind != "input":
        return report  # it was born in an earlier evaluation, whose batch is gone
    axis = batch_axis.find(evidence.analysis, origin.birth.signal)
    if axis is None or may_crash(evidence.analysis.seen.graph):
        return report
    search = _Search(evidence, origin, axis)
    with suppress(TooCostly):
        search.run()
    found = search.found
    return replace(report, batch=found if found.alone or found.company else None)


class _Search:
    """`found` holds what the replays have shown so far."""

    def __init__(self, evidence: Evidence, origin: Culprit, axis: BatchAxis) -> None:
        self.evidence, self.origin, self.axis = evidence, origin, axis
        self.seen = evidence.analysis.seen
        self.replays = Replays(self.seen)
        self.has_rows = self._has_rows(origin.birth.signal)
        bad = np.flatnonzero(self._by_row(origin.birth.mask)).tolist() if self.has_rows else []
        self.found = Batch(axis.size, tuple(bad))
        self._blends: dict[int, mx.array] = {}  # to use in place of copies
        self._answers: dict[tuple[int | None, bytes], bool] = {}

    def run(self) -> None:
        if not self.has_rows:
            self._search_rows()
            return
        bad = self.found.bad
        guilty = self.origin.index[0] * self.axis.size // self.origin.birth.mask.shape[0]
        if good := self._without(bad):
            if self._fails(good):  # copies fail by themselves where distances or variances matter
                self._blends = {i: _blends(self._rows_of(i), good) for i in self.axis.given}
                self._answers.clear()
            if self._fails(good):
                return
            self.found = replace(self.found, rest_finite=True)
        self._try(guilty, may_search=True)
        if good or self.found.company:
            for row in [row for row in bad if row != guilty][: _MOST_ROWS_TRIED - 1]:
                self._try(row, may_search=False)

    def _try(self, row: int, may_search: bool) -> None:
        """Others than the guilty row may be harmless, so no company is sought for them."""
        found = self.found
        if self._fails([row], row):
            self.found = replace(found, alone=tuple(sorted((*found.alone, row))))
            return
        if may_search:
            self.found = replace(found, company=(Company(row, ()),))
            others = self._without([row])
            beside = earliest_enough(others, lambda some: self._fails([row, *some], row))
        else:
            first = found.company[0] if found.company else Company(row, ())
            beside = [first.row if other == row else other for other in first.beside]
            if not beside or not self._fails([row, *beside], row):
                return
        self._add_company(row, beside, at=row)

    def _search_rows(self) -> None:
        """For an origin that mixes the rows, such as a loss or the gradient of a weight."""
        size = self.axis.size
        if self._fails([0]) and self._fails([size - 1]):
            ends = 0, size - 1
            self.found = Batch(size, ends, ends, rest_finite=False if size > 2 else None)
            return
        rest, sets = list(range(size)), list[list[int]]()
        while len(sets) < _MOST_ROWS_TRIED and rest and (not sets or self._fails(rest)):
            sets.append(earliest_enough(rest, self._fails))
            rest = [row for row in rest if row not in sets[-1]]
        # Many copies of a row can overflow a sum that the row, there once, does not.
        if rest and not self._fails([rest[0], *sets[0]]):
            return
        self.found = Batch(
            size,
            tuple(sorted(rows[0] for rows in sets)),
            tuple(sorted(rows[0] for rows in sets if len(rows) == 1)),
            rest_finite=not self._fails(self._without(rows[0] for rows in sets)) if rest else None,
        )
        for row, *beside in sets:
            if beside and not self._fails([row]):
                self._add_company(row, beside, at=None)

    def _add_company(self, row: int, beside: list[int], at: int | None) -> None:
        only = not self._fails([row, *self._without([row, *beside])], at)
        known = [company for company in self.found.company if company.row != row]
        self.found = replace(self.found, company=(*known, Company(row, tuple(beside), only)))

    def _without(self, rows: Iterable[int]) -> list[int]:
        return sorted(set(range(self.axis.size)).difference(rows))

    def _has_rows(self, i: int) -> bool:
        is_member = value_of(self.seen, i) in self.axis.members
        return is_member and self.seen.values[i].shape[0] % self.axis.size == 0

    def _rows_of(self, i: int) -> mx.array:
        return self.seen.values[i].reshape(self.axis.size, -1)

    def _by_row(self, mask: mx.array) -> np.ndarray:
        return np.array(mask.reshape(self.axis.size, -1).any(axis=1))

    def _fails(self, kept: Sequence[int], row: int | None = None) -> bool:
        """Does it fail, at `row` if given, with copies of the first kept row for all others?"""
        order = np.full(self.axis.size, kept[0])
        order[list(kept)] = kept
        key = row, order.tobytes()
        if key not in self._answers:
            self._answers[key] = self._replay(mx.array(order), row)
        return self._answers[key]

    def _replay(self, order: mx.array, row: int | None) -> bool:
        seen, birth, size = self.seen, self.origin.birth, self.axis.size

        def arranged(array: mx.array) -> mx.array:
            if not array.ndim or not array.size or array.shape[0] % size:
                return array
            return array.reshape(size, -1)[order].reshape(array.shape)

        def newly_bad(i: int, guilty: mx.array) -> mx.array:
            harmless = masks.bad(seen.values[i]) & ~guilty
            return masks.bad(now[i]) & ~harmless & ~arranged(harmless)

        results = {seen.results[var]: mask for var, mask in self.evidence.alarming.items()}
        changed = {i: arranged(seen.values[i]) for i in self._blends or self.axis.sources}
        is_kept = (order == mx.arange(size))[:, None]
        for i, blends in self._blends.items():
            changed[i] = mx.where(is_kept, self._rows_of(i), blends).reshape(changed[i].shape)
        now = self.replays.run(changed, [birth.signal, *results])
        if row is not None:
            at_origin = self._by_row(masks.bad(now[birth.signal]) & birth.mask)[row]
        else:
            at_origin = newly_bad(birth.signal, birth.mask).any()
        # The results are evaluated only if they have to be, which often spares the backward pass.
        return bool(at_origin) and any(newly_bad(i, mask).any() for i, mask in results.items())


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
