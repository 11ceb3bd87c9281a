"""Follows the training that the calls of one guarded function do."""

import itertools
from collections.abc import Hashable, Sequence
from typing import NamedTuple

import mlx.core as mx

from mlxnan import checks
from mlxnan.core import ranks
from mlxnan.graph import trees
from mlxnan.graph.construct import new_node
from mlxnan.graph.nodes import Graph, Input, Node, Trace, Var
from mlxnan.graph.walk import walk
from mlxnan.history.kept import BYTES_AN_OP, KeptSteps
from mlxnan.history.training import LOOK_BACK, LOOK_BACK_WITHOUT_LOSS, WEIGHT_EVERY, Model, Run
from mlxnan.history.training_steps import Gradient, gradients_in_trace


class _Call(NamedTuple):
    number: int
    trace: Trace
    sources: list[mx.array | int]  # each operand, or its position among the last call's outputs


# A call's number and trace, its operands and outputs, and copies of its arguments, which the
# program may change in place. A plain tuple is the fastest to make.
_Made = tuple[int, Trace, Sequence[mx.array], list[mx.array], list[mx.array]]


class _Calls:
    """A segment of calls, each without the operands that the one before gave."""

    def __init__(self) -> None:
        self.calls: list[_Call] = []
        self.steps = self.size = 0
        self._outputs: list[mx.array] = []  # of the last call
        self._given: Sequence[mx.array] = ()  # and its operands

    def add(self, made: _Made) -> None:
        _, trace, operands, outputs, _ = made
        call, follows = self.following(made)
        given = [x for x, s in zip(operands, call.sources, strict=True) if type(s) is not int]
        if follows:
            known = set(map(id, self._given))
            self.size += sum(array.nbytes for array in given if id(array) not in known)
        else:  # the first, or one after calls that were not checked
            self.calls, self.size = [], _computed_bytes(trace, outputs)
        if trace.body.calls == 1:  # as it always is when compiling is disabled
            self.size += BYTES_AN_OP * sum(1 for _ in walk(trace.body.nodes))
        self.calls.append(call)
        self.steps, self._outputs, self._given = len(self.calls), outputs, given

    def following(self, made: _Made) -> tuple[_Call, bool]:
        """Return a call in terms of the last one's outputs, and whether it takes any of them."""
        number, trace, operands, _, arguments = made
        positions = dict(zip(map(id, self._outputs), itertools.count()))
        sources: list[mx.array | int] = []
        for i, operand in enumerate(operands):
            if (position := positions.get(id(operand))) is not None:
                sources.append(position)
            else:
                sources.append(arguments[i] if i < len(arguments) else trees.snapshot(operand))
        return _Call(number, trace, sources), int in map(type, sources)

    def drop_last(self) -> None:
        self.calls.pop()
        self._outputs, self._given = [], ()


def _computed_bytes(trace: Trace, outputs: list[mx.array]) -> int:
    params, pairs = set(trace.body.params), zip(trace.body.outputs, outputs, strict=True)
    return sum(array.nbytes for var, array in pairs if var not in params)


class CallTraining:
    """The training that one guarded function does."""

    def __init__(self) -> None:
        self.models: dict[Hashable, Model] = {}
        self.has_failed = False  # and so has had a report
        self._kept: KeptSteps[_Made, _Calls] = KeptSteps(_Calls)
        self._trace: Trace | None = None
        self._followed: list[tuple[Gradient, Model]] = []
        self._arguments = self._call_bytes = 0

    def note(
        self, number: int, trace: Trace, operands: Sequence[mx.array], outputs: list[mx.array]
    ) -> bool:
        """Log a call, and return whether there is a sign of trouble. This is a guard's hot path.

        With no `operands` nothing is kept.
        """
        if trace is not self._trace:
            self._follow(trace, operands, outputs)
        in_trouble, most = False, LOOK_BACK
        for gradient, model in self._followed:
            model.steps = number
            if gradient.loss is not None:
                in_trouble |= model.course.add(number, outputs[gradient.loss].item())
            elif operands:
                if number % WEIGHT_EVERY == 0:
                    model.measure_weight([operands[i] for i in gradient.weights if i is not None])
                in_trouble, most = in_trouble or model.in_trouble, LOOK_BACK_WITHOUT_LOSS
        if self._call_bytes:
            made = (
                number,
                trace,
                operands,
                outputs,
                list(map(trees.snapshot, operands[: self._arguments])),
            )
            if in_trouble:
                self._kept.add_in_trouble(made)
            else:
                self._kept.add_healthy(made, self._call_bytes, most)
        return in_trouble

    def go_back(self, number: int) -> None:
        """Forget the calls from this one on, which were undone."""
        self._kept.clear()
        for model in self.models.values():
            model.go_back(number)

    def _follow(self, trace: Trace, operands: Sequence[mx.array], outputs: list[mx.array]) -> None:
        gradients = gradients_in_trace(trace.body, trace.name)
        self._followed = [(g, self.models.setdefault(g.key, Model())) for g in gradients]
        self._arguments = sum(not name.startswith("state.") for name in trace.body.names.values())
        self._trace, self._call_bytes = trace, 0
        if gradients and operands and not ranks.own():
            arguments = sum(array.nbytes for array in operands[: self._arguments])
            self._call_bytes = _computed_bytes(trace, outputs) + arguments

    def run(
        self, number: int, trace: Trace, operands: Sequence[mx.array], outputs: list[mx.array]
    ) -> Run | None:
        """Return the run up to a failing call, or None if the function does not train."""
        self.has_failed = True
        if not gradients_in_trace(trace.body, trace.name):
            return None
        segment = self._kept.segment()
        calls = segment.calls
        is_whole = not self._kept.is_full and len(operands) == len(trace.body.params)
        is_whole &= not ranks.own()  # whose steps are not kept
        if is_whole:
            call, follows = segment.following((number, trace, operands, outputs, []))
            calls = [*calls, call] if follows else [call]
        graph, numbers = _graph_of(calls)
        bad = {}
        if is_whole:
            flagged = zip(graph.nodes[-1].outputs, outputs, checks.nonfinite(outputs), strict=True)
            bad = {var: array for var, array, is_bad in flagged if is_bad}
        return Run(dict(self.models), graph, numbers, is_whole, segment.size, bad)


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
