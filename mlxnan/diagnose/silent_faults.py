"""Detects the faults that leave every result finite. The thread must be paused."""

import math
import time
from collections.abc import Mapping
from dataclasses import replace

import mlx.core as mx

from mlxnan.checks import masks
from mlxnan.checks.dtypes import dtype_name
from mlxnan.containment import contained, suppressed
from mlxnan.core import progress
from mlxnan.core.source import Origin, PathStep
from mlxnan.diagnose import bad_index, preparation
from mlxnan.diagnose.detect import detect, why_not_reproduced
from mlxnan.diagnose.fault import Fault, call_among, unseen_in
from mlxnan.failures import first_line, warn_once
from mlxnan.graph import ops, trees
from mlxnan.graph.devices import device_for
from mlxnan.graph.nodes import BirthKind, Evaluation, Graph, Input, Value, Var
from mlxnan.graph.walk import Visit
from mlxnan.origin import description, search
from mlxnan.origin.births import BirthAnalysis
from mlxnan.origin.search import CausalPath, ReplayedFault
from mlxnan.report import wording
from mlxnan.report.sections.silent import Silent
from mlxnan.report.wording import Unknown
from mlxnan.report.words import at
from mlxnan.silent.inspection import BadIndex, Inspection, Swallow
from mlxnan.silent.probes import Probe

_STAGE = "the check for silent faults"


def inspect(
    graph: Graph, wanted: list[Var], known: Mapping[Var, mx.array] | None = None
) -> Inspection | None:
    """Check a graph before it is evaluated. With a `bad_index`, evaluating it may crash."""
    with contained(_STAGE):
        return Inspection(graph, wanted, known)
    return None


def inspection_of(evaluation: Evaluation) -> Inspection | None:
    """Return the check that was begun before the evaluation ran, if one was."""
    return evaluation.inspection if isinstance(evaluation.inspection, Inspection) else None


def detect_silent(inspection: Inspection | None, when: str) -> Fault | None:
    """Return the fault of an index out of range or, once the graph has run, of a swallowed NaN."""
    if inspection is None or (inspection.bad_index is None and inspection.is_over):
        return None
    fault, started = None, time.monotonic()
    with contained(_STAGE), progress.tracking():
        if found := inspection.bad_index or inspection.late_bad_index():
            fault = _of_bad_index(inspection.graph, found, when)
        else:
            fault = _of_swallows(inspection, when)
    return fault and replace(fault, started=started)


def _of_bad_index(graph: Graph, found: BadIndex, when: str) -> Fault:
    """Return the fault of the index, or that of the NaN which it was cast from."""
    fault = replace(bad_index.describe(graph, found, when), unseen=unseen_in(graph))
    if (indices := found.variables.get(found.limit.path)) is None:
        return fault
    with contained(_STAGE):
        earlier, var = _up_to(graph, found.visit, indices)
        if cause := _of_swallows(Inspection(earlier, [var]), when):
            assert fault.silent is not None
            symptom = wording.headline_of_silent_op(fault.silent, fault.place)
            note = f"It leads to {symptom}{at(fault.silent.frame)}."
            return replace(cause, notes=(*cause.notes, note))
    return fault


def _of_swallows(inspection: Inspection, when: str) -> Fault | None:
    for swallow in inspection.swallows():
        with device_for(inspection.graph):
            if fault := _SwallowSearch(inspection.graph, inspection.narrowed(swallow), when).run():
                return fault
    return None


def _up_to(graph: Graph, visit: Visit, var: Var) -> tuple[Graph, Var]:
    """Return the graph that ends at a visit, and the value in it that is one of its operands."""
    probe = Probe(visit.top, {visit: [var]})
    nodes = graph.nodes[: graph.nodes.index(visit.top)] + probe.nodes
    return Graph(graph.inputs, nodes), probe.exposed[visit, var]


