"""Turns a fault into a report, by an ordered list of experiments that may each fail alone."""

from collections.abc import Callable

from mlxnan.containment import contained, suppressed
from mlxnan.context import batch_rows, model_location
from mlxnan.core import progress
from mlxnan.core.budget import OutOfTime
from mlxnan.diagnose import compile_check, experiments, figures
from mlxnan.diagnose.fault import Fault
from mlxnan.diagnose.first_report import first_report
from mlxnan.diagnose.options import DiagnosisOptions
from mlxnan.graph.devices import device_for
from mlxnan.origin.search import ReplayedFault
from mlxnan.replay.limits import TooLarge
from mlxnan.report import wording
from mlxnan.report.report import Report
from mlxnan.sampling import noise

Step = Callable[[Fault, Report, DiagnosisOptions], Report]


def if_replayed(add: Callable[[ReplayedFault, Report], Report]) -> Step:
    """Make a step of a function that needs the arrays of the replay, which some faults lack."""
    return lambda fault, report, options: add(fault.replayed, report) if fault.replayed else report


def _locate_in_model(fault: Fault, report: Report, options: DiagnosisOptions) -> Report:
    if fault.bad_index is not None:
        return model_location.add_index_location(*fault.bad_index, report)
    return model_location.add_location(fault.replayed, report) if fault.replayed else report


# Each gets the report so far, and returns it with what it has found. The key is shown while a
# step takes long, and if it fails.
STEPS: dict[str, Step] = {
    "isolating what compiling changes": compile_check.check_compile,
    "following the operand back": experiments.follow_upstream,
    "checking the op in other ways": experiments.cross_check,
    "trying fixes": experiments.try_fixes,
    "looking for another fault": experiments.find_another_fault,
    "writing the reproducer": experiments.write_reproducer,
    "trying rows of the batch alone": if_replayed(batch_rows.add_batch),
    "placing the origin in the model": _locate_in_model,
    "replaying random draws": if_replayed(noise.add_noise),
    "measuring magnitudes": if_replayed(figures.add_figures),
    "mapping fused kernels": if_replayed(figures.add_kernels),
}


# These look for the cause in the last step, which after a divergence is innocent.
_ABOUT_THE_LAST_STEP = (
    "trying fixes",
    "looking for another fault",
    "trying rows of the batch alone",
    "replaying random draws",
)


def explain(fault: Fault, options: DiagnosisOptions, has_diverged: bool = False) -> Report:
    """Return the whole report of a fault. The thread must be paused.

    A step that fails, or runs out of time or memory, leaves the report as it was.
    """
    report, budget = first_report(fault), options.budget_for(fault)
    if fault.is_from_another_rank:
        return report
    graph = fault.replayed.evaluation.graph if fault.replayed else None
    with progress.tracking(), budget.enforced(), device_for(graph):
        for stage, step in STEPS.items():
            if has_diverged and stage in _ABOUT_THE_LAST_STEP:
                continue
            with contained(stage), suppressed(TooLarge, OutOfTime) as experiment:
                progress.stage(stage)
                report = step(fault, report, options)
            if isinstance(experiment.error, OutOfTime):
                report = report.with_notes(wording.budget_ended(budget.seconds))
    return report
