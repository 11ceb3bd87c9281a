"""Which rank of a distributed job a report is of, and whether the fault was born there."""

from collections.abc import Iterator
from dataclasses import dataclass

from mlxnan.report.model import Row, Section


@dataclass(frozen=True)
class Ranks(Section):
    """This process's rank, and how the fault reached it."""

    json_field = "ranks"

    rank: int | None = None  # None if no known launcher started the process
    size: int | None = None
    born_here: bool | None = None  # None without an origin
    collective: str | None = None  # through which it arrived

    def rows(self) -> Iterator[Row]:
        if self.rank is None:
            return
        this = f"rank {self.rank} of {self.size}"
        if self.born_here:
            yield "Ranks", [f"It was born here, on {this}."]
        elif self.collective:
            yield "Ranks", [f"This is {this}. A rank that made it names the line."]
