"""Tries fixes by replay, measures what each did to the results, and gives each its verdict."""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import compress
from typing import get_args

import mlx.core as mx

from mlxnan import checks
from mlxnan.checks import masks
from mlxnan.checks.compare import distance
from mlxnan.containment import REFUSALS, suppressed
from mlxnan.core import progress
from mlxnan.fixes import at_upstream, reference, remains, stable, verdicts
from mlxnan.fixes.candidates import ALL_FLOAT32, Candidate, candidates
from mlxnan.fixes.feedback import Feedback
from mlxnan.graph import devices, ops, trees
from mlxnan.graph.nodes import Call, Graph, Var
from mlxnan.graph.walk import Visit
from mlxnan.origin.search import CausalPath, ReplayedFault
from mlxnan.replay import edits, limits
from mlxnan.replay.interpreter import Run, replay, unchanged
from mlxnan.replay.symptom import Results, Symptom
from mlxnan.replay.tapped_run import TappedRun, op_name
from mlxnan.replay.taps import Tap
from mlxnan.report.model import Baseline, Fix, Flaw, Verdict
from mlxnan.upstream.finding import Lead

FURTHER_STEPS = 3
_FOLLOWED = 3  # guards that fail, for which the next origin is sought
_CLOSE = 0.01  # a fix that moves the results further leaves room for a better one
# How far from the true results a cure may be: one that computes the same function in another way,
# and one that changes it.
_ROUNDING, _STRICT = 0.05, 1e-4
# The keys, among the results, of the outputs of `_nearest_finite`, the origin and the loss.
_NEAREST, _ORIGIN, _LOSS = Var(mx.float32), Var(mx.float32), Var(mx.float32)


