"""Gives the program's arrays the values that they would have without a step.

It writes into the array objects, so every variable and container that holds one follows.
"""

from collections.abc import Container

import mlx.core as mx

from mlxnan import checks
from mlxnan.checks import masks
from mlxnan.checks.dtypes import stream_for
from mlxnan.graph import devices, trees
from mlxnan.graph.nodes import Call, Input, Var
from mlxnan.graph.ops import GRADS
from mlxnan.graph.trees import Path
from mlxnan.graph.walk import Visit, backward_slice
from mlxnan.record.lazy import LiveValue
from mlxnan.replay.interpreter import Interpreter, Run
from mlxnan.undo import averages, flow
from mlxnan.undo.step import Effects


def undo(
    effects: Effects, must_not_run: bool, earlier: dict[Var, Input] | None = None
) -> list[Input]:
    """Undo what a step has changed so far. Return what is left of it, such as its loss.

    Its state gets the old values, or the `earlier` ones. What else the program made of its
    gradient, or of the new state, is computed again with a gradient of zero.
    """
    step, marks = effects.step, effects.marks
    old = {new: effects.old(was) for new, was in effects.state.items()}
    state = {new: given for new, given in old.items() if given is not None}
    if earlier is None and effects.closes_a_sum():
        step.adds_up = not effects.new_weights
        # The other batches of the sum are healthy, so the update is made with them.
        forward = {v: x for v, x in state.items() if marks.get(v) == flow.STEP | flow.FORWARD}
        values = _computed_again(effects, forward, must_not_run)
        if not any(checks.nonfinite([values[var] for var in state if var in values])):
            return _write(effects, forward, values, effects.state)
    same = dict(effects.state)
    for new, (was, given) in averages.advanced(effects).items():
        same[new], state[new] = was, given
    state = first_states(effects, step.before.places, state) | state | (earlier or {})
    same = {new: was for new, was in same.items() if new not in (earlier or ())}
    moved = [path for path, live in effects.places.items() if live.var in (earlier or ())]
    left = _write(effects, state, _computed_again(effects, state, must_not_run), same)
    for path in moved:  # to which the rest of this step goes back
        step.before.places[path] = effects.recorder.value_of(effects.variables.arrays[path]).var
        step.previous = None
    return left


def first_states(
    effects: Effects, before: Container[Path], state: dict[Var, Input]
) -> dict[Var, Input]:
    """Map what an optimizer has added since `before` to the values that it starts from."""
    places, optimizers, found = effects.places, effects.variables.optimizers, dict[Var, Input]()
    if not (new := [path for path in places if path[0] in optimizers and path not in before]):
        return found
    weights = ((path, state[live.var]) for path, live in places.items() if live.var in state)
    by_end = {path[i:]: weight for path, weight in weights for i in range(1, len(path))}
    for path in new:  # such as (the optimizer, "_state", "layers", 0, "bias", "m")
        if (weight := by_end.get(path[2:-1])) is not None:
            first: dict[str, mx.array] = {}
            optimizers[path[0]].init_single(weight.array, first)
            if path[-1] in first:
                found[places[path].var] = Input(first[path[-1]], "earlier")
    return found


def _computed_again(
    effects: Effects, state: dict[Var, Input], must_not_run: bool
) -> dict[Var, mx.array]:
    """Return new values for what the program holds of the gradient, or has made of `state`."""
    step, graph, marks = effects.step, effects.graph, effects.marks
    spoiled = flow.spread(graph.nodes, dict.fromkeys(state, 1))
    spoiled |= {var: 1 for var, bits in marks.items() if must_not_run or bits & flow.GRADIENT}
    held = {live.var: array for array, live in effects.held}
    wanted = [v for v in held if v in spoiled and v not in state and v not in step.final]
    known = {v: x for v, x in held.items() if v in marks and (v not in spoiled or v in step.final)}
    known |= {var: given.array for var, given in state.items()}
    if step.node.op in GRADS:
        gradients = flow.gradients_among(step.node, step.node.outputs)
        known |= {v: mx.zeros(v.shape or (), v.dtype, stream=mx.cpu) for v in gradients}
    inputs = {var: Input(array, "earlier") for var, array in known.items()}
    part = backward_slice(graph, [var for var in wanted if var not in known], inputs)

    def without_gradient(visit: Visit, call: Call, run: Run) -> list[mx.array]:
        node, outputs = visit.node, run(call)
        if node.op not in GRADS or visit.top is not step.node:
            return outputs
        gradients = set(flow.gradients_among(node, node.outputs))
        return [
            mx.zeros_like(x) if var in gradients else placeholder(x) if must_not_run else x
            for var, x in zip(node.outputs, outputs, strict=True)
        ]

    values = {var: given.array for var, given in part.inputs.items()} | known
    interpreter = Interpreter(values, without_gradient)
    with devices.device_for(part):
        for node in part.nodes:
            interpreter.run([node])
            values.update((var, known[var]) for var in flow.made_by(node) if var in known)
    found = {var: values[var] for var in wanted}
    values.clear()
    return found


def placeholder(array: mx.array) -> mx.array:
    """Return what stands for an array that must not be computed: NaN, or zero if it is no float."""
    value = mx.nan if masks.is_float(array) else 0
    return mx.full(array.shape, value, array.dtype, stream=stream_for(array))


def _write(
    effects: Effects, state: dict[Var, Input], values: dict[Var, mx.array], same: dict[Var, Var]
) -> list[Input]:
    """Write into the program's arrays. `same` has the state that is a recorded value again."""
    step, registry = effects.step, effects.recorder.registry
    changed: list[tuple[mx.array, LiveValue]] = []
    for array, live in effects.held:
        if live.var in state:
            _overwrite(array, state[live.var].array)
        elif live.var in values:
            _overwrite(array, values[live.var])
        elif live.var not in effects.marks or live.var in step.final:
            continue
        changed.append((array, live))
    devices.evaluate([array for array, _ in changed])
    left = []
    for array, live in changed:
        given = Input(trees.snapshot(array), "earlier")
        if live.var in state:
            was = same.get(live.var)
            if was is not None and was.dtype == array.dtype:
                back = LiveValue(was, input=state[live.var])
            else:
                back = LiveValue(Var(array.dtype, array.shape), input=given)
            step.restored.add(registry.bind(array, back).var)
            continue
        if live.input is None or live.var in values:
            live.array = given.array
            live.mark_evaluated(given)
        step.final.add(live.var)
        is_a_gradient = step.node.op in GRADS and live.var in step.node.outputs
        step.has_loose_state |= live.var in values and not is_a_gradient
        left.append(live.input or given)
    return left


def _overwrite(array: mx.array, value: mx.array) -> None:
    device = mx.Device(mx.cpu) if array.dtype == mx.float64 else mx.default_device()
    with devices.made_default(device):
        array[None] = value  # `...` is refused for a scalar by older versions
