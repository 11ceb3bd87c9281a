"""What `on_nan` does with a report."""

import os
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any, Literal

from mlxnan.failures import level_of_the_program
from mlxnan.report.data import Report

OnNan = Literal["raise", "warn"] | Callable[[Report], object]
Folder = str | os.PathLike[str] | None


class NonFiniteError(FloatingPointError):
    """A result holds a NaN, or an Inf that the program did not mean. `report` says why."""

    def __init__(self, report: Report) -> None:
        super().__init__(report)
        self.report = report

    def __str__(self) -> str:
        return str(self.report)


NonFiniteError.__module__ = "mlxnan"


class Policy:
    def __init__(self, on_nan: OnNan, capture: Folder = None, strict: bool = False) -> None:
        if not callable(on_nan) and on_nan not in ("raise", "warn"):
            raise ValueError(f"on_nan must be 'raise', 'warn' or a function, and got {on_nan!r}")
        self.on_nan, self.strict = on_nan, strict
        # Absolute, because the program may change directory.
        self.capture = None if capture is None else Path(capture).absolute()
        self._warned: set[Any] = set()

    def is_new(self, report: Report) -> bool:
        return self.on_nan != "warn" or origin_key(report) not in self._warned

    def act(self, report: Report) -> None:
        if callable(self.on_nan):
            self.on_nan(report)
        elif self.on_nan == "raise":
            raise NonFiniteError(report)
        else:
            self._warned.add(origin_key(report))
            warnings.warn(f"\n{report}", RuntimeWarning, stacklevel=level_of_the_program())


def origin_key(report: Report) -> Any:
    place = report.origin
    return place and (place.op, place.phase, place.frame, place.module, place.input)
