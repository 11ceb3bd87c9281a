"""What `mlxnan plan` and the process of each run pass to each other, in a private folder."""

import pickle
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from mlxnan.report.plan import Outcome

MOST_RUNS = 3


@dataclass(frozen=True)
class Round:
    """One run of the program, with the outcome of the one before."""

    folder: Path
    tolerance: float
    seconds: float
    number: int = 1
    last: Outcome | None = None

    def after(self, outcome: Outcome) -> "Round":
        return replace(self, number=self.number + 1, last=outcome)

    def save(self) -> None:
        self.put("round", self)

    @staticmethod
    def load(folder: Path) -> "Round":
        turn: Round = pickle.loads((folder / "round").read_bytes())
        return turn

    def put(self, name: str, value: object) -> None:
        (self.folder / name).write_bytes(pickle.dumps(value))

    def get(self, name: str) -> Any:
        return pickle.loads((self.folder / name).read_bytes())

    def save_outcome(self, outcome: Outcome) -> None:
        self.put(f"outcome-{self.number}", outcome)

    def outcome(self) -> Outcome | None:
        """Return the outcome that this run saved, if it came so far."""
        name = f"outcome-{self.number}"
        return self.get(name) if (self.folder / name).exists() else None
