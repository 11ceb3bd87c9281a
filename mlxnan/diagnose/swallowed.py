"""Finds the origin of what an op swallowed, and judges whether that did harm."""

from dataclasses import replace

import mlx.core as mx

from mlxnan.checks import masks
from mlxnan.checks.dtypes import dtype_name
from mlxnan.checks.masks import Mask
from mlxnan.containment import suppressed
from mlxnan.core import progress
from mlxnan.core.source import Origin, PathStep, Place
from mlxnan.diagnose import bad_index, preparation
from mlxnan.diagnose.detect import detect, suspicion_of, why_not_reproduced
from mlxnan.diagnose.fault import Fault, Suspicion, call_among, unseen_in
from mlxnan.failures import first_line, warn_once
from mlxnan.graph import ops
from mlxnan.graph.nodes import BirthKind, Evaluation, Graph, Input, Use, Value, Var
from mlxnan.graph.walk import Visit, backward_slice
from mlxnan.origin import description, rules, search
from mlxnan.origin.births import BirthAnalysis
from mlxnan.origin.search import CausalPath, ReplayedFault
from mlxnan.replay import safety
from mlxnan.replay.tapped_run import op_name
from mlxnan.replay.taps import Tap
from mlxnan.report import wording
from mlxnan.report.sections.silent import Silent
from mlxnan.report.wording import Unknown
from mlxnan.silent import overflows, swallowers
from mlxnan.silent.discards import Slots
from mlxnan.silent.inspection import Inspection, Swallow
from mlxnan.silent.probes import Probe


def up_to(graph: Graph, visit: Visit, var: Var) -> tuple[Graph, Var]:
    """Return the graph that ends at a visit, and the value in it that is one of its operands."""
    probe = Probe(visit.top, {visit: [var]})
    nodes = graph.nodes[: graph.nodes.index(visit.top)] + probe.nodes
    operand = probe.exposed[visit, var]
    return backward_slice(Graph(graph.inputs, nodes), [operand], {}), operand


def unless_masked_later(fault: Fault, garbage: dict[Var, Mask]) -> Fault:
    """Make a fault suspect, if it spoils only parts of results that nothing has read yet."""
    if any(mask.all() for mask in garbage.values()):
        return fault
    return replace(fault, suspicion=Suspicion.GARBAGE, garbage=garbage)


