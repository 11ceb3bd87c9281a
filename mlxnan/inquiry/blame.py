"""Once a window has alarmed: is it compilation, an earlier call, or the op at the origin?"""

from dataclasses import dataclass, replace
from functools import partial

from mlxnan.diagnose.births import Kind, Mark
from mlxnan.diagnose.evidence import Evidence
from mlxnan.diagnose.origin import Finding
from mlxnan.fusion.case import Case
from mlxnan.graph.nodes import with_earlier
from mlxnan.inquiry import headlines, verdict
from mlxnan.inquiry.effort import Effort
from mlxnan.inquiry.follow_up import FollowUp, with_reproducer
from mlxnan.inquiry.questions import attempt
from mlxnan.report.whole import Report


@dataclass(frozen=True, eq=False)
class Blame:
    evidence: Evidence
    effort: Effort
    traced_late: bool

    def add_to(self, report: Report, replayed: bool) -> Report:
        """`replayed` says whether the eager replay fails too."""
        graph, alarming = self.evidence.window.graph, self.evidence.alarming
        budget = self.effort.budget
        if report.compile_only:
            blame = partial(self._on_a_kernel, Case(graph, alarming))
            return attempt("isolating the kernel", report, blame, budget)
        if not replayed:
            return report
        case = Case(with_earlier(graph), alarming)
        report = attempt("replaying earlier calls", report, partial(self._look_back, case), budget)
        finding = self.evidence.finding
        return self._follow_up(report, finding) if finding and report.kernel is None else report

    def _look_back(self, case: Case, report: Report) -> Report:
        """This window fails uncompiled, but what it starts from may have come out wrong."""
        if len(case.graph.nodes) == len(self.evidence.window.graph.nodes) or case.fails(case.graph):
            return verdict.with_hazards(report, case, self.effort)
        blamed = replace(report, compile_only=True, verdict=headlines.KERNEL)
        blamed = self._on_a_kernel(case, blamed)
        return blamed if blamed.kernel else replace(report, compile_only=None, notes=blamed.notes)

    def _on_a_kernel(self, case: Case, report: Report) -> Report:
        report, story = verdict.with_kernel(report, case, self.effort)
        if self.traced_late and report.kernel is None:  # the real trace may be another
            report = replace(report, compile_only=None, verdict=None)
        for value in self.evidence.window.values:
            if story is not None and value.var in case.alarming:
                value.held.marks += (Mark(Kind.FAULT, case.alarming[value.var], story),)
        return report

    def _follow_up(self, report: Report, finding: Finding) -> Report:
        evidence, folder = self.evidence, self.effort.repro
        results = {v.var: v.held.array for v in evidence.window.values if v.is_result}
        follow_up = FollowUp(
            evidence.analysis, finding, results, evidence.alarming, evidence.budget
        )
        report = follow_up.add_to(report)
        if folder is None:
            return report
        write = partial(with_reproducer, folder=folder, plans=follow_up.plans())
        return attempt("the reproducer", report, write, evidence.budget)
