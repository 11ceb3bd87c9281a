"""Finds the moving averages that a program makes of a step's state once that has been put back.

Such an average has nothing of the step in it, so only its form tells it from what must move on.
"""

from itertools import permutations

import mlx.core as mx

from mlxnan.graph import devices
from mlxnan.graph.nodes import Input, Var
from mlxnan.graph.walk import backward_slice
from mlxnan.replay.interpreter import replay
from mlxnan.undo import flow
from mlxnan.undo.step import Effects

# An average of this number with itself is this number, which a sum, a product or a norm is not.
_PROBE = -2.0
_ROUNDINGS = 4


def advanced(effects: Effects) -> dict[Var, tuple[Var, Input]]:
    """Map each average that has moved in a skipped step to what it was, and the value of that."""
    step, before = effects.step, effects.step.before.places
    # One that is made once an epoch is no part of the step that happens to come before it.
    olds = {before[path] for path in step.usual_changes() if path in before}
    olds -= flow.sources(effects.graph.nodes, step.weights)  # validation may blend them
    state = step.restored | effects.state.keys()
    mixes = _mixes(effects, olds, state)
    lazy = _averages_among(effects, mixes)
    for new in lazy:
        step.averages[new] = {}
        for old, added in permutations(mixes[new]):
            if old in olds and added in state and (given := effects.old(old)) is not None:
                step.averages[new][old] = given
    found = {}
    for path, live in effects.places.items():
        parts, was = step.averages.get(live.var, {}), before.get(path)
        if was is not None and was in parts:
            found[live.var] = was, parts[was]
    # The program may evaluate an average first, and assign it afterwards.
    step.has_loose_state |= any(new not in found for new in lazy)
    return found


def _mixes(effects: Effects, olds: set[Var], state: set[Var]) -> dict[Var, tuple[Var, Var]]:
    """Map what is made only of one of `olds`, one of `state` and scalars to those two."""
    ends = [*(olds - state), *(olds & state), *(state - olds)]
    own = {var: 2 << i for i, var in enumerate(ends)}  # the lowest bit is for all other arrays
    nodes = [node for node in effects.graph.nodes if own.keys().isdisjoint(flow.made_by(node))]
    made = {var for node in nodes for var in node.outputs}
    given = {var for node in nodes for var in flow.operands(node)} - made
    data = {var: 1 for var in given if var.shape or var in effects.marks}
    bits = flow.spread_around_gradients(nodes, data | own)
    scalars = sum(bit for var, bit in own.items() if not var.shape)
    found = {}
    for new in {live.var for _, live in effects.held if live.step is not None} - own.keys():
        parts = bits.get(new, 0) & ~(scalars if new.shape else 0)
        if parts.bit_count() == 2 and not parts & 1 and new not in effects.step.averages:
            old, added = ends[(parts & -parts).bit_length() - 2], ends[parts.bit_length() - 2]
            if old in olds and added in state and new.shape == old.shape == added.shape:
                found[new] = old, added
    return found


def _averages_among(effects: Effects, mixes: dict[Var, tuple[Var, Var]]) -> list[Var]:
    """Return the mixes that a replay shows to give the probe, if both of their parts are that."""
    wanted = [new for new in mixes if all(map(_is_real, (new, *mixes[new])))]
    if not wanted:
        return []
    probes = {
        var: Input(mx.full(var.shape or (), _PROBE, var.dtype, stream=mx.cpu), "earlier")
        for new in wanted
        for var in mixes[new]
    }
    part = backward_slice(effects.graph, wanted, probes)
    if effects.step.node in part.nodes:  # which may have an index out of range
        return []
    with devices.device_for(part):
        errors = [mx.abs(x / _PROBE - 1) for x in replay(part, wanted)]
        limits = [max(mx.finfo(var.dtype).eps for var in mixes[new]) for new in wanted]
        flags = [(x <= _ROUNDINGS * eps).all() for x, eps in zip(errors, limits, strict=True)]
        devices.evaluate(flags)
    return [new for new, flag in zip(wanted, flags, strict=True) if flag.item()]


def _is_real(var: Var) -> bool:
    return bool(mx.issubdtype(var.dtype, mx.floating))
