"""Records the Python of a compiled function once, during MLX's own trace."""

import functools
import inspect
import itertools
import math
import sys
import threading
from collections import deque
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from typing import Any

import mlx.core as mx

from mlxnan import compat
from mlxnan.containment import suppressed
from mlxnan.core.weak import WeakKeys, WeakValues
from mlxnan.graph import trees
from mlxnan.graph.construct import Shape, blank
from mlxnan.graph.functions import Function
from mlxnan.graph.nodes import Body, Graph, Input, Node, Trace, Var
from mlxnan.graph.walk import walk
from mlxnan.patch.stand_ins import intercepted
from mlxnan.record import collectives, sites, transform_probe
from mlxnan.record.calls import Args, Kwargs
from mlxnan.record.lazy import LiveValue, PendingNode, graph_of, upstream
from mlxnan.record.reachable_state import ReachableState
from mlxnan.record.recorder import Recorder, active, failsafe
from mlxnan.record.second_run import SecondRun
from mlxnan.record.state import allowing, paused, setting, thread
from mlxnan.record.state_snapshot import Snapshot

_compile = mx.compile
Recording = Callable[[], AbstractContextManager[Any]]
_UNRECORDED, _UNCOMPILED, _FIRST_ID = range(3)


@dataclass(eq=False)
class LiveTrace:
    """A trace, and the live values of its frozen arrays, which every recorded call reads."""

    trace: Trace
    frozen: list[LiveValue]
    output_bytes: int
    exchanges: collectives.Exchanges
    is_scanned_lazily: bool | None = None  # in the call's own evaluation; the first call tells

    @functools.cached_property
    def passed_through(self) -> dict[int, int]:
        """For each output that is just one of the inputs, the position of that input."""
        body = self.trace.body
        params = {var: i for i, var in enumerate(body.params)}
        return {i: params[var] for i, var in enumerate(body.outputs) if var in params}

    @functools.cached_property
    def changed(self) -> list[int]:
        """The positions of the float outputs that the call computes."""
        outputs = enumerate(self.trace.body.outputs)
        floats = [i for i, var in outputs if mx.issubdtype(var.dtype, mx.inexact)]
        return [i for i in floats if i not in self.passed_through]

    @functools.cached_property
    def has_float64(self) -> bool:
        """Whether any output is float64."""
        return any(var.dtype == mx.float64 for var in self.trace.body.outputs)

    @functools.cached_property
    def changed_bytes(self) -> int:
        """The size of the inputs that the call does not give back, and so may overwrite."""
        kept = set(self.passed_through.values())
        kinds = [kind for i, kind in enumerate(self.trace.kinds) if i not in kept]
        given_up = sum(math.prod(shape) * dtype.size for shape, dtype in kinds)
        return min(given_up, self.output_bytes)


class _TracedFunction:
    """What MLX compiles in place of the program's function.

    It returns a trace id beside the function's outputs. MLX keeps it with each cached trace, so
    every later call tells which trace it used.
    """

    _calling = threading.local()

    def __init__(self, function: Function) -> None:
        self.function = function
        self.traces: dict[int, LiveTrace] = {}
        self.users: WeakKeys[CompiledFunction, None] = WeakKeys()
        self._trace_ids = itertools.count(_FIRST_ID)
        self._received_count: int | None = None

    def __call__(self, /, *args: Any, **kwargs: Any) -> tuple[Any, Any, list[mx.array]]:
        owner, recording, spared = self._calling.now
        # When a user is collected MLX erases these traces, and before 0.32 even one in progress.
        spared += self.users.keys()
        with recording():
            result, live_trace = owner.trace(args, kwargs)
        with paused():
            trace_id = self._keep(live_trace, owner.is_the_programs) if live_trace else _UNRECORDED
            return compat.encode_trace_id(trace_id), result, self._received(live_trace)

    def _received(self, live_trace: LiveTrace | None) -> list[mx.array]:
        """Return the results of a trace's collectives, as many as the first's where MLX insists."""
        results = live_trace.exchanges.results if live_trace else []
        if (count := self._received_count) is None or compat.outputs_may_vary():
            count = self._received_count = len(results)
        return results[:count] + [mx.array([]) for _ in range(count - len(results))]

    def _keep(self, live_trace: LiveTrace, is_the_programs: bool) -> int:
        # With compile disabled every call is a trace, and only the last is needed.
        trace_id = _UNCOMPILED if transform_probe.compile_is_disabled() else next(self._trace_ids)
        if trace_id == _UNCOMPILED:
            live_trace.trace.again = None
        elif is_the_programs:
            failsafe(_remember)(live_trace.trace)
        self.traces[trace_id] = live_trace
        return trace_id


