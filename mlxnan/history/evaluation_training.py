"""Follows the training steps among a monitor's evaluations."""

from collections import Counter, deque
from collections.abc import Hashable, Sequence
from functools import partial
from typing import NamedTuple, TypeVar

import mlx.core as mx

from mlxnan import compat
from mlxnan.core import ranks
from mlxnan.graph.nodes import Evaluation, Graph, Node, Var
from mlxnan.graph.walk import backward_slice, reads
from mlxnan.history.kept import BYTES_AN_OP, KeptSteps
from mlxnan.history.numbering import Numbering
from mlxnan.history.training import LOOK_BACK, LOOK_BACK_WITHOUT_LOSS, WEIGHT_EVERY, Model, Run
from mlxnan.history.training_steps import Gradient, gradients_in, may_be_a_step

_MOST_MODELS = 8
_MOST_REMEMBERED = 1 << 14  # arrays that were made since the last step
_MOST_PARTS = 4  # evaluations for each step that is looked back on

T = TypeVar("T")


class _Part(NamedTuple):
    """One evaluation."""

    graph: Graph
    numbers: dict[Node, int]  # of its steps
    new: int = 0  # those that no earlier evaluation had
    made: Sequence[Var] = ()
    made_bytes: int = 0


class _Parts:
    """A segment of evaluations, each without the inputs that an earlier one makes."""

    def __init__(self) -> None:
        self.parts: list[_Part] = []
        self.steps = self.size = self._held_bytes = 0
        self._held: set[Var] = set()
        self._made: set[Var] = set()

    def add(self, part: _Part) -> None:
        graph = part.graph
        if not self.parts and not part.numbers:  # the rest of a step whose start is gone
            return
        inputs = {var: given for var, given in graph.inputs.items() if var not in self._made}
        added = sum(x.array.nbytes for var, x in inputs.items() if var not in self._held)
        self._held_bytes += added + _record_bytes(graph)
        # What a step reads is the program's own, such as frozen weights, unless it replaced it.
        shared = sum(given.array.nbytes for given in inputs.values())
        replaced = min(shared, part.made_bytes) if self.steps + part.new < 2 else 0
        if part.new:
            self.size = self._held_bytes - shared + replaced
        else:
            self.size += _record_bytes(graph) + max(replaced, min(added, part.made_bytes))
        self._held.update(inputs)
        self._made.update(part.made)
        self.steps += part.new
        self.parts.append(part._replace(graph=Graph(inputs, graph.nodes)))

    def drop_last(self) -> None:
        del self.parts[-1:]


def _record_bytes(graph: Graph) -> int:
    """Estimate the size of a graph's nodes, without the traces that other graphs share."""
    ops = len(graph.nodes)
    for node in graph.nodes:
        if node.bodies and node.options.get("made_trace", True):
            ops += sum(len(body.nodes) for body in node.bodies)
    return BYTES_AN_OP * ops


