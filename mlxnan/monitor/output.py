"""A view of a report that fails must not cost the finding."""

from collections.abc import Callable
from dataclasses import replace
from typing import TypeVar

from mlxnan.containment import contained, suppressed
from mlxnan.core.console import literal, stderr_console
from mlxnan.report.report import Report
from mlxnan.report.text import print_report

T = TypeVar("T")


def rendered(view: Callable[[Report], T], report: Report) -> T | None:
    """The view of the report, or else of the report without its further sections."""
    for candidate in (report, replace(report, sections=())):
        with contained("rendering the report"):
            return view(candidate)
    return None


def text_of(report: Report) -> str:
    return rendered(str, report) or in_one_line(report)


def in_one_line(report: Report) -> str:
    frame = report.origin.frame if report.origin else None
    line = report.headline + (f", at {frame.file}:{frame.line}" if frame else "")
    return line if line.isprintable() else ascii(line)


def say(line: str) -> None:
    with suppressed(OSError, ValueError):  # the program may have closed stderr
        stderr_console().print(literal(f"mlxnan: {line}"), soft_wrap=True)


def show(report: Report, lead: str = "") -> None:
    """On stderr, in one write, so that the reports of several ranks do not mix."""
    console = stderr_console()

    def styled(report: Report) -> str:
        with console.capture() as captured:
            print_report(report, console)
        return captured.get()

    text = rendered(styled, report) or in_one_line(report) + "\n"
    with suppressed(AttributeError, OSError, ValueError):
        console.file.write(lead + text)
        console.file.flush()
