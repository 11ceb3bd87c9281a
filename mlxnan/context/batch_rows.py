"""Finds the rows of the batch that fail alone, and those that fail only beside others."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import NamedTuple

import mlx.core as mx
import numpy as np

from mlxnan.checks import masks
from mlxnan.context import batch_axis
from mlxnan.context.batch_axis import BatchAxis
from mlxnan.core.search import earliest_enough
from mlxnan.graph import ops
from mlxnan.origin.births import Birth
from mlxnan.origin.search import BadElement, ReplayedFault
from mlxnan.replay.safety import crashing_op
from mlxnan.replay.symptom import newly_bad
from mlxnan.replay.tapped_run import Replays, until_out_of_replays, value_of
from mlxnan.report.report import Report
from mlxnan.report.sections.batch import Batch, RowInteraction

_MOST_ROWS_TRIED = 3


def add_batch(fault: ReplayedFault, report: Report) -> Report:
    """Add the failing rows, found by replays on batches made of some of the rows."""
    if fault.causal_path is None or report.origin is None or report.compile_only:
        return report
    origin = fault.causal_path.origin
    if origin.birth.earlier_origin is not None and report.origin.kind != "input":
        return report  # it was born in an earlier evaluation, whose batch is gone
    axis = batch_axis.find(fault.analysis, origin.birth.tap)
    if axis is None or crashing_op(fault.analysis.tapped.graph):
        return report
    search = _Search(fault, origin, axis)
    with until_out_of_replays():
        search.run()
    found = search.found
    return report.with_section(found if found.alone or found.company else None)


class _Search:
    """Delta debugging over the rows. `found` holds what the replays have shown so far."""

    def __init__(self, fault: ReplayedFault, origin: BadElement, axis: BatchAxis) -> None:
        self.origin, self.axis, self.tapped = origin, axis, fault.analysis.tapped
        self.subsets = _Subsets(fault, origin.birth, axis)
        self._fails = self.subsets.fails
        self.found = Batch(axis.size, ())

    def run(self) -> None:
        birth, size = self.origin.birth, self.axis.size
        if value_of(self.tapped, birth.tap) in self.axis.members and len(birth.mask) % size == 0:
            self._try_rows(np.flatnonzero(birth.mask.reshape(size, -1).any(axis=1)).tolist())
        else:
            self._search_rows()

    def _try_rows(self, bad: list[int]) -> None:
        """Try the bad rows of an origin that has the rows on its first axis."""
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
        """Return whether copies of a good row fail, as where a variance or a rank matters."""
        fails = True
        with until_out_of_replays():
            fails = self._fails(good[:1])
        return fails

    def _try(self, row: int, may_search: bool) -> None:
        """Try a row alone, then beside others. Only `may_search` looks for new ones."""
        found = self.found
        if self._fails([row], row):
            self.found = replace(found, alone=tuple(sorted((*found.alone, row))))
            return
        if may_search:
            self.found = replace(found, company=(RowInteraction(row, ()),))
            others = self._without([row])
            beside = earliest_enough(others, lambda some: self._fails([row, *some], row))
        else:
            first = found.company[0] if found.company else RowInteraction(row, ())
            beside = [first.row if other == row else other for other in first.beside]
            if not beside or not self._fails([row, *beside], row):
                return
        self._add_interaction(row, beside, at=row)

    def _search_rows(self) -> None:
        """Search the rows for an origin that mixes them, such as a loss."""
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
                self._add_interaction(row, beside, at=None)

    def _may_be_a_sum_of_copies(self) -> bool:
        """Return whether a row may fail only because the sum of its copies overflows."""
        tap = self.origin.birth.tap
        visit, value = self.tapped.taps[tap].visit, self.tapped.values.marks(tap)[self.origin.index]
        is_singular = visit is not None and ops.display_name(visit.node) in ops.DOMAINS
        return bool(masks.inf(value)) and not is_singular

    def _add_interaction(self, row: int, beside: list[int], at: int | None) -> None:
        only = not self._fails([row, *self._without([row, *beside])], at)
        known = [company for company in self.found.company if company.row != row]
        self.found = replace(self.found, company=(*known, RowInteraction(row, tuple(beside), only)))

    def _without(self, rows: Iterable[int]) -> list[int]:
        return sorted(set(range(self.axis.size)).difference(rows))


class _Outcome(NamedTuple):
    born: int  # bad elements at the origin
    spoiled: bool | None  # is a result bad? None if nothing asked


class _Subsets:
    """Replays on some rows. Copies of the first take the place of the rest."""

    def __init__(self, fault: ReplayedFault, birth: Birth, axis: BatchAxis) -> None:
        self._tapped, self._birth, self._axis = fault.analysis.tapped, birth, axis
        self._results = {self._tapped.results[var]: mask for var, mask in fault.alarming.items()}
        self._replays = Replays(self._tapped)
        self._blends: dict[int, mx.array] = {}
        self._outcomes: dict[tuple[int | None, bytes], _Outcome] = {}

    def fails(self, kept: Sequence[int], row: int | None = None) -> bool:
        """Return whether the origin is still bad, at `row` if given, and a result with it."""
        outcome = self._outcome(kept, row, needs_results=False)
        return bool(outcome.born and outcome.spoiled)

    def is_finite(self, kept: Sequence[int]) -> bool:
        return not self._outcome(kept, None, needs_results=True).spoiled

    def fails_more(self, kept: Sequence[int]) -> bool:
        """Return whether more of the origin is bad than with the whole batch."""
        return self._outcome(kept, None, needs_results=False).born > masks.count(self._birth.mask)

    def blend(self, good: list[int]) -> None:
        """From now on use distinct rows, made from these, in place of copies."""
        self._blends = {
            i: _blends(self._by_row(self._tapped.values[i]), good) for i in self._axis.given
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
        birth, born, spoiled = self._birth, None, False

        def bad(i: int, now: mx.array, guilty: mx.array) -> mx.array:
            before = self._tapped.values.marks(i)
            return newly_bad(now, before, guilty, lambda mask: self._arranged(mask, order))

        for piece in self._replays.stream(self._sources(order), {birth.tap, *self._results}):
            if (now := piece.get(birth.tap)) is not None and row is None:
                born = masks.count(bad(birth.tap, now, birth.mask))
            elif now is not None:
                born = masks.count(self._by_row(masks.bad(now) & birth.mask)[row])
            if born == 0 and not needs_results:
                return _Outcome(0, None)  # which often spares the backward pass
            results = self._tapped.nonfinite({i: piece[i] for i in piece if i in self._results})
            spoiled = spoiled or any(bad(i, piece[i], self._results[i]).any() for i in results)
            if spoiled and born is not None:
                break
        return _Outcome(born or 0, spoiled)

    def _sources(self, order: mx.array) -> dict[int, mx.array]:
        values = self._tapped.values.lazily(self._blends or self._axis.sources)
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
    """Return distinct rows, with each element between those of two good rows."""
    random = np.random.default_rng(0)
    one, other = (
        mx.take_along_axis(rows, mx.array(random.choice(good, rows.shape)), axis=0)
        for _ in range(2)
    )
    if not masks.is_float(rows):
        return one
    share = mx.array(random.random(rows.shape, np.float32))
    blend = (share * one + (1 - share) * other).astype(rows.dtype)
    return mx.where(masks.bad(blend), one, blend)
