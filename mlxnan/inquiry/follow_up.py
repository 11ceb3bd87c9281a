"""The questions that are asked once an origin is known. Each adds to the report, or fails alone."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import mlx.core as mx

from mlxnan import interrupts
from mlxnan.budget import Budget, OutOfTime
from mlxnan.containment import suppressed
from mlxnan.diagnose import excerpt, opinions, origin, progress, smallest, telling, trials
from mlxnan.diagnose.births import Analysis
from mlxnan.diagnose.masks import Mask
from mlxnan.diagnose.operands import Element, element
from mlxnan.diagnose.origin import Finding
from mlxnan.diagnose.reruns import crashing_op
from mlxnan.fusion import reproducer
from mlxnan.fusion.script import Plan
from mlxnan.graph import trees
from mlxnan.graph.nodes import Graph, Var
from mlxnan.graph.program import Program
from mlxnan.inquiry import headlines
from mlxnan.inquiry.questions import attempt, out_of_time
from mlxnan.report.whole import Report, noted


class FollowUp:
    def __init__(
        self,
        analysis: Analysis,
        finding: Finding,
        results: dict[Var, mx.array],
        alarming: dict[Var, Mask],
        budget: Budget,
    ) -> None:
        self.analysis, self.finding = analysis, finding
        self.results, self.alarming, self.budget = results, alarming, budget
        self.shrunk: Element | None = None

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
        culprit = self.finding.origin
        found = element(self.analysis.seen, culprit.birth.signal, culprit.index)
        if not report.inside_op or found is None:
            return report
        progress.stage("shrinking the op that fails inside")
        self.shrunk = smallest.shrink(found)
        shapes = tuple(tuple(array.shape) for array in trees.arrays(self.shrunk.call))
        return replace(report, opinions=opinions.all_opinions(found), smallest_shapes=shapes)

    def _fixes(self, report: Report) -> Report:
        progress.stage("trying fixes")
        analysis, finding = self.analysis, self.finding
        if risky := crashing_op(analysis.seen.graph):
            note = f"No fix was tried: on other values, {risky} could crash the process."
            return noted(report, note)
        tried = trials.Trials(analysis, finding, self.results, self.alarming)
        with suppressed(OutOfTime) as trying:
            tried.run()
        report = replace(report, fixes=report.fixes + tried.fixes)
        if tried.too_large:
            report = noted(report, f"Too large for the free memory: {'; '.join(tried.too_large)}.")
        return report if trying.error is None else out_of_time(report, self.budget)

    def _another_fault(self, report: Report) -> Report:
        analysis, finding = self.analysis, self.finding
        target = {analysis.seen.results[var]: mask for var, mask in self.alarming.items()}
        if (other := origin.another(analysis, target, finding)) is None:
            return report
        place = (
            other.birth.story.origin if other.birth.story else telling.place(analysis, other, False)
        )
        return noted(report, headlines.another_fault(place))

    def plans(self) -> Iterator[Plan]:
        """For a reproducer, from the fewest ops to the whole window."""
        seen, finding = self.analysis.seen, self.finding
        if self.shrunk is not None:
            yield Plan(excerpt.alone(self.shrunk))
        indices = {c.birth.signal: c.index for c in (finding.origin, finding.nan) if c}
        computed = [i for i in finding.path if seen.signals[i].is_computed]
        # An origin in the data, or in an earlier evaluation, is no op of this window.
        for i in [i for i in computed if i in indices][:1] or computed[:1]:
            found = element(seen, i, indices.get(i, (0,) * seen.values[i].ndim))
            if found and (program := excerpt.leading_to(seen, i, found)):
                yield Plan(program)
        arguments = {var: held.array for var, held in seen.graph.inputs.items()}
        yield Plan(Program(Graph({}, seen.graph.nodes), arguments, list(self.alarming)))


def with_reproducer(report: Report, folder: Path, plans: Iterator[Plan]) -> Report:
    try:
        path = reproducer.write(folder, plans, report.headline)
    except OSError as error:
        interrupts.pass_on(error)
        return noted(report, f"The reproducer could not be written: {error}")
    if path is None:
        return noted(report, headlines.NO_REPRODUCER)
    return replace(report, repro=str(path))
