"""What `on_nan` does with a report."""

import os
import time
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any, Literal, NoReturn

from mlxnan.failures import level_of_the_program
from mlxnan.monitor import peers
from mlxnan.monitor.output import first_news, say, text_of
from mlxnan.report.report import Report

OnNan = Literal["raise", "warn"] | Callable[[Report], object]
Folder = str | os.PathLike[str] | None


class NonFiniteError(FloatingPointError):
    """A result holds a NaN, or an Inf that the program did not mean. `report` says why."""

    def __init__(self, report: Report) -> None:
        super().__init__(report)
        self.report = report

    def __str__(self) -> str:
        return text_of(self.report)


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
        self.origins = Origins() if on_nan == "warn" else None  # None: every alarm is new
        self.took = 0.0  # seconds, for the last report, from when its origin was known
        self._since: float | None = None

    def is_new(self, report: Report) -> bool:
        new = self.origins is None or self.origins.is_new(report)
        if new and self._since is None:
            self._since = time.monotonic()
        return new

    def announce(self, report: Report) -> None:
        """Write the finding to stderr, in case the process does not outlive the experiments."""
        if not callable(self.on_nan):
            say(first_news(report))

    def act(self, report: Report) -> None:
        if self.on_nan == "raise":
            self.raise_(report)
        if self.origins is not None:
            self.origins.add(report)
        report = self._ready(report)
        try:
            if callable(self.on_nan):
                self.on_nan(report)
            else:
                warnings.warn(f"\n{text_of(report)}", RuntimeWarning, level_of_the_program())
        except Exception:
            peers.wait_at_exit(report, self.took)
            raise

    def raise_(self, report: Report) -> NoReturn:
        report = self._ready(report)
        peers.wait_at_exit(report, self.took)
        raise NonFiniteError(report)

    def _ready(self, report: Report) -> Report:
        now = time.monotonic()
        self.took, self._since = now - (self._since or now), None
        return peers.labelled(report)


def origin_key(report: Report) -> Any:
    if (place := report.origin) is None:
        return report.compile_only, tuple(result.name for result in report.results)
    return (place.op, place.phase, place.frame, place.module, place.input)