class _SwallowSearch:
    """Finds the origin of what an op swallowed, by treating its operand as a bad result."""

    def __init__(self, graph: Graph, swallow: Swallow, when: str) -> None:
        self._whole, self._operand, self._mask = graph, swallow.operand, swallow.bad.mask
        visit, array = swallow.operand.visit, swallow.operand.array
        self._graph, self._var = _up_to(graph, visit, swallow.operand.var)
        index = masks.first(self._mask, 1)[1]
        self._place = bad_index.place_of(
            visit,
            kind="inf",
            dtype=dtype_name(array.dtype),
            shape=tuple(array.shape),
            count=masks.count(self._mask),
            index=index,
            value=format(mx.real(array[index]).item(), "+").replace("+nan", "nan"),
        )
        self._is_a_row = swallow.bad.kind == "no-finite-logit"
        silent = Silent.at(swallow.bad.kind, self._place)
        self._fault = Fault(call_among([visit.top], when), silent=silent)

    def run(self) -> Fault | None:
        """Return the fault, or None if the program meant the value."""
        progress.stage(f"searching for the origin of what {self._place.op} got")
        with suppressed(Exception) as searching:
            preparation.add_missing_traces(self._graph)
            self._fault = replace(self._fault, unseen=unseen_in(self._graph))
            return self._search(BirthAnalysis(self._graph, [self._var]))
        assert searching.error is not None
        if not self._fault.unseen:
            warn_once("diagnosis", searching.error)
        error = first_line(searching.error)
        return replace(self._fault, unknown=Unknown.DIAGNOSIS_FAILED, error=error)

    def _search(self, analysis: BirthAnalysis) -> Fault | None:
        replayed = analysis.tapped.values[analysis.tapped.results[self._var]]
        if not (mask := self._mask & masks.bad(replayed)).any():
            return self._only_in_the_real_run()
        causal_path = search.locate(analysis, {self._var: mask})
        if causal_path is not None and self._is_padding(analysis, causal_path):
            return None
        if causal_path is not None and causal_path.carriers:
            return self._with_origin(analysis, causal_path, mask)
        if self._is_a_row:
            return self._masked_row(analysis)
        if analysis.of_kind(BirthKind.ALLOWED) or self._place.value != "nan":
            return None
        return replace(self._fault, unknown=Unknown.NO_SINGLE_BIRTH)

    def _is_padding(self, analysis: BirthAnalysis, causal_path: CausalPath) -> bool:
        """Return whether the NaN was written to be sorted last, as a masked median does."""
        visit = analysis.tapped.taps[(causal_path.nan or causal_path.origin).birth.tap].visit
        if self._place.op not in ("sort", "argsort") or visit is None or visit.node.op != "where":
            return False
        constants = trees.leaves(visit.node.template)
        return any(isinstance(x, float) and math.isnan(x) for x in constants)

    def _as_a_result(self, graph: Graph, var: Var) -> Evaluation:
        return Evaluation(graph, [Value(var, Input(self._operand.array, "earlier"), True)])

    def _with_origin(
        self, analysis: BirthAnalysis, causal_path: CausalPath, mask: mx.array
    ) -> Fault:
        origin, place = description.describe_origin(analysis, causal_path), self._place
        last = PathStep(place.op, place.module, "finite", place.phase)  # for the probe's copy
        evaluation = self._as_a_result(self._graph, self._var)
        return replace(
            self._fault,
            origin=replace(origin, path=(*origin.path[:-1], last)),
            compile_only=bad_index.compile_only(self._whole),
            replayed=ReplayedFault(evaluation, analysis, causal_path, {self._var: mask}, True),
            is_before_silent_op=True,
        )

    def _masked_row(self, analysis: BirthAnalysis) -> Fault:
        """Return the fault at the op that gets the row, since a written Inf is never the origin."""
        tapped = analysis.tapped
        upstream = tapped.ancestors([tapped.results[self._var]], tapped.bad)
        masked = analysis.of_kind(BirthKind.WRITTEN, BirthKind.ALLOWED)
        births = [birth for birth in masked if birth.tap in upstream]
        written = description.written_place(analysis, births[-1]) if births else None
        why = wording.NO_LOGIT if self._place.op == ops.SAMPLER else wording.NO_KEY
        origin = Origin(self._place, why=why, written=written, inside_op=None)
        compile_only = bad_index.compile_only(self._whole)
        return replace(self._fault, origin=origin, compile_only=compile_only, is_at_silent_op=True)

    def _only_in_the_real_run(self) -> Fault | None:
        """Treat the operand as a bad result, since the replay lacks a NaN that a kernel made."""
        if self._operand.visit.parent is not None or self._is_a_row:
            compiled = any(node.trace for node in self._whole.nodes)
            unknown = why_not_reproduced(compiled, bool(self._fault.unseen))
            return replace(self._fault, unknown=unknown)
        fault = detect(self._as_a_result(self._whole, self._operand.var), self._fault.when)
        return fault and replace(fault, silent=self._fault.silent)
