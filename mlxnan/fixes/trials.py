"""Tries fixes by replay, and measures what each did to the results."""

import mlx.core as mx

from mlxnan.checks import masks
from mlxnan.checks.compare import distance
from mlxnan.checks.masks import Mask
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
from mlxnan.replay.limits import eval_in_batches
from mlxnan.replay.taps import Tap
from mlxnan.report.model import Baseline, Fix

Arrays = dict[Var, mx.array]
_CLOSE = 0.01  # a fix that moves the results further leaves room for a better one
_BYTES_TO_COMPARE = 20  # for each element, in the temporaries of `distance`


class Trials:
    """The fixes for one finding. One that MLX refuses, as for a dtype, is not listed."""

    def __init__(
        self,
        analysis: BirthAnalysis,
        causal_path: CausalPath,
        results: Arrays,
        alarming: dict[Var, Mask],
        baseline: Baseline,
    ) -> None:
        self._analysis, self._alarming = analysis, alarming
        self._results = {var: x for var, x in results.items() if masks.is_float(x) and x.size}
        self._candidates = {
            candidate.title: candidate for candidate in candidates(analysis, causal_path)
        }
        self._references = {baseline: self._results}
        self._outcomes: dict[str, Fix] = {}
        self.too_large: list[str] = []  # the titles of those that did not fit in memory
        self._witness = witness = _witness(analysis, causal_path)
        if witness is not None and witness.visit is not None:
            old = analysis.tapped.values[analysis.tapped.taps.index(witness)]
            self._references[Baseline("output", ops.display_name(witness.visit.node))] = {
                _WITNESS: old
            }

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
        changed = _run(self._analysis, candidate, list(self._results), self._witness, room)
        room.require(_BYTES_TO_COMPARE * max((x.size for x in changed.values()), default=0))
        if not _cured(changed, self._results, self._alarming):
            return Fix(candidate.title, False)
        distances = ((distance(changed, old), name) for name, old in self._references.items())
        moved, reference = next((d for d in distances if d[0] is not None), (None, None))
        alarming = {var: changed[var] for var in self._alarming}
        if candidate.edits == ALL_FLOAT32:
            self._references = {Baseline("float32"): alarming}
        return Fix(candidate.title, True, moved, reference, scalar(alarming))


_WITNESS = Var(mx.float32)


def _witness(analysis: BirthAnalysis, causal_path: CausalPath) -> Tap | None:
    """When no result has a finite value to compare, the op nearest to them that has one."""
    tapped = analysis.tapped
    origin = tapped.by_visit[tapped.taps[causal_path.path[0]].visit]
    for i in reversed(origin + causal_path.path):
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
    witness: Tap | None,
    room: limits.Room,
) -> Arrays:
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
        if witness is not None and visit == witness.visit:
            changed[_WITNESS] = outputs[witness.position]
        return outputs

    arrays = replay(graph, wanted, hook, edits.edited_inputs(graph, candidate.edits))
    for var, array in zip(wanted, arrays, strict=True):
        changed[var] = array.astype(var.dtype) if candidate.casts_back else array
    pending = dict(enumerate([*steps, *changed.values()]))
    steps.clear()
    for piece in eval_in_batches(pending, room):
        piece.clear()
    return changed


def _is_mapped(visit: Visit) -> bool:
    """Inside `vmap` an op's arrays only stand in for the real ones, and cannot be evaluated."""
    return any(outer.node.op == "vmap" for outer in visit.ancestry())


def _cured(changed: Arrays, results: Arrays, alarming: dict[Var, Mask]) -> bool:
    """A non-finite element that raised no alarm, such as a mask, may stay."""
    for var, before in results.items():
        harmless = masks.bad(before) & ~alarming.get(var, mx.array(False))
        if (masks.bad(changed[var]) & ~harmless).any():
            return False
    return True


def scalar(results: Arrays) -> float | None:
    """The first result that is one number, which is usually the loss."""
    return next((mx.real(array).item() for array in results.values() if array.size == 1), None)
