"""The further questions of a diagnosis. Each adds its section to the report, or fails alone."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path

import mlx.core as mx

from mlxnan.checks.masks import Mask
from mlxnan.containment import contained, suppressed
from mlxnan.context import batch_rows, model_location
from mlxnan.core import interrupts, progress
from mlxnan.core.budget import Budget, OutOfTime
from mlxnan.diagnose import figures
from mlxnan.fixes import trials
from mlxnan.fusion import reproducer
from mlxnan.fusion.script import Plan
from mlxnan.graph import trees
from mlxnan.graph.nodes import Graph, Var
from mlxnan.origin import description, excerpt, inside_op, search
from mlxnan.origin.births import BirthAnalysis
from mlxnan.origin.fault import Fault
from mlxnan.origin.search import CausalPath
from mlxnan.replay.limits import TooLarge
from mlxnan.replay.one_op import OpAtIndex, element
from mlxnan.replay.program import Program
from mlxnan.replay.reruns import crashing_op
from mlxnan.report import wording
from mlxnan.report.report import Report, noted
from mlxnan.sampling import noise

_QUESTIONS: dict[str, Callable[[Fault, Report], Report]] = {
    "trying rows of the batch alone": batch_rows.add_batch,
    "placing the origin in the model": model_location.add_terms,
    "replaying random draws": noise.add_noise,
    "measuring magnitudes": figures.add_figures,
    "mapping fused kernels": figures.add_kernels,
}


def ask_all(fault: Fault, report: Report) -> Report:
    for stage, question in _QUESTIONS.items():
        progress.stage(stage)
        report = attempt(stage, report, partial(question, fault), fault.budget)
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


class FollowUp:
    def __init__(
        self,
        analysis: BirthAnalysis,
        causal_path: CausalPath,
        results: dict[Var, mx.array],
        alarming: dict[Var, Mask],
        budget: Budget,
    ) -> None:
        self.analysis, self.causal_path = analysis, causal_path
        self.results, self.alarming, self.budget = results, alarming, budget
        self.shrunk: OpAtIndex | None = None

    def add_to(self, report: Report) -> Report:
        if report.origin is None:
            return report
        report = attempt("the second opinion", report, self._second_opinion, self.budget)
        tried = attempt("trying fixes", report, self._fixes, self.budget)
        fixes = tried.fixes[len(report.fixes) :]
        if not fixes or any(fix.finite for fix in fixes):
            return tried
        return attempt("looking for another fault", tried, self._another_fault, self.budget)

    def _second_opinion(self, report: Report) -> Report:
        bad_element = self.causal_path.origin
        found = element(self.analysis.tapped, bad_element.birth.tap, bad_element.index)
        if not report.inside_op or found is None:
            return report
        progress.stage("shrinking the op that fails inside")
        self.shrunk = inside_op.shrink_operands(found)
        shapes = tuple(tuple(array.shape) for array in trees.arrays(self.shrunk.call))
        return replace(report, opinions=inside_op.cross_check(found), smallest_shapes=shapes)

    def _fixes(self, report: Report) -> Report:
        progress.stage("trying fixes")
        analysis, causal_path = self.analysis, self.causal_path
        if risky := crashing_op(analysis.tapped.graph):
            note = f"No fix was tried: on other values, {risky} could crash the process."
            return noted(report, note)
        tried = trials.Trials(analysis, causal_path, self.results, self.alarming)
        with suppressed(OutOfTime) as trying:
            tried.run()
        report = replace(report, fixes=report.fixes + tried.fixes)
        if tried.too_large:
            report = noted(report, f"Too large for the free memory: {'; '.join(tried.too_large)}.")
        return report if trying.error is None else out_of_time(report, self.budget)

    def _another_fault(self, report: Report) -> Report:
        analysis, causal_path = self.analysis, self.causal_path
        target = {analysis.tapped.results[var]: mask for var, mask in self.alarming.items()}
        if (other := search.another(analysis, target, causal_path)) is None:
            return report
        place = (
            other.birth.story.origin
            if other.birth.story
            else description.describe_place(analysis, other, False)
        )
        return noted(report, wording.another_fault(place))

    def plans(self) -> Iterator[Plan]:
        """For a reproducer, from the fewest ops to the whole evaluation."""
        tapped, causal_path = self.analysis.tapped, self.causal_path
        if self.shrunk is not None:
            yield Plan(excerpt.alone(self.shrunk))
        indices = {c.birth.tap: c.index for c in (causal_path.origin, causal_path.nan) if c}
        computed = [i for i in causal_path.path if tapped.taps[i].is_computed]
        # An origin in the data, or in an earlier evaluation, is no op of this evaluation.
        for i in [i for i in computed if i in indices][:1] or computed[:1]:
            found = element(tapped, i, indices.get(i, (0,) * tapped.values[i].ndim))
            if found and (program := excerpt.leading_to(tapped, i, found)):
                yield Plan(program)
        arguments = {var: held.array for var, held in tapped.graph.inputs.items()}
        yield Plan(Program(Graph({}, tapped.graph.nodes), arguments, list(self.alarming)))


def with_reproducer(report: Report, folder: Path, plans: Iterator[Plan]) -> Report:
    try:
        path = reproducer.write(folder, plans, report.headline)
    except OSError as error:
        interrupts.pass_on(error)
        return noted(report, f"The reproducer could not be written: {error}")
    if path is None:
        return noted(report, wording.NO_REPRODUCER)
    return replace(report, repro=str(path))
