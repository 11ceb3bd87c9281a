"""How far a diagnosis goes, and how far back it looks."""

from dataclasses import dataclass
from pathlib import Path

from mlxnan.graph.nodes import Trace
from mlxnan.record import past


@dataclass(frozen=True)
class Effort:
    budget: float = 90  # seconds, for the experiments that build kernels
    repro: Path | None = None  # the folder for a reproducer
    # The traces of the process that made a capture. None for this process and its own.
    earlier: tuple[Trace, ...] | None = None

    @property
    def traces(self) -> list[Trace]:
        return list(past.traces if self.earlier is None else self.earlier)


USUAL_EFFORT = Effort()
