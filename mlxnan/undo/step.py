"""One training step: a gradient, and all that the program makes of it until the next one."""

import threading
from collections.abc import Hashable
from functools import cached_property
from typing import Any

import mlx.core as mx

from mlxnan import compat
from mlxnan.graph import trees
from mlxnan.graph.nodes import Graph, Input, Node, Var
from mlxnan.graph.trees import Path
from mlxnan.history.training_steps import gradients_in
from mlxnan.record.lazy import LiveValue, graph_of, upstream
from mlxnan.record.recorder import Recorder
from mlxnan.undo import flow
from mlxnan.undo.variables import Variables, name_of


class Before:
    """Where the program kept which value as a step began.

    It holds only the arrays that are still lazy. Any other that the step replaces is an input of
    the step's graph, and so is held anyway.
    """

    def __init__(self, recorder: Recorder, variables: Variables, captured: Any) -> None:
        self.captured, self.owners = captured, list(variables.owners.values())
        self.places: dict[Path, Var] = {}
        self.lazy: dict[Var, mx.array] = {}
        self.counters: dict[Var, mx.array] = {}  # an optimizer's, which nothing may evaluate
        for path, array in variables.arrays.items():
            if (live := recorder.registry.get(array)) is None and not recorder.from_start:
                live = recorder.value_of(array)
            if live is None:
                continue
            self.places[path] = live.var
            if live.step is not None:
                self.lazy[live.var] = trees.snapshot(array)
            if path[0] in variables.optimizers and not array.ndim:
                self.counters[live.var] = trees.snapshot(array)

    def captures(self, captured: Any) -> bool:
        """Return whether another call has the same captured state."""
        pairs = zip(captured or (None, None), self.captured or (None, None), strict=True)
        return all(one is other for one, other in pairs)


class Step:
    """A call of a gradient, or of a compiled function that takes one, and its evaluations."""

    def __init__(self, node: Node, before: Before, previous: "Step | None") -> None:
        self.node, self.before, self.thread = node, before, threading.get_ident()
        self.gradients = gradients_in(node)
        self.key: Hashable = self.gradients[0].key
        self.number = 0
        self.graphs: list[Graph] = []  # of its evaluations so far
        self.is_undone = False
        self.adds_up = False  # it is undone, and a sum of earlier gradients still waits
        self.final: set[Var] = set()  # what is left of it, and needs no more undoing
        self.has_loose_state = False  # which an assignment may yet put in the place of the old
        self.restored: set[Var] = set()  # the state, as it has been put back
        self.averages: dict[Var, dict[Var, Input]] = {}  # of that state, with what each moved from
        # By key, the places before and after the last healthy step of each model.
        self._healthy: dict[Hashable, tuple[dict[Path, Var], dict[Path, Var]]] = {}
        self.previous = previous if previous and previous.key == self.key else None
        if previous is not None:
            self._healthy = previous._healthy
            if not previous.is_undone:
                self._healthy[previous.key] = previous.before.places, before.places
            previous.let_go()

    def let_go(self) -> None:
        """Keep only the nodes, which tell the next step whether this one updated the weights."""
        self.graphs = [Graph({}, graph.nodes) for graph in self.graphs]
        self.previous, self.before.lazy, self.before.captured = None, {}, None
        self.before.owners, self.averages = [], {}

    def usual_changes(self) -> list[Path]:
        """Return the places that this model's last healthy step changed."""
        before, after = self._healthy.get(self.key, ({}, {}))
        return [path for path, var in after.items() if before.get(path) is not var]

    @property
    def weights(self) -> list[Var]:
        """The arrays that it differentiates."""
        return [self.node.inputs[i] for g in self.gradients for i in g.weights if i is not None]

    @property
    def losses(self) -> list[Var]:
        """Those that it returns."""
        return [self.node.outputs[g.loss] for g in self.gradients if g.loss is not None]

    def marks_so_far(self) -> dict[Var, int]:
        """Return the `flow.marks` of what has been evaluated."""
        nodes = {node: None for graph in self.graphs for node in graph.nodes}
        return flow.marks(self.node, (node for node in nodes if node is not self.node))


