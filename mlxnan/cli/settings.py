"""What the options of a command ask of a supervised run."""

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Literal

from mlxnan.cli.report_file import ReportFile
from mlxnan.core.budget import DEFAULT_SECONDS

if TYPE_CHECKING:
    from mlxnan.diagnose.options import DiagnosisOptions


@dataclass(frozen=True)
class Settings:
    json: ReportFile | None = None
    html: ReportFile | None = None
    budget: float = DEFAULT_SECONDS
    repro: Path | None = None
    capture: Path | None = None
    on_nan: Literal["raise", "warn"] = "raise"
    strict: bool = True
    pdb: bool = False
    verbose: bool = False

    def diagnosis_options(self) -> "DiagnosisOptions":
        """Return the options of a diagnosis. This imports MLX."""
        from mlxnan.diagnose.options import DiagnosisOptions

        return DiagnosisOptions(self.budget, self.repro)
