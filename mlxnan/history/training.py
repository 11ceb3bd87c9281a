"""Follows the training steps of a monitor or a guard: each model's course, and the kept steps."""

from collections import deque
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import mlx.core as mx

from mlxnan import checks
from mlxnan.core import ranks
from mlxnan.graph import trees
from mlxnan.graph.construct import new_node
from mlxnan.graph.nodes import Evaluation, Graph, Input, Node, Trace, Var
from mlxnan.graph.walk import walk
from mlxnan.history.course import Course
from mlxnan.history.kept import BYTES_AN_OP, MOST_STEPS, KeptSteps, Segment
from mlxnan.history.training_steps import Gradient, gradients_in, gradients_in_trace, training_nodes

_MOST_MODELS = 8
# The steps of a segment. Without a loss, trouble shows later, so the log looks further back.
_SEGMENT, _SEGMENT_WITHOUT_LOSS = 8, 64
_WEIGHT_EVERY, _WEIGHT_GROWTH = 4, 4
_MOST_REMEMBERED = 1 << 14  # arrays that were made since the last step


class Model:
    """What is known of one model's training: its steps so far, its losses, and one weight."""

    def __init__(self) -> None:
        self.steps = 0
        self.course = Course()
        self._sizes: deque[float] = deque(maxlen=16)

    @property
    def lacks_losses(self) -> bool:
        """Whether the program leaves recent losses uncomputed."""
        points = self.course.points
        return len(points) < 3 or points[-3][0] < self.steps - 3

    def watch(self, weights: Sequence[mx.array]) -> None:
        """Measure one small weight, in place of a loss."""
        if weights:
            found = checks.statistics(min(weights, key=lambda x: (x.ndim < 2, x.size)))
            self._sizes.append(max(abs(found.finite_min or 0), abs(found.finite_max or 0)))

    @property
    def in_trouble(self) -> bool:
        """Whether there is a sign that it may be diverging."""
        if self.course.is_off:
            return True
        sizes = self._sizes
        return bool(sizes) and self.lacks_losses and sizes[-1] > max(_WEIGHT_GROWTH * min(sizes), 1)


@dataclass(frozen=True)
class Run:
    """A training run, as far as it is known and can be replayed."""

    models: Mapping[Hashable, Model]
    graph: Graph  # the kept steps in order, from the state before the first
    numbers: Mapping[Node, int]  # the step that each of its training nodes is, counted from 1
    is_whole: bool  # the graph reaches the last step
    size: int  # the bytes that are held
    bad: Mapping[Var, mx.array] = field(default_factory=dict)  # the results that failed

    @staticmethod
    def without_steps(models: Mapping[Hashable, Model]) -> "Run":
        """Return a run of which only the losses are known."""
        return Run(models, Graph({}, []), {}, False, 0)


class _Part(NamedTuple):
    graph: Graph  # without the inputs that an earlier part makes
    numbers: dict[Node, int]


