"""What random draws and `stop_gradient` have to do with a fault."""

from mlxnan.diagnose.evidence import Evidence
from mlxnan.report.data import Report


def add_noise(evidence: Evidence, report: Report) -> Report:
    return report