class Effects:
    """What a step has changed by now, evaluated or not."""

    def __init__(self, step: Step, recorder: Recorder, variables: Variables | None = None) -> None:
        self.step, self.recorder = step, recorder
        self.variables = variables or Variables(step.before.captured, step.before.owners)
        self.held = recorder.registry.live()
        values, pending = upstream(live for _, live in self.held if live.step is not None)
        begun = [evaluation.graph for evaluation in recorder.waiting]  # by `async_eval`
        graphs = [*step.graphs, *begun, graph_of(values, pending)]
        inputs = {var: given for graph in graphs for var, given in graph.inputs.items()}
        self.graph = Graph(inputs, list({node: None for g in graphs for node in g.nodes}))
        self.marks = flow.marks(step.node, (n for n in self.graph.nodes if n is not step.node))
        self.places: dict[Path, LiveValue] = {}
        for path, array in self.variables.arrays.items():
            if (live := recorder.registry.get(array)) is not None:
                self.places[path] = live
        self.state = self.replaced(step.before.places, self.graph.nodes, self.marks)

    def replaced(
        self, before: dict[Path, Var], nodes: list[Node], marks: dict[Var, int]
    ) -> dict[Var, Var]:
        """Map the training state as it is now to what it was `before` some nodes.

        State is computed from what its place held earlier, as weights are, and as the loss is
        not. Nor is the next batch, even if the new weights made it. A random key moves on.
        """
        changed = [
            (path, live.var, old)
            for path, live in self.places.items()
            if (old := before.get(path, live.var)) is not live.var
            and old.shape == live.var.shape
            and not compat.may_be_a_key(old)
        ]
        bits = {old: 1 << i for i, (_, _, old) in enumerate(changed)}
        reached = flow.spread(nodes, dict(bits))
        feeding = flow.sources(nodes, marks)
        in_use = {path[0] for path, live in self.places.items() if live.var in feeding}
        in_use.intersection_update(self.variables.optimizers)
        training = flow.sources(nodes, (v for v, found in marks.items() if found & flow.GRADIENT))
        by_optimizers = {var for node in filter(_is_in_an_optimizer, nodes) for var in node.outputs}
        weights = flow.sources(self.graph.nodes, self.step.weights)
        state: dict[Var, Var] = {}
        doubtful: list[tuple[Path, Var, Var]] = []
        for path, new, old in changed:
            # A scheduled rate is made from the optimizer's counter, and not from the last rate.
            if path[0] in in_use and (new in marks or new in by_optimizers):
                state[new] = old
            # The program divides a total of losses by a count that includes this step, so without
            # the step it would show a loss that is too low. NaN is the true answer.
            elif not new.shape and old not in training:
                continue
            elif reached.get(new, 0) & bits[old] and new in feeding and new not in bits:
                if self.step.before.places.get(path) in weights or new in self.step.node.outputs:
                    state.setdefault(new, old)
                else:
                    doubtful.append((path, new, old))
        if not doubtful:
            return state
        # The next target comes of the last one too, but only by way of the gradient.
        reached = flow.spread_around_gradients(nodes, dict(bits))
        # A rollout does go on from the last one. But it runs the new weights, where a moving
        # average only mixes them.
        updated = self._updated(state, weights)
        later, shapes = flow.spread(nodes, dict.fromkeys(updated, 1)), {v.shape for v in updated}
        predicted = flow.predictions(nodes, updated)
        for path, new, old in doubtful:
            is_batch = new in predicted or (new in later and new.shape not in shapes)
            # A module's running statistics are state whatever moved them, or they would stay bad.
            if reached.get(new, 0) & bits[old] and not (is_batch and name_of(path)):
                state.setdefault(new, old)
        return state

    def _updated(self, state: dict[Var, Var], weights: set[Var]) -> list[Var]:
        """Return the new `weights`, and all state from a compiled step that made them itself."""
        then, made = self.step.before.places, set(self.step.node.outputs)
        now = (live.var for path, live in self.places.items() if then.get(path) in weights)
        found = [var for var in now if var in state and self.marks.get(var, 0) & flow.GRADIENT]
        return found if made.isdisjoint(found) else [*found, *made.intersection(state)]

    @cached_property
    def updated(self) -> list[Var]:
        """The new weights, with any average of them that the step itself gives."""
        return self._updated(self.state, flow.sources(self.graph.nodes, self.step.weights))

    @property
    def new_weights(self) -> list[Var]:
        """The weights that the gradient has gone into by now."""
        weights = flow.sources(self.graph.nodes, self.step.weights)
        new = (new for new, was in self.state.items() if was in weights)
        return [var for var in new if self.marks.get(var, 0) & flow.GRADIENT]

    def old(self, var: Var) -> Input | None:
        """Return a value from before the step, if it is still here."""
        before = self.step.before
        array = before.lazy.get(var, before.counters.get(var))
        return self.graph.inputs.get(var) or (None if array is None else Input(array, "earlier"))

    def is_like_a_weight(self, var: Var) -> bool:
        """Return whether a value has a part of the gradient in it, and the shape of a weight."""
        if not self.marks.get(var, 0) & flow.GRADIENT:
            return False
        if var in self.step.node.outputs:
            return True
        return any(var.shape == w.shape for w in self.step.weights) and var not in self._sequel

    @cached_property
    def _sequel(self) -> set[Var]:
        """What the program has made of the new weights that is no state, as the next target is."""
        later = flow.spread(self.graph.nodes, dict.fromkeys(self.updated, 1))
        return later.keys() - self.state.keys()

    def has_new_weights_from_python(self) -> bool:
        """Return whether the program makes the weights of each step from numbers of its own."""
        previous, inputs = self.step.previous, self.graph.inputs
        if previous is None or not (weights := self.step.weights):
            return False
        are_data = all(var in inputs and inputs[var].source == "data" for var in weights)
        return are_data and set(weights).isdisjoint(previous.weights)

    def closes_a_sum(self) -> bool:
        """Return whether the steps before left their gradients for this one, or a later one."""
        previous = self.step.previous
        if previous is None or previous.is_undone:
            return previous is not None and previous.adds_up
        marks = previous.marks_so_far()
        weights = flow.sources(self.graph.nodes, self.step.weights)
        is_continued = not weights.isdisjoint({*marks, *previous.weights})
        return is_continued and not any(marks.get(var, 0) & flow.GRADIENT for var in weights)


def _is_in_an_optimizer(node: Node) -> bool:
    return any(frame.function == "apply_gradients" for frame in node.site.stack)