class EvaluationTraining:
    """The training under `watch` or `bisect`. It reads only what is evaluated already."""

    def __init__(self) -> None:
        self.models: dict[Hashable, Model] = {}
        self._kept: KeptSteps[_Part] = KeptSteps()
        # Of the last steps, by their first output, which is no reference to a graph.
        self._numbers: dict[Var, int] = {}
        self._losses: dict[Var, tuple[Model, int]] = {}
        self._state: deque[set[Var]] = deque(maxlen=4)  # what the last steps read and made

    def note(self, evaluation: Evaluation) -> None:
        """Log an evaluation that has run."""
        graph = evaluation.graph
        steps = training_nodes(graph.nodes)
        if not steps and not self._reads_state(graph):
            return
        made = {value.var: value.held.array for value in evaluation.values}
        new = [node for node in steps if node.outputs[0] not in self._numbers]
        numbers = self._count(steps, new, graph)
        for var in [var for var in self._losses if var in made]:
            model, number = self._losses.pop(var)
            if not model.course.points or model.course.points[-1][0] < number:
                model.course.add(number, float(made[var].item()))
        if not steps and _only_measures(graph, made):
            return
        if len(self._state[-1]) < _MOST_REMEMBERED:
            self._state[-1].update(var for var in made if var.dtype != mx.uint32)  # no random key
        self._keep(graph, made, numbers, len(new))

    def _reads_state(self, graph: Graph) -> bool:
        return any(not state.isdisjoint(graph.inputs) for state in self._state)

    def _count(self, steps: list[Node], new: list[Node], graph: Graph) -> dict[Node, int]:
        """Number the steps. One is seen twice if its loss and its update are evaluated apart."""
        is_new_run = len(new) == len(steps) and not self._reads_state(graph)
        if new and is_new_run and gradients_in(new[0])[0].key in self.models:
            self.models.clear()  # another model of the same shapes, as in a sweep
            self._kept.clear()
        if new:
            self._state.append(set())
        for node in new:
            for gradient in gradients_in(node):
                self._count_one(node, gradient, graph)
        numbers = {node: self._numbers[node.outputs[0]] for node in steps}
        for recent in self._numbers, self._losses:
            for var in list(recent)[: -4 * _MOST_MODELS]:
                del recent[var]
        return numbers

    def _count_one(self, node: Node, gradient: Gradient, graph: Graph) -> None:
        model = self.models.pop(gradient.key) if gradient.key in self.models else Model()
        self.models[gradient.key] = model  # the last is the one that was trained last
        if len(self.models) > _MOST_MODELS:
            del self.models[next(iter(self.models))]
        self._numbers[node.outputs[0]] = model.steps = model.steps + 1
        if gradient.loss is not None:
            self._losses[node.outputs[gradient.loss]] = model, model.steps
        weights = [node.inputs[i] for i in gradient.weights if i is not None]
        self._state[-1].update(weights)
        if model.steps % _WEIGHT_EVERY == 0 and model.lacks_losses:
            given = (graph.inputs.get(var) for var in weights)
            model.watch([x.array for x in given if x is not None and x.source == "earlier"])

    def _keep(
        self, graph: Graph, made: dict[Var, mx.array], numbers: dict[Node, int], new: int
    ) -> None:
        models = self.models.values()
        in_trouble = any(model.in_trouble for model in models)
        length = _SEGMENT_WITHOUT_LOSS if any(m.lacks_losses for m in models) else _SEGMENT
        length = length if new else MOST_STEPS  # a segment begins with the whole of a step
        state_bytes = sum(array.nbytes for array in made.values())
        if ranks.own() or (not numbers and not self._kept.segments):
            return
        if (segment := self._kept.segment(state_bytes, in_trouble, length)) is None:
            return
        inputs = {var: x for var, x in graph.inputs.items() if var not in segment.made}
        segment.held |= {var: x.array.nbytes for var, x in inputs.items()}
        own = (node for node in graph.nodes if node.trace is None or node.options["made_trace"])
        segment.held[object()] = record = BYTES_AN_OP * sum(1 for _ in walk(list(own)))
        # What this step reads is the program's own, such as frozen weights, unless it replaced it.
        shared = sum(segment.held[var] for var in inputs)
        replaced = min(shared, state_bytes) if len(segment.entries) < 2 else 0
        if numbers:
            segment.size = sum(segment.held.values()) - shared + replaced
        else:
            segment.size += record + replaced
        segment.made.update(made)
        segment.steps += new
        segment.entries.append(_Part(Graph(inputs, graph.nodes), numbers))
        self._kept.settle(in_trouble)

    def run(self, failing: Evaluation | None = None) -> Run | None:
        """Return the run up to a failing evaluation, or None if that has no part in training."""
        parts, is_whole = self._kept.entries(), not self._kept.is_full
        models, bad = dict(self.models), {}
        if failing is not None:
            graph, numbers, counts = failing.graph, {}, dict[Hashable, int]()
            for node in training_nodes(graph.nodes):
                key = gradients_in(node)[0].key
                if (number := self._numbers.get(node.outputs[0])) is None:
                    number = counts[key] = counts.get(key, models.get(key, Model()).steps) + 1
                numbers[node] = number
            if not numbers and not self._reads_state(graph):
                return None
            if is_whole:
                parts, bad = [*parts, _Part(graph, numbers)], _bad_results(failing)
        inputs = {var: x for part in parts for var, x in part.graph.inputs.items()}
        nodes = list({node: None for part in parts for node in part.graph.nodes})
        numbered = {node: number for part in parts for node, number in part.numbers.items()}
        size = sum(segment.size for segment in self._kept.segments)
        return Run(models, Graph(inputs, nodes), numbered, is_whole, size, bad)


def _only_measures(graph: Graph, made: dict[Var, mx.array]) -> bool:
    """Return whether it runs a model for a few scalars, as validation does."""
    return all(x.size == 1 for x in made.values()) and any(n.site.module for n in graph.nodes)


def _bad_results(evaluation: Evaluation) -> dict[Var, mx.array]:
    flags = checks.nonfinite([value.held.array for value in evaluation.values])
    return {v.var: v.held.array for v, bad in zip(evaluation.values, flags, strict=True) if bad}


class _Call(NamedTuple):
    number: int
    trace: Trace
    sources: list[mx.array | int]  # each operand, or its position among the last call's outputs


