"""Looks at one window: scans it, and if a result is bad, finds out why and writes the report."""

from collections.abc import Callable
from dataclasses import replace

import mlx.core as mx

from mlxnan import checks
from mlxnan.containment import contained, suppressed
from mlxnan.diagnose import arrival, masks, origin, progress, rules, telling
from mlxnan.diagnose.births import Analysis
from mlxnan.diagnose.evidence import Evidence
from mlxnan.diagnose.limits import TooLarge
from mlxnan.diagnose.marks import Marker
from mlxnan.diagnose.masks import Mask
from mlxnan.diagnose.origin import Finding
from mlxnan.graph.devices import device_for
from mlxnan.graph.nodes import Value, Var, Window, calls_compiled, walk
from mlxnan.inquiry import bare, headlines, questions, readying, strays
from mlxnan.inquiry.blame import Blame
from mlxnan.inquiry.effort import Effort
from mlxnan.record import collectives
from mlxnan.report.whole import Report, noted


def bad_values(window: Window) -> list[Value]:
    flags = checks.nonfinite([value.held.array for value in window.values])
    return [value for value, flag in zip(window.values, flags, strict=True) if flag]


def examine(
    window: Window, when: str, is_new: Callable[[Report], bool], effort: Effort
) -> Report | None:
    """The report if the window raises an alarm. The thread must be paused.

    A report that is not `is_new` is neither followed up nor returned.
    """
    bad: list[Value] = []
    with suppressed(Exception) as diagnosis:
        if not (bad := bad_values(window)) or _too_soon_to_trace(window, bad):
            return None
        with progress.tracking(), device_for(window.graph):
            return _inquire(window, bad, when).run(is_new, effort)
    assert diagnosis.error is not None
    report = bare.undiagnosed(window, bad, when, diagnosis.error)
    return report if report is not None and is_new(report) else None


def _inquire(window: Window, bad: list[Value], when: str) -> "_Inquiry":
    """Replay for all bad values, or for want of memory only for the smallest result with a NaN.

    That is usually the loss, which needs neither the gradients nor the optimizer's update.
    """
    with suppressed(TooLarge) as whole:
        return _Inquiry(window, bad, when)
    assert whole.error is not None
    with_nan = [v for v in bad if v.is_result and checks.statistics(v.held.array).nan]
    if with_nan and len(bad) > 1:
        narrowed = _Inquiry(window, [min(with_nan, key=lambda v: v.held.array.size)], when)
        if narrowed.loud:
            narrowed.notes = (headlines.ONE_RESULT,)
            return narrowed
    raise whole.error


def _too_soon_to_trace(window: Window, bad: list[Value]) -> bool:
    """A replay would run the program's Python again, and that must wait for a likely alarm."""
    late = [n for n in walk(window.graph.nodes) if n.late_trace and not n.options["is_pure"]]
    counts = {value: checks.statistics(value.held.array) for value in bad} if late else {}
    suspect = [value for value, found in counts.items() if found.nan or found.posinf]
    if not late or any(value.is_result for value in suspect):
        return False
    for value in suspect:
        value.held.source, value.held.site = "unseen", late[0].site
    return True


class _Inquiry:
    def __init__(self, window: Window, bad: list[Value], when: str) -> None:
        self.window, self.bad, self.when = window, bad, when
        self.results = [value for value in bad if value.is_result]
        self.notes: tuple[str, ...] = ()
        if any(masks.nan(value.held.array).any() for value in self.results):
            progress.stage("replaying the step that gave NaN")
        self.traced_late = readying.complete(window.graph)
        collectives.fill_in(window.graph)
        self.analysis = Analysis(window.graph, list(dict.fromkeys(value.var for value in bad)))
        self.loud = rules.alarming(self.analysis)

    def run(self, is_new: Callable[[Report], bool], effort: Effort) -> Report | None:
        seen = self.analysis.seen
        replayed = self._for_results(self._replayed_alarm)
        target = {seen.results[var]: mask for var, mask in replayed.items()}
        alarming = replayed or self._for_results(self._not_replayed)
        finding = report = None
        if alarming and (stray := self._stray(alarming)):
            return stray if is_new(stray) else None
        if alarming:
            progress.stage("searching for the origin")
            finding = origin.find(self.analysis, target) if target else None
            report = self._report(finding, alarming, reproduced=bool(replayed))
        self._mark(finding)
        if report is None or not is_new(report):
            return None
        if arrival.has_arrived(report):
            return arrival.retold(report)
        effort.on_origin(report)
        evidence = Evidence(self.window, self.analysis, finding, alarming, effort.budget)
        report = Blame(evidence, effort, self.traced_late).add_to(report, bool(replayed))
        return questions.ask_all(evidence, report)

    def _stray(self, alarming: dict[Var, Mask]) -> Report | None:
        """A replay cannot give what stray memory held. Strict mode has looked already."""
        if self.window.inspection is not None:
            return None
        with contained("checking indices"):
            return strays.find(self.window.graph, list(alarming), self.when)
        return None

    def _for_results(self, elements: Callable[[Value], Mask]) -> dict[Var, Mask]:
        found = {value.var: elements(value) & masks.bad(value.held.array) for value in self.results}
        return {var: mask for var, mask in found.items() if mask.any()}

    def _replayed_alarm(self, value: Value) -> Mask:
        return self.loud.get(self.analysis.seen.results[value.var], mx.array(False))

    def _not_replayed(self, value: Value) -> Mask:
        """Elements that the replay does not excuse, because they are different in it."""
        again = self.analysis.seen.values[self.analysis.seen.results[value.var]]
        return ~masks.bad(again) | (masks.nan(value.held.array) & ~masks.nan(again))

    def _mark(self, finding: Finding | None) -> None:
        marks = Marker(self.analysis, self.loud).mark_all(finding)
        for value in self.bad:
            value.held.marks = tuple(marks[self.analysis.seen.results[value.var]])

    def _report(
        self, finding: Finding | None, alarming: dict[Var, Mask], reproduced: bool
    ) -> Report:
        graph = self.window.graph
        compiled = calls_compiled(graph)
        report = noted(bare.report(self.window, alarming, self.when), *self.notes)
        if any(node.late_trace and not node.options["is_pure"] for node in walk(graph.nodes)):
            report = noted(report, headlines.TRACED_LATE)
        if not reproduced:
            report = replace(report, why=headlines.not_reproduced(compiled, bool(report.unseen)))
            if compiled and not any(held.source == "unseen" for held in graph.inputs.values()):
                return replace(report, compile_only=True, verdict=headlines.KERNEL)
            return report
        report = replace(report, compile_only=None if compiled else False)
        if finding is None:
            return replace(report, why=headlines.NO_SINGLE_ORIGIN)
        visits = (self.analysis.seen.signals[i].visit for i in finding.path)
        first = [visit.top for visit in visits if visit is not None][:1]
        report = replace(report, when=headlines.when(first, report.when or self.when))
        return headlines.with_story(report, telling.tell(self.analysis, finding))
