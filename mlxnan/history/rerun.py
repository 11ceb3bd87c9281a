"""Replays the kept steps of a run, as they were or with a change."""

import math
from collections import Counter
from collections.abc import Container, Hashable, Iterator
from dataclasses import dataclass

import mlx.core as mx

from mlxnan import checks
from mlxnan.checks.dtypes import widened
from mlxnan.core import budget, progress
from mlxnan.graph import devices
from mlxnan.graph.names import Names
from mlxnan.graph.nodes import Body, Graph, Input, Node, Var
from mlxnan.graph.ops import display_name
from mlxnan.graph.walk import reads, writes
from mlxnan.history.step_meter import Change, Measured, StepMeter
from mlxnan.history.training import Run
from mlxnan.history.training_steps import (
    Gradient,
    argument_names,
    before_casts,
    casts_among,
    gradients_in,
)
from mlxnan.replay.interpreter import Interpreter
from mlxnan.replay.limits import room_for_an_experiment

UNCHANGED, NO_UPDATES = Change(), Change(lambda step: 0.0)


@dataclass(frozen=True)
class Outcome:
    """The steps of one replay. It ends early at a loss that is not finite."""

    steps: list[Measured]
    bad: float  # the number of non-finite values in the results that failed; inf if it ended early


@dataclass(frozen=True)
class State:
    """The state before one step, for a capture or a rollback."""

    number: int
    step: Graph  # the step's node alone. A compiled call's inputs end with its captured state.
    carried: dict[Var, mx.array]  # all that this or a later step reads, such as the optimizer's


