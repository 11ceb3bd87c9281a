"""Once an evaluation has alarmed: is it compilation, an earlier call, or the op at the origin?"""

from dataclasses import dataclass, replace
from functools import partial

import mlx.core as mx

from mlxnan.checks import compare, masks
from mlxnan.core import progress
from mlxnan.diagnose.explain import FollowUp, attempt, with_reproducer
from mlxnan.diagnose.options import DiagnosisOptions
from mlxnan.diagnose.preparation import ProgramRaised, retrace
from mlxnan.fixes import trials
from mlxnan.fusion import description, reproducer, stale_trace
from mlxnan.fusion.isolation import Isolation, Isolator
from mlxnan.graph.nodes import Trace, Var
from mlxnan.graph.provenance import BirthKind, Origin, Provenance
from mlxnan.graph.walk import calls_compiled, walk, with_earlier
from mlxnan.origin import search
from mlxnan.origin.births import BirthAnalysis
from mlxnan.origin.description import describe_origin
from mlxnan.origin.fault import Fault
from mlxnan.origin.search import CausalPath
from mlxnan.replay.interpreter import replay
from mlxnan.replay.sandbox import Sandbox
from mlxnan.replay.symptom import Symptom
from mlxnan.report import wording
from mlxnan.report.model import Fix, Hazard, KernelFault
from mlxnan.report.report import Report, noted


@dataclass(frozen=True, eq=False)
class Blame:
    fault: Fault
    effort: DiagnosisOptions
    traced_late: bool

    def add_to(self, report: Report, replayed: bool) -> Report:
        """`replayed` says whether the eager replay fails too."""
        graph, alarming = self.fault.evaluation.graph, self.fault.alarming
        budget = self.effort.budget
        if report.compile_only:
            blame = partial(self._on_a_kernel, Symptom(graph, alarming))
            return attempt("isolating the kernel", report, blame, budget)
        if not replayed:
            return report
        symptom = Symptom(with_earlier(graph), alarming)
        report = attempt(
            "replaying earlier calls", report, partial(self._look_back, symptom), budget
        )
        causal_path = self.fault.causal_path
        return (
            self._follow_up(report, causal_path)
            if causal_path and report.kernel is None
            else report
        )

    def _look_back(self, symptom: Symptom, report: Report) -> Report:
        """This evaluation fails uncompiled, but what it starts from may have come out wrong."""
        if len(symptom.graph.nodes) == len(self.fault.evaluation.graph.nodes) or symptom.fails(
            symptom.graph
        ):
            return with_hazards(report, symptom, self.effort)
        blamed = replace(report, compile_only=True, verdict=wording.KERNEL)
        blamed = self._on_a_kernel(symptom, blamed)
        return blamed if blamed.kernel else replace(report, compile_only=None, notes=blamed.notes)

    def _on_a_kernel(self, symptom: Symptom, report: Report) -> Report:
        report, story = with_kernel(report, symptom, self.effort)
        if self.traced_late and report.kernel is None:  # the real trace may be another
            report = replace(report, compile_only=None, verdict=None)
        for value in self.fault.evaluation.values:
            if story is not None and value.var in symptom.alarming:
                value.held.provenance += (
                    Provenance(BirthKind.FAULT, symptom.alarming[value.var], story),
                )
        return report

    def _follow_up(self, report: Report, causal_path: CausalPath) -> Report:
        fault, folder = self.fault, self.effort.repro
        results = {v.var: v.held.array for v in fault.evaluation.values if v.is_result}
        follow_up = FollowUp(fault.analysis, causal_path, results, fault.alarming, fault.budget)
        report = follow_up.add_to(report)
        if folder is None:
            return report
        write = partial(with_reproducer, folder=folder, plans=follow_up.plans())
        return attempt("the reproducer", report, write, fault.budget)


def with_hazards(report: Report, symptom: Symptom, effort: DiagnosisOptions) -> Report:
    """For a fault that the recorded ops also make uncompiled. The Python itself may not."""
    report = replace(report, hazards=_earlier_frozen_keys(symptom, effort.traces))
    if not calls_compiled(symptom.graph):
        return report
    progress.stage("tracing again")
    try:
        thawed = stale_trace.retrace_and_compare(symptom.graph, retrace)
    except ProgramRaised as error:
        return noted(report, f"Tracing again raised {error}")
    report = replace(report, hazards=thawed.hazards + report.hazards)
    if not thawed.hazards:
        return replace(report, compile_only=False, verdict=wording.BOTH_WAYS)
    if symptom.fails(thawed.graph):
        return replace(report, compile_only=False, verdict=wording.THIS_CALL_BOTH_WAYS)
    return replace(report, compile_only=True, verdict=wording.FROZEN)


