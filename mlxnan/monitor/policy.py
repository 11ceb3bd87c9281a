"""What `on_nan` does with a report."""

import os
import time
import traceback
import warnings
from collections.abc import Callable, Hashable
from dataclasses import replace
from pathlib import Path
from typing import Literal, NoReturn

from mlxnan.core import notebook, ranks
from mlxnan.core.source import Frame, Place
from mlxnan.diagnose.fault import Fault
from mlxnan.diagnose.saved_capture import CaptureFolder
from mlxnan.failures import level_of_the_program
from mlxnan.history.divergence import Finding
from mlxnan.monitor import peers
from mlxnan.monitor.output import say, text_of
from mlxnan.report import wording
from mlxnan.report.report import Report
from mlxnan.report.words import location

OnNan = Literal["raise", "warn", "skip"] | Callable[[Report], object]
Folder = str | os.PathLike[str] | None


class NonFiniteError(FloatingPointError):
    """A result holds a NaN, or an Inf that the program did not mean.

    Attributes:
        report: The `Report`, whose short text is the error's message.

    Example:
        >>> try:
        ...     mlxnan.compile(mx.log)(mx.array(-1.0))
        ... except mlxnan.NonFiniteError as error:
        ...     print(error.report.headline)
        NaN in log
    """

    def __init__(self, report: Report) -> None:
        super().__init__(report)
        self.report = report

    def __str__(self) -> str:
        # A traceback puts our name before the headline, which has to leave room for it.
        name = "mlxnan.NonFiniteError:"
        named = replace(self.report, headline=f"{name} {self.report.headline}")
        return text_of(named).removeprefix(name).lstrip(" ")

    def _render_traceback_(self) -> list[str]:
        """Return what IPython shows in place of a traceback."""
        lines = text_of(self.report).splitlines()
        failed = self if self.__context__ is None else self.__context__
        entries = traceback.extract_tb(failed.__traceback__)
        if cells := [entry for entry in entries if notebook.cell_number(entry.filename)]:
            frame = Frame(cells[-1].filename, cells[-1].lineno or 0, cells[-1].name)
            lines += ["", f"Raised at {location(frame)}: {cells[-1].line}"]
        if failed is not self:
            lines.append(f"{type(failed).__name__}: {failed}")
        return lines


NonFiniteError.__module__ = "mlxnan"


class Policy:
    """The arguments `on_nan`, `capture` and `strict`, and the origins that were reported."""

    def __init__(self, on_nan: OnNan, capture: Folder = None, strict: bool = False) -> None:
        if not callable(on_nan) and on_nan not in ("raise", "warn", "skip"):
            raise ValueError(
                f"on_nan must be 'raise', 'warn', 'skip' or a function, and got {on_nan!r}"
            )
        if not isinstance(capture, (str, os.PathLike, type(None))):
            raise TypeError(f"capture must be the path of a folder, or None, and got {capture!r}")
        self.on_nan, self.strict = on_nan, strict
        # Absolute, because the program may change directory.
        self.captures = None if capture is None else CaptureFolder(Path(capture).absolute())
        self.reports_once = on_nan in ("warn", "skip")  # for each origin
        self.skips_steps = on_nan == "skip"
        self.is_stopping = False  # it skips, but the step of this alarm cannot be undone
        self.origin_line = OriginLine()
        # Gets the first report, before any experiment. A function of the user's takes no output.
        self.on_origin: Callable[[Report], object] | None = (
            None if callable(on_nan) else self.origin_line
        )
        self.took = 0.0  # seconds, for the last diagnosis
        self._reported: set[Hashable] = set()
        self._climbs: set[Hashable] = set()  # that were reported

    def notice_fault(self, fault: Fault, climb: Callable[[], Finding | None]) -> None:
        """Take note of a fault, reported or not. Only a guard that skips needs to."""

    def forget_call(self) -> None:
        """Forget what was noted of a call that has been rolled back."""

    @property
    def undoes_the_call(self) -> bool:
        """Whether it is a guard's that will undo the call which is being checked."""
        return False

    def should_report(self, key: Hashable) -> bool:
        """Return whether a fault with this `Fault.key` gets a report."""
        return key not in self._reported

    def note_climb(self, climb: Finding) -> None:
        """Take a divergence that it is about to report."""
        if self.reports_once:
            self._climbs.add(climb.key)

    def knows_the_climb(self, fault: Fault, climb: Callable[[], Finding | None]) -> bool:
        """Return whether a fault ends a climb that was reported. If so, it counts as reported."""
        found = climb() if self._climbs else None
        if found is None or found.key not in self._climbs:
            return False
        self._reported.add(fault.key)
        return True

    def has_reported(self, key: Hashable) -> bool:
        """Return whether it has gone on after a fault with this key, and wants no more of it."""
        return key in self._reported

    @property
    def awaits_an_origin(self) -> bool:
        """Whether it would show the origin of the next fault, which is most likely a new one."""
        return self.on_origin is not None and not self._reported and not ranks.own()

    def tell_origin(self, place: Place) -> None:
        """Show an origin whose search has yet to end."""
        if self.should_report(place.key):
            self.origin_line.say_early(place)

    def act(self, report: Report, fault: Fault) -> None:
        """Raise, warn, or call the user's function."""
        self.took = time.monotonic() - fault.started
        if self.on_nan == "raise" or (self.is_stopping and not callable(self.on_nan)):
            self.raise_error(report)
        if self.reports_once:
            self._reported.add(fault.key)
            if report.origin is not None:  # a wrong kernel gets its origin only in `explain`
                self._reported.add(report.origin.key)
        report = peers.labelled(report)
        try:
            if callable(self.on_nan):
                self.on_nan(report)
            else:
                warnings.warn(f"\n{text_of(report)}", RuntimeWarning, level_of_the_program())
        except Exception:
            peers.wait_at_exit(report, self.took)
            raise

    def raise_error(self, report: Report) -> NoReturn:
        """Raise `NonFiniteError`, and see to it that other ranks get to report too."""
        report = peers.labelled(report)
        peers.wait_at_exit(report, self.took)
        raise NonFiniteError(report)


class OriginLine:
    """Writes one line with the origin to stderr, once for each fault."""

    def __init__(self) -> None:
        self._said: Hashable = None

    def say_early(self, place: Place) -> None:
        """Write the line before there is a report."""
        say(wording.first_news(place))
        self._said = place.key

    def __call__(self, report: Report) -> None:
        said, self._said = self._said, None
        if report.origin is None or report.origin.key != said:
            say(wording.first_news(report.origin))