Tracers = WeakValues[int, _TracedFunction]


class CompiledFunction:
    """One compiled function with its captured state."""

    def __init__(
        self, function: Function, inputs: Any, outputs: Any, shapeless: bool, shared: Tracers
    ) -> None:
        if not callable(function):
            raise TypeError(f"compile needs a function, and got {type(function).__name__}")
        self.function, self.inputs, self.outputs = function, inputs, outputs
        self.name, self.shapeless = name_of(function), shapeless
        self.calls = 0
        self.last: LiveTrace | None = None  # the trace of the last call
        self.is_the_programs = True  # not one that we make to trace again
        if not compat.can_share_traces(outputs):
            shared = Tracers()
        self._use(shared.setdefault(id(function), _TracedFunction(function)))

    def _use(self, tracer: _TracedFunction) -> None:
        self._tracer = tracer
        tracer.users[self] = None
        self._compiled = _compile(tracer, self.inputs, self.outputs, self.shapeless)

    def forget_traces(self) -> None:
        """Make the next call trace the function again."""
        self._use(_TracedFunction(self.function))

    def run(self, args: Args, kwargs: Kwargs, recording: Recording) -> tuple[Any, LiveTrace | None]:
        """Call the function. Should MLX trace it, that happens inside `recording()`."""
        self.calls += 1
        calling = _TracedFunction._calling
        spared: list[CompiledFunction] = []  # a local too, because a nested call replaces `now`
        calling.now = self, recording, spared
        try:
            given, result, received = self._compiled(*args, **kwargs)
        finally:
            calling.now = None
        # The test spares a call on the versions that need no decoding.
        trace_id = given if type(given) is int else compat.decode_trace_id(given)
        self.last = live_trace = self._tracer.traces.get(trace_id)
        if live_trace is not None:
            live_trace.trace.body.calls += 1
            live_trace.exchanges.results = received
        return result, live_trace

    def trace(self, args: Args, kwargs: Kwargs) -> tuple[Any, LiveTrace | None]:
        """Run the function for MLX's trace, and record it if this thread is recording."""
        recorder = active()
        if recorder is None:
            return self.function(*args, **kwargs), None
        pending = PendingNode()
        with paused():
            if (started := self.start_trace(args, kwargs)) is None:
                return self.function(*args, **kwargs), None
        params, names, trace = started
        with setting(pending=pending, paused=True), allowing(False):
            body = recorder.open_body("call", params)
            with setting(nodes=body.nodes, paused=False, boundary=sys._getframe()):
                result = intercepted(self.function)(*args, **kwargs)
            body.names = dict(zip(body.params, names, strict=True))
            return result, self.end_trace(recorder, replace(trace, body=body), pending, result)

    @failsafe
    def start_trace(self, args: Args, kwargs: Kwargs) -> tuple[list[mx.array], list[str], Trace]:
        """Return the tracers of a trace that begins, their names, and the trace with no body."""
        params = trees.arrays((args, kwargs, self.inputs))
        names = argument_names(self.function, args, kwargs) + trees.names(self.inputs, "state")
        kinds = [(array.shape, array.dtype) for array in params]
        site, empty = sites.here()[0], Graph({}, [])
        trace = Trace(self.name, Body("call", []), empty, kinds, self.shapeless, [], site)
        trace.function_id = id(self.function)
        trace.again = Retracer(self.function, self.inputs, self.outputs, args, kwargs).trace
        return params, names, trace

    @failsafe
    def end_trace(
        self, recorder: Recorder, trace: Trace, pending: PendingNode, result: Any
    ) -> LiveTrace:
        """Complete a trace whose Python has returned `result`."""
        outputs = trees.arrays((result, self.outputs))
        recorder.close_body(trace.body, outputs)
        trace.output_names = trees.names(result, "output") + trees.names(self.outputs, "state")
        trace.frozen = graph_of(*upstream(pending.inputs))
        trace.frozen_arrays = {s.var: s.array for s in pending.inputs if s.array is not None}
        size = sum(array.nbytes for array in outputs)
        exchanges = collectives.close_trace(pending, trace, outputs)
        return LiveTrace(trace, list(pending.inputs), size, exchanges)


