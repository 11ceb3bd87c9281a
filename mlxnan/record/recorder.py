"""Turns calls into nodes, and Python arrays into the slots that link them."""

import functools
import gc
import sys
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, ParamSpec, TypeVar

import mlx.core as mx

from mlxnan import compat
from mlxnan.core.source import Frame
from mlxnan.failures import warn_once
from mlxnan.graph import trees
from mlxnan.graph.nodes import Body, Evaluation, Input, Node, Site, Trace, Var
from mlxnan.record import sites, transform_probe
from mlxnan.record.lazy import (
    COUNTING,
    EarlierGraphs,
    LiveValue,
    PendingNode,
    Registry,
    Unfinished,
    cut_a_long_count,
)
from mlxnan.record.state import setting, thread, unrecorded

P = ParamSpec("P")
T = TypeVar("T")

_FEW = 1000  # Python 3.12 freezes a few hundred objects of its own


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
        self, listener: Callable[[Evaluation], None] | None = None, from_start: bool = False
    ) -> None:
        self.listener = listener
        # Gets each evaluation before it runs, with the program's lazy arrays in it. It may raise.
        self.preview: Callable[[Evaluation, list[LiveValue]], None] | None = None
        self.from_start = from_start
        self.registry = Registry()
        self.waiting: list[Evaluation] = []  # from `async_eval`, until the next blocking read
        self.strangers: list[
            LiveValue
        ] = []  # taken as given, until the next evaluation looks closer
        self._older: dict[int, weakref.ref[mx.array]] | None = None  # than the recording
        self._unrecorded_calls = unrecorded.calls
        self.unseen: dict[Frame, None] = {}
        self.late_traces: dict[Any, Callable[[], Trace]] = {}
        self.unfinished = Unfinished()
        self.recent = EarlierGraphs()
        self.ops = 0
        self.failed = False

    @failsafe
    def note_existing(self) -> None:
        """List the arrays that exist, so that one from an unseen call cannot pass for them."""
        if self.listener is not None and not self.from_start:
            base = mx.array  # not isinstance, which would wake every lazy proxy on the heap
            arrays = [item for item in gc.get_objects() if issubclass(type(item), base)]
            self._older = {id(array): weakref.ref(array) for array in arrays}

    def disown(self, arrays: list[mx.array]) -> None:
        """Drop what is known of arrays that a call which was not recorded may have changed."""
        for array in arrays:
            self.registry.unbind(array)
            (self._older or {}).pop(id(array), None)

    def slot(self, array: mx.array) -> LiveValue:
        """The slot of an array that is about to be read."""
        slot = self.registry.get(array) or self._stranger(array)
        if slot.array is None and slot.step is not thread.step:
            slot.array = trees.snapshot(array)
        return slot

    def alias(self, array: mx.array) -> mx.array:
        """A new Python object for the same value."""
        copy = trees.snapshot(array)
        self._link(copy, array)
        return copy

    @failsafe
    def _link(self, copy: mx.array, array: mx.array) -> None:
        self.registry.bind(copy, self.slot(array))

    def add_input(
        self, array: mx.array, source: Any, site: Site, name: str | None = None
    ) -> LiveValue:
        """Start the record of an array here."""
        if source == "unseen":
            self.note_unseen(site)
        held = Input(trees.snapshot(array), source, site, name)
        return self.registry.bind(array, LiveValue(Var(array.dtype, array.shape), held=held))

    def note_unseen(self, site: Site) -> None:
        if frame := site.frame:
            self.unseen[frame] = None

    def _stranger(self, array: mx.array) -> LiveValue:
        # Asking for the key gives this thread a random state, and a thread that still holds one
        # when Python exits can abort the process. So we ask only about what may be a key.
        if (array.shape, array.dtype) == ((2,), mx.uint32) and array is compat.random_key():
            return self.add_input(array, "data", Site(), "mx.random.state")
        site = sites.here()[0]
        if self._older is None:
            unseen = self.from_start or (
                thread.step is not None and transform_probe.is_tracer(array)
            )
            return self.add_input(array, "unseen" if unseen else "given", site)
        older = self._older.get(id(array))
        if older is not None and older() is array:
            return self.add_input(array, "given", site)
        if not self._may_be_from_elsewhere():
            return self.add_input(array, "unseen", site)
        self.strangers.append(slot := self.add_input(array, "given", site))
        return slot

    def _may_be_from_elsewhere(self) -> bool:
        """Another thread may have made it, or `gc.freeze` may have hidden that it existed."""
        return unrecorded.calls != self._unrecorded_calls or gc.get_freeze_count() > _FEW

    @failsafe
    def begin(self, op: str, call: Any, /, **options: Any) -> tuple[Node, list[LiveValue]]:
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

    def step_for(self, node: Node, slots: list[LiveValue]) -> PendingNode:
        """The open step, or a new one for a top-level node, now reading `slots`."""
        step = thread.step or PendingNode(node)
        for slot in slots:
            step.use(slot)
        return step

    @failsafe
    def finish(self, node: Node, step: PendingNode, outputs: list[mx.array]) -> None:
        """Add a node that has run."""
        self.ops += 1
        node.outputs = self._bind(outputs, step)
        if thread.nodes is not None:
            thread.nodes.append(node)
        elif node.op in COUNTING and (slot := self.registry.get(outputs[0])):
            cut_a_long_count(step, slot, outputs[0])

    def _bind(self, arrays: list[mx.array], step: PendingNode) -> list[Var]:
        bind = self.registry.bind
        return [bind(array, LiveValue(Var(array.dtype, array.shape), step)).var for array in arrays]

    @contextmanager
    def body(self, role: str, params: list[mx.array]) -> Iterator[Body]:
        """Record the program's Python while a transform of the open step calls it."""
        assert thread.step is not None
        bound = failsafe(self._bind)(params, thread.step)
        body = Body(role, bound or [Var(array.dtype) for array in params])
        with setting(nodes=body.nodes, paused=False):
            yield body

    @failsafe
    def close_body(self, body: Body, returned: Any) -> None:
        assert thread.step is not None
        body.template, outputs = trees.split(returned)
        for slot in map(self.slot, outputs):
            thread.step.use(slot)
            body.outputs.append(slot.var)

    def slots_by_path(self, tree: Any) -> dict[trees.Path, LiveValue]:
        found = {path: self.registry.get(array) for path, array in trees.with_paths(tree)}
        return {path: slot for path, slot in found.items() if slot is not None}

    @failsafe
    def recognise(self, tree: Any, slots: dict[trees.Path, LiveValue]) -> None:
        """Transforms put new Python objects for the same arrays into the trees they are given."""
        for path, array in trees.with_paths(tree):
            if path in slots and self.registry.get(array) is None:
                self.registry.bind(array, slots[path])


@contextmanager
def stacks_end_at_caller() -> Iterator[None]:
    """Leave the caller, and all that called it, out of the stacks recorded in this block."""
    with setting(boundary=sys._getframe(2)):
        yield
