"""Looks at one evaluation: scans it, and if a result is bad, finds out why and writes the report."""

from collections.abc import Callable
from dataclasses import replace

import mlx.core as mx

from mlxnan import checks
from mlxnan.checks import masks
from mlxnan.checks.masks import Mask
from mlxnan.containment import contained, suppressed
from mlxnan.core import progress
from mlxnan.diagnose import explain, first_report, preparation, silent_faults
from mlxnan.diagnose.compile_check import Blame
from mlxnan.diagnose.options import DiagnosisOptions
from mlxnan.graph.devices import device_for
from mlxnan.graph.nodes import Evaluation, Value, Var
from mlxnan.graph.walk import calls_compiled, walk
from mlxnan.origin import description, rules, search
from mlxnan.origin.births import BirthAnalysis
from mlxnan.origin.fault import Fault
from mlxnan.origin.provenance import ProvenanceWriter
from mlxnan.origin.search import CausalPath
from mlxnan.record import collectives
from mlxnan.replay.limits import TooLarge
from mlxnan.report import wording
from mlxnan.report.report import Report, noted


def bad_values(evaluation: Evaluation) -> list[Value]:
    flags = checks.nonfinite([value.held.array for value in evaluation.values])
    return [value for value, flag in zip(evaluation.values, flags, strict=True) if flag]


def examine(
    evaluation: Evaluation, when: str, is_new: Callable[[Report], bool], effort: DiagnosisOptions
) -> Report | None:
    """The report if the evaluation raises an alarm. The thread must be paused.

    A report that is not `is_new` is neither followed up nor returned.
    """
    bad: list[Value] = []
    with suppressed(Exception) as diagnosis:
        if not (bad := bad_values(evaluation)) or _too_soon_to_trace(evaluation, bad):
            return None
        with progress.tracking(), device_for(evaluation.graph):
            return _inquire(evaluation, bad, when).run(is_new, effort)
    assert diagnosis.error is not None
    report = first_report.undiagnosed(evaluation, bad, when, diagnosis.error)
    return report if report is not None and is_new(report) else None


def _inquire(evaluation: Evaluation, bad: list[Value], when: str) -> "_Inquiry":
    """Replay for all bad values, or for want of memory only for the smallest result with a NaN.

    That is usually the loss, which needs neither the gradients nor the optimizer's update.
    """
    with suppressed(TooLarge) as whole:
        return _Inquiry(evaluation, bad, when)
    assert whole.error is not None
    with_nan = [v for v in bad if v.is_result and checks.statistics(v.held.array).nan]
    if with_nan and len(bad) > 1:
        narrowed = _Inquiry(evaluation, [min(with_nan, key=lambda v: v.held.array.size)], when)
        if narrowed.loud:
            narrowed.notes = (wording.ONE_RESULT,)
            return narrowed
    raise whole.error


def _too_soon_to_trace(evaluation: Evaluation, bad: list[Value]) -> bool:
    """A replay would run the program's Python again, and that must wait for a likely alarm."""
    late = [n for n in walk(evaluation.graph.nodes) if n.late_trace and not n.options["is_pure"]]
    counts = {value: checks.statistics(value.held.array) for value in bad} if late else {}
    suspect = [value for value, found in counts.items() if found.nan or found.posinf]
    if not late or any(value.is_result for value in suspect):
        return False
    for value in suspect:
        value.held.source, value.held.site = "unseen", late[0].site
    return True


class _Inquiry:
    def __init__(self, evaluation: Evaluation, bad: list[Value], when: str) -> None:
        self.evaluation, self.bad, self.when = evaluation, bad, when
        self.results = [value for value in bad if value.is_result]
        self.notes: tuple[str, ...] = ()
        if any(masks.nan(value.held.array).any() for value in self.results):
            progress.stage("replaying the step that gave NaN")
        self.traced_late = preparation.add_missing_traces(evaluation.graph)
        collectives.fill_in(evaluation.graph)
        self.analysis = BirthAnalysis(
            evaluation.graph, list(dict.fromkeys(value.var for value in bad))
        )
        self.loud = rules.alarming(self.analysis)

    def run(self, is_new: Callable[[Report], bool], effort: DiagnosisOptions) -> Report | None:
        tapped = self.analysis.tapped
        replayed = self._for_results(self._replayed_alarm)
        target = {tapped.results[var]: mask for var, mask in replayed.items()}
        alarming = replayed or self._for_results(self._not_replayed)
        causal_path = report = None
        if alarming and (bad_index := self._stray(alarming)):
            return bad_index if is_new(bad_index) else None
        if alarming:
            progress.stage("searching for the origin")
            causal_path = search.find(self.analysis, target) if target else None
            report = self._report(causal_path, alarming, reproduced=bool(replayed))
        self._mark(causal_path)
        if report is None or not is_new(report):
            return None
        if first_report.has_arrived(report):
            return first_report.report_from_other_rank(report)
        effort.on_origin(report)
        evidence = Fault(self.evaluation, self.analysis, causal_path, alarming, effort.budget)
        report = Blame(evidence, effort, self.traced_late).add_to(report, bool(replayed))
        return explain.ask_all(evidence, report)

    def _stray(self, alarming: dict[Var, Mask]) -> Report | None:
        """A replay cannot give what stray memory held. Strict mode has looked already."""
        if self.evaluation.inspection is not None:
            return None
        with contained("checking indices"):
            return silent_faults.find_bad_index(self.evaluation.graph, list(alarming), self.when)
        return None

    def _for_results(self, elements: Callable[[Value], Mask]) -> dict[Var, Mask]:
        found = {value.var: elements(value) & masks.bad(value.held.array) for value in self.results}
        return {var: mask for var, mask in found.items() if mask.any()}

    def _replayed_alarm(self, value: Value) -> Mask:
        return self.loud.get(self.analysis.tapped.results[value.var], mx.array(False))

    def _not_replayed(self, value: Value) -> Mask:
        """Elements that the replay does not excuse, because they are different in it."""
        again = self.analysis.tapped.values[self.analysis.tapped.results[value.var]]
        return ~masks.bad(again) | (masks.nan(value.held.array) & ~masks.nan(again))

    def _mark(self, causal_path: CausalPath | None) -> None:
        provenance = ProvenanceWriter(self.analysis, self.loud).mark_all(causal_path)
        for value in self.bad:
            value.held.provenance = tuple(provenance[self.analysis.tapped.results[value.var]])

    def _report(
        self, causal_path: CausalPath | None, alarming: dict[Var, Mask], reproduced: bool
    ) -> Report:
        graph = self.evaluation.graph
        compiled = calls_compiled(graph)
        report = noted(
            first_report.report_without_origin(self.evaluation, alarming, self.when), *self.notes
        )
        if any(node.late_trace and not node.options["is_pure"] for node in walk(graph.nodes)):
            report = noted(report, wording.TRACED_LATE)
        if not reproduced:
            report = replace(report, why=wording.not_reproduced(compiled, bool(report.unseen)))
            if compiled and not any(held.source == "unseen" for held in graph.inputs.values()):
                return replace(report, compile_only=True, verdict=wording.KERNEL)
            return report
        report = replace(report, compile_only=None if compiled else False)
        if causal_path is None:
            return replace(report, why=wording.NO_SINGLE_ORIGIN)
        visits = (self.analysis.tapped.taps[i].visit for i in causal_path.path)
        first = [visit.top for visit in visits if visit is not None][:1]
        report = replace(report, when=wording.when(first, report.when or self.when))
        return wording.with_story(report, description.describe_origin(self.analysis, causal_path))
