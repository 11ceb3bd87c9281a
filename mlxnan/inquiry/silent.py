"""Strict mode: the reports of the faults that leave every result finite. See docs/alarms.md.

The thread must be paused. A failure of ours only warns.
"""

import math
from collections.abc import Callable, Mapping
from dataclasses import replace

import mlx.core as mx

from mlxnan.checks.formats import dtype_name
from mlxnan.containment import contained, suppressed
from mlxnan.diagnose import masks, origin, progress, telling
from mlxnan.diagnose.births import Analysis, Kind
from mlxnan.diagnose.evidence import Evidence
from mlxnan.diagnose.origin import Finding
from mlxnan.diagnose.silent import swallowers
from mlxnan.diagnose.silent.inspection import Inspection, Stray, Swallow
from mlxnan.diagnose.silent.probes import Probe
from mlxnan.failures import first_line, warn_once
from mlxnan.graph import trees
from mlxnan.graph.devices import device_for
from mlxnan.graph.nodes import Graph, Input, Value, Var, Window
from mlxnan.graph.replay import Visit
from mlxnan.inquiry import bare, examining, headlines, questions, readying, strays
from mlxnan.inquiry.effort import Effort
from mlxnan.inquiry.follow_up import FollowUp
from mlxnan.report.data import PathStep, Place
from mlxnan.report.whole import Report, noted
from mlxnan.report.words import at

IsNew = Callable[[Report], bool]
_STAGE = "the check for silent faults"
_NO_REPRODUCER = "A silent fault gets no reproducer. Save it with --capture."
_NO_LOGIT = "A draw needs one finite logit. With none it gives a fixed token, usually 0."
_NO_KEY = "The mask leaves a query no key to attend to. The GPU gives 0 for it, and the CPU NaN."


def inspect(
    graph: Graph, wanted: list[Var], known: Mapping[Var, mx.array] | None = None
) -> Inspection | None:
    """Call it before the graph is evaluated. If it has a `stray`, evaluating may crash."""
    with contained(_STAGE):
        return Inspection(graph, wanted, known)
    return None


def report(
    inspection: Inspection | None, when: str, is_new: IsNew, effort: Effort
) -> Report | None:
    """That of its stray index, at any time. Or, once the graph has run, that of a swallower."""
    if inspection is None or (inspection.stray is None and inspection.is_over):
        return None
    graph = inspection.graph
    found: Report | None = None
    with contained(_STAGE), progress.tracking():
        if stray := inspection.stray or inspection.late_stray():
            found = _of_stray(graph, stray, when, is_new, effort)
        else:
            found = _of_swallows(inspection, when, is_new, effort)
    if found is None or not is_new(found):
        return None
    return noted(found, _NO_REPRODUCER) if effort.repro and not found.repro else found


def find(graph: Graph, wanted: list[Var], when: str, effort: Effort) -> Report | None:
    """The first silent fault behind the wanted values, by replay alone."""
    return report(inspect(graph, wanted), when, lambda _: True, effort)


def _of_stray(graph: Graph, stray: Stray, when: str, is_new: IsNew, effort: Effort) -> Report:
    """An index that was cast from a NaN is only the symptom."""
    found = replace(strays.report(graph, stray, when), unseen=bare.unseen(graph))
    if (indices := stray.variables.get(stray.limit.path)) is None:
        return found
    cause = None
    with contained(_STAGE):
        earlier, var = _up_to(graph, stray.visit, indices)
        cause = _of_swallows(Inspection(earlier, [var]), when, is_new, effort)
    if cause is None:
        return found
    where = at(found.origin.frame if found.origin else None)
    return noted(cause, f"It leads to {found.headline}{where}.")


def _of_swallows(inspection: Inspection, when: str, is_new: IsNew, effort: Effort) -> Report | None:
    for swallow in inspection.swallows():
        with device_for(inspection.graph):
            swallow = inspection.narrowed(swallow)
            if found := _Inquest(inspection.graph, swallow, when, effort).run(is_new):
                return found
    return None


def _up_to(graph: Graph, visit: Visit, var: Var) -> tuple[Graph, Var]:
    """The graph that ends at a visit, and the value in it that is one operand of that visit."""
    top = visit.top
    probe = Probe(top, {visit: [var]})
    nodes = graph.nodes[: graph.nodes.index(top)] + probe.nodes
    return Graph(graph.inputs, nodes), probe.exposed[visit, var]