class Rerun:
    """Replays one run uncompiled, and follows the model with the given key."""

    def __init__(self, run: Run, key: Hashable) -> None:
        self.run, nodes = run, run.graph.nodes
        training = [(n, g) for n in nodes if n in run.numbers for g in gradients_in(n)]
        self.steps = {node: gradient for node, gradient in training if gradient.key == key}
        self._grads = {gradient.grad for _, gradient in training}
        self._casts = casts_among(nodes)
        self.reads = _reads_of_each(nodes)
        self._weights: dict[Node, list[Var]] = {}
        # For each weight of each step: which of which model it is, and the step that made it.
        self._slots: dict[Var, tuple[Hashable, int]] = {}
        for node, gradient in training:
            for i, var in self._weights_of(node, gradient).items():
                self._slots.setdefault(var, ((gradient.key, i), run.numbers[node] - 1))
                self._weights.setdefault(node, []).append(var)
        needs = (self.reads[node] + self._weights.get(node, []) for node in nodes)
        self._last_read = {var: i for i, found in enumerate(needs) for var in found}
        self._last_read |= dict.fromkeys(run.bad, len(nodes))

    @property
    def numbers(self) -> list[int]:
        """The numbers of the model's steps that are kept."""
        return [self.run.numbers[node] for node in self.steps]

    def _weights_of(self, node: Node, gradient: Gradient) -> dict[int, Var]:
        """Return the arrays that a step trains, by the position of their gradient."""
        known = ((i, at) for i, at in enumerate(gradient.weights) if at is not None)
        return {i: before_casts(node.inputs[at], self._casts) for i, at in known}

    def measure(self, change: Change = UNCHANGED, with_data: Container[int] = ()) -> Outcome:
        """Replay the steps. Those in `with_data` keep their batches."""
        progress.replaying()
        meter = StepMeter(change, self._grads, with_data)
        values, batches = meter.values, self._batches() if with_data else set()
        for node in self._run_nodes(meter):
            if node in self.steps:
                gradient = self.steps[node]
                weights = {i: values[var] for i, var in self._weights_of(node, gradient).items()}
                meter.start(Measured(self.run.numbers[node], node), gradient.grad, weights)
                for position, var in enumerate(self.reads[node]):
                    if var in batches:
                        meter.see_data(position, var, values[var])
        if meter.steps and not math.isfinite(meter.steps[-1].loss):
            return Outcome(meter.steps, math.inf)
        counts = checks.statistics_of_each([values[var] for var in self.run.bad if var in values])
        return Outcome(meter.steps, sum(each.nan + each.posinf + each.neginf for each in counts))

    def _batches(self) -> set[Var]:
        """Return the arrays that only one step reads, and that no step had a part in."""
        trained = set(self._slots)
        for node in self.run.graph.nodes:
            if node in self.run.numbers or not trained.isdisjoint(self.reads[node]):
                made = node.outputs if node.trace else writes(node)
                trained.update(var for var in made if var.dtype != mx.uint32)  # no random key
        uses = Counter(var for node in self.steps for var in self.reads[node])
        return {var for var, count in uses.items() if count == 1 and var not in trained}

    def state_before(self, number: int) -> State:
        """Return the state before one of `numbers`, as the unchanged steps before it leave it."""
        meter, held = StepMeter(UNCHANGED, (), ()), self.run.graph.inputs
        node = next(
            n for n in self._run_nodes(meter) if n in self.steps and self.run.numbers[n] == number
        )
        values = meter.values
        inputs = {
            var: held[var] if var in held and held[var].array is x else Input(x, "earlier")
            for var, x in ((var, values[var]) for var in self.reads[node])
        }
        return State(number, Graph(inputs, [node]), values)

    def names(self, node: Node, variables: dict[Var, str]) -> dict[Var, str]:
        """Name the weights of a step: by their path, their variable or their argument."""
        gradient, names = self.steps[node], Names(Graph({}, [node]))
        paths, found = argument_names(gradient.grad), {}
        for at in (at for at in gradient.weights if at is not None):
            var = node.inputs[at]
            name = names.of([var])[0] or variables.get(var) or paths[at]
            found[before_casts(var, self._casts)] = name
        return found

    def names_of_updates(self, variables: dict[Var, str]) -> dict[Var, str]:
        """Name weights by the variable that holds their update, as `w` does after `w -= g`."""
        last, nodes = list(self.steps)[-1], self.run.graph.nodes
        weights, found = list(self._weights_of(last, self.steps[last]).items()), dict[int, str]()
        for node in nodes[nodes.index(last) + 1 :]:
            if display_name(node) in ("add", "subtract") and node.outputs[0] in variables:
                found |= {i: variables[node.outputs[0]] for i, var in weights if var in node.inputs}
        each = (pair for step in self.steps.items() for pair in self._weights_of(*step).items())
        return {var: found[i] for i, var in each if i in found}

    def _run_nodes(self, meter: StepMeter) -> Iterator[Node]:
        """Run the nodes until a loss is not finite. Yield each training node before it runs."""
        values, held = meter.values, self.run.graph.inputs
        values.update((var, given.array) for var, given in held.items())
        interpreter, room = Interpreter(values, meter.hook), room_for_an_experiment()
        previous: dict[Hashable, mx.array] = {}
        due = dict(self._slots)

        def scale_updates(variables: list[Var]) -> None:
            """Move weights only a part of the way, which is what a smaller rate does."""
            for var in filter(due.__contains__, variables):
                slot, step = due.pop(var)
                old, factor = previous.get(slot), meter.change.factor_at(step)
                if old is not None and factor != 1 and old.shape == values[var].shape:
                    values[var] = _between(old, values[var], factor)
                previous[slot] = values[var]

        def drop_unread(position: int) -> None:
            for var in [var for var in values if self._last_read.get(var, -1) < position]:
                del values[var]

        for position, node in enumerate(self.run.graph.nodes):
            if node in self.run.numbers:
                scale_updates(self._weights.get(node, []))
                drop_unread(position)
                if not meter.finish():
                    return
                devices.evaluate([x for var, x in values.items() if var not in held])
                # A step makes gradients, new weights, and an optimizer's two moments.
                room.require(4 * sum(values[var].nbytes for var in self._weights.get(node, ())))
                budget.check()
                progress.waiting()
                yield node
                meter.number = self.run.numbers[node]
            interpreter.run([node])
            scale_updates(node.outputs)
        drop_unread(len(self.run.graph.nodes))
        meter.finish()


def _reads_of_each(nodes: list[Node]) -> dict[Node, list[Var]]:
    """Return what each node reads from outside. The calls of one trace share the search of it."""
    frozen: dict[Body, list[Var]] = {}
    found = {}
    for node in nodes:
        if node.trace is None:
            found[node] = reads(node)
            continue
        if (body := node.trace.body) not in frozen:
            given = set(node.inputs)
            frozen[body] = [var for var in reads(node) if var not in given]
        found[node] = node.inputs + frozen[body]
    return found


def _between(old: mx.array, new: mx.array, factor: float) -> mx.array:
    if factor == 0:
        return old.astype(new.dtype)
    return (widened(old) + factor * (widened(new) - widened(old))).astype(new.dtype)
