"""Which rows of the batch fail, and in what company."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from mlxnan.report.model import Row, Section, json_fields
from mlxnan.report.words import listed

_LISTED = 6


@dataclass(frozen=True)
class RowInteraction:
    """A row that is finite alone, and rows beside which it is not."""

    row: int
    beside: tuple[int, ...]  # empty if the search ended first
    only: bool = False  # beside all the other rows it is finite


@dataclass(frozen=True)
class Batch(Section):
    """The bad rows of a batch, and whether each fails alone or only beside others."""

    json_field = "batch"

    size: int
    bad: tuple[int, ...]  # at the origin, or where that has no rows, those that the replays found
    alone: tuple[int, ...] = ()
    company: tuple[RowInteraction, ...] = ()
    rest_finite: bool | None = None  # without the bad rows

    def rows(self) -> Iterator[Row]:
        yield "Batch", [" ".join(self._sentences())]

    def short_rows(self) -> Iterable[Row]:
        """If every row is bad, none is worth a look."""
        return self.rows() if len(self.bad) < self.size or self.company else ()

    def as_json(self) -> dict[str, Any]:
        return json_fields(self, "size rows alone company rest_finite", rows=self.bad)

    def _sentences(self) -> Iterator[str]:
        told = len(self.alone) + len(self.company)
        if len(self.bad) == self.size and not self.company:
            shown = f", and {_rows(self.alone)} {_fail(self.alone)} alone" if self.alone else ""
            yield f"{'Both' if self.size == 2 else f'All {self.size:,}'} rows are bad{shown}."
            return
        if self.alone and self.rest_finite is None and not self.company:
            alone = listed(self.alone, _LISTED)
            yield f"Every row that was tried fails alone: {alone} of {self.size:,}."
            return
        if len(self.bad) > _LISTED:
            yield f"{len(self.bad):,} of {self.size:,} rows are bad at the origin."
        elif told < len(self.bad):
            verb = "is" if len(self.bad) == 1 else "are"
            yield f"{_rows(self.bad).capitalize()} {verb} bad at the origin."
        if self.alone:
            yield f"{_rows(self.alone).capitalize()} {_fail(self.alone)} alone."
        for beside, only in dict.fromkeys((c.beside, c.only) for c in self.company):
            rows = [c.row for c in self.company if (c.beside, c.only) == (beside, only)]
            yield f"{_rows(rows).capitalize()} {_fail(rows)} {_in_company(beside, only)}."
        if self.rest_finite and not self.company:
            rest = self.size - len(self.bad)
            yield f"The other {'row is' if rest == 1 else f'{rest:,} rows are'} finite."
        elif self.rest_finite is False and not self.company:
            yield "Without the bad rows, the batch still fails."


def _in_company(beside: tuple[int, ...], only: bool) -> str:
    if not beside:
        return "in this batch, but not among copies of itself"
    return f"only beside {_rows(beside)}" if only else f"beside {_rows(beside)}, but not alone"


def _fail(rows: Sequence[int]) -> str:
    return "fails" if len(rows) == 1 else "fail"


def _rows(rows: Sequence[int]) -> str:
    return f"{'row' if len(rows) == 1 else 'rows'} {listed(rows, _LISTED)}"
