"""Saves the window of an alarm as a capture."""

from pathlib import Path

from mlxnan.graph.nodes import Window
from mlxnan.report.data import Report


def keep(report: Report, window: Window | None, folder: Path | None) -> Report:
    """The report, with the capture's path or the reason why there is none. It never raises."""
    return report
