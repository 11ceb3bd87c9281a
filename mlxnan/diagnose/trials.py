"""Tries fixes by replay, and measures what each did to the results."""

import mlx.core as mx

from mlxnan import compat
from mlxnan.diagnose import fixes, knowledge, masks, progress
from mlxnan.diagnose.births import Analysis
from mlxnan.diagnose.changes import Change
from mlxnan.diagnose.masks import Mask
from mlxnan.diagnose.origin import Finding
from mlxnan.diagnose.precision import ALL_FLOAT32, NARROW
from mlxnan.diagnose.taps import Signal
from mlxnan.graph.nodes import Call, Var
from mlxnan.graph.replay import Run, Visit, replay
from mlxnan.report.data import Fix

Arrays = dict[Var, mx.array]
_CLOSE = 0.01  # a cure that moves the results further leaves room for a better one


def try_fixes(
    analysis: Analysis, finding: Finding, results: Arrays, alarming: dict[Var, Mask]
) -> tuple[Fix, ...]:
    """A change that MLX refuses, such as a dtype that an op lacks, is not listed."""
    results = {var: array for var, array in results.items() if masks.is_float(array) and array.size}
    changes = {change.title: change for change in fixes.candidates(analysis, finding)}
    references = {"old results": results}
    outcomes: dict[str, Fix] = {}
    witness = _witness(analysis, finding)
    if witness is not None and witness.visit is not None:
        old = analysis.seen.values[analysis.seen.signals.index(witness)]
        references[f"old {knowledge.name(witness.visit.node)}"] = {_WITNESS: old}
    # float32 goes first: if it cures the fault, it is the best thing to compare the others with.
    for title in sorted(changes, key=lambda title: title != ALL_FLOAT32):
        cures = [fix for fix in outcomes.values() if fix.finite and fix.change != ALL_FLOAT32]
        if changes[title].fallback and any(
            fix.moved is None or fix.moved < _CLOSE for fix in cures
        ):
            continue
        progress.replaying()
        if (changed := _run(analysis, changes[title], list(results), witness)) is None:
            continue
        if not _cured(changed, results, alarming):
            outcomes[title] = Fix(title, False)
            continue
        distances = ((distance(changed, old), name) for name, old in references.items())
        moved, reference = next((d for d in distances if d[0] is not None), (None, None))
        value = scalar({var: changed[var] for var in alarming})
        outcomes[title] = Fix(title, True, moved, reference, value)
        if title == ALL_FLOAT32:
            references = {"float32": {var: changed[var] for var in alarming}}
    return tuple(outcomes[title] for title in changes if title in outcomes)


_WITNESS = Var(mx.float32)


def _witness(analysis: Analysis, finding: Finding) -> Signal | None:
    """When no result has a finite value to compare, the op nearest to them that has one."""
    seen = analysis.seen
    origin = seen.at_visit[seen.signals[finding.path[0]].visit]
    for i in reversed(origin + finding.path):
        signal = seen.signals[i]
        if signal.is_computed and not signal.derivative and signal.visit is not None:
            in_vmap = any(visit.node.op == "vmap" for visit in signal.visit.ancestry())
            if knowledge.name(signal.visit.node) in knowledge.MOVES and i not in origin:
                continue
            if not in_vmap and i in seen.values and not masks.bad(seen.values[i]).all():
                return signal
    return None


def _run(
    analysis: Analysis, change: Change, wanted: list[Var], witness: Signal | None
) -> Arrays | None:
    changed = {}

    def hook(visit: Visit, call: Call, run: Run) -> list[mx.array]:
        outputs = change.hook(visit, call, run)
        if witness is not None and visit == witness.visit:
            changed[_WITNESS] = outputs[witness.position]
        return outputs

    try:
        arrays = replay(analysis.seen.graph, wanted, hook, change.inputs)
        for var, array in zip(wanted, arrays, strict=True):
            changed[var] = array.astype(var.dtype) if change.casts_back else array
        mx.eval(list(changed.values()))
    except (TypeError, ValueError, RuntimeError):
        compat.finish_failed_evaluation()
        return None
    return changed


def _cured(changed: Arrays, results: Arrays, alarming: dict[Var, Mask]) -> bool:
    """A non-finite element that raised no alarm, such as a mask, may stay."""
    for var, before in results.items():
        harmless = masks.bad(before) & ~alarming.get(var, mx.array(False))
        if (masks.bad(changed[var]) & ~harmless).any():
            return False
    return True


def distance(changed: Arrays, reference: Arrays) -> float | None:
    """Per result, the largest difference over the largest magnitude; then the largest of those."""
    ratios = []
    for var, old in reference.items():
        both = ~masks.bad(old) & ~masks.bad(changed[var])
        wide = mx.float32 if old.dtype in NARROW else old.dtype
        old, new = (mx.where(both, x.astype(wide), 0) for x in (old, changed[var]))
        scale, gap = mx.abs(old).max().item(), mx.abs(new - old).max().item()
        if both.any() and (scale or not gap):
            ratios.append(min(gap / scale, 1e300) if gap else 0.0)
    return max(ratios, default=None)


def scalar(results: Arrays) -> float | None:
    """The first result that is one number, which is usually the loss."""
    return next((mx.real(array).item() for array in results.values() if array.size == 1), None)
