"""Which rows of the batch are bad, and in what company."""

from mlxnan.diagnose.evidence import Evidence
from mlxnan.report.data import Report


def add_batch(evidence: Evidence, report: Report) -> Report:
    return report
