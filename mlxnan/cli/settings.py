"""What the options of a command ask of a supervised run."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from mlxnan.cli.report_file import ReportFile
from mlxnan.inquiry.effort import Effort


@dataclass(frozen=True)
class Settings:
    json: ReportFile | None = None
    html: ReportFile | None = None
    effort: Effort = field(default_factory=Effort)
    capture: Path | None = None
    on_nan: Literal["raise", "warn"] = "raise"
    strict: bool = True
    pdb: bool = False
