"""Writes reports and messages, so that a view that fails does not cost the finding."""

import sys
from collections.abc import Callable
from dataclasses import replace
from typing import TypeVar

from mlxnan.containment import contained, suppressed
from mlxnan.core import notebook
from mlxnan.core.console import literal, stderr_console
from mlxnan.report.report import Report
from mlxnan.report.text import print_report

T = TypeVar("T")


def rendered(view: Callable[[Report], T], report: Report) -> T | None:
    """Return a view of the report, or else of the report without its sections."""
    for candidate in (report, replace(report, sections=())):
        with contained("rendering the report"):
            return view(candidate)
    return None


def text_of(report: Report) -> str:
    """Return the short text of a report, or its headline if that fails."""
    return rendered(str, report) or _in_one_line(report)


def _in_one_line(report: Report) -> str:
    frame = report.origin.frame if report.origin else None
    line = report.headline + (f", at {frame.file}:{frame.line}" if frame else "")
    return line if line.isprintable() else ascii(line)


def say(line: str) -> None:
    """Write one line to stderr, after "mlxnan: "."""
    with suppressed(OSError, ValueError):  # the program may have closed stderr
        stderr_console().print(literal(f"mlxnan: {line}"), soft_wrap=True)


def say_to_the_user(line: str) -> None:
    """Do as `say`, but in a notebook write under the cell, and not to the kernel's terminal."""
    if notebook.shell() is None:
        say(line)
    else:
        print(literal(f"mlxnan: {line}").plain, file=sys.stderr)


def show(report: Report, lead: str = "", verbose: bool = False) -> None:
    """Write a report to stderr, in one write so that those of several ranks do not mix."""
    console = stderr_console()

    def styled(report: Report) -> str:
        with console.capture() as captured:
            print_report(report, console, verbose)
        return captured.get()

    text = rendered(styled, report) or _in_one_line(report) + "\n"
    with suppressed(AttributeError, OSError, ValueError):
        console.file.write(lead + text)
        console.file.flush()
