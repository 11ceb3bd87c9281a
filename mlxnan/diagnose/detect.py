"""Decides whether an evaluation raises the alarm, and finds the origin if it does."""

import time
from collections.abc import Callable
from dataclasses import replace

import mlx.core as mx

from mlxnan import checks
from mlxnan.checks import masks
from mlxnan.checks.masks import Mask, Masks
from mlxnan.containment import contained, suppressed
from mlxnan.core import progress
from mlxnan.diagnose import bad_index, preparation
from mlxnan.diagnose.early_origin import EarlyOrigin, Tell
from mlxnan.diagnose.fault import (
    Fault,
    Suspicion,
    call_among,
    results_with_nan,
    unseen_in,
    without_origin,
)
from mlxnan.failures import first_line, warn, warn_once
from mlxnan.graph.devices import device_for
from mlxnan.graph.names import is_weight_key
from mlxnan.graph.nodes import BirthKind, Evaluation, Use, Value, Var
from mlxnan.graph.walk import calls_compiled, walk
from mlxnan.origin import rules, search
from mlxnan.origin.births import BirthAnalysis
from mlxnan.origin.description import ProvenanceWriter, describe_origin
from mlxnan.origin.search import CausalPath, ReplayedFault
from mlxnan.replay.limits import TooLarge
from mlxnan.replay.tapped_run import TappedRun
from mlxnan.report import wording
from mlxnan.report.wording import Unknown


def detect(evaluation: Evaluation, when: str, tell: Tell | None = None) -> Fault | None:
    """Return the fault of an evaluation, or None if each non-finite result is harmless.

    A fault with a `suspicion` raises no alarm yet. Either way each non-finite array gets its
    provenance, for the evaluations to come. It tries no fix and writes no report. `tell` may get
    the origin's op before the search has ended. The thread must be paused.
    """
    bad: list[Value] = []
    started = time.monotonic()
    with suppressed(Exception) as searching:
        if not (bad := evaluation.bad_values()) or _is_too_soon_to_trace(evaluation, bad):
            return None
        with progress.tracking():
            fault = _by_replay(evaluation, bad, when, tell)
    if searching.error is not None:
        fault = _without_replay(evaluation, bad, when, searching.error)
    return fault and replace(fault, started=started)


def _is_too_soon_to_trace(evaluation: Evaluation, bad: list[Value]) -> bool:
    """Return whether a replay would run the program's Python again, with no alarm in sight."""
    late = [node for node in walk(evaluation.graph.nodes) if node.needs_user_python]
    counts = {value: checks.statistics(value.held.array) for value in bad} if late else {}
    suspect = [value for value, found in counts.items() if found.nan or found.posinf]
    if not late or any(value.is_result for value in suspect):
        return False
    for value in suspect:
        value.held.source, value.held.site = "unseen", late[0].site
    return True


def _by_replay(
    evaluation: Evaluation, bad: list[Value], when: str, tell: Tell | None
) -> Fault | None:
    """Replay for all bad values, or for want of memory only for the smallest bad result.

    That is usually the loss, which needs neither the gradients nor the optimizer's update.
    """
    if with_nan := results_with_nan(bad):
        progress.stage("replaying the step that gave NaN")
    graph = evaluation.graph
    traced_late = any(node.late_trace for node in walk(graph.nodes))
    with preparation.replayable(graph):
        with suppressed(TooLarge) as whole:
            fault = _apply_rules(evaluation, bad, when, tell and EarlyOrigin(with_nan, tell))
        if whole.error is not None:
            results = with_nan or [value for value in bad if value.is_result]
            smallest = sorted(results, key=lambda value: value.held.array.size)[:1]
            fault = _apply_rules(evaluation, smallest, when) if smallest and bad[1:] else None
            if fault is None:
                raise whole.error
            fault = replace(fault, notes=(wording.ONE_RESULT, *fault.notes))
    return fault and replace(fault, traced_late=traced_late)


