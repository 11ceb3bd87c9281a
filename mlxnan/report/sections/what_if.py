"""How a replay of a capture differed from the run that made it, and what came of that."""

from collections.abc import Iterator
from dataclasses import dataclass

from mlxnan.core.source import Frame
from mlxnan.report.model import Row, Section
from mlxnan.report.words import at


@dataclass(frozen=True)
class Disagreement:
    """The first op that gives something else here than where the capture was made."""

    op: str
    phase: str
    frame: Frame | None
    module: str | None
    index: tuple[int, ...] | None  # None if only ranges could be compared, not the same operands
    there: str
    here: str

    def sentence(self, there: str, here: str) -> str:
        """Return it in words, given the names of the two platforms."""
        op = f"the gradient of {self.op}" if self.phase == "backward" else self.op
        where = op + (f" in {self.module}" if self.module else "") + at(self.frame)
        index = f" at {list(self.index)}" if self.index else ""
        how = "on the same inputs" if self.index is not None else "by the ranges of their results"
        return (
            f"The first op that disagrees, {how}, is {where}. It gives {self.there}{index} "
            f"with {there}, and {self.here} with {here}."
        )


@dataclass(frozen=True)
class WhatIf(Section):
    """The changes that a capture was replayed with, and whether its fault stayed."""

    json_field = "what_if"

    changes: tuple[str, ...]  # such as "in float32"
    stays: bool  # a fault is found again
    same_origin: bool
    there: str  # the MLX and the device of the capture
    here: str
    disagreement: Disagreement | None = None

    def rows(self) -> Iterator[Row]:
        outcome = "stays" if self.same_origin else "moves to another origin"
        changes = ", ".join(self.changes) or "as captured"
        yield "What if", [f"Replayed {changes}, the fault {outcome if self.stays else 'is gone'}."]
        if self.disagreement is not None:
            yield "Differs", [self.disagreement.sentence(self.there, self.here)]