class CallTraining:
    """The training that one guarded function does."""

    def __init__(self) -> None:
        self.models: dict[Hashable, Model] = {}
        self._kept: KeptSteps[_Call] = KeptSteps()
        self._trace: Trace | None = None
        self._followed: list[tuple[Gradient, Model]] = []
        self._state_bytes = 0
        self.has_failed = False  # and so has had a report
        self._outputs: list[mx.array] = []  # of the last call, while it is kept
        self._given: list[mx.array] = []  # and its other operands

    def note(
        self, number: int, trace: Trace, operands: Sequence[mx.array], outputs: list[mx.array]
    ) -> bool:
        """Log a call, and return whether there is a sign of trouble. This is a guard's hot path.

        With no `operands` nothing is kept.
        """
        if trace is not self._trace:
            self._follow(trace, outputs)
        in_trouble, length = False, _SEGMENT
        for gradient, model in self._followed:
            model.steps = number
            if gradient.loss is not None:
                model.course.add(number, outputs[gradient.loss].item())
            elif operands:
                length = _SEGMENT_WITHOUT_LOSS
                if number % _WEIGHT_EVERY == 0:
                    model.watch([operands[i] for i in gradient.weights if i is not None])
            in_trouble = in_trouble or model.in_trouble
        if not self._followed or not operands:
            return in_trouble
        segment = self._kept.segment(self._state_bytes, in_trouble, length)
        if segment is not None:
            self._add(segment, number, trace, operands)
            self._kept.settle(in_trouble)
        if segment is not None and self._kept.segments:
            self._outputs = outputs
        else:
            self._outputs = self._given = []
        return in_trouble

    def _follow(self, trace: Trace, outputs: list[mx.array]) -> None:
        gradients = [] if ranks.own() else gradients_in_trace(trace.body, trace.name)
        self._followed = [(g, self.models.setdefault(g.key, Model())) for g in gradients]
        params, pairs = set(trace.body.params), zip(trace.body.outputs, outputs, strict=True)
        self._state_bytes = sum(array.nbytes for var, array in pairs if var not in params)
        self._trace = trace

    def _add(
        self, segment: Segment[_Call], number: int, trace: Trace, operands: Sequence[mx.array]
    ) -> None:
        sources, given = self._locate(operands)
        if len(given) == len(operands) and self._outputs:  # as after calls that were not checked
            del self._kept.segments[:-1]
            segment.entries.clear()
        if segment.entries:
            known = set(map(id, self._given))
            segment.size += sum(x.nbytes for x in given if id(x) not in known)
            if trace.body.calls == 1:  # as each is when compiling is disabled
                segment.size += BYTES_AN_OP * sum(1 for _ in walk(trace.body.nodes))
        else:
            # The segment before makes the state again, and is used for as long as it is there.
            segment.start = list(map(trees.snapshot, operands))
            segment.size = self._state_bytes
        segment.entries.append(_Call(number, trace, sources))
        segment.steps, self._given = len(segment.entries), given

    def _locate(self, operands: Sequence[mx.array]) -> tuple[list[mx.array | int], list[mx.array]]:
        find = dict(zip(map(id, self._outputs), range(len(self._outputs)), strict=True)).get
        sources: list[mx.array | int] = list(map(find, map(id, operands)))
        given = []
        for i in range(len(sources)):
            if sources[i] is None:
                given.append(operands[i])
                sources[i] = trees.snapshot(operands[i])
        return sources, given

    def run(
        self, number: int, trace: Trace, operands: Sequence[mx.array], outputs: list[mx.array]
    ) -> Run | None:
        """Return the run up to a failing call, or None if the function does not train."""
        self.has_failed = True
        if not gradients_in_trace(trace.body, trace.name):
            return None
        segments, calls = self._kept.segments, self._kept.entries()
        if calls:
            calls[0] = calls[0]._replace(sources=[*segments[0].start])
        sources, given = self._locate(operands)
        is_whole = not self._kept.is_full and bool(operands)
        if is_whole:
            calls = [*(calls if len(given) < len(operands) else ()), _Call(number, trace, sources)]
        graph, numbers = _graph_of(calls)
        last = zip(graph.nodes[-1].outputs, outputs, checks.nonfinite(outputs)) if is_whole else ()  # noqa: B905
        bad = {var: array for var, array, is_bad in last if is_bad}
        size = sum(segment.size for segment in segments)
        return Run(dict(self.models), graph, numbers, is_whole, size, bad)


def _graph_of(calls: list[_Call]) -> tuple[Graph, dict[Node, int]]:
    """Return calls as `compile` nodes, each fed by the one before, and the number of each."""
    inputs: dict[Var, Input] = {}
    nodes: dict[Node, None] = {}
    numbers: dict[Node, int] = {}
    outputs: list[Var] = []
    for number, trace, sources in calls:
        operands = [outputs[x] if isinstance(x, int) else Var(x.dtype, x.shape) for x in sources]
        for var, source in zip(operands, sources, strict=True):
            if not isinstance(source, int):
                inputs[var] = Input(source, "given")
        passed = dict(zip(trace.body.params, operands, strict=True))
        node = new_node("compile", operands, [Var(var.dtype) for var in trace.body.outputs])
        node.trace, node.bodies, node.site = trace, [trace.body], trace.site
        node.options = {"name": trace.name, "call": number, "made_trace": False}
        outputs = [passed.get(*pair) for pair in zip(trace.body.outputs, node.outputs, strict=True)]
        inputs |= trace.frozen.inputs
        nodes |= dict.fromkeys([*trace.frozen.nodes, node])
        numbers[node] = number
    return Graph(inputs, list(nodes)), numbers
