"""Is compilation to blame? For what a trace froze, and for a kernel that is wrong."""

from dataclasses import replace

import mlx.core as mx

from mlxnan.diagnose import masks, origin, progress, trials
from mlxnan.diagnose import telling as stories
from mlxnan.diagnose.births import Analysis
from mlxnan.diagnose.story import Story
from mlxnan.fusion import hazards, reproducer, telling
from mlxnan.fusion.case import Case
from mlxnan.fusion.isolation import Isolation, Isolator
from mlxnan.fusion.lab import Lab
from mlxnan.graph.nodes import Trace, Var, calls_compiled, walk
from mlxnan.graph.replay import replay
from mlxnan.inquiry import headlines
from mlxnan.inquiry.effort import Effort
from mlxnan.inquiry.follow_up import with_reproducer
from mlxnan.inquiry.readying import ProgramRaised, retrace
from mlxnan.report.data import Fix, Hazard, KernelFault
from mlxnan.report.whole import Report, noted


def with_hazards(report: Report, case: Case, effort: Effort) -> Report:
    """For a fault that the recorded ops also make uncompiled. The Python itself may not."""
    report = replace(report, hazards=_earlier_frozen_keys(case, effort.traces))
    if not calls_compiled(case.graph):
        return report
    progress.stage("tracing again")
    try:
        thawed = hazards.thaw(case.graph, retrace)
    except ProgramRaised as error:
        return noted(report, f"Tracing again raised {error}")
    report = replace(report, hazards=thawed.hazards + report.hazards)
    if not thawed.hazards:
        return replace(report, compile_only=False, verdict=headlines.BOTH_WAYS)
    if case.fails(thawed.graph):
        return replace(report, compile_only=False, verdict=headlines.THIS_CALL_BOTH_WAYS)
    return replace(report, compile_only=True, verdict=headlines.FROZEN)


def _earlier_frozen_keys(case: Case, traces: list[Trace]) -> tuple[Hazard, ...]:
    """Repeated noise does its harm over many calls, most of them evaluated long ago."""
    here = {node.trace.body for node in case.calls if node.trace}
    repeated = [t for t in traces if t.body not in here and t.body.calls > 1]
    found = (hazards.frozen_key(trace, trace.site) for trace in repeated)
    return tuple(dict.fromkeys(filter(None, found)))


def with_kernel(report: Report, case: Case, effort: Effort) -> tuple[Report, Story | None]:
    """For a fault that the recorded ops do not make uncompiled."""
    with Lab(effort.budget) as lab:
        isolator = Isolator(case, effort.traces, lab, ran_here=effort.earlier is None)
        found = isolator.run()
    notes = (*report.notes, *isolator.notes)
    if found is None:
        nested = any(n.trace and n not in case.calls for n in walk(case.graph.nodes))
        reason = () if isolator.notes else (headlines.NESTED if nested else headlines.NOT_IN_CHILD,)
        return replace(report, notes=notes + reason), None
    fault = telling.fault(found)
    story = _where_it_went_bad(found, case)
    if story is not None:
        report = headlines.with_story(report, story)
        frames = [place.frame for place in (story.origin, story.nan) if place]
        ops = fault.real.ops if fault.real else ()
        fault = replace(fault, spoiled=tuple(op for op in ops if op.frame in frames))
    report = replace(
        report,
        headline=headlines.of_kernel(fault, story),
        why=_why(found, story),
        when=headlines.when([found.call], report.when or ""),
        inside_op=False,
        kernel=fault,
        hazards=_baked_shape(fault),
        fixes=_workaround(found, case),
        notes=notes,
    )
    if effort.repro is not None:
        report = with_reproducer(report, effort.repro, reproducer.plans_for(found, fault.rounding))
    return report, story


def _where_it_went_bad(found: Isolation, case: Case) -> Story | None:
    """The eager replay, given the wrong values, is a fault like any other."""
    graph = case.with_nodes(found.call, found.region.spliced(found.verified.wrong))
    analysis = Analysis(graph, list(case.alarming))
    seen = analysis.seen
    pairs = [(seen.results[var], mask) for var, mask in case.alarming.items()]
    target = masks.nonempty({i: mask & masks.bad(seen.values[i]) for i, mask in pairs})
    finding = origin.find(analysis, target) if target else None
    return stories.tell(analysis, finding) if finding else None


def _why(found: Isolation, story: Story | None) -> str:
    wrong = found.verified.wrong[found.port]
    if story is None or masks.bad(wrong).any():
        return "Compiled, these ops give other values than they do one by one, on the same inputs."
    return f"The compiled ops give a wrong finite value. From it, {story.why}"


def _baked_shape(fault: KernelFault) -> tuple[Hazard, ...]:
    if fault.cause != "shape" or fault.wrong.frame is None:
        return ()
    advice = f"{fault.wrong.op} keeps the shape that it was traced at. Drop shapeless=True."
    return (Hazard("baked-shape", fault.wrong.frame, advice),)


def _workaround(found: Isolation, case: Case) -> tuple[Fix, ...]:
    assert found.call.trace is not None
    eager = dict(zip(case.alarming, replay(case.graph, case.alarming), strict=True))
    if (title := telling.workaround(found)) is None or found.cure is None:
        return (
            Fix(f"leave {found.call.trace.name}() uncompiled", True, value=trials.scalar(eager)),
        )
    cured: dict[Var, mx.array] = dict(zip(case.alarming, found.cure[1], strict=True))
    return (Fix(title, True, trials.distance(cured, eager), "uncompiled", trials.scalar(cured)),)