class Trials:
    """The fixes for one origin. One that MLX refuses, as for a dtype, is not listed."""

    def __init__(
        self,
        replayed: ReplayedFault,
        causal_path: CausalPath,
        test: Symptom,
        baseline: Baseline,
        lead: Lead | None = None,
    ) -> None:
        self._tapped = tapped = replayed.analysis.tapped
        self._test, self._lead = test, lead
        self._swallower = baseline.op if baseline.kind == "input" else None
        self._graph = lead.graph if lead else tapped.graph
        values = replayed.evaluation.values
        results = {value.var: value.held.array for value in values if value.is_result}
        self._results = {var: x for var, x in results.items() if masks.is_float(x) and x.size}
        self._feedback = Feedback(tapped.graph, [value.var for value in values])
        self._candidates: dict[str, Candidate] = {}
        for each in _all_candidates(replayed, causal_path, lead):
            self._candidates.setdefault(each.title, each)
        self._outcomes: dict[str, Fix] = {}
        self.too_large: list[str] = []  # the titles of those that did not fit in memory
        self._baselines = {baseline: self._results}
        self._truth: Results | None = None  # the origin and `_later`, in a wider dtype that cures
        self._has_no_true_value = False  # float64 fails too
        self._watched: dict[Var, Tap] = {}
        if (nearest := _nearest_finite(replayed, causal_path)) and nearest.visit is not None:
            old = tapped.values[tapped.taps.index(nearest)]
            self._baselines[Baseline("output", ops.display_name(nearest.visit.node))] = {
                _NEAREST: old
            }
            self._watched[_NEAREST] = nearest
        self._birth = birth = causal_path.origin.birth
        tap = tapped.taps[birth.tap]
        if tap.visit and tap.is_computed and not tap.derivative and not _is_mapped(tap.visit):
            self._watched[_ORIGIN] = tap
        self._later = {Var(mx.float32): i for i in _later_taps(tapped, causal_path)}
        self._watched |= {key: tapped.taps[i] for key, i in self._later.items()}
        if (loss := _bad_loss(tapped)) is not None:
            self._watched[_LOSS] = loss
        # What a wider replay cannot make exact, so that its failure proves nothing.
        behind = [tapped.taps[i] for i in tapped.ancestors([birth.tap], tapped.values)]
        self._rounded = reference.rounded_inputs(behind, self._graph, replayed.analysis.names)
        self._is_factorized = any(map(reference.is_factorization, behind))

    @property
    def fixes(self) -> tuple[Fix, ...]:
        """Those tried so far, by verdict, and then from the smallest edit to the largest."""
        tried = [self._outcomes[title] for title in self._candidates if title in self._outcomes]
        return tuple(sorted(tried, key=lambda fix: get_args(Verdict).index(fix.verdict)))

    def run(self) -> None:
        """Try each candidate, until the budget ends."""
        rest = list(self._candidates.values())
        # float32 goes first: if it removes the fault, it is the best thing to compare others with.
        # But what has cancelled in 16 bits may be finite and still wrong in 32.
        if self._lead is None or self._lead.cause not in ("cancellation", "wrap"):
            for candidate in [each for each in rest if each.edits == ALL_FLOAT32]:
                rest.remove(candidate)
                self._add(candidate)
        if self._truth is None and any(each.kind != "data" for each in rest):
            with suppressed(limits.TooLarge, *REFUSALS):
                self._run_in_float64()
        has_small_fix = False
        for candidate in rest:
            if not (candidate.fallback and has_small_fix) and (fix := self._add(candidate)):
                is_close = fix.verdict == "guards" or (fix.moved or 0) < _CLOSE
                has_small_fix |= fix.works and is_close
        if not any(fix.works for fix in self._outcomes.values()):
            self._find_next_origins()

    def _find_next_origins(self) -> None:
        """Add to the guards that fail where they do, if that is at another op."""
        if (mended := self._tapped.taps[self._birth.tap].visit) is None:
            return
        failed = (self._candidates[title] for title, f in self._outcomes.items() if not f.finite)
        for candidate in [each for each in failed if each.kind in ("guard", "mask")][:_FOLLOWED]:
            with suppressed(limits.TooLarge, *REFUSALS):
                place = remains.next_origin(self._edited(candidate), self._test.alarming, mended)
                fix = self._outcomes[candidate.title]
                self._outcomes[candidate.title] = replace(fix, next_origin=place)

    def _add(self, candidate: Candidate) -> Fix | None:
        progress.replaying()
        with suppressed(limits.TooLarge, *REFUSALS) as trial:
            self._outcomes[candidate.title] = self._try(candidate)
        if isinstance(trial.error, limits.TooLarge):
            self.too_large.append(candidate.title)
        return self._outcomes.get(candidate.title)

    def _run_in_float64(self) -> None:
        if not reference.is_possible(self._tapped):
            return
        wraps = self._lead is not None and self._lead.cause == "wrap"
        integers = next(at_upstream.candidates(self._lead)).edits if self._lead and wraps else ()
        inputs = reference.unrounded_inputs(self._graph)
        wide = Candidate("float64", integers, make_hook=lambda: reference.in_float64, inputs=inputs)
        with devices.made_default(mx.Device(mx.cpu)):
            changed = self._replay(wide, list(self._results))
            self._has_no_true_value = self._fails(wide, changed)
            # What float32 cannot hold is not compared, and no fix can give it.
            narrowed = {var: _without_float64(x) for var, x in changed.items()}
            mx.eval(list(narrowed.values()))
        if not self._has_no_true_value:
            self._take_as_true(narrowed, Baseline("float64"))

    def _take_as_true(self, results: Results, name: Baseline) -> None:
        self._truth = {key: x for key, x in results.items() if key is _ORIGIN or key in self._later}
        self._baselines = {name: {var: results[var] for var in self._test.alarming}}

    def _fails(self, candidate: Candidate, changed: Results) -> bool:
        """Return whether a fix leaves what the alarm rules call a fault."""
        results, infs = {var: changed[var] for var in self._results}, {}
        for var, mask in self._test.wrong(results):
            if (mask & masks.nan(results[var])).any():
                return True
            infs[var] = mask
        if not (infs := masks.nonempty(infs)):
            return False
        if self._test.persists(results, same_value=True):
            return True
        for var, mask in self._test.alarming.items():
            if self._swallower and not remains.leave_a_choice(self._swallower, results[var], mask):
                return True
        return not remains.are_harmless(self._edited(candidate), infs)

    def _edited(self, candidate: Candidate) -> Graph:
        """Return the graph with a fix built in."""
        names_an_input = any(edit.scope.kind == "input" for edit in candidate.edits)
        graph = self._tapped.graph if names_an_input else self._graph
        new = {var: replace(graph.inputs[var], array=x) for var, x in candidate.inputs.items()}
        own = candidate.make_hook() if candidate.make_hook else unchanged
        return edits.rewritten(Graph(graph.inputs | new, graph.nodes), candidate.edits, own)

    def _test_after(self, changed: Results) -> Callable[[Results], bool]:
        """Return the test for further runs of a fix that passed, whose harmless Infs may stay."""
        left = self._test.wrong({var: changed[var] for var in self._results})
        test = Symptom(self._graph, {}, {var: changed[var] for var, _ in left})
        return lambda other: test.fails_anywhere({var: other[var] for var in self._results})

    def _try(self, candidate: Candidate) -> Fix:
        changed = self._replay(candidate, [*self._results, *self._feedback.old])
        typed = candidate.code
        fix = Fix(candidate.title, "fails", code=typed and typed.text, frame=typed and typed.frame)
        if self._fails(candidate, changed):
            is_too_late = any(given.source in ("earlier", "dropped") for given in self._rounded)
            if candidate.edits == ALL_FLOAT32 and is_too_late:
                return replace(fix, change="float32 in this evaluation only", code=None)
            return fix
        distances = ((distance(changed, old), name) for name, old in self._baselines.items())
        moved, baseline = next((d for d in distances if d[0] is not None), (None, None))
        value = self._value(changed)
        if candidate.edits == ALL_FLOAT32 and self._truth is None:
            self._take_as_true(changed, Baseline("float32"))
            verdict: Verdict | Flaw = "cures"
        else:
            verdict = self._judge(candidate, changed, moved)
        if verdict in ("cures", "guards") and self._returns(candidate, changed):
            verdict = "returns"
        fix = replace(fix, moved=moved, baseline=baseline, value=value)
        if verdict in ("cures", "guards"):
            return replace(fix, verdict="cures" if verdict == "cures" else "guards")
        return replace(fix, verdict="hides", flaw=verdict)  # type: ignore[arg-type]

    def _value(self, changed: Results) -> float | None:
        """Return the one bad result or the bad loss, but no weight or gradient among many."""
        if self._swallower is not None:  # its operand is no result of the program's
            return None
        alarming = {var: changed[var] for var in self._test.alarming}
        if len(alarming) > 1 and _LOSS in changed:
            return scalar({_LOSS: changed[_LOSS]})
        return None if len(alarming) > 1 and self._feedback.weights else scalar(alarming)

    def _judge(self, candidate: Candidate, changed: Results, moved: float | None) -> Verdict | Flaw:
        """Return the verdict on a fix whose results are finite, or the way in which it hides."""
        lead = self._lead
        if candidate.kind == "data":
            return "bad-data"
        if candidate.kind == "mask":
            return "unmasks" if self._unmasks(candidate, changed) else "guards"
        is_same = candidate.kind == "same"
        if self._truth is not None:
            # A result may hardly change when one element is wrong by orders of magnitude.
            needs_the_origin = (
                not is_same and lead is not None and lead.cause in ("cancellation", "wrap")
            )
            is_close = moved is not None and moved <= (_ROUNDING if is_same else _STRICT)
            if not (is_close and not needs_the_origin) and not self._agrees_at_origin(changed):
                return "departs"
            if self._has_other_infs(changed, is_same) or not (is_close or self._stays(changed)):
                return "departs"
        elif not is_same:
            is_numeric = lead is not None and lead.has_a_true_value
            if is_numeric or (candidate.kind == "clip" and not self._has_no_true_value):
                return "departs"
        if verdicts.changes_healthy(candidate, self._tapped, to_the_edge=self._truth is not None):
            return "changes-healthy"
        if is_same or self._truth is not None:
            return "cures"
        is_doubtful = candidate.stands_in is not None and self._may_have_a_true_value()
        if (is_doubtful or candidate.stands_in == "wrong") and self._is_felt(candidate, changed):
            return "arbitrary"
        return "guards"

    def _may_have_a_true_value(self) -> bool:
        """Return whether rounding that no replay can undo may have spoiled the operand."""
        return self._is_factorized or (self._lead is None and bool(self._rounded))

    def _is_felt(self, candidate: Candidate, changed: Results) -> bool:
        """Return whether the results depend on the number that a guard gives for an Inf."""
        moving = replace(candidate.edits[0], action="move stand-ins", arguments=())
        return self._differs(replace(candidate, edits=(moving, *candidate.edits)), changed)

    def _agrees_at_origin(self, changed: Results) -> bool:
        if self._truth is None or _ORIGIN not in changed:
            return False
        new, true = changed[_ORIGIN], self._truth[_ORIGIN]
        return verdicts.agrees_at(new, true, self._birth.mask, _ROUNDING)

    def _stays(self, changed: Results) -> bool:
        """Return whether a fix stays near the true values after the origin.

        A position that is 0.2% off is right at the origin, and its cosine is not.
        """
        for key, true in (self._truth or {}).items():
            if (i := self._later.get(key)) is None:
                continue
            spoiled = masks.bad(self._tapped.values.marks(i)) & ~masks.bad(true)
            if spoiled.any() and not verdicts.agrees_at(changed[key], true, spoiled, _ROUNDING):
                return False
        return True

    def _has_other_infs(self, changed: Results, is_same: bool) -> bool:
        """Return whether harmless Infs differ from the true results', which no distance shows."""
        (true,) = self._baselines.values()
        alarming = self._test.alarming
        flags = checks.nonfinite([each[var] for each in (changed, true) for var in alarming])
        return any(
            (verdicts.other_infs(changed[var], true[var], is_same) & alarming[var]).any()
            for var in dict.fromkeys(compress([*alarming, *alarming], flags))
        )

    def _unmasks(self, candidate: Candidate, changed: Results) -> bool:
        """Return whether the results depend on the finite numbers that stand for the Inf."""
        uneven = tuple(replace(edit, action="replace inf unevenly") for edit in candidate.edits)
        return self._differs(replace(candidate, edits=uneven), changed)

    def _differs(self, variant: Candidate, changed: Results) -> bool:
        """Return whether a variant of a fix gives other results than the fix did."""
        other = self._replay(variant, list(self._results))
        alarming = {var: changed[var] for var in self._test.alarming}
        # Both ways, since there is no distance from a result that is all 0.
        pairs = (other, alarming), (alarming, {var: other[var] for var in alarming})
        fails = self._test_after(changed)(other)
        return fails or any((distance(*pair) or 0) > _STRICT for pair in pairs)

    def _returns(self, candidate: Candidate, changed: Results) -> bool:
        """Return whether the fault is back within a few more training steps on the same batch.

        It empties `changed`, so that only one step's state is held at a time.
        """
        feedback, fails = self._feedback, self._test_after(changed)
        for _ in range(FURTHER_STEPS if feedback.old else 0):
            state = {old: changed[new] for new, old in feedback.old.items()}
            if candidate.keeps_weights:
                state |= {
                    old: state[old].astype(old.dtype) for old in feedback.weights & set(state)
                }
            changed.clear()
            progress.replaying()
            changed = self._replay(candidate, [*self._results, *feedback.old], state)
            if fails(changed):
                return True
        return False

    def _replay(
        self, candidate: Candidate, wanted: list[Var], state: Results | None = None
    ) -> Results:
        """Evaluate the changed graph op by op, since a wider dtype may not fit in memory."""
        room, state = limits.room_for_an_experiment(), state or {}
        edited, changed = edits.hook_for(candidate.edits), {}
        own = candidate.make_hook() if candidate.make_hook else None
        steps: list[mx.array] = []
        unseen: dict[int, int] = {}  # what the backward pass takes on the way to each gradient

        def hook(visit: Visit, call: Call, run: Run) -> list[mx.array]:
            def noted(call: Call) -> list[mx.array]:
                outputs = own(visit, call, run) if own else run(call)
                if visit in self._tapped.by_visit and not _is_mapped(visit):
                    steps.extend(trees.arrays(call) + outputs)
                return outputs

            start = len(steps)
            outputs = edited(visit, call, run if visit.node.bodies else noted)
            is_gradient = visit.node.op in ops.REVERSE_MODE and visit in self._tapped.by_visit
            if is_gradient and not visit.transformed:
                share = sum(x.nbytes for x in steps[start:]) // len(outputs)
                for gradient in reversed(outputs):  # the last layer's can be computed first
                    unseen[len(steps)] = share
                    steps.append(gradient)
            for key, tap in self._watched.items():
                if visit == tap.visit:
                    changed[key] = outputs[tap.position]
            return list(map(state.get, visit.node.outputs, outputs))

        # An edit of an input names it by its position in the fault's own graph.
        inputs = edits.edited_inputs(self._tapped.graph, candidate.edits)
        graph = self._tapped.graph if inputs else self._graph
        inputs |= candidate.inputs | {var: x for var, x in state.items() if var in graph.inputs}
        for var, array in zip(wanted, replay(graph, wanted, hook, inputs), strict=True):
            changed[var] = array.astype(var.dtype) if candidate.casts_back else array
        pending = dict(enumerate([*steps, *changed.values()]))
        for used in steps, state, inputs:
            used.clear()
        for piece in limits.eval_in_batches(pending, room, unseen):
            piece.clear()
        return changed


