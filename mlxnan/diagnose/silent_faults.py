"""Strict mode: the reports of the faults that leave every result finite. See docs/alarms.md.

The thread must be paused. A failure of ours only warns.
"""

import math
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import mlx.core as mx
import numpy as np

from mlxnan.checks import masks
from mlxnan.checks.dtypes import dtype_name
from mlxnan.containment import contained, suppressed
from mlxnan.context import model_location
from mlxnan.core import progress
from mlxnan.core.budget import Budget
from mlxnan.core.source import PathStep, Place
from mlxnan.diagnose import detect, explain, first_report, preparation
from mlxnan.diagnose.explain import FollowUp
from mlxnan.diagnose.options import DiagnosisOptions
from mlxnan.failures import first_line, warn_once
from mlxnan.graph import ops, trees
from mlxnan.graph.devices import device_for
from mlxnan.graph.names import Names
from mlxnan.graph.nodes import Evaluation, Graph, Input, Value, Var
from mlxnan.graph.provenance import BirthKind
from mlxnan.graph.walk import Visit, calls_compiled
from mlxnan.origin import description, search
from mlxnan.origin.births import BirthAnalysis
from mlxnan.origin.fault import Fault
from mlxnan.origin.search import CausalPath
from mlxnan.report import wording
from mlxnan.report.report import Report, noted
from mlxnan.report.sections.silent import Silent
from mlxnan.report.words import at
from mlxnan.silent import swallowers
from mlxnan.silent.inspection import BadIndex, Inspection, Swallow
from mlxnan.silent.probes import Probe

IsNew = Callable[[Report], bool]
_STAGE = "the check for silent faults"
_NO_REPRODUCER = "A silent fault gets no reproducer. Save it with --capture."
_NO_LOGIT = "A draw needs one finite logit. With none it gives a fixed token, usually 0."
_NO_KEY = "The mask leaves a query no key to attend to. The GPU gives 0 for it, and the CPU NaN."


def inspect(
    graph: Graph, wanted: list[Var], known: Mapping[Var, mx.array] | None = None
) -> Inspection | None:
    """Call it before the graph is evaluated. If it has a `bad_index`, evaluating may crash."""
    with contained(_STAGE):
        return Inspection(graph, wanted, known)
    return None


def report_silent_fault(
    inspection: Inspection | None, when: str, is_new: IsNew, effort: DiagnosisOptions
) -> Report | None:
    """That of its stray index, at any time. Or, once the graph has run, that of a swallower."""
    if inspection is None or (inspection.bad_index is None and inspection.is_over):
        return None
    graph = inspection.graph
    found: Report | None = None
    with contained(_STAGE), progress.tracking():
        if bad_index := inspection.bad_index or inspection.late_bad_index():
            found = _of_stray(graph, bad_index, when, is_new, effort)
        else:
            found = _of_swallows(inspection, when, is_new, effort)
    if found is None or not is_new(found):
        return None
    return noted(found, _NO_REPRODUCER) if effort.repro and not found.repro else found


def find_silent_fault(
    graph: Graph, wanted: list[Var], when: str, effort: DiagnosisOptions
) -> Report | None:
    """The first silent fault behind the wanted values, by replay alone."""
    return report_silent_fault(inspect(graph, wanted), when, lambda _: True, effort)


def _of_stray(
    graph: Graph, bad_index: BadIndex, when: str, is_new: IsNew, effort: DiagnosisOptions
) -> Report:
    """An index that was cast from a NaN is only the symptom."""
    found = replace(report_bad_index(graph, bad_index, when), unseen=first_report.unseen(graph))
    if (indices := bad_index.variables.get(bad_index.limit.path)) is None:
        return found
    cause = None
    with contained(_STAGE):
        earlier, var = _up_to(graph, bad_index.visit, indices)
        cause = _of_swallows(Inspection(earlier, [var]), when, is_new, effort)
    if cause is None:
        return found
    where = at(found.origin.frame if found.origin else None)
    return noted(cause, f"It leads to {found.headline}{where}.")