class _Inquest:
    """Treats the swallower's operand as a bad result."""

    def __init__(self, graph: Graph, swallow: Swallow, when: str, effort: Effort) -> None:
        self.whole, self.swallow, self.effort = graph, swallow, effort
        operand, mask = swallow.operand, swallow.bad.mask
        self.when = headlines.when([operand.visit.top], when)
        self.graph, self.var = _up_to(graph, operand.visit, operand.var)
        index = masks.first(mask, 1)[1]
        self.place: Place = strays.place(
            operand.visit,
            kind="inf",
            dtype=dtype_name(operand.array.dtype),
            shape=tuple(operand.array.shape),
            count=masks.count(mask),
            index=index,
            value=format(mx.real(operand.array[index]).item(), "+").replace("+nan", "nan"),
        )
        self.is_a_row = swallow.bad.kind == "no-finite-logit"

    def run(self, is_new: IsNew) -> Report | None:
        """None if the program meant it."""
        progress.stage(f"searching for the origin of what {self.place.op} got")
        with suppressed(Exception) as diagnosis:
            report = self._diagnosed(is_new)
        if (error := diagnosis.error) is not None:
            if not bare.unseen(self.graph):
                warn_once("diagnosis", error)
            report = self._bare(f"The diagnosis failed: {first_line(error)}")
        return report and replace(report, silent=strays.section(self.swallow.bad.kind, self.place))

    def _diagnosed(self, is_new: IsNew) -> Report | None:
        readying.complete(self.graph)
        analysis = Analysis(self.graph, [self.var])
        signal = analysis.seen.results[self.var]
        target = masks.nonempty(
            {signal: self.swallow.bad.mask & masks.bad(analysis.seen.values[signal])}
        )
        if not target:
            return self._only_in_the_real_run(is_new)
        finding = origin.find(analysis, target)
        if finding is not None and self._is_padding(analysis, finding):
            return None
        if finding is not None and finding.carriers:
            return self._with_origin(analysis, finding, target[signal], is_new)
        if self.is_a_row:
            return self._masked_row(analysis)
        if analysis.of_kind(Kind.MEANT) or self.place.value != "nan":
            return None
        return self._bare(headlines.NO_SINGLE_ORIGIN)

    def _is_padding(self, analysis: Analysis, finding: Finding) -> bool:
        """MLX sorts NaN last, so a masked median writes it over what is to be left out."""
        visit = analysis.seen.signals[(finding.nan or finding.origin).birth.signal].visit
        if self.place.op not in ("sort", "argsort") or visit is None or visit.node.op != "where":
            return False
        return any(
            isinstance(x, float) and math.isnan(x) for x in trees.leaves(visit.node.template)
        )

    def _bare(self, why: str) -> Report:
        what = "no finite logit in" if self.is_a_row else "NaN swallowed by"
        unseen = bare.unseen(self.graph)
        return Report(True, f"{what} {self.place.op}", self.when, why=why, unseen=unseen)

    def _with_origin(
        self, analysis: Analysis, finding: Finding, mask: mx.array, is_new: IsNew
    ) -> Report:
        report = headlines.with_story(self._bare(""), telling.tell(analysis, finding))
        ending = "leaves no finite logit for" if self.is_a_row else "is swallowed by"
        last = PathStep(self.place.op, self.place.module, "finite", self.place.phase)
        report = replace(
            report,
            headline=f"{report.headline}, {'and' if 'which' in report.headline else 'which'} "
            f"{ending} {self.place.op}",
            path=(*report.path[:-1], last),  # in place of the probe's copy
            compile_only=strays.compile_only(self.whole),
        )
        if not is_new(report):
            return report
        self.effort.on_origin(report)
        budget = self.effort.budget
        array, alarming = self.swallow.operand.array, {self.var: mask}
        if report.origin is not None:
            report = FollowUp(analysis, finding, {self.var: array}, alarming, budget).add_to(report)
            compared = f"the old input of {self.place.op}"  # which stood in for the results
            fixes = [
                replace(fix, reference=compared) if fix.reference == "old results" else fix
                for fix in report.fixes
            ]
            report = replace(report, fixes=tuple(fixes))
        window = Window(self.graph, [Value(self.var, Input(array, "earlier"), True)])
        evidence = Evidence(window, analysis, finding, alarming, budget)
        return questions.ask_all(evidence, report)

    def _masked_row(self, analysis: Analysis) -> Report:
        """A written Inf is never the origin, so the draw is."""
        seen = analysis.seen
        upstream = seen.ancestors([seen.results[self.var]], seen.bad)
        births = [b for b in analysis.of_kind(Kind.WRITTEN, Kind.MEANT) if b.signal in upstream]
        written = telling.written_place(analysis, births[-1]) if births else None
        why = _NO_LOGIT if self.place.op == swallowers.SAMPLER else _NO_KEY
        report = replace(self._bare(why), compile_only=strays.compile_only(self.whole))
        return replace(report, origin=self.place, written=written)

    def _only_in_the_real_run(self, is_new: IsNew) -> Report | None:
        """As when a fused kernel made the NaN. The usual inquiry takes it from here."""
        operand = self.swallow.operand
        if operand.visit.parent is not None or self.is_a_row:
            compiled = any(node.trace for node in self.whole.nodes)
            return self._bare(headlines.not_reproduced(compiled, bool(bare.unseen(self.graph))))
        value = Value(operand.var, Input(operand.array, "earlier"), True)
        return examining.examine(Window(self.whole, [value]), self.when, is_new, self.effort)
