"""Where the origin's operand went wrong while it was finite, and where it came in as data."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Literal

from mlxnan.core.source import Place
from mlxnan.report.model import Row, Section, place_json
from mlxnan.report.words import at, number

UpstreamCause = Literal[
    "cancellation",
    "underflow",
    "rounding",
    "wrap",
    "empty-selection",
    "schedule",
    "mask",
    "data",
    "factorization",
]
_TITLES = {
    "cancellation": "{dtype} cancellation in {op}",
    "underflow": "{dtype} underflow in {op}",
    "rounding": "{dtype} rounding in {op}",
    "wrap": "{dtype} wraparound in {op}",
    "empty-selection": "an empty selection{at}",
    "schedule": "a schedule past its end{at}",
    "mask": "a mask too large for its dtype{at}",
    "data": "a value from a file",
    "factorization": "a failed Cholesky factorization{at}",
}
_SENTENCES = {
    "cancellation": "Nearly equal terms cancel, and rounding leaves {value}.{exact}",
    "underflow": "The value is too small for {dtype}, and becomes {value}.{exact}",
    "rounding": "The value rounds to {value} in {dtype}.{exact}",
    "wrap": "The value does not fit {dtype}, and wraps around to {value}.{exact}",
    "empty-selection": "This leaves nothing to count or to weigh.",
    "schedule": "The schedule has run out{count}, and gives {value}.",
    "mask": "The mask's {value} is too large for the dtype that it meets, where it is -inf.",
    "data": "The {value} was already in the file.",
    "factorization": "The matrix is not positive definite in {dtype}, so its factor is wrong.",
}


@dataclass(frozen=True)
class Upstream(Section):
    """The op at which the operand went wrong. A replay with it put right has no such fault."""

    json_field = "upstream"

    cause: UpstreamCause
    place: Place
    exact: float | None = None  # what float64 gives, where rounding is to blame
    constant: float | None = None  # of a mask, the count that a schedule has reached, or a jitter
    is_earlier: bool = False  # it is in an earlier evaluation than the fault
    eigenvalues: tuple[float, float] | None = None  # the least and the greatest, for a factor

    @property
    def title(self) -> str:
        """What a headline calls it."""
        place = self.place
        op = "the data" if place.op == "input" else place.op
        op = f"{place.module} ({op})" if place.module else op
        return _TITLES[self.cause].format(dtype=place.dtype, op=op, at=at(place.frame))

    @property
    def finding(self) -> str:
        """The words under its source line."""
        place = self.place
        if self.cause == "empty-selection":
            if place.count in (0, 1, math.prod(place.shape)):
                where = f" for {list(place.index)}" if place.count == 1 and place.shape else ""
                return f"nothing is selected{where}"
            return f"nothing is selected in a group of {place.count:,}, as at {list(place.index)}"
        where = f" at {list(place.index)}" if place.shape else ""
        exact = "" if self.exact is None else f", not {self._exact}"
        return f"{place.input or place.op}: {place.value}{where}{exact}"

    @property
    def _exact(self) -> str:
        """The exact value, as a distance from the rounded one where the two would look alike."""
        assert self.exact is not None
        if abs(self.exact) == 1e-300:
            return "a number under 1e-300"
        nearest = float(self.place.value.replace(",", ""))
        if number(self.exact) != number(nearest) or abs(gap := self.exact - nearest) > 1e-5:
            return number(self.exact) if self.cause != "rounding" else f"{self.exact:.12g}"
        if number(nearest) != self.place.value:  # it is past the edge, by the last digits
            return f"{self.exact:.12g}"
        if abs(gap) < 2e-12:
            return f"just {'under' if gap < 0 else 'over'} {self.place.value}"
        return f"{self.place.value} {'-' if gap < 0 else '+'} {abs(gap):.3g}"

    @property
    def why(self) -> str:
        """Its cause, as sentences."""
        place = self.place
        exact = "" if self.exact is None else f" Exact arithmetic gives {self._exact}."
        count = f" at step {number(self.constant)}" if self.constant else ""
        text = _SENTENCES[self.cause].format(
            value=place.value, dtype=place.dtype, exact=exact, count=count
        )
        if place.operands and self.cause in ("cancellation", "wrap", "empty-selection"):
            text += f" The operands are {' and '.join(place.operands[:2])}."
        if self.eigenvalues is not None:
            text += " Its eigenvalues run from {:.3g} to {:.3g}".format(*self.eigenvalues)
            if self.constant is None:
                text += ", which is more than its own rounding explains."
            else:
                text += f". With {self.constant:g} added to its diagonal, it can be factored."
        return text + (" That was in an earlier evaluation." if self.is_earlier else "")

    def rows(self) -> Iterator[Row]:
        """Yield none: its row goes before that of the origin."""
        yield from ()

    def as_json(self) -> dict[str, Any]:
        exact = None if self.exact is None else f"{self.exact:.15g}"
        return place_json(self.place) | {"cause": self.cause, "exact": exact, "why": self.why}


@dataclass(frozen=True)
class DataSource(Section):
    """The argument or file in which the guilty value came."""

    json_field = "data"

    input: str | None
    row: int | None
    index: tuple[int, ...]
    file: str | None
    value: str

    def rows(self) -> Iterator[Row]:
        what = " in ".join(filter(None, (self.input, self.file)))
        row = "" if self.row is None else f"row {self.row:,} of "
        where = f", at {list(self.index)}" if len(self.index) > 1 else ""
        yield "Data", [f"The {self.value} came in as {row}{what}{where}."]
