"""A fault that leaves every result finite, and the op that hides it."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

from mlxnan.core.source import Frame, Place
from mlxnan.report.model import Row, Section
from mlxnan.report.words import at, counted

SilentKind = Literal[
    "index", "swallowed", "no-finite-logit", "tested", "compared", "overflow", "unsolvable"
]
_COMPARISONS = {
    **{"lt": "less", "le": "less_equal", "gt": "greater", "ge": "greater_equal"},
    **{"eq": "equal", "ne": "not_equal"},
}
_OUTCOMES = {
    "swallowed": "What it gives is meaningless.",
    "tested": "No result shows the value itself.",
    "compared": "A comparison with NaN is False.",
    "overflow": "It gives finite values, which a replay in a wider dtype shows to be wrong.",
    "unsolvable": "It raises for that, or ends the process.",
}


@dataclass(frozen=True)
class Silent(Section):
    """The op that hides a fault, and the elements of its operand that are bad."""

    json_field = "silent"

    kind: SilentKind
    op: str
    frame: Frame | None
    module: str | None
    shape: tuple[int, ...]  # of the operand: the indices, or what holds the NaN
    count: int  # of its elements that are at fault
    index: tuple[int, ...]  # of the first of them
    value: str  # there
    low: int | None = None  # an index must be at least this,
    bound: int | None = None  # and below this

    @staticmethod
    def at(
        kind: SilentKind, op: Place, low: int | None = None, bound: int | None = None
    ) -> "Silent":
        """Return the section for an op and the elements of its operand that are at fault."""
        facts = (
            _COMPARISONS.get(op.op, op.op),
            op.frame,
            op.module,
            op.shape,
            op.count,
            op.index,
            op.value,
        )
        return Silent(kind, *facts, low, bound)

    def rows(self) -> Iterator[Row]:
        if self.kind == "index":  # it is the origin itself, so the report has said it all
            return
        op = f"{self.op}{at(self.frame)}" + (f" in {self.module}" if self.module else "")
        if self.kind == "no-finite-logit":
            yield "Silent", [f"{op} draws from a row with no finite logit, at {list(self.index)}."]
            return
        what = "NaN" if self.value == "nan" else "Inf"
        size = counted(math.prod(self.shape), "value")
        share = f" in {self.count:,} of {size}, the first at {list(self.index)}"
        what += share if self.shape else ""
        yield "Silent", [f"{op} gets {what}. {_OUTCOMES[self.kind]}"]
