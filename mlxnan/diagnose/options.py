"""How far a diagnosis goes, and how far back it looks."""

from dataclasses import dataclass
from pathlib import Path

from mlxnan.core.budget import DEFAULT_SECONDS, Budget
from mlxnan.diagnose.fault import Fault
from mlxnan.graph.nodes import Trace
from mlxnan.record import traces
from mlxnan.replay.limits import bearable_budget


@dataclass(frozen=True)
class DiagnosisOptions:
    """What `--budget` and `--repro` ask for."""

    seconds: float = DEFAULT_SECONDS  # for each fault
    repro: Path | None = None  # the folder for a reproducer
    # The traces of the process that made a capture. None for this process and its own.
    earlier: tuple[Trace, ...] | None = None

    @property
    def traces(self) -> list[Trace]:
        """The traces that were made before the fault, whose kernels may have spoiled its own."""
        return list(traces.process_traces if self.earlier is None else self.earlier)

    def budget_for(self, fault: Fault) -> Budget:
        """Return the budget of a fault's diagnosis, which began with the search for its origin."""
        return bearable_budget(self.seconds, fault.started)


DEFAULT_OPTIONS = DiagnosisOptions()
