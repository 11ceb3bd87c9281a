"""`bisect --pdb`."""

from mlxnan.graph.nodes import Window
from mlxnan.report.data import Report


def open_on(report: Report, window: Window) -> None:
    """Returns when the user leaves the debugger."""