def _without_float64(array: mx.array) -> mx.array:
    return array.astype(mx.float32) if array.dtype == mx.float64 else array


def _all_candidates(
    replayed: ReplayedFault, causal_path: CausalPath, lead: Lead | None
) -> Iterator[Candidate]:
    """Yield the stable ops, the fixes at the upstream op, and then those at the origin."""
    tapped = replayed.analysis.tapped
    ends = [
        tapped.taps[each.birth.tap].visit for each in (causal_path.origin, causal_path.nan) if each
    ]
    involved = [visit for visit in (*ends, lead and lead.visit) if visit]
    yield from stable.candidates(lead.graph if lead else tapped.graph, involved)
    yield from at_upstream.candidates(lead) if lead else ()
    yield from candidates(replayed.analysis, causal_path)


def _nearest_finite(replayed: ReplayedFault, causal_path: CausalPath) -> Tap | None:
    """Return the last op on the path with a finite value, for when no result has one."""
    tapped = replayed.analysis.tapped
    origin = tapped.by_visit[tapped.taps[causal_path.taps[0]].visit]
    for i in reversed(origin + causal_path.taps):
        tap = tapped.taps[i]
        if tap.is_computed and not tap.derivative and tap.visit is not None:
            if ops.display_name(tap.visit.node) in ops.MOVES and i not in origin:
                continue
            is_readable = i in tapped.values and not _is_mapped(tap.visit)
            if not is_readable or i in tapped.all_nan:
                continue
            if i not in tapped.with_inf or not masks.bad(tapped.values.marks(i)).all():
                return tap
    return None


