"""The further questions of a diagnosis. Each adds its section to the report, or fails alone."""

from collections.abc import Callable
from functools import partial

from mlxnan import compat
from mlxnan.diagnose import batch, figures, progress, terms
from mlxnan.diagnose.evidence import Evidence
from mlxnan.diagnose.limits import TooLarge
from mlxnan.failures import warn_once
from mlxnan.inquiry import kernel_figures
from mlxnan.report.whole import Report
from mlxnan.sampling import questions as sampling

_QUESTIONS: dict[str, Callable[[Evidence, Report], Report]] = {
    "trying rows of the batch alone": batch.add_batch,
    "placing the origin in the model": terms.add_terms,
    "replaying random draws": sampling.add_noise,
    "measuring magnitudes": figures.add_figures,
    "mapping fused kernels": kernel_figures.add_kernels,
}


def ask_all(evidence: Evidence, report: Report) -> Report:
    for stage, question in _QUESTIONS.items():
        progress.stage(stage)
        report = attempt(stage, report, partial(question, evidence))
    return report


def attempt(stage: str, report: Report, add: Callable[[Report], Report]) -> Report:
    try:
        return add(report)
    except TooLarge:
        return report
    except Exception as error:
        compat.finish_failed_evaluation()
        warn_once(stage, error)
        return report