def _earlier_frozen_keys(symptom: Symptom, traces: list[Trace]) -> tuple[Hazard, ...]:
    """Repeated noise does its harm over many calls, most of them evaluated long ago."""
    here = {node.trace.body for node in symptom.calls if node.trace}
    repeated = [t for t in traces if t.body not in here and t.body.calls > 1]
    found = (stale_trace.frozen_key(trace, trace.site) for trace in repeated)
    return tuple(dict.fromkeys(filter(None, found)))


def with_kernel(
    report: Report, symptom: Symptom, effort: DiagnosisOptions
) -> tuple[Report, Origin | None]:
    """For a fault that the recorded ops do not make uncompiled."""
    with Sandbox(effort.budget) as sandbox:
        isolator = Isolator(symptom, effort.traces, sandbox, ran_here=effort.earlier is None)
        found = isolator.run()
    notes = (*report.notes, *isolator.notes)
    if found is None:
        nested = any(n.trace and n not in symptom.calls for n in walk(symptom.graph.nodes))
        reason = () if isolator.notes else (wording.NESTED if nested else wording.NOT_IN_CHILD,)
        return replace(report, notes=notes + reason), None
    fault = description.describe_fault(found)
    story = _where_it_went_bad(found, symptom)
    if story is not None:
        report = wording.with_story(report, story)
        frames = [place.frame for place in (story.origin, story.nan) if place]
        ops = fault.real.ops if fault.real else ()
        fault = replace(fault, spoiled=tuple(op for op in ops if op.frame in frames))
    report = replace(
        report,
        headline=wording.of_kernel(fault, story),
        why=_why(found, story),
        when=wording.when([found.call], report.when or ""),
        inside_op=False,
        kernel=fault,
        hazards=_baked_shape(fault),
        fixes=_workaround(found, symptom),
        notes=notes,
    )
    if effort.repro is not None:
        report = with_reproducer(report, effort.repro, reproducer.plans_for(found, fault.rounding))
    return report, story


def _where_it_went_bad(found: Isolation, symptom: Symptom) -> Origin | None:
    """The eager replay, given the wrong values, is a fault like any other."""
    graph = symptom.with_nodes(found.call, found.region.spliced(found.verified.wrong))
    analysis = BirthAnalysis(graph, list(symptom.alarming))
    tapped = analysis.tapped
    pairs = [(tapped.results[var], mask) for var, mask in symptom.alarming.items()]
    target = masks.nonempty({i: mask & masks.bad(tapped.values[i]) for i, mask in pairs})
    causal_path = search.find(analysis, target) if target else None
    return describe_origin(analysis, causal_path) if causal_path else None


def _why(found: Isolation, story: Origin | None) -> str:
    wrong = found.verified.wrong[found.port]
    if story is None or masks.bad(wrong).any():
        return "Compiled, these ops give other values than they do one by one, on the same inputs."
    return f"The compiled ops give a wrong finite value. From it, {story.why}"


def _baked_shape(fault: KernelFault) -> tuple[Hazard, ...]:
    if fault.cause != "shape" or fault.wrong.frame is None:
        return ()
    advice = f"{fault.wrong.op} keeps the shape that it was traced at. Drop shapeless=True."
    return (Hazard("baked-shape", fault.wrong.frame, advice),)


def _workaround(found: Isolation, symptom: Symptom) -> tuple[Fix, ...]:
    assert found.call.trace is not None
    eager = dict(zip(symptom.alarming, replay(symptom.graph, symptom.alarming), strict=True))
    if (title := description.workaround(found)) is None or found.cure is None:
        return (
            Fix(f"leave {found.call.trace.name}() uncompiled", True, value=trials.scalar(eager)),
        )
    cured: dict[Var, mx.array] = dict(zip(symptom.alarming, found.cure[1], strict=True))
    return (Fix(title, True, compare.distance(cured, eager), "uncompiled", trials.scalar(cured)),)