def _later_taps(tapped: TappedRun, causal_path: CausalPath) -> set[int]:
    """Return where the fault became NaN, and the last array on its path.

    A sum to one number is neither, since near 0 it magnifies the rounding of any fix.
    """

    def is_readable(i: int) -> bool:
        tap = tapped.taps[i]
        is_forward = tap.is_computed and not tap.derivative and i in tapped.bad
        return is_forward and tap.visit is not None and not _is_mapped(tap.visit)

    arrays = [i for i in causal_path.taps if is_readable(i) and tapped.layouts[i].size > 1]
    nan = [causal_path.nan.birth.tap] if causal_path.nan else []
    nan = [i for i in nan if op_name(tapped.taps[i]) in ops.ELEMENTWISE or i in arrays]
    return {*arrays[-1:], *filter(is_readable, nan)} - {causal_path.origin.birth.tap}


def _bad_loss(tapped: TappedRun) -> Tap | None:
    """Return the evaluation's loss, if it evaluates just one and that is not finite."""
    losses = [i for i in tapped.values if tapped.taps[i].objective == "loss"]
    if len(losses) != 1 or losses[0] not in tapped.bad:
        return None
    tap = tapped.taps[losses[0]]
    return tap if tap.visit and not tap.visit.transformed else None


def _is_mapped(visit: Visit) -> bool:
    """Return whether an op is inside `vmap`, where its arrays cannot be evaluated."""
    return any(outer.node.op == "vmap" for outer in visit.ancestry())


def scalar(results: Results) -> float | None:
    """Return the only result if it is one number, or the only scalar among several, if finite."""
    numbers = [x for x in results.values() if not x.ndim or x.size == len(results) == 1]
    value = float(mx.real(numbers[0]).item()) if len(numbers) == 1 else math.nan
    return value if math.isfinite(value) else None
