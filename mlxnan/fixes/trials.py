"""Tries fixes by replay, and measures what each did to the results."""

import mlx.core as mx

from mlxnan.checks import masks
from mlxnan.checks.compare import distance
from mlxnan.containment import REFUSALS, suppressed
from mlxnan.core import progress
from mlxnan.fixes.candidates import ALL_FLOAT32, Candidate, candidates
from mlxnan.graph import ops, trees
from mlxnan.graph.nodes import Call, Var
from mlxnan.graph.walk import Visit
from mlxnan.origin.births import BirthAnalysis
from mlxnan.origin.search import CausalPath
from mlxnan.replay import edits, limits
from mlxnan.replay.interpreter import Run, replay
from mlxnan.replay.symptom import FailureTest, Results
from mlxnan.replay.taps import Tap
from mlxnan.report.model import Baseline, Fix, Verdict

_CLOSE = 0.01  # a fix that moves the results further leaves room for a better one
_BYTES_TO_COMPARE = 20  # for each element, in the temporaries of `distance`
_NEAREST = Var(mx.float32)  # the key of `_nearest_finite`'s array among the results


class Trials:
    """The fixes for one origin. One that MLX refuses, as for a dtype, is not listed."""

    def __init__(
        self,
        analysis: BirthAnalysis,
        causal_path: CausalPath,
        results: Results,
        test: FailureTest,
        baseline: Baseline,
    ) -> None:
        self._analysis, self._test = analysis, test
        self._results = {var: x for var, x in results.items() if masks.is_float(x) and x.size}
        self._candidates = {each.title: each for each in candidates(analysis, causal_path)}
        self._references = {baseline: self._results}
        self._outcomes: dict[str, Fix] = {}
        self.too_large: list[str] = []  # the titles of those that did not fit in memory
        self._nearest = nearest = _nearest_finite(analysis, causal_path)
        if nearest is not None and nearest.visit is not None:
            old = analysis.tapped.values[analysis.tapped.taps.index(nearest)]
            output = Baseline("output", ops.display_name(nearest.visit.node))
            self._references[output] = {_NEAREST: old}

    @property
    def fixes(self) -> tuple[Fix, ...]:
        """Those tried so far, from the smallest edit to the largest."""
        return tuple(self._outcomes[title] for title in self._candidates if title in self._outcomes)

    def run(self) -> None:
        """Try each candidate, until the budget ends."""
        has_small_fix = False
        # float32 goes first: if it removes the fault, it is the best thing to compare others with.
        for candidate in sorted(self._candidates.values(), key=lambda c: c.edits != ALL_FLOAT32):
            if candidate.fallback and has_small_fix:
                continue
            progress.replaying()
            with suppressed(limits.TooLarge, *REFUSALS) as trial:
                fix = self._outcomes[candidate.title] = self._try(candidate)
                if fix.finite and candidate.edits != ALL_FLOAT32:
                    has_small_fix |= fix.moved is None or fix.moved < _CLOSE
            if isinstance(trial.error, limits.TooLarge):
                self.too_large.append(candidate.title)

    def _try(self, candidate: Candidate) -> Fix:
        room = limits.room_for_an_experiment()
        changed = _run(self._analysis, candidate, list(self._results), self._nearest, room)
        room.require(_BYTES_TO_COMPARE * max((x.size for x in changed.values()), default=0))
        if self._test.fails_anywhere({var: changed[var] for var in self._results}):
            return Fix(candidate.title, "fails")
        distances = ((distance(changed, old), name) for name, old in self._references.items())
        moved, reference = next((d for d in distances if d[0] is not None), (None, None))
        alarming = {var: changed[var] for var in self._test.alarming}
        if candidate.edits == ALL_FLOAT32:
            self._references = {Baseline("float32"): alarming}
        is_exact = reference == Baseline("float32") and (moved or 0) < _CLOSE
        verdict: Verdict = "cures" if is_exact or candidate.edits == ALL_FLOAT32 else "hides"
        return Fix(candidate.title, verdict, moved, reference, scalar(alarming))


def _nearest_finite(analysis: BirthAnalysis, causal_path: CausalPath) -> Tap | None:
    """Return the last op on the path with a finite value, for when no result has one."""
    tapped = analysis.tapped
    origin = tapped.by_visit[tapped.taps[causal_path.taps[0]].visit]
    for i in reversed(origin + causal_path.taps):
        tap = tapped.taps[i]
        if tap.is_computed and not tap.derivative and tap.visit is not None:
            if ops.display_name(tap.visit.node) in ops.MOVES and i not in origin:
                continue
            is_readable = i in tapped.values and not _is_mapped(tap.visit)
            if is_readable and not masks.bad(tapped.values[i]).all():
                return tap
    return None


def _run(
    analysis: BirthAnalysis,
    candidate: Candidate,
    wanted: list[Var],
    nearest: Tap | None,
    room: limits.Room,
) -> Results:
    """Evaluate the changed graph op by op, since a wider dtype may not fit in memory."""
    graph, edited, changed = analysis.tapped.graph, edits.hook_for(candidate.edits), {}
    steps: list[mx.array] = []

    def hook(visit: Visit, call: Call, run: Run) -> list[mx.array]:
        def noted(call: Call) -> list[mx.array]:
            outputs = run(call)
            if visit in analysis.tapped.by_visit and not _is_mapped(visit):
                steps.extend(trees.arrays(call) + outputs)
            return outputs

        outputs = edited(visit, call, run if visit.node.bodies else noted)
        if nearest is not None and visit == nearest.visit:
            changed[_NEAREST] = outputs[nearest.position]
        return outputs

    arrays = replay(graph, wanted, hook, edits.edited_inputs(graph, candidate.edits))
    for var, array in zip(wanted, arrays, strict=True):
        changed[var] = array.astype(var.dtype) if candidate.casts_back else array
    pending = dict(enumerate([*steps, *changed.values()]))
    steps.clear()
    for piece in limits.eval_in_batches(pending, room):
        piece.clear()
    return changed


def _is_mapped(visit: Visit) -> bool:
    """Return whether an op is inside `vmap`, where its arrays cannot be evaluated."""
    return any(outer.node.op == "vmap" for outer in visit.ancestry())


def scalar(results: Results) -> float | None:
    """Return the first result that is one number, which is usually the loss."""
    return next((mx.real(array).item() for array in results.values() if array.size == 1), None)