def _of_swallows(
    inspection: Inspection, when: str, is_new: IsNew, effort: DiagnosisOptions
) -> Report | None:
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

    def __init__(self, graph: Graph, swallow: Swallow, when: str, effort: DiagnosisOptions) -> None:
        self.whole, self.swallow, self.effort = graph, swallow, effort
        operand, mask = swallow.operand, swallow.bad.mask
        self.when = wording.when([operand.visit.top], when)
        self.graph, self.var = _up_to(graph, operand.visit, operand.var)
        index = masks.first(mask, 1)[1]
        self.place: Place = place_of(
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
            if not first_report.unseen(self.graph):
                warn_once("diagnosis", error)
            report = self._bare(f"The diagnosis failed: {first_line(error)}")
        return report and replace(report, silent=silent_section(self.swallow.bad.kind, self.place))

    def _diagnosed(self, is_new: IsNew) -> Report | None:
        preparation.add_missing_traces(self.graph)
        analysis = BirthAnalysis(self.graph, [self.var])
        tap = analysis.tapped.results[self.var]
        target = masks.nonempty(
            {tap: self.swallow.bad.mask & masks.bad(analysis.tapped.values[tap])}
        )
        if not target:
            return self._only_in_the_real_run(is_new)
        causal_path = search.find(analysis, target)
        if causal_path is not None and self._is_padding(analysis, causal_path):
            return None
        if causal_path is not None and causal_path.carriers:
            return self._with_origin(analysis, causal_path, target[tap], is_new)
        if self.is_a_row:
            return self._masked_row(analysis)
        if analysis.of_kind(BirthKind.ALLOWED) or self.place.value != "nan":
            return None
        return self._bare(wording.NO_SINGLE_ORIGIN)

    def _is_padding(self, analysis: BirthAnalysis, causal_path: CausalPath) -> bool:
        """MLX sorts NaN last, so a masked median writes it over what is to be left out."""
        visit = analysis.tapped.taps[(causal_path.nan or causal_path.origin).birth.tap].visit
        if self.place.op not in ("sort", "argsort") or visit is None or visit.node.op != "where":
            return False
        return any(
            isinstance(x, float) and math.isnan(x) for x in trees.leaves(visit.node.template)
        )

    def _bare(self, why: str) -> Report:
        what = "no finite logit in" if self.is_a_row else "NaN swallowed by"
        unseen = first_report.unseen(self.graph)
        return Report(True, f"{what} {self.place.op}", self.when, why=why, unseen=unseen)

    def _with_origin(
        self, analysis: BirthAnalysis, causal_path: CausalPath, mask: mx.array, is_new: IsNew
    ) -> Report:
        report = wording.with_story(
            self._bare(""), description.describe_origin(analysis, causal_path)
        )
        ending = "leaves no finite logit for" if self.is_a_row else "is swallowed by"
        last = PathStep(self.place.op, self.place.module, "finite", self.place.phase)
        report = replace(
            report,
            headline=f"{report.headline}, {'and' if 'which' in report.headline else 'which'} "
            f"{ending} {self.place.op}",
            path=(*report.path[:-1], last),  # in place of the probe's copy
            compile_only=compile_only(self.whole),
        )
        if not is_new(report):
            return report
        self.effort.on_origin(report)
        budget = self.effort.budget
        array, alarming = self.swallow.operand.array, {self.var: mask}
        if report.origin is not None:
            report = FollowUp(analysis, causal_path, {self.var: array}, alarming, budget).add_to(
                report
            )
            compared = f"the old input of {self.place.op}"  # which stood in for the results
            fixes = [
                replace(fix, reference=compared) if fix.reference == "old results" else fix
                for fix in report.fixes
            ]
            report = replace(report, fixes=tuple(fixes))
        evaluation = Evaluation(self.graph, [Value(self.var, Input(array, "earlier"), True)])
        fault = Fault(evaluation, analysis, causal_path, alarming, budget)
        return explain.ask_all(fault, report)

    def _masked_row(self, analysis: BirthAnalysis) -> Report:
        """A written Inf is never the origin, so the draw is."""
        tapped = analysis.tapped
        upstream = tapped.ancestors([tapped.results[self.var]], tapped.bad)
        births = [
            b for b in analysis.of_kind(BirthKind.WRITTEN, BirthKind.ALLOWED) if b.tap in upstream
        ]
        written = description.written_place(analysis, births[-1]) if births else None
        why = _NO_LOGIT if self.place.op == swallowers.SAMPLER else _NO_KEY
        report = replace(self._bare(why), compile_only=compile_only(self.whole))
        return replace(report, origin=self.place, written=written)

    def _only_in_the_real_run(self, is_new: IsNew) -> Report | None:
        """As when a fused kernel made the NaN. The usual inquiry takes it from here."""
        operand = self.swallow.operand
        if operand.visit.parent is not None or self.is_a_row:
            compiled = any(node.trace for node in self.whole.nodes)
            return self._bare(
                wording.not_reproduced(compiled, bool(first_report.unseen(self.graph)))
            )
        value = Value(operand.var, Input(operand.array, "earlier"), True)
        return detect.examine(Evaluation(self.whole, [value]), self.when, is_new, self.effort)


def find_bad_index(graph: Graph, wanted: list[Var], when: str) -> Report | None:
    """By a replay that runs no gather before its indices have passed."""
    inspection = Inspection(graph, wanted)
    bad_index = inspection.bad_index or inspection.late_bad_index()
    return bad_index and report_bad_index(graph, bad_index, when)


def report_bad_index(graph: Graph, bad_index: BadIndex, when: str) -> Report:
    visit, limit = bad_index.visit, bad_index.limit
    index = tuple(int(i) for i in np.argwhere(bad_index.outside)[0])
    value, indices = int(bad_index.indices[index]), limit.indices
    dtype = dtype_name(indices.dtype) if limit.path in bad_index.variables else "int"
    origin = place_of(
        visit,
        kind="index",
        dtype=dtype,
        shape=bad_index.indices.shape,
        count=int(bad_index.outside.sum()),
        index=index,
        value=str(value),
    )
    name = f"{origin.module} ({origin.name})" if origin.module else origin.name
    found = Report(
        True,
        f"index {value:,} out of range in {name}",
        wording.when([visit.top], when),
        origin=origin,
        why=_why(graph, bad_index, value),
        compile_only=compile_only(graph),
        inside_op=False,
        silent=silent_section("index", origin, low=limit.low, bound=limit.bound),
    )
    in_terms = partial(model_location.add_index_terms, graph, visit)
    return explain.attempt("placing the origin in the model", found, in_terms, Budget())


def compile_only(graph: Graph) -> bool | None:
    """A function is not traced again for a silent fault, so what its trace froze is untried."""
    return None if calls_compiled(graph) else False


def place_of(visit: Visit, **facts: Any) -> Place:
    """The op of a visit, with what is wrong in its operand."""
    site, in_rule = visit.site, any(outer.role == "vjp" for outer in visit.ancestry())
    return Place(
        op=ops.display_name(visit.node),
        phase="backward" if in_rule else "forward",
        module=site.module_name,
        input=None,
        stack=site.stack,
        **facts,
    )


def silent_section(kind: Any, at: Place, **more: Any) -> Silent:
    return Silent(kind, at.op, at.frame, at.module, at.shape, at.count, at.index, at.value, **more)


def _why(graph: Graph, bad_index: BadIndex, value: int) -> str:
    limit, node = bad_index.limit, bad_index.visit.node
    shape = f"{_source_name(graph, bad_index) or 'The array'} has shape {list(limit.source.shape)}"
    axis = f" on axis {limit.axis}" if limit.axis is not None else ""
    valid = f"takes {limit.low:,} to {limit.bound - 1:,}{axis}" if limit.bound else "is empty"
    writes = any(word in node.op for word in ("setitem", ".at.", "put_", "update"))
    harm = "writes to stray memory or nowhere" if writes else "reads stray memory"
    return f"{shape} and {valid}, but got {value:,}. MLX does not check: it {harm}, or crashes."


def _source_name(graph: Graph, bad_index: BadIndex) -> str | None:
    node, var = bad_index.visit.node, bad_index.source
    if var in node.weights and node.site.module is not None:
        return node.site.module.name(node.weights[var])
    return Names(graph).of([var])[0]