class EvaluationTraining:
    """The training under `watch` or `bisect`. It reads only what is evaluated already."""

    def __init__(self) -> None:
        self.models: dict[Hashable, Model] = {}
        self._kept: KeptSteps[_Part, _Parts] = KeptSteps(_Parts)
        # Of the last steps, by their first output, which is no reference to a graph.
        self._numbers: dict[Var, int] = {}
        self._expected: dict[Var, int] = {}  # the numbers that steps got when they were called
        self._numbering = Numbering()
        self._losses: dict[Var, tuple[Model, int]] = {}
        self._state: deque[set[Var]] = deque(maxlen=4)  # what the last steps read and made
        self._read: set[Var] = set()  # by the last evaluation that had a new step
        self._parts = 0  # evaluations since then, that one included
        self._parts_a_step = 1
        self._late_losses = 0  # steps in a row whose loss was read after their update
        self._waiting: _Part | None = None  # a step whose loss is about to be read

    def note(self, evaluation: Evaluation) -> None:
        """Log an evaluation that has run."""
        graph = evaluation.graph
        steps = [node for node in graph.nodes if may_be_a_step(node)]
        numbers = {n: self._numbers[n.outputs[0]] for n in steps if n.outputs[0] in self._numbers}
        new = {n: found for n in steps if n not in numbers and (found := gradients_in(n))}
        if new and any(number == model.steps for model, number in self._losses.values()):
            self._late_losses = 0  # the last step's was never read
        is_linked = bool(numbers) or self._reads_state(graph)
        if new:
            numbers |= self._count(new, graph, is_linked)
        elif not is_linked:
            return
        made = {value.var: value.held.array for value in evaluation.values}
        for var in [var for var in self._losses if var in made]:
            model, number = self._losses.pop(var)
            if not model.course.points or model.course.points[-1][0] < number:
                model.course.add(number, float(made[var].item()))
                is_late = not new and number == model.steps
                self._late_losses = self._late_losses + 1 if is_late else 0
        if not numbers and _only_measures(graph, made):
            return
        if len(self._state[-1]) < _MOST_REMEMBERED:
            self._state[-1].update([var for var in made if not compat.may_be_a_key(var)])
        if not ranks.own():
            size = sum([array.nbytes for array in made.values()])
            part = _Part(graph, numbers, len(new), list(made), size)
            self._keep_waiting()
            # Only the loss tells whether to keep it, and that comes before the next step's peak.
            if new and self._late_losses > 2:
                self._waiting = part
            else:
                self._keep(part)

    def leave_out(self, graph: Graph) -> None:
        """Count the step of an evaluation that was undone, and so is not logged."""
        steps = (n for n in graph.nodes if may_be_a_step(n) and n.outputs[0] not in self._numbers)
        if new := {node: found for node in steps if (found := gradients_in(node))}:
            self._count(new, graph, is_linked=True)

    def expect(self, node: Node, number: int) -> None:
        """Give a step that is yet to be evaluated this number, unless the count is past it."""
        self._expected[node.outputs[0]] = number
        _trim(self._expected)

    def number_of(self, node: Node) -> int | None:
        """Return the number of one of the last steps."""
        return self._numbers.get(node.outputs[0])

    def earlier_key(self, node: Node, gradient: Gradient, graph: Graph) -> Hashable:
        """Return the key of the model whose training a step takes up with more or fewer weights."""
        weights = _weights_of(node, gradient)
        shapes: Counter[Hashable] = Counter(var.shape for var in weights)
        for key, model in reversed(self.models.items()):
            # What a first step evaluates may be another model's initial weights.
            if model.steps < 2 or not (model.shapes <= shapes or shapes <= model.shapes):
                continue
            common = [var for var in weights if var.shape in model.shapes]
            nodes = backward_slice(graph, common, {}).nodes
            behind = [*common, *(var for each in nodes for var in reads(each))]
            alike = {var for var in behind if var.shape in model.shapes}
            if any(not state.isdisjoint(alike) for state in self._state):
                return key
        return None

    def go_back(self, number: int) -> None:
        """Forget the steps from this one on, which were undone."""
        self._waiting = None
        self._kept.clear()
        self._losses.clear()
        for model in self.models.values():
            model.go_back(number)

    def _keep_waiting(self) -> None:
        part, self._waiting = self._waiting, None
        if part is not None:
            self._keep(part)

    def _reads_state(self, graph: Graph) -> bool:
        """Return whether it reads a weight, or what a recent step made, but for a random key."""
        return any(not state.isdisjoint(graph.inputs) for state in reversed(self._state))

    def _count(
        self, new: dict[Node, list[Gradient]], graph: Graph, is_linked: bool
    ) -> dict[Node, int]:
        """Number new steps. One is seen again if its loss and its update are evaluated apart."""
        known = self.models.get(next(iter(new.values()))[0].key)
        if not is_linked and known is not None and not known.has_gone_back:
            self.models.clear()  # another model of the same shapes, as in a sweep
            self._kept.clear()
            self._numbering = Numbering()
        self._state.append(set())
        for node, gradients in new.items():
            for gradient in gradients:
                self._count_one(node, gradient, graph)
        numbers = {node: self._numbers[node.outputs[0]] for node in new}
        _trim(self._numbers)
        _trim(self._losses)
        return numbers

    def _count_one(self, node: Node, gradient: Gradient, graph: Graph) -> None:
        earlier = partial(self.earlier_key, node, gradient, graph)
        number = self._numbering.count(
            gradient.key, earlier, self._expected.get(node.outputs[0], 0)
        )
        weights = _weights_of(node, gradient)
        if (model := self.models.pop(gradient.key, None)) is None:
            model = Model()
            model.shapes.update(var.shape for var in weights)
        model.has_gone_back = False
        self.models[gradient.key] = model  # the last is the one that was trained last
        if len(self.models) > _MOST_MODELS:
            del self.models[next(iter(self.models))]
        self._numbers[node.outputs[0]] = model.steps = number
        if gradient.loss is not None:
            self._losses[node.outputs[gradient.loss]] = model, model.steps
        self._state[-1].update(weights)
        if model.steps % WEIGHT_EVERY == 0 and model.lacks_losses:
            given = (graph.inputs.get(var) for var in weights)
            model.measure_weight(
                [x.array for x in given if x is not None and x.source == "earlier"]
            )

    def _keep(self, part: _Part) -> None:
        inputs, read, steps = part.graph.inputs, self._read, LOOK_BACK
        if part.new:
            self._parts_a_step = min(max(self._parts, 1), _MOST_PARTS)
            self._read, self._parts = set(inputs), 0
        self._parts += 1
        for model in self.models.values():
            if model.in_trouble:
                return self._kept.add_in_trouble(part)
            steps = LOOK_BACK_WITHOUT_LOSS if model.lacks_losses else steps
        # What the step before read too is still the program's. The first step shows no such thing.
        size = sum([given.array.nbytes for var, given in inputs.items() if var not in read])
        size = size if read else min(size, 2 * part.made_bytes)
        return self._kept.add_healthy(
            part, size + _record_bytes(part.graph), steps * self._parts_a_step
        )

    def run(self, failing: Evaluation | None = None) -> Run | None:
        """Return the run up to a failing evaluation, or None if that has no part in training."""
        self._keep_waiting()
        segment, is_whole = self._kept.segment(), not self._kept.is_full
        parts, models, bad = segment.parts, dict(self.models), {}
        if failing is not None:
            graph, numbers, counts = failing.graph, {}, dict[Hashable, int]()
            for node in (n for n in graph.nodes if may_be_a_step(n) and gradients_in(n)):
                if (number := self.number_of(node)) is None:
                    key = (gradient := gradients_in(node)[0]).key
                    earlier = partial(self.earlier_key, node, gradient, graph)
                    last = counts.get(key) or self._numbering.last(key, earlier)
                    number = counts[key] = max(last + 1, self._expected.get(node.outputs[0], 0))
                numbers[node] = number
            if not numbers and not self._reads_state(graph):
                return None
            if is_whole:
                parts = [*parts, _Part(graph, numbers)]
                bad = {value.var: value.held.array for value in failing.bad_values()}
        inputs = {var: x for part in parts for var, x in part.graph.inputs.items()}
        nodes = list({node: None for part in parts for node in part.graph.nodes})
        numbered = {node: number for part in parts for node, number in part.numbers.items()}
        return Run(models, Graph(inputs, nodes), numbered, is_whole, segment.size, bad)


def _weights_of(node: Node, gradient: Gradient) -> list[Var]:
    return [node.inputs[i] for i in gradient.weights if i is not None]


def _trim(recent: dict[Var, T]) -> None:
    while len(recent) > 4 * _MOST_MODELS:
        del recent[next(iter(recent))]


def _only_measures(graph: Graph, made: dict[Var, mx.array]) -> bool:
    """Return whether it runs a model for a few scalars, as validation does."""
    return all(x.size == 1 for x in made.values()) and any(n.site.module for n in graph.nodes)
