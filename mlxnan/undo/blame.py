"""Decides whether a fault is a step's, and whether that step can be undone."""

from mlxnan import checks
from mlxnan.core import ranks
from mlxnan.graph.nodes import Evaluation, Node, Use
from mlxnan.report.sections.skips import NotSkipped
from mlxnan.undo import flow
from mlxnan.undo.step import Effects


def has_silent_fault(effects: Effects, evaluation: Evaluation, at: Node | None) -> bool:
    """Return whether a fault that leaves all finite is the step's. `at` is its node, if known."""
    step, nodes = effects.step.node, evaluation.graph.nodes
    if step not in nodes:
        return False
    later = nodes[nodes.index(step) + 1 :]
    if at is not None:
        return at not in later
    runs_again = any(node.site.module for node in later)
    return not runs_again and not flow.predictions(later, effects.updated)


def is_spoiled(effects: Effects, evaluation: Evaluation) -> bool:
    """Return whether the step's loss, gradient or state is bad, and not only what came after."""
    step, marks = effects.step, effects.marks
    bad = [value.var for value in evaluation.bad_values() if value.var in marks]
    if not bad or any(var in step.losses or effects.is_like_a_weight(var) for var in bad):
        return bool(bad)
    state = {live.var: array for array, live in effects.held if live.var in effects.state}
    flags = checks.nonfinite(list(state.values()))
    olds = (effects.old(effects.state[var]) for var, flag in zip(state, flags, strict=True) if flag)
    return not all(checks.nonfinite([given.array for given in olds if given is not None]))


def obstacle(effects: Effects, evaluation: Evaluation) -> NotSkipped | None:
    """Return why a step cannot be undone, if it cannot."""
    if ranks.own() is not None:
        return NotSkipped.RANKS
    if checks.any_nan([given.array for given in map(effects.old, effects.step.weights) if given]):
        return NotSkipped.BAD_BEFORE
    results = (value.var for value in evaluation.bad_values() if value.is_result)
    is_read = evaluation.use is Use.READ and any(
        var.shape and effects.is_like_a_weight(var) for var in results
    )
    if is_read or effects.has_new_weights_from_python():
        return NotSkipped.OUTSIDE
    return None