class SwallowSearch:
    """Treats an op's operand as a bad result, and then asks what the program made of it."""

    def __init__(self, inspection: Inspection, swallow: Swallow, when: str, use: Use) -> None:
        self._inspection, self._swallow, self._use = inspection, swallow, use
        self._whole, self._operand, self._kind = inspection.graph, swallow.operand, swallow.bad.kind
        self._op = ops.display_name(self._operand.visit.node)
        self._graph, self._var = up_to(self._whole, self._operand.visit, self._operand.var)
        self._when = call_among([self._operand.visit.top], when)

    def run(self) -> Fault | None:
        """Return the fault, or None if the program meant the value or has dealt with it."""
        if self._swallow.taints:
            if not self._inspection.spoiled([self._swallow.start()]):
                return None
            if self._kind != "tested":
                self._swallow = self._inspection.narrowed(self._swallow)
        progress.stage(f"searching for the origin of what {self._op} got")
        with suppressed(Exception) as searching:
            preparation.add_missing_traces(self._graph)
            return self._search(BirthAnalysis(self._graph, [self._var]))
        assert searching.error is not None
        if not unseen_in(self._graph):
            warn_once("diagnosis", searching.error)
        error = first_line(searching.error)
        fault = replace(self._fault(), unknown=Unknown.DIAGNOSIS_FAILED, error=error)
        return fault if self._is_surely_bad else None

    @property
    def _is_surely_bad(self) -> bool:
        """Whether the op got what is a fault with no replay. An Inf may be a mask."""
        return self._kind != "overflow" and (self._kind != "tested" or self._place().value == "nan")

    def _place(self, mask: Mask | None = None) -> Place:
        array, mask = self._operand.array, self._swallow.bad.mask if mask is None else mask
        nans = mask & masks.nan(array)
        index = masks.first(nans if nans.any() else mask, 1)[1]
        return bad_index.place_of(
            self._operand.visit,
            kind="inf",
            dtype=dtype_name(array.dtype),
            shape=tuple(array.shape),
            count=masks.count(mask),
            index=index,
            value=format(mx.real(array[index]).item(), "+").replace("+nan", "nan"),
        )

    def _fault(self, mask: Mask | None = None) -> Fault:
        silent = Silent.at(self._kind, self._place(mask))
        return Fault(self._when, silent=silent, unseen=unseen_in(self._graph))

    def _search(self, analysis: BirthAnalysis) -> Fault | None:
        tap = analysis.tapped.results[self._var]
        mask = self._swallow.bad.mask & masks.bad(analysis.tapped.values.marks(tap))
        if not mask.any():
            return self._only_in_the_real_run() if self._is_surely_bad else None
        if self._kind in ("tested", "overflow"):  # here masks and data are no fault
            verdict = rules.judge(analysis)
            counts = verdict.faults if self._kind == "tested" else verdict.both
            if tap not in counts or not (mask := mask & counts[tap]).any():
                return None
        elif tap in (faults := rules.judge(analysis).faults) and (mask & faults[tap]).any():
            mask = mask & faults[tap]  # a missing value beside it must not take the blame
        causal_path = search.locate(analysis, {self._var: mask})
        if causal_path is not None and (causal_path.carriers or self._kind == "tested"):
            return self._judged(analysis, causal_path, mask)
        if self._kind == "no-finite-logit":
            return self._masked_row(analysis)
        if analysis.of_kind(BirthKind.ALLOWED) or self._place().value != "nan":
            return None
        return replace(self._fault(), unknown=Unknown.NO_SINGLE_BIRTH)

    def _judged(self, analysis: BirthAnalysis, path: CausalPath, mask: Mask) -> Fault | None:
        """Return the fault, a suspect one, or None, by what the value is and what the op does."""
        operand, uses = self._operand, self._inspection.uses
        taps = [analysis.tapped.taps[i] for i in path.taps]
        is_suspect = (
            bool(path.carriers)
            and all(birth.kind in rules.SUSPECT for birth in path.carriers)
            and path.taps[-1] not in rules.harmed_taps(analysis)
        )
        source = suspicion_of(path) if is_suspect else None
        inputs = (self._graph.inputs[tap.var] for tap in taps if tap.side == "input")
        is_known = any(tap.var in uses.tested for tap in taps) or any(x.is_tested for x in inputs)
        suspicion = None
        if self._kind == "overflow":
            wanted = self._inspection.wanted
            given = self._whole, wanted, operand.visit, operand.var, operand.array, mask
            if (is_known and source) or not overflows.spoils(*given):
                return None
        elif self._kind == "unsolvable":
            suspicion = Suspicion.RAISED if safety.only_raises(operand.visit.node.op) else None
        elif self._kind in ("tested", "compared"):
            is_masked = any(tap.var in uses.flowing and tap.side != "input" for tap in taps)
            if source or not any(tap.objective == "loss" for tap in taps):
                is_scaled = source is Suspicion.GRADIENT_OVERFLOW
                if is_masked or is_scaled or (source and is_known) or self._is_a_probe(taps):
                    return None
                suspicion = source or Suspicion.TESTED
        elif self._op in ops.SORTS and (source is Suspicion.MISSING or is_known):
            # A `where` that writes the NaN does so to have it sorted last.
            is_known |= any(op_name(analysis.tapped.taps[b.tap]) == "where" for b in path.carriers)
            if self._reaches("first") or (is_known and not self._reaches("last")):
                return None
            suspicion = None if is_known or self._reaches("last") else source
        elif source is Suspicion.MISSING and self._use is Use.EVALUATE:
            whole = self._swallow.start()._replace(mask=masks.nan(operand.array))
            fault = self._with_origin(analysis, path, mask)
            return unless_masked_later(fault, self._inspection.spoiled([whole]))
        return replace(self._with_origin(analysis, path, mask), suspicion=suspicion)

    def _is_a_probe(self, taps: list[Tap]) -> bool:
        """Return whether one line makes an Inf only to ask whether it would overflow."""
        frames = [visit.site.frame for visit in (taps[0].visit, self._operand.visit) if visit]
        lines = [(frame.file, frame.line) for frame in frames if frame]
        is_a_test = swallowers.role_of(self._operand.visit.node) is swallowers.Role.TEST
        return is_a_test and self._place().value != "nan" and lines[1:] == lines[:1]

    def _reaches(self, slots: Slots) -> bool:
        whole = self._swallow.start()._replace(mask=masks.nan(self._operand.array), slots=slots)
        return bool(self._inspection.spoiled([whole]))

    def _as_a_result(self, graph: Graph, var: Var) -> Evaluation:
        return Evaluation(graph, [Value(var, Input(self._operand.array, "earlier"), True)])

    def _with_origin(self, analysis: BirthAnalysis, causal_path: CausalPath, mask: Mask) -> Fault:
        origin, place = description.describe_origin(analysis, causal_path), self._place()
        last = PathStep(place.op, place.module, "finite", place.phase)  # for the probe's copy
        evaluation = self._as_a_result(self._graph, self._var)
        return replace(
            self._fault(mask if self._kind in ("tested", "overflow") else None),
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
        why = wording.NO_LOGIT if self._op == ops.SAMPLER else wording.NO_KEY
        origin = Origin(self._place(), why=why, written=written, inside_op=None)
        compile_only = bad_index.compile_only(self._whole)
        return replace(
            self._fault(), origin=origin, compile_only=compile_only, is_at_silent_op=True
        )

    def _only_in_the_real_run(self) -> Fault | None:
        """Treat the operand as a bad result, since the replay lacks a NaN that a kernel made."""
        own = self._fault()
        if self._operand.visit.parent is not None or self._kind == "no-finite-logit":
            compiled = any(node.trace for node in self._whole.nodes)
            return replace(own, unknown=why_not_reproduced(compiled, bool(own.unseen)))
        fault = detect(self._as_a_result(self._whole, self._operand.var), self._when)
        return fault and replace(fault, silent=own.silent)
