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


class Origins:
    """Those that have been reported."""

    def __init__(self) -> None:
        self._known: set[Any] = set()
        self._asked: list[Any] = []

    def is_new(self, report: Report) -> bool:
        if new := (key := origin_key(report)) not in self._known:
            self._asked.append(key)
        return new

    def add(self, report: Report) -> None:
        """A wrong kernel gets its origin only after the question, so both answers are kept."""
        self._known.update(self._asked, [origin_key(report)])
        self._asked = []


class Policy:
    def __init__(self, on_nan: OnNan, capture: Folder = None, strict: bool = False) -> None:
        if on_nan == "skip":  # type: ignore[comparison-overlap]
            raise ValueError(
                "on_nan='skip' needs captured state to put back, so only mlxnan.compile takes it"
            )
        if not callable(on_nan) and on_nan not in ("raise", "warn"):
            raise ValueError(
                "on_nan must be 'raise', 'warn', a function or, for compile, 'skip', "
                f"and got {on_nan!r}"
            )
        self.on_nan, self.strict = on_nan, strict
        # Absolute, because the program may change directory.
        self.capture = None if capture is None else Path(capture).absolute()
        self.origins = Origins()

    def is_new(self, report: Report) -> bool:
        return self.on_nan != "warn" or self.origins.is_new(report)

    def act(self, report: Report) -> None:
        if callable(self.on_nan):
            self.on_nan(report)
        elif self.on_nan == "raise":
            raise NonFiniteError(report)
        else:
            self.origins.add(report)
            warnings.warn(f"\n{report}", RuntimeWarning, stacklevel=level_of_the_program())


def origin_key(report: Report) -> Any:
    if (place := report.origin) is None:
        return report.compile_only, tuple(result.name for result in report.results)
    return (place.op, place.phase, place.frame, place.module, place.input)
