"""Turns calls into nodes, and Python arrays into the values that link them."""

import functools
import gc
import sys
import weakref
from collections.abc import Callable, Iterator, Sequence
from operator import attrgetter
from typing import Any, ParamSpec, Protocol, TypeVar

import mlx.core as mx

from mlxnan import compat
from mlxnan.core import heap
from mlxnan.core.source import Frame, frames, is_own_frame
from mlxnan.failures import warn_once
from mlxnan.graph import trees
from mlxnan.graph.nodes import (
    Body,
    Call,
    Evaluation,
    Input,
    Node,
    Options,
    Site,
    Source,
    Trace,
    Use,
    Var,
)
from mlxnan.record import lazy, sites, transform_probe
from mlxnan.record.lazy import LiveValue, PendingNode
from mlxnan.record.links import Links
from mlxnan.record.state import thread, unrecorded

P = ParamSpec("P")
T = TypeVar("T")

_var_of = attrgetter("var")
# Shared by many nodes and never changed, since each new container is work for Python's collector.
_NONE: list[Any] = []
_NO_OPTIONS = Options()
_all_arrays = heap.InstanceCache(mx.array)
_FEW = 1000  # Python 3.12 freezes a few hundred objects of its own


def failsafe(bookkeeping: Callable[P, T]) -> Callable[P, T | None]:
    """Make a function warn and return None if it fails. What it missed turns up as unseen."""

    @functools.wraps(bookkeeping)
    def guarded(*args: P.args, **kwargs: P.kwargs) -> T | None:
        try:
            return bookkeeping(*args, **kwargs)
        except Exception as error:
            note_failure(error)
            return None

    return guarded


def note_failure(error: Exception) -> None:
    """Warn that the recording has missed something."""
    warn_once("recording", error)
    if thread.recorder is not None:
        thread.recorder.failed = True


class StepFollower(Protocol):
    """Is told of each call that may be a training step, and of each evaluation. It may raise."""

    def before_call(self, compiled: Any = None, captured: Any = None) -> None:
        """Take a gradient, or a compiled function and its state, that is about to be called."""

    def after_call(self, node: Node, compiled: Any = None) -> None:
        """Take the node of that call."""

    def before_evaluation(self, use: Use) -> None:
        """Change the program's arrays for the last time before some are evaluated."""


