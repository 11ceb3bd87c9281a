"""Follows the bad values of a fault that has had its report, while the program goes on.

NaN weights make NaN of every later step. Those need no search, and their batches are innocent.
"""

from collections.abc import Callable, Hashable, Iterator
from functools import lru_cache

import mlx.core as mx

from mlxnan import checks
from mlxnan.core.weak import WeakKeys
from mlxnan.diagnose.fault import Fault
from mlxnan.graph.nodes import Body, Evaluation, Input, Node, Provenance, Value, Var
from mlxnan.history.training_steps import gradients_in, may_be_a_step
from mlxnan.undo import flow

_REACHED: "WeakKeys[Body, dict[tuple[int, ...], list[int]]]" = WeakKeys()
_ALL_BAD: "WeakKeys[mx.array, bool]" = WeakKeys()
_Mark = tuple[Hashable, tuple[Provenance, ...]]  # a `Fault.key`, and what is known of the array


class Aftermath:
    """Marks arrays with the fault that spoiled them, and hands the mark on."""

    def __init__(self) -> None:
        self.has_begun = False
        # The last step whose loss failed, by its first output. Its gradient may yet be evaluated.
        self._step: dict[Var, _Mark] = {}

    def add(self, fault: Fault, evaluation: Evaluation | None) -> None:
        """Take a fault after which the program goes on."""
        self.has_begun = True
        if evaluation is None or not evaluation.values:
            return
        held = {value.var: value.held for value in evaluation.values}
        inputs, place = list(held.values()), fault.place
        if place is not None and place.kind == "input":  # as a weight from a file is
            given = evaluation.graph.inputs.values()
            inputs += [x for x in given if x.array.shape == place.shape and x.source != "unseen"]
        mark(inputs, fault.key)
        for node in _steps_among(evaluation.graph.nodes):
            losses = (
                held.get(node.outputs[g.loss]) for g in gradients_in(node) if g.loss is not None
            )
            for loss in losses:
                if loss is not None and loss.reported:
                    self._step = {node.outputs[0]: (fault.key, loss.provenance)}

    def unexplained(
        self, evaluation: Evaluation, is_reported: Callable[[Hashable], bool], past_steps: bool
    ) -> list[Value] | None:
        """Return the values that need a check, as they come of no fault that has had its report.

        None if nothing is left to check, silent faults included. Unless `past_steps`, a training
        step that reads a marked array is checked as any other.
        """
        graph = evaluation.graph
        known = graph.inputs | {value.var: value.held for value in evaluation.values}
        marked = {v: x for v, x in known.items() if x.reported and is_reported(x.reported)}
        steps = _steps_among(graph.nodes) if marked or self._step else []
        if not past_steps:
            read = {var for node in steps for var in flow.operands(node)}
            marked = {var: given for var, given in marked.items() if var not in read}
        weights = {var for node in graph.nodes for var in _weights_in(node)} if marked else set()
        # Beside one bad element there is room for a new fault, which must not be missed. But a
        # bad weight spoils all that follows.
        sources: dict[Var, _Mark] = {
            var: (given.reported, given.provenance)
            for var, given in marked.items()
            if var in weights or _is_all_bad(given.array)
        }
        for node in steps if past_steps else ():
            if (found := self._step.get(node.outputs[0])) and is_reported(found[0]):
                sources |= dict.fromkeys(flow.made_by(node), found)
        if not sources:
            return evaluation.values
        reached = _reach(graph.nodes, dict.fromkeys(sources, 1))
        key, provenance = next(iter(sources.values()))
        parts = [part for part in provenance if part.origin.place.key == key][:1]
        theirs = [v for v in evaluation.values if v.var in reached and not v.held.reported]
        for value in Evaluation(graph, theirs).bad_values():
            value.held.reported = key
            value.held.provenance = tuple(inherited(part, value.held.array) for part in parts)
        rest = [value for value in evaluation.values if value.var not in reached]
        if weights.isdisjoint(sources) and any(value.is_result for value in rest):
            return rest
        return rest if Evaluation(graph, rest).bad_values() else None


def _steps_among(nodes: list[Node]) -> list[Node]:
    return [node for node in nodes if may_be_a_step(node) and gradients_in(node)]


def mark(inputs: list[Input], key: Hashable) -> None:
    """Mark the non-finite ones among some arrays as reported under a `Fault.key`."""
    for given, flag in zip(inputs, checks.nonfinite([x.array for x in inputs]), strict=True):
        if flag:
            given.reported = key


def _weights_in(node: Node) -> Iterator[Var]:
    """Yield what a node takes as a module's, as captured state, or to differentiate."""
    yield from node.weights
    if node.trace is not None:
        named = zip(node.inputs, node.trace.body.names.values(), strict=False)
        yield from (var for var, name in named if name.startswith("state."))
    else:
        for body in node.bodies:
            for inner in body.nodes:
                yield from _weights_in(inner)
    for gradient in gradients_in(node) if may_be_a_step(node) else ():
        yield from (node.inputs[i] for i in gradient.weights if i is not None)


def _is_all_bad(array: mx.array) -> bool:
    if array not in _ALL_BAD:  # it may be a data set, which each step reads
        _ALL_BAD[array] = array.size == 1 or checks.statistics(array).finite_max is None
    return _ALL_BAD[array]


def inherited(part: Provenance, array: mx.array) -> Provenance:
    """Return the same provenance for all bad elements of another array."""
    return Provenance(part.kind, _everywhere(array.shape), part.origin)


@lru_cache(256)
def _everywhere(shape: tuple[int, ...]) -> mx.array:
    mx.eval(mask := mx.broadcast_to(mx.array(True), shape))
    return mask


def _reach(nodes: list[Node], bits: dict[Var, int]) -> dict[Var, int]:
    """Spread bits as `flow.spread` does, but to each output of a compiled call separately."""
    for node in nodes:
        if node.trace is None:
            flow.spread([node], bits)
        elif given := tuple(i for i, var in enumerate(node.inputs) if var in bits):
            body = node.trace.body
            if given not in (known := _REACHED.setdefault(body, {})):
                inner = _reach(body.nodes, {body.params[i]: 1 for i in given})
                known[given] = [i for i, var in enumerate(body.outputs) if var in inner]
            bits.update((node.outputs[i], 1) for i in known[given])
    return bits
