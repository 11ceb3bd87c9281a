"""Looks at one window: scans it, and if a result is bad, finds out why and writes the report."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from functools import partial
from typing import Any

import mlx.core as mx

from mlxnan import checks, compat
from mlxnan.checks.formats import dtype_name
from mlxnan.diagnose import arrival, limits, masks, origin, progress, rules, telling
from mlxnan.diagnose.births import Analysis, Kind, Mark
from mlxnan.diagnose.evidence import Evidence
from mlxnan.diagnose.marks import Marker
from mlxnan.diagnose.masks import Mask
from mlxnan.diagnose.origin import Finding
from mlxnan.failures import first_line, tell, warn_once
from mlxnan.fusion.case import Case
from mlxnan.graph.nodes import Graph, Value, Var, Window, calls_compiled, walk, with_earlier
from mlxnan.guard import headlines, questions, strays, verdict
from mlxnan.guard.effort import USUAL_EFFORT, Effort
from mlxnan.guard.follow_up import FollowUp, with_reproducer
from mlxnan.guard.questions import attempt
from mlxnan.record import collectives
from mlxnan.report.data import BadResult, Frame, Report


def bad_values(window: Window) -> list[Value]:
    flags = checks.nonfinite([value.held.array for value in window.values])
    return [value for value, flag in zip(window.values, flags, strict=True) if flag]


def examine(
    window: Window, when: str, is_new: Callable[[Report], bool], effort: Effort = USUAL_EFFORT
) -> Report | None:
    """The report if the window raises an alarm. The thread must be paused.

    A report that is not `is_new` is neither followed up nor returned.
    """
    bad: list[Value] = []
    try:
        if not (bad := bad_values(window)) or _too_soon_to_trace(window, bad):
            return None
        with progress.tracking(), device_for(window.graph):
            return _Inquiry(window, bad, when).run(is_new, effort)
    except Exception as error:
        compat.finish_failed_evaluation()
        report = _undiagnosed(window, bad, when, error)
        return report if report is not None and is_new(report) else None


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


def device_for(graph: Graph) -> AbstractContextManager[Any]:
    """Only the CPU has float64, and our own masks must run where the arrays can."""
    variables = [*graph.inputs, *(var for node in walk(graph.nodes) for var in node.outputs)]
    return mx.stream(mx.cpu) if any(v.dtype == mx.float64 for v in variables) else nullcontext()


class _Inquiry:
    def __init__(self, window: Window, bad: list[Value], when: str) -> None:
        self.window, self.bad, self.when = window, bad, when
        self.results = [value for value in bad if value.is_result]
        if any(masks.nan(value.held.array).any() for value in self.results):
            progress.stage("replaying the step that gave NaN")
        self.traced_late = verdict.complete(window.graph)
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
        report = self._blame(report, finding, alarming, bool(replayed), effort)
        evidence = Evidence(self.window, self.analysis, finding, alarming, effort.budget)
        return questions.ask_all(evidence, report)

    def _stray(self, alarming: dict[Var, Mask]) -> Report | None:
        """A replay cannot give what stray memory held. Strict mode has looked already."""
        if self.window.inspection is not None:
            return None
        try:
            return strays.find(self.window.graph, list(alarming), self.when)
        except Exception as error:
            warn_once("checking indices", error)
            return None

    def _blame(
        self,
        report: Report,
        finding: Finding | None,
        alarming: dict[Var, Mask],
        replayed: bool,
        effort: Effort,
    ) -> Report:
        case = Case(self.window.graph, alarming)
        if report.compile_only:
            return self._blame_a_kernel(report, case, effort)
        if not replayed:
            return report
        case = Case(with_earlier(self.window.graph), alarming)
        report = attempt("replaying earlier calls", report, partial(self._look_back, case, effort))
        if report.kernel is not None:
            return report
        return self._follow_up(report, finding, alarming, effort) if finding else report

    def _look_back(self, case: Case, effort: Effort, report: Report) -> Report:
        """This window fails uncompiled, but what it starts from may have come out wrong."""
        if len(case.graph.nodes) == len(self.window.graph.nodes) or case.fails(case.graph):
            return verdict.with_hazards(report, case, effort)
        blamed = replace(report, compile_only=True, verdict=headlines.KERNEL)
        blamed = self._blame_a_kernel(blamed, case, effort)
        return blamed if blamed.kernel else replace(report, compile_only=None, notes=blamed.notes)

    def _blame_a_kernel(self, report: Report, case: Case, effort: Effort) -> Report:
        try:
            report, story = verdict.with_kernel(report, case, effort)
            if self.traced_late and report.kernel is None:  # the real trace may be another
                report = replace(report, compile_only=None, verdict=None)
        except Exception as error:
            compat.finish_failed_evaluation()
            warn_once("isolating the kernel", error)
            return report
        for value in self.bad:
            if story is not None and value.var in case.alarming:
                value.held.marks += (Mark(Kind.FAULT, case.alarming[value.var], story),)
        return report

    def _follow_up(
        self, report: Report, finding: Finding, alarming: dict[Var, Mask], effort: Effort
    ) -> Report:
        results = {v.var: v.held.array for v in self.window.values if v.is_result}
        follow_up, folder = FollowUp(self.analysis, finding, results, alarming), effort.repro
        if report.origin is not None:
            report = attempt("the second opinion", report, follow_up.second_opinion)
            report = attempt("trying fixes", report, follow_up.fixes)
        if folder is None:
            return report
        plans = follow_up.plans()
        return attempt("the reproducer", report, lambda r: with_reproducer(r, folder, plans))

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
        report = bare_report(self.window, alarming, self.when)
        if self.traced_late:
            report = replace(report, notes=(headlines.TRACED_LATE,))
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


def bare_report(window: Window, alarming: dict[Var, Mask], when: str) -> Report:
    names = {
        var: name
        for node in window.graph.nodes
        if node.trace is not None
        for var, name in zip(node.outputs, node.trace.output_names, strict=True)
    }
    results = tuple(
        _bad_result(value, alarming[value.var], value.name or names.get(value.var))
        for value in window.values
        if value.var in alarming
    )
    headline, when = headlines.without_origin(results), headlines.when(window.graph.nodes, when)
    return Report(True, headline, when, results=results, unseen=unseen(window.graph))


def _bad_result(value: Value, mask: Mask, name: str | None) -> BadResult:
    array = value.held.array
    dtype, nan = dtype_name(array.dtype), masks.count(mask & masks.nan(array))
    name = name or f"{dtype} {list(array.shape) or 'scalar'}"
    return BadResult(name, dtype, tuple(array.shape), nan, masks.count(mask) - nan)


def unseen(graph: Graph) -> tuple[Frame, ...]:
    sites = [held.site for held in graph.inputs.values() if held.source == "unseen"]
    sites += [node.site for node in walk(graph.nodes) if node.op == "opaque"]
    return tuple(dict.fromkeys(site.frame for site in sites if site.frame))


def _undiagnosed(window: Window, bad: list[Value], when: str, error: Exception) -> Report | None:
    """Without a replay nothing tells a mask from an overflow, so only NaN raises the alarm."""
    hidden = bool(unseen(window.graph))
    too_large = isinstance(error, limits.TooLarge)
    if (
        not hidden and not too_large
    ):  # a call that could not be seen into often cannot be replayed either
        warn_once("diagnosis", error)
    with device_for(window.graph):
        results = [v for v in bad if v.is_result and checks.statistics(v.held.array).nan]
        if not results:
            if too_large and any(value.is_result for value in bad):
                tell(f"a result holds an Inf that may be a mask or a fault. {error}")
            return None
        report = bare_report(window, {v.var: masks.nan(v.held.array) for v in results}, when)
    if too_large:
        return replace(report, why=str(error))
    reason = f"The diagnosis failed: {first_line(error)}"
    return replace(report, why=headlines.CANNOT_REPLAY if hidden else reason)
