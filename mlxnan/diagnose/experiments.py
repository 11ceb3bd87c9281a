"""The steps of `explain` that work on the origin's op: cross-checks, fixes and the reproducer."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path

from mlxnan.containment import suppressed
from mlxnan.core import budget
from mlxnan.core.budget import OutOfTime
from mlxnan.core.weak import WeakKeys
from mlxnan.diagnose.fault import Fault
from mlxnan.diagnose.options import DiagnosisOptions
from mlxnan.fixes.trials import Trials
from mlxnan.fusion import reproducer
from mlxnan.fusion.reproducer import Plan
from mlxnan.graph import trees
from mlxnan.graph.nodes import Graph
from mlxnan.origin import description, excerpt, inside_op, search
from mlxnan.origin.search import CausalPath, ReplayedFault
from mlxnan.replay.one_op import OpAtIndex, element
from mlxnan.replay.program import Program
from mlxnan.replay.safety import crashing_op
from mlxnan.replay.symptom import Symptom
from mlxnan.report import wording
from mlxnan.report.model import Baseline
from mlxnan.report.report import Report
from mlxnan.upstream import description as upstream_description
from mlxnan.upstream import search as upstream_search
from mlxnan.upstream.finding import Lead

# What the step that follows the operand leaves for the one that tries fixes.
_leads: WeakKeys[ReplayedFault, Lead] = WeakKeys()


def _located(fault: Fault, report: Report) -> tuple[ReplayedFault, CausalPath] | None:
    """Return the replay and its causal path, if the fault has an origin and no kernel to blame."""
    if fault.replayed is None or fault.replayed.causal_path is None or report.kernel is not None:
        return None
    return fault.replayed, fault.replayed.causal_path


def _op_that_fails_inside(fault: Fault, report: Report) -> OpAtIndex | None:
    if not report.inside_op or (located := _located(fault, report)) is None:
        return None
    replayed, causal_path = located
    return element(replayed.analysis.tapped, causal_path.origin.birth.tap, causal_path.origin.index)


def cross_check(fault: Fault, report: Report, options: DiagnosisOptions) -> Report:
    """Add what an op that fails inside gives in other ways, and the smallest shapes that fail."""
    if (op := _op_that_fails_inside(fault, report)) is None:
        return report
    operands = trees.arrays(inside_op.shrink_operands(op).call)
    shapes = tuple(tuple(array.shape) for array in operands)
    return replace(report, opinions=inside_op.cross_check(op), smallest_shapes=shapes)


def follow_upstream(fault: Fault, report: Report, options: DiagnosisOptions) -> Report:
    """Lead with the op at which the origin's operand went wrong, and add the data that it is in."""
    if report.origin is None or (located := _located(fault, report)) is None:
        return report
    replayed, causal_path = located
    if crashing_op(replayed.evaluation.graph):  # the proof runs ops on other values
        return report
    if (finding := upstream_search.find(replayed.analysis.tapped, causal_path)) is None:
        return report
    report = report.with_section(upstream_description.data_source(finding))
    if (upstream := upstream_description.describe(finding)) is None:
        return report
    _leads[replayed] = Lead.of(finding)
    headline = report.headline
    if report.inside_op and fault.origin is not None:  # the op was given a spoiled operand
        silent = fault.silent if fault.is_before_silent_op else None
        headline = wording.headline(replace(fault.origin, inside_op=False), "", silent)
        report = replace(report, inside_op=False)
    report = replace(report, headline=wording.with_root_cause(upstream, headline))
    return report.with_section(upstream)


def try_fixes(fault: Fault, report: Report, options: DiagnosisOptions) -> Report:
    """Add the edits that were tried at the origin, each with what it did to the results."""
    if report.origin is None or (located := _located(fault, report)) is None:
        return report
    replayed, causal_path = located
    if risky := crashing_op(replayed.evaluation.graph):
        note = f"No fix was tried: on other values, {risky} could crash the process."
        return report.with_notes(note)
    results = {v.var: v.held.array for v in replayed.evaluation.values if v.is_result}
    silent = fault.silent if fault.is_before_silent_op else None
    old = Baseline("results") if silent is None else Baseline("input", silent.op)
    symptom = Symptom(replayed.evaluation.graph, replayed.alarming, results)
    trials = Trials(replayed, causal_path, symptom, old, _leads.pop(replayed))
    with suppressed(OutOfTime) as trying:
        trials.run()
    report = replace(report, fixes=report.fixes + trials.fixes)
    if trials.too_large:
        report = report.with_notes(f"Too large for the free memory: {'; '.join(trials.too_large)}.")
    if trying.error is not None:
        report = report.with_notes(wording.budget_ended(budget.current().seconds))
    return report


def find_another_fault(fault: Fault, report: Report, options: DiagnosisOptions) -> Report:
    """Add a note on a second origin, if every fix for the first leaves a result bad."""
    located = _located(fault, report)
    if located is None or not report.fixes or any(fix.finite for fix in report.fixes):
        return report
    replayed, causal_path = located
    analysis = replayed.analysis
    target = {analysis.tapped.results[var]: mask for var, mask in replayed.alarming.items()}
    if (other := search.another(analysis, target, causal_path)) is None:
        return report
    earlier = other.birth.earlier_origin
    place = earlier.place if earlier else description.describe_place(analysis, other, False)
    return report.with_notes(wording.another_fault(place))


def write_reproducer(fault: Fault, report: Report, options: DiagnosisOptions) -> Report:
    """Write the script that was asked for. That of a wrong kernel has been written already."""
    if options.repro is None or report.repro is not None:
        return report
    if fault.is_at_silent_op or fault.is_before_silent_op or (fault.silent and not fault.replayed):
        return report.with_notes(wording.NO_SILENT_REPRODUCER)
    if (located := _located(fault, report)) is None:
        return report
    with budget.suspended():
        plans = _plans(*located, _op_that_fails_inside(fault, report))
        return with_reproducer(report, options.repro, plans)


def _plans(
    replayed: ReplayedFault, causal_path: CausalPath, failing_op: OpAtIndex | None
) -> Iterator[Plan]:
    """Yield programs that may reproduce the fault, from the fewest ops to the whole evaluation."""
    tapped = replayed.analysis.tapped
    if failing_op is not None:
        yield Plan(excerpt.alone(inside_op.shrink_operands(failing_op)))
    indices = {c.birth.tap: c.index for c in (causal_path.origin, causal_path.nan) if c}
    computed = [i for i in causal_path.taps if tapped.taps[i].is_computed]
    # An origin in the data, or in an earlier evaluation, is no op of this evaluation.
    for i in [i for i in computed if i in indices][:1] or computed[:1]:
        found = element(tapped, i, indices.get(i, (0,) * tapped.layouts[i].ndim))
        if found and (program := excerpt.leading_to(tapped, i, found)):
            yield Plan(program)
    arguments = {var: held.array for var, held in tapped.graph.inputs.items()}
    yield Plan(Program(Graph({}, tapped.graph.nodes), arguments, list(replayed.alarming)))


def with_reproducer(report: Report, folder: Path, plans: Iterable[Plan]) -> Report:
    """Write the first plan that fails when it runs, and add its path or why there is none."""
    with suppressed(OSError) as writing:
        if path := reproducer.write(folder, plans, report.headline):
            return replace(report, repro=str(path))
        return report.with_notes(wording.NO_REPRODUCER)
    return report.with_notes(f"The reproducer could not be written: {writing.error}")
