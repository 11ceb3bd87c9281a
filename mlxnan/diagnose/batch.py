"""Which rows of the batch are bad, and in what company."""

from collections.abc import Iterable
from dataclasses import replace

import numpy as np

from mlxnan.diagnose import batch_axis, knowledge, masks
from mlxnan.diagnose.batch_axis import BatchAxis
from mlxnan.diagnose.evidence import Evidence
from mlxnan.diagnose.lineage import value_of
from mlxnan.diagnose.origin import Culprit
from mlxnan.diagnose.reruns import crashing_op, while_answered
from mlxnan.diagnose.search import earliest_enough
from mlxnan.diagnose.subsets import Subsets
from mlxnan.report.batch import Batch, Company
from mlxnan.report.whole import Report

_MOST_ROWS_TRIED = 3


def add_batch(evidence: Evidence, report: Report) -> Report:
    if evidence.finding is None or report.origin is None or report.compile_only:
        return report
    origin = evidence.finding.origin
    if origin.birth.story is not None and report.origin.kind != "input":
        return report  # it was born in an earlier evaluation, whose batch is gone
    axis = batch_axis.find(evidence.analysis, origin.birth.signal)
    if axis is None or crashing_op(evidence.analysis.seen.graph):
        return report
    search = _Search(evidence, origin, axis)
    with while_answered():
        search.run()
    found = search.found
    return replace(report, batch=found if found.alone or found.company else None)


class _Search:
    """`found` holds what the replays have shown so far."""

    def __init__(self, evidence: Evidence, origin: Culprit, axis: BatchAxis) -> None:
        self.origin, self.axis, self.seen = origin, axis, evidence.analysis.seen
        self.subsets = Subsets(evidence, origin.birth, axis)
        self._fails = self.subsets.fails
        self.found = Batch(axis.size, ())

    def run(self) -> None:
        birth, size = self.origin.birth, self.axis.size
        if value_of(self.seen, birth.signal) in self.axis.members and len(birth.mask) % size == 0:
            self._try_rows(np.flatnonzero(birth.mask.reshape(size, -1).any(axis=1)).tolist())
        else:
            self._search_rows()

    def _try_rows(self, bad: list[int]) -> None:
        """For an origin that has the rows on its first axis."""
        guilty = self.origin.index[0] * self.axis.size // len(self.origin.birth.mask)
        self.found = replace(self.found, bad=tuple(bad))
        if good := self._without(bad):
            if self._copies_fail(good):
                self.subsets.blend(good)
            self.found = replace(self.found, rest_finite=self.subsets.is_finite(good))
            if self._fails(good) or self._fails(good[:1]):
                return
        self._try(guilty, may_search=True)
        if good or self.found.company:
            for row in [row for row in bad if row != guilty][: _MOST_ROWS_TRIED - 1]:
                self._try(row, may_search=False)

    def _copies_fail(self, good: list[int]) -> bool:
        """They do where distances, variances or the rank of the batch matter."""
        fails = True
        with while_answered():
            fails = self._fails(good[:1])
        return fails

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
            # One row leaves more experts idle than the batch did, which is not that row's fault.
            if not self._may_be_a_sum_of_copies() and not self.subsets.fails_more([0]):
                self.found = Batch(size, (0, size - 1), (0, size - 1))
            return
        rest, sets = list(range(size)), list[list[int]]()
        while len(sets) < _MOST_ROWS_TRIED and rest and (not sets or self._fails(rest)):
            sets.append(earliest_enough(rest, self._fails))
            rest = [row for row in rest if row not in sets[-1]]
        # Many copies of a row can overflow a sum that the row, there once, does not.
        if rest and not self._fails([rest[0], *sets[0]]):
            return
        if len(sets[0]) > 1 and self._fails(self._without(sets[0][:1])):
            sets[0].reverse()  # an outlier needs some other row, and any will do
        others = self._without(rows[0] for rows in sets)
        self.found = Batch(
            size,
            tuple(sorted(rows[0] for rows in sets)),
            tuple(sorted(rows[0] for rows in sets if len(rows) == 1)),
            rest_finite=self.subsets.is_finite(others) if others else None,
        )
        for row, *beside in sets:
            if beside and not self._fails([row]):
                self._add_company(row, beside, at=None)

    def _may_be_a_sum_of_copies(self) -> bool:
        """A row stands alone as a batch of its copies, whose sum overflows where it does not."""
        signal = self.origin.birth.signal
        visit, value = self.seen.signals[signal].visit, self.seen.values[signal][self.origin.index]
        is_pole = visit is not None and knowledge.name(visit.node) in knowledge.DOMAINS
        return bool(masks.inf(value)) and not is_pole

    def _add_company(self, row: int, beside: list[int], at: int | None) -> None:
        only = not self._fails([row, *self._without([row, *beside])], at)
        known = [company for company in self.found.company if company.row != row]
        self.found = replace(self.found, company=(*known, Company(row, tuple(beside), only)))

    def _without(self, rows: Iterable[int]) -> list[int]:
        return sorted(set(range(self.axis.size)).difference(rows))
