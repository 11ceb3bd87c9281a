"""The further questions of a diagnosis. Each adds its section to the report, or fails alone."""

from collections.abc import Callable
from functools import partial

from mlxnan.budget import Budget, OutOfTime
from mlxnan.containment import contained, suppressed
from mlxnan.diagnose import batch, figures, progress, terms
from mlxnan.diagnose.evidence import Evidence
from mlxnan.diagnose.limits import TooLarge
from mlxnan.inquiry import kernel_figures
from mlxnan.report.whole import Report, noted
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
        report = attempt(stage, report, partial(question, evidence), evidence.budget)
    return report


def attempt(stage: str, report: Report, add: Callable[[Report], Report], budget: Budget) -> Report:
    """Return `add(report)`, or the report as it is if that fails or runs out of time or memory."""
    with contained(stage), suppressed(TooLarge, OutOfTime) as experiment, budget.enforced():
        return add(report)
    return out_of_time(report, budget) if isinstance(experiment.error, OutOfTime) else report


def out_of_time(report: Report, budget: Budget) -> Report:
    """Return the report with one note that the budget has ended."""
    note = f"The budget of {budget.seconds:g} s ended before all experiments had run."
    return report if note in report.notes else noted(report, note)