def _apply_rules(
    evaluation: Evaluation, bad: list[Value], when: str, early: EarlyOrigin | None = None
) -> Fault | None:
    wanted = list(dict.fromkeys(value.var for value in bad))
    tapped = TappedRun(evaluation.graph, wanted, with_losses=True)
    if early is not None:
        early.look_at_one_result(tapped)
    analysis = BirthAnalysis(tapped.graph, tapped.wanted, tapped)
    is_saved = evaluation.use is Use.SAVE
    weights = [tapped.results[v.var] for v in bad if is_saved and is_weight_key(v.name or "")]
    verdict = rules.judge(analysis, weights)
    if early is not None:
        early.look(analysis, verdict)
    harmed = rules.harmed_by_use(analysis, evaluation.use) if verdict.suspects else set()
    faults = masks.merge(verdict.faults, {i: m for i, m in verdict.suspects.items() if i in harmed})

    def among(found: Masks) -> dict[Var, Mask]:
        return _bad_elements(bad, lambda v: found.get(tapped.results[v.var], mx.array(False)))

    def unlike_the_replay(value: Value) -> Mask:
        again = tapped.values.marks(tapped.results[value.var])
        return ~masks.bad(again) | (masks.nan(value.held.array) & ~masks.nan(again))

    reproduced = among(faults)
    alarming = reproduced or _bad_elements(bad, unlike_the_replay)
    # A replay cannot give what stray memory held. Strict mode has looked already, but it passes
    # what a weight of 0 discards, and that leaves a NaN.
    if alarming and not (reproduced and evaluation.inspection):
        with contained("checking indices"):
            if fault := bad_index.find(evaluation.graph, list(alarming), when, not reproduced):
                return fault
    if alarming:
        progress.stage("searching for the origin")
    suspect = {} if alarming else among(verdict.suspects)
    causal_path = search.locate(analysis, reproduced or suspect)
    provenance = ProvenanceWriter(analysis, *verdict).assign(causal_path)
    for value in bad:
        value.held.provenance = tuple(provenance[tapped.results[value.var]])
    if suspect:
        fault = _describe(ReplayedFault(evaluation, analysis, causal_path, suspect, True), when)
        return replace(fault, suspicion=suspicion_of(causal_path))
    if not alarming:
        return None
    replayed = ReplayedFault(evaluation, analysis, causal_path, alarming, bool(reproduced))
    return _describe(replayed, when)


def suspicion_of(causal_path: CausalPath | None) -> Suspicion:
    """Return which kind of suspect value is at the end of a path."""
    kinds = [birth.kind for birth in causal_path.carriers] if causal_path else []
    is_overflow = BirthKind.GRADIENT_OVERFLOW in kinds
    return Suspicion.GRADIENT_OVERFLOW if is_overflow else Suspicion.MISSING


def _bad_elements(values: list[Value], among: Callable[[Value], Mask]) -> dict[Var, Mask]:
    found = {v.var: among(v) & masks.bad(v.held.array) for v in values if v.is_result}
    return masks.nonempty(found)


def _describe(replayed: ReplayedFault, when: str) -> Fault:
    graph, causal_path = replayed.evaluation.graph, replayed.causal_path
    fault = without_origin(replayed.evaluation, replayed.alarming, when, Unknown.NO_SINGLE_BIRTH)
    fault, compiled = replace(fault, replayed=replayed), calls_compiled(graph)
    if any(node.needs_user_python for node in walk(graph.nodes)):
        fault = replace(fault, notes=(wording.TRACED_LATE,))
    if not replayed.reproduces:
        lacks_inputs = any(given.source == "unseen" for given in graph.inputs.values())
        blames_compile = True if compiled and not lacks_inputs else None
        unknown = why_not_reproduced(compiled, bool(fault.unseen))
        return replace(fault, unknown=unknown, compile_only=blames_compile)
    fault = replace(fault, compile_only=None if compiled else False)
    if causal_path is None:
        return fault
    visits = (replayed.analysis.tapped.taps[i].visit for i in causal_path.taps)
    first = [visit.top for visit in visits if visit is not None][:1]
    origin = describe_origin(replayed.analysis, causal_path)
    return replace(fault, when=call_among(first, fault.when), origin=origin, unknown=None)


def why_not_reproduced(is_compiled: bool, has_unseen_calls: bool) -> Unknown:
    """Return what to say of a fault that the replay does not make."""
    if has_unseen_calls:
        return Unknown.NOT_PAST_UNSEEN
    return Unknown.NOT_UNCOMPILED if is_compiled else Unknown.NOT_AGAIN


def _without_replay(
    evaluation: Evaluation, bad: list[Value], when: str, error: Exception
) -> Fault | None:
    """Return the fault of a NaN. Without a replay nothing tells a mask from an overflow."""
    if isinstance(error, TooLarge):
        unknown = Unknown.TOO_LARGE
    elif unseen_in(evaluation.graph):  # such a call often cannot be replayed either
        unknown = Unknown.CANNOT_REPLAY
    else:
        unknown = Unknown.DIAGNOSIS_FAILED
        warn_once("diagnosis", error)
    with device_for(evaluation.graph):
        alarming = {value.var: masks.nan(value.held.array) for value in results_with_nan(bad)}
        if alarming:
            fault = without_origin(evaluation, alarming, when, unknown)
            return replace(fault, error=first_line(error))
    if unknown is Unknown.TOO_LARGE and any(value.is_result for value in bad):
        warn(f"a result holds an Inf that may be a mask or a fault. {error}")
    return None
