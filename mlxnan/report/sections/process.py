"""The child process that a report comes from."""

from collections.abc import Iterator
from dataclasses import dataclass

from mlxnan.report.model import Row, Section


@dataclass(frozen=True)
class Process(Section):
    """A process that the program started."""

    json_field = "process"

    pid: int
    command: str  # in short, or the name that `multiprocessing` gave it

    def rows(self) -> Iterator[Row]:
        yield "Process", [f"In child process {self.pid}: {self.command}"]