def name_of(function: Function) -> str:
    """Return a function's name, or that of its class."""
    return str(getattr(function, "__name__", type(function).__name__))


def resumed() -> AbstractContextManager[None]:
    """Record a block's MLX calls, inside one that is paused."""
    return setting(paused=False)


def argument_names(function: Function, args: Args, kwargs: Kwargs) -> list[str]:
    """Name each array in a call, from the function's signature where it has one."""
    parameters: list[inspect.Parameter] = []
    with suppressed(TypeError, ValueError):
        parameters += inspect.signature(function).parameters.values()
    known = [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
    labels = known[: len(args)] + [f"args.{i}" for i in range(len(known), len(args))]
    return trees.names(dict(zip(labels, args, strict=True))) + trees.names(kwargs)


class Retracer:
    """Runs a compiled function's Python again, and undoes its side effects.

    It remembers the form of one call, and none of its data.
    """

    def __init__(
        self, function: Function, inputs: Any, outputs: Any, args: Args, kwargs: Kwargs
    ) -> None:
        self._function, self._inputs, self._outputs = function, inputs, outputs
        self._template, given = trees.split((args, kwargs))
        self._dtypes = [array.dtype for array in given]
        self._state = Snapshot(inputs, outputs)
        self._state.drop_values()

    def trace(self, shapes: list[Shape], may_stop: bool = True) -> Trace:
        """Make a new trace, on a thread that records. `shapes` start with the arguments'.

        With `may_stop`, it raises `SideEffect` sooner than do what it cannot undo.
        """
        with paused():
            args, kwargs = trees.fill(self._template, map(blank, shapes, self._dtypes))
            now = Snapshot(self._inputs, self._outputs, mx.random.state)
            reach = ReachableState(self._function)
            before = [trees.snapshot(array) for _, array in reach.arrays]
            assert isinstance(thread.recorder, Recorder)
            live_value = thread.recorder.registry.get
            second_run = SecondRun(reach.iterators, may_stop)
            try:
                self._state.restore()
                trace: Trace = second_run.call(lambda: self._trace_apart(args, kwargs))
                trace.sources = {number: name for name, number in reversed(reach.numbers)}
                rewritten = set[Var]()
                makers = {var: node for node in walk(trace.body.nodes) for var in node.outputs}
                kept = {id(array) for _, array in ReachableState(self._function).arrays}
                for name, array in reach.arrays:
                    if (live := live_value(array)) is not None:
                        var = _before_updates(makers, live.var)
                        trace.sources.setdefault(var, name)
                        if id(array) not in kept or var is not live.var:
                            rewritten.add(var)
                trace.rewritten = frozenset(rewritten)
                names = trace.sources.values()
                trace.holders = {n: reach.holders[n] for n in names if n in reach.holders}
            finally:
                now.restore()
                reach.restore(second_run.changes, lambda array: live_value(array) is not None)
                for (_, array), value in zip(reach.arrays, before, strict=True):
                    if (live := live_value(array)) and live.step:  # it was updated in place
                        array[None] = value  # `...` is refused for a scalar by older versions
        return trace

    def _trace_apart(self, args: Args, kwargs: Kwargs) -> Trace:
        fresh = CompiledFunction(self._function, self._inputs, self._outputs, False, Tracers())
        fresh.is_the_programs = False
        live_trace = fresh.run(args, kwargs, resumed)[1]
        assert live_trace is not None
        live_trace.trace.again = None
        return live_trace.trace


def _before_updates(makers: dict[Var, Node], var: Var) -> Var:
    """Return the value that an array had before a trace updated it in place, if it did."""
    while var in makers and makers[var].inputs:
        var = makers[var].inputs[0]
    return var


MOST_TRACES = 512
# Oldest first. They are the process's, since MLX's kernels are: one may spoil a later one.
process_traces: deque[Trace] = deque(maxlen=MOST_TRACES)


def _remember(trace: Trace) -> None:
    """Log a trace without its function or data. Only one-element constants shape a kernel."""
    inputs = {
        var: input if input.array.size == 1 else Input(blank(input.array.shape, var.dtype), "given")
        for var, input in trace.frozen.inputs.items()
    }
    frozen = Graph(inputs, trace.frozen.nodes)
    process_traces.append(replace(trace, frozen=frozen, frozen_arrays={}, again=None))
