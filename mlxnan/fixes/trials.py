"""Tries fixes by replay, and measures what each did to the results."""

import mlx.core as mx

from mlxnan.checks import masks
from mlxnan.checks.compare import distance
from mlxnan.checks.masks import Mask
from mlxnan.containment import REFUSALS, suppressed
from mlxnan.core import progress
from mlxnan.fixes import candidates
from mlxnan.fixes.precision import ALL_FLOAT32
from mlxnan.graph import ops, trees
from mlxnan.graph.nodes import Call, Var
from mlxnan.graph.walk import Visit
from mlxnan.origin.births import BirthAnalysis
from mlxnan.origin.search import CausalPath
from mlxnan.replay import limits
from mlxnan.replay.edits import Change
from mlxnan.replay.interpreter import Run, replay
from mlxnan.replay.limits import eval_in_batches
from mlxnan.replay.taps import Tap
from mlxnan.report.model import Baseline, Fix

Arrays = dict[Var, mx.array]
_CLOSE = 0.01  # a cure that moves the results further leaves room for a better one
_BYTES_TO_COMPARE = 20  # for each element, in the temporaries of `distance`


class Trials:
    """The fixes for one finding. A change that MLX refuses, as for a dtype, is not listed."""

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
        self._changes = {
            change.title: change for change in candidates.candidates(analysis, causal_path)
        }
        self._references = {baseline: self._results}
        self._outcomes: dict[str, Fix] = {}
        self.too_large: list[str] = []  # the changes that did not fit in memory
        self._witness = witness = _witness(analysis, causal_path)
        if witness is not None and witness.visit is not None:
            old = analysis.tapped.values[analysis.tapped.taps.index(witness)]
            self._references[Baseline("output", ops.display_name(witness.visit.node))] = {
                _WITNESS: old
            }

    @property
    def fixes(self) -> tuple[Fix, ...]:
        """Those tried so far, from the smallest edit to the largest."""
        return tuple(self._outcomes[title] for title in self._changes if title in self._outcomes)

    def run(self) -> None:
        """Try each change, until the budget ends."""
        # float32 goes first: if it cures the fault, it is the best thing to compare others with.
        for title in sorted(self._changes, key=lambda title: title != ALL_FLOAT32):
            cures = [fix for fix in self.fixes if fix.finite and fix.change != ALL_FLOAT32]
            is_cured = any(fix.moved is None or fix.moved < _CLOSE for fix in cures)
            if self._changes[title].fallback and is_cured:
                continue
            progress.replaying()
            with suppressed(limits.TooLarge, *REFUSALS) as trial:
                self._outcomes[title] = self._try(self._changes[title])
            if isinstance(trial.error, limits.TooLarge):
                self.too_large.append(title)

    def _try(self, change: Change) -> Fix:
        room = limits.room_for_an_experiment()
        changed = _run(self._analysis, change, list(self._results), self._witness, room)
        room.require(_BYTES_TO_COMPARE * max((x.size for x in changed.values()), default=0))
        if not _cured(changed, self._results, self._alarming):
            return Fix(change.title, False)
        distances = ((distance(changed, old), name) for name, old in self._references.items())
        moved, reference = next((d for d in distances if d[0] is not None), (None, None))
        alarming = {var: changed[var] for var in self._alarming}
        if change.title == ALL_FLOAT32:
            self._references = {Baseline("float32"): alarming}
        return Fix(change.title, True, moved, reference, scalar(alarming))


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
    change: Change,
    wanted: list[Var],
    witness: Tap | None,
    room: limits.Room,
) -> Arrays:
    """Evaluate the changed graph op by op, since a wider dtype may not fit in memory."""
    changed = {}
    steps: list[mx.array] = []

    def hook(visit: Visit, call: Call, run: Run) -> list[mx.array]:
        def noted(call: Call) -> list[mx.array]:
            outputs = run(call)
            if visit in analysis.tapped.by_visit and not _is_mapped(visit):
                steps.extend(trees.arrays(call) + outputs)
            return outputs

        outputs = change.hook(visit, call, run if visit.node.bodies else noted)
        if witness is not None and visit == witness.visit:
            changed[_WITNESS] = outputs[witness.position]
        return outputs

    arrays = replay(analysis.tapped.graph, wanted, hook, change.inputs)
    for var, array in zip(wanted, arrays, strict=True):
        changed[var] = array.astype(var.dtype) if change.casts_back else array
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
