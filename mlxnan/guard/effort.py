"""How far a diagnosis goes."""

from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Effort:
    budget: float = 90  # seconds, for the experiments that build kernels
    repro: Path | None = None  # the folder for a reproducer


USUAL_EFFORT = Effort()
