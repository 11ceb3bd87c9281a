"""Decides whether compiling is to blame: for what a trace froze, or for a wrong kernel."""

from dataclasses import replace

from mlxnan import compat
from mlxnan.checks import compare, masks
from mlxnan.core import budget, progress
from mlxnan.core.source import Origin
from mlxnan.diagnose.experiments import with_reproducer
from mlxnan.diagnose.fault import Fault, call_among
from mlxnan.diagnose.first_report import with_origin
from mlxnan.diagnose.options import DiagnosisOptions
from mlxnan.diagnose.preparation import ProgramRaised, retrace
from mlxnan.fixes import trials
from mlxnan.fusion import description, reproducer, stale_trace
from mlxnan.fusion.isolation import Isolation, Isolator
from mlxnan.graph.nodes import BirthKind, Provenance, Trace
from mlxnan.graph.walk import calls_compiled, walk, with_earlier
from mlxnan.origin import search
from mlxnan.origin.births import BirthAnalysis
from mlxnan.origin.description import describe_origin
from mlxnan.replay.program import compiled_calls
from mlxnan.replay.sandbox import Sandbox
from mlxnan.replay.symptom import FailureTest, Symptom
from mlxnan.report import wording
from mlxnan.report.model import Baseline, Fix, Hazard, KernelFault
from mlxnan.report.report import Report


def check_compile(fault: Fault, report: Report, options: DiagnosisOptions) -> Report:
    """Add `compile_only`, and the wrong kernel or the hazards that make it so."""
    if fault.replayed is None or fault.is_before_silent_op:
        return report
    graph, alarming = fault.replayed.evaluation.graph, fault.replayed.alarming
    if fault.compile_only:
        return _blame_a_kernel(fault, Symptom(graph, alarming), report, options)
    if not fault.replayed.reproduces:
        return report
    # This evaluation fails uncompiled too, but what it starts from may have come out wrong.
    symptom = Symptom(with_earlier(graph), alarming)
    if len(symptom.graph.nodes) == len(graph.nodes) or symptom.fails():
        return _with_hazards(report, symptom, options.traces)
    blamed = replace(report, compile_only=True, verdict=wording.KERNEL)
    blamed = _blame_a_kernel(fault, symptom, blamed, options)
    return blamed if blamed.kernel else replace(report, compile_only=None, notes=blamed.notes)


def _with_hazards(report: Report, symptom: Symptom, traces: list[Trace]) -> Report:
    """Add what a trace froze. The recorded ops fail uncompiled, but the Python may not."""
    report = replace(report, hazards=_earlier_frozen_keys(symptom, traces))
    if not calls_compiled(symptom.graph):
        return report
    progress.stage("tracing again")
    try:
        retraced = stale_trace.retrace_and_compare(symptom.graph, retrace)
    except ProgramRaised as error:
        return report.with_notes(f"Tracing again raised {error}")
    report = replace(report, hazards=retraced.hazards + report.hazards)
    if not retraced.hazards:
        return replace(report, compile_only=False, verdict=wording.BOTH_WAYS)
    if symptom.fails(retraced.graph):
        return replace(report, compile_only=False, verdict=wording.THIS_CALL_BOTH_WAYS)
    return replace(report, compile_only=True, verdict=wording.FROZEN)


def _earlier_frozen_keys(symptom: Symptom, traces: list[Trace]) -> tuple[Hazard, ...]:
    """Return the frozen keys of earlier traces, whose noise does harm over many calls."""
    here = {node.trace.body for node in compiled_calls(symptom.graph) if node.trace}
    repeated = [t for t in traces if t.body not in here and t.body.calls > 1]
    found = (stale_trace.frozen_key(trace, trace.site) for trace in repeated)
    return tuple(dict.fromkeys(filter(None, found)))


def _blame_a_kernel(
    fault: Fault, symptom: Symptom, report: Report, options: DiagnosisOptions
) -> Report:
    """Add the wrong kernel, for recorded ops that are healthy uncompiled."""
    with Sandbox(budget.current()) as sandbox:
        isolator = Isolator(symptom, options.traces, sandbox, ran_here=options.earlier is None)
        found = isolator.run()
    report = report.with_notes(*isolator.notes)
    if found is None:
        if not isolator.notes:
            outermost = compiled_calls(symptom.graph)
            nested = any(n.trace and n not in outermost for n in walk(symptom.graph.nodes))
            report = report.with_notes(wording.NESTED if nested else wording.NOT_IN_CHILD)
        # The trace that the program really used may be another.
        return replace(report, compile_only=None, verdict=None) if fault.traced_late else report
    with budget.suspended():  # or what the search has found would be lost
        origin = _origin_of_wrong_values(found, symptom)
    assert fault.replayed is not None
    for value in fault.replayed.evaluation.values:
        if origin is not None and value.var in symptom.alarming:
            mask = symptom.alarming[value.var]
            value.held.provenance += (Provenance(BirthKind.FAULT, mask, origin),)
    report = _with_kernel(report, found, origin, symptom)
    if options.repro is None or report.kernel is None:
        return report
    plans = reproducer.plans_for(found, report.kernel.rounding)
    return with_reproducer(report, options.repro, plans)


def _origin_of_wrong_values(found: Isolation, symptom: Symptom) -> Origin | None:
    """Return the origin in an eager replay that is given the kernel's wrong values."""
    graph = found.region.spliced(symptom.graph, found.call, found.verified.wrong)
    analysis = BirthAnalysis(graph, list(symptom.alarming))
    causal_path = search.locate(analysis, symptom.alarming)
    return describe_origin(analysis, causal_path) if causal_path else None


def _with_kernel(
    report: Report, found: Isolation, origin: Origin | None, symptom: Symptom
) -> Report:
    kernel = description.describe_fault(found)
    if origin is not None:
        report = with_origin(report, origin)
        frames = [place.frame for place in (origin.place, origin.nan) if place]
        ops = kernel.real.ops if kernel.real else ()
        kernel = replace(kernel, spoiled=tuple(op for op in ops if op.frame in frames))
    is_finite = not masks.bad(found.verified.wrong[found.port]).any()
    return replace(
        report,
        headline=wording.headline_of_kernel(kernel, origin, compat.platform_name()),
        why=wording.why_compiled_differs(origin if is_finite else None),
        when=call_among([found.call], report.when or ""),
        inside_op=False,
        kernel=kernel,
        hazards=baked_shape(kernel),
        fixes=(workaround(found, symptom),),
    )


def baked_shape(kernel: KernelFault) -> tuple[Hazard, ...]:
    """Return the hazard of an op that is wrong only at another shape than it was traced at."""
    if kernel.cause != "shape" or kernel.wrong.frame is None:
        return ()
    advice = f"{kernel.wrong.op} keeps the shape that it was traced at. Drop shapeless=True."
    return (Hazard("baked-shape", kernel.wrong.frame, advice),)


def workaround(found: Isolation, symptom: FailureTest) -> Fix:
    """Return the edit that was seen to avoid a wrong kernel."""
    assert found.call.trace is not None
    eager = symptom.run()
    if found.workaround is None:
        return Fix(
            f"leave {found.call.trace.name}() uncompiled", "cures", value=trials.scalar(eager)
        )
    edit, node, results = found.workaround
    title = description.describe_workaround(edit, node, found.call)
    moved = compare.distance(results, eager)
    return Fix(title, "cures", moved, Baseline("uncompiled"), trials.scalar(results))
