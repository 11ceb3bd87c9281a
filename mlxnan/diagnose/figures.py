"""The numbers that the report page draws."""

from mlxnan.diagnose.evidence import Evidence
from mlxnan.report.data import Report


def add_figures(evidence: Evidence, report: Report) -> Report:
    return report
