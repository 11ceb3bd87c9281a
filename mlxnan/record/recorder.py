"""Turns calls into nodes, and Python arrays into the slots that link them."""

import functools
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, ParamSpec, TypeVar

import mlx.core as mx

from mlxnan.failures import warn_once
from mlxnan.graph import trees
from mlxnan.graph.nodes import Body, Input, Node, Site, Trace, Var, Window
from mlxnan.record import sites, tracing
from mlxnan.record.lazy import Registry, Slot, Step
from mlxnan.record.state import setting, thread
from mlxnan.report.data import Frame, headline_frame

P = ParamSpec("P")
T = TypeVar("T")


def failsafe(bookkeeping: Callable[P, T]) -> Callable[P, T | None]:
    """A fault of ours must not stop the program. What it left unrecorded turns up as unseen."""

    @functools.wraps(bookkeeping)
    def guarded(*args: P.args, **kwargs: P.kwargs) -> T | None:
        try:
            return bookkeeping(*args, **kwargs)
        except Exception as error:
            warn_once("recording", error)
            if thread.recorder is not None:
                thread.recorder.failed = True
            return None

    return guarded


class Recorder:
    """One recording. Its methods expect the thread to be paused.

    `listener` gets each evaluation. With `from_start`, recording began before the program did,
    so an array that it does not know was made by something that it cannot see.
    """

    def __init__(
        self, listener: Callable[[Window], None] | None = None, from_start: bool = False
    ) -> None:
        self.listener = listener
        self.from_start = from_start
        self.registry = Registry()
        self.waiting: list[Window] = []  # from `async_eval`, until the next blocking read
        self.strangers: list[Slot] = []  # taken as given, until the next evaluation looks closer
        self.unseen: dict[Frame, None] = {}
        self.late_traces: dict[Any, Callable[[], Trace]] = {}
        self.ops = 0
        self.failed = False

    def slot(self, array: mx.array) -> Slot:
        """The slot of an array that is about to be read."""
        slot = self.registry.get(array) or self._stranger(array)
        if slot.array is None and slot.step is not thread.step:
            slot.array = trees.snapshot(array)
        return slot

    def alias(self, array: mx.array) -> mx.array:
        """A new Python object for the same value."""
        copy = trees.snapshot(array)
        self.registry.bind(copy, self.slot(array))
        return copy

    def add_input(self, array: mx.array, source: Any, site: Site, name: str | None = None) -> Slot:
        """Start the record of an array here."""
        if source == "unseen":
            self.note_unseen(site)
        held = Input(trees.snapshot(array), source, site, name)
        return self.registry.bind(array, Slot(Var(array.dtype), held=held))

    def note_unseen(self, site: Site) -> None:
        if site.stack:
            self.unseen[headline_frame(site.stack)] = None

    def _stranger(self, array: mx.array) -> Slot:
        unseen = self.from_start or (thread.step is not None and tracing.is_tracer(array))
        slot = self.add_input(array, "unseen" if unseen else "given", sites.here()[0])
        if not unseen and self.listener is not None:
            self.strangers.append(slot)
        return slot

    @failsafe
    def begin(self, op: str, call: Any, /, **options: Any) -> tuple[Node, list[Slot]]:
        """Describe a call before it runs, because it may change its operands."""
        template, operands = trees.split(call)
        slots = [self.slot(array) for array in operands]
        site, module = sites.here()
        node = Node(op, template, [slot.var for slot in slots], site, mx.default_device())
        node.options = options
        if module is not None:
            attributes = {id(value): name for name, value in dict.items(module)}
            for array, var in zip(operands, node.inputs, strict=True):
                if id(array) in attributes:
                    node.weights[var] = attributes[id(array)]
        return node, slots

    def step_for(self, node: Node, slots: list[Slot]) -> Step:
        """The open step, or a new one for a top-level node, now reading `slots`."""
        step = thread.step or Step(node)
        for slot in slots:
            step.use(slot)
        return step

    @failsafe
    def finish(self, node: Node, step: Step, outputs: list[mx.array]) -> None:
        """Add a node that has run."""
        self.ops += 1
        node.outputs = self._bind(outputs, step)
        if thread.nodes is not None:
            thread.nodes.append(node)

    def _bind(self, arrays: list[mx.array], step: Step) -> list[Var]:
        return [self.registry.bind(array, Slot(Var(array.dtype), step)).var for array in arrays]

    @contextmanager
    def body(self, role: str, params: list[mx.array]) -> Iterator[Body]:
        """Record the program's Python while a transform of the open step calls it."""
        assert thread.step is not None
        body = Body(role, self._bind(params, thread.step))
        with setting(nodes=body.nodes, paused=False):
            yield body

    @failsafe
    def close_body(self, body: Body, returned: Any) -> None:
        assert thread.step is not None
        body.template, outputs = trees.split(returned)
        for slot in map(self.slot, outputs):
            thread.step.use(slot)
            body.outputs.append(slot.var)

    def slots_by_path(self, tree: Any) -> dict[trees.Path, Slot]:
        found = {path: self.registry.get(array) for path, array in trees.with_paths(tree)}
        return {path: slot for path, slot in found.items() if slot is not None}

    @failsafe
    def recognise(self, tree: Any, slots: dict[trees.Path, Slot]) -> None:
        """Transforms put new Python objects for the same arrays into the trees they are given."""
        for path, array in trees.with_paths(tree):
            if path in slots and self.registry.get(array) is None:
                self.registry.bind(array, slots[path])


@contextmanager
def stacks_end_at_caller() -> Iterator[None]:
    """Leave the caller, and all that called it, out of the stacks recorded in this block."""
    with setting(boundary=sys._getframe(2)):
        yield
