"""The origin in a model's terms."""

from mlxnan.diagnose.evidence import Evidence
from mlxnan.report.data import Report


def add_terms(evidence: Evidence, report: Report) -> Report:
    return report
