"""How far a diagnosis goes, and how far back it looks."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path

from mlxnan.core.budget import Budget
from mlxnan.graph.nodes import Trace
from mlxnan.record import trace_log
from mlxnan.report.report import Report


@dataclass(frozen=True)
class DiagnosisOptions:
    budget: Budget = field(default_factory=Budget)
    repro: Path | None = None  # the folder for a reproducer
    # The traces of the process that made a capture. None for this process and its own.
    earlier: tuple[Trace, ...] | None = None

    # Gets the report once the origin is known, before any optional experiment starts.
    on_origin: Callable[[Report], object] = lambda report: None

    @property
    def traces(self) -> list[Trace]:
        return list(trace_log.traces if self.earlier is None else self.earlier)

    def restarted(self) -> "DiagnosisOptions":
        """Return the same with a whole budget, for a diagnosis that starts now."""
        return replace(self, budget=Budget(self.budget.seconds))