class Recorder:
    """One recording. Its methods expect the thread to be paused.

    `listener` gets each evaluation. With `from_start`, recording began before the program did,
    so an array that it does not know was made by something that it cannot see.
    """

    def __init__(
        self, listener: Callable[[Evaluation], None] | None = None, from_start: bool = False
    ) -> None:
        self.listener = listener
        self.reads = 0  # arrays that the program asked for, computed or not
        # Gets each evaluation before it runs, with the program's lazy arrays in it. It may raise.
        self.preview: Callable[[Evaluation, list[LiveValue]], None] | None = None
        self.before_save: Callable[[list[mx.array]], None] | None = None  # it may raise too
        self.after_save: Callable[[str, list[mx.array]], None] | None = None  # gets the file's name
        self.find_follower: Callable[[], StepFollower | None] | None = None
        # Gets each compiled call outside all transforms, once it has been made.
        self.after_compiled_call: Callable[[Node], None] | None = None
        self.from_start = from_start
        self.registry = lazy.Registry()
        self.waiting: list[Evaluation] = []  # from `async_eval`, until the next blocking read
        self.unknown: list[LiveValue] = []  # taken as given until the next evaluation
        self._older: dict[int, weakref.ref[mx.array]] | None = None  # than the recording
        self._unrecorded_calls = unrecorded.calls
        self.unseen: dict[Frame, None] = {}
        self.late_traces: dict[tuple[int, str], Callable[[], Trace]] = {}
        self.unfinished = lazy.Unfinished()
        self.recent = lazy.EarlierGraphs()
        self.links = Links()
        self.ops = 0
        self.failed = False

    def follower(self) -> StepFollower | None:
        """Return what follows this thread's training steps, unless a transform is open."""
        return self.find_follower() if self.find_follower and thread.pending is None else None

    @failsafe
    def note_existing(self) -> None:
        """List the arrays that exist, so that one from an unseen call cannot pass for them."""
        if self.listener is not None and not self.from_start:
            self._older = _all_arrays.all()

    def note_made(self) -> None:
        """Spare the next recording the search for the arrays that this one has seen made."""
        if self._older is not None:
            _all_arrays.add(array for array, _ in self.registry.live())

    def disown(self, arrays: list[mx.array]) -> None:
        """Drop what is known of arrays that a call which was not recorded may have changed."""
        for array in arrays:
            self.registry.unbind(array)
            (self._older or {}).pop(id(array), None)

    def value_of(self, array: mx.array) -> LiveValue:
        """Return the value of an array that is about to be read."""
        live = self.registry.get(array) or self._add_unknown(array)
        if live.array is None and live.step is not thread.pending:
            live.array = trees.snapshot(array)
        return live

    def alias(self, array: mx.array) -> mx.array:
        """Return a new Python object for the same value."""
        copy = trees.snapshot(array)
        self._link(copy, array)
        return copy

    @failsafe
    def _link(self, copy: mx.array, array: mx.array) -> None:
        self.registry.bind(copy, self.value_of(array))

    def add_input(
        self, array: mx.array, source: Source, site: Site, name: str | None = None
    ) -> LiveValue:
        """Start the record of an array here."""
        if source == "unseen":
            self.note_unseen(site)
        input = Input(trees.snapshot(array), source, site, name)
        return self.registry.bind(array, LiveValue(Var(array.dtype, array.shape), input=input))

    def note_unseen(self, site: Site) -> None:
        """Remember the line of a call that could not be seen into."""
        if frame := site.frame:
            self.unseen[frame] = None

    def _add_unknown(self, array: mx.array) -> LiveValue:
        # Asking for the key gives this thread a random state, and a thread that still holds one
        # when Python exits can abort the process. So we ask only about what may be a key.
        if compat.may_be_a_key(array) and array is compat.random_key():
            return self.add_input(array, "data", Site(), "mx.random.state")
        site = sites.here()[0]
        if self._older is None:
            in_transform = thread.pending is not None
            unseen = self.from_start or (in_transform and transform_probe.is_tracer(array))
            return self.add_input(array, "unseen" if unseen else "given", site)
        older = self._older.get(id(array))
        if older is not None and older() is array:
            return self.add_input(array, "given", site)
        if not self._may_be_from_elsewhere():
            return self.add_input(array, "unseen", site)
        self.unknown.append(live := self.add_input(array, "given", site))
        return live

    def _may_be_from_elsewhere(self) -> bool:
        """Return whether another thread, or `gc.freeze`, may have hidden an array from us."""
        return unrecorded.calls != self._unrecorded_calls or gc.get_freeze_count() > _FEW

    @failsafe
    def begin(self, op: str, call: Call, /, **options: Any) -> tuple[Node, list[LiveValue]]:
        """Describe a call before it runs, because it may change its operands."""
        node, values = self.describe(op, call)
        node.options = options  # type: ignore[assignment]  # `Unpack` needs Python 3.11
        node.bodies = []
        return node, values

    def describe(self, op: str, call: Call, own_frames: int = 0) -> tuple[Node, list[LiveValue]]:
        """Do as `begin`, but raise on failure, and for an op with no options and no bodies.

        `own_frames` is as for `sites.here`.
        """
        template, operands = trees.split_call(*call)
        values = list(map(self.value_of, operands))
        site, module = sites.here(own_frames + 1)
        inputs, weights = list(map(_var_of, values)), {}
        for name, value in dict.items(module) if module is not None else ():
            if type(value) is mx.array:
                for array, var in zip(operands, inputs):  # noqa: B905
                    if array is value:
                        weights[var] = name
        device = mx.default_device()
        return Node(op, template, inputs, site, device, _NONE, weights, _NO_OPTIONS, _NONE), values

    def pending_for(self, node: Node, values: list[LiveValue]) -> PendingNode:
        """Return the open pending node, or a new one at the top level, now reading `values`."""
        pending = thread.pending or PendingNode(node)
        pending.use(*values)
        return pending

    @failsafe
    def finish(self, node: Node, pending: PendingNode, outputs: Sequence[mx.array]) -> None:
        """Add a node that has run."""
        self.ops += 1
        node.outputs = self._bind(outputs, pending)
        if thread.nodes is not None:
            thread.nodes.append(node)

    def add_op(self, node: Node, values: list[LiveValue], output: mx.array) -> None:
        """Do as `finish`, with less work, for an op with one output."""
        pending = thread.pending or PendingNode(node)
        pending.use(*values)
        self.ops += 1
        var = Var(output.dtype, output.shape)
        node.outputs, live = [var], self.registry.bind(output, LiveValue(var, pending))
        if thread.nodes is not None:
            thread.nodes.append(node)
        elif node.op in lazy.COUNTING:
            lazy.cut_a_long_count(pending, live, output)

    def _bind(self, arrays: Sequence[mx.array], pending: PendingNode) -> list[Var]:
        made = []
        for array in arrays:
            made.append(var := Var(array.dtype, array.shape))
            self.registry.bind(array, LiveValue(var, pending))
        return made

    def open_body(self, role: str, params: list[mx.array]) -> Body:
        """Return an empty body, to record the program's Python while a transform calls it."""
        assert thread.pending is not None
        bound = failsafe(self._bind)(params, thread.pending)
        return Body(role, bound or [Var(array.dtype) for array in params])

    @failsafe
    def close_body(self, body: Body, returned: Any) -> None:
        """Note what a body returned."""
        assert thread.pending is not None
        body.template, outputs = trees.split(returned)
        for live in map(self.value_of, outputs):
            thread.pending.use(live)
            body.outputs.append(live.var)

    def values_by_path(self, tree: Any) -> dict[trees.Path, LiveValue]:
        """Return the known values of a tree's arrays, for `rebind`."""
        found = {path: self.registry.get(array) for path, array in trees.with_paths(tree)}
        return {path: live for path, live in found.items() if live is not None}

    @failsafe
    def rebind(self, tree: Any, values: dict[trees.Path, LiveValue]) -> None:
        """Bind the new objects that a transform has put into a tree for the same arrays."""
        for path, array in trees.with_paths(tree):
            if path in values and self.registry.get(array) is None:
                self.registry.bind(array, values[path])


def active() -> Recorder | None:
    """Return the recorder that should see this thread's next call, if any."""
    return None if thread.paused else thread.recorder  # type: ignore[return-value]


# A batch may be a tuple or a dict of arrays. Anything longer is more likely the data set.
_LONGEST = 32


def variable_names() -> dict[Var, str]:
    """Name values by the innermost variable that holds each. The thread must be paused."""
    found: dict[Var, str] = {}
    if not isinstance(recorder := thread.recorder, Recorder):
        return found
    for frame in frames(sys._getframe(1)):
        if not is_own_frame(frame):
            for name, array in _arrays(dict(frame.f_locals)):
                if (live := recorder.registry.get(array)) is not None:
                    found.setdefault(live.var, name)
    return found


def _arrays(variables: dict[str, Any]) -> Iterator[tuple[str, mx.array]]:
    pairs = list(variables.items())
    for name, value in variables.items():
        if type(value) in (tuple, list, dict) and len(value) <= _LONGEST:
            items = value.items() if type(value) is dict else enumerate(value)
            pairs += [(f"{name}.{key}", item) for key, item in items]
    # Not isinstance, which would wake a lazy proxy.
    return ((str(name), value) for name, value in pairs if issubclass(type(value), mx.array))
