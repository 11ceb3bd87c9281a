"""Records the Python of a compiled function once, during MLX's own trace."""

import functools
import inspect
import itertools
import math
import threading
import weakref
from collections.abc import Callable, MutableMapping
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from typing import Any

import mlx.core as mx

from mlxnan import compat
from mlxnan.graph import trees
from mlxnan.graph.functions import Function
from mlxnan.graph.nodes import Body, Graph, Trace
from mlxnan.record import collectives, sites, trace_log, transform_probe
from mlxnan.record.calls import Args, Kwargs
from mlxnan.record.lazy import LiveValue, PendingNode, graph_of, upstream
from mlxnan.record.recorder import failsafe, stacks_end_at_caller
from mlxnan.record.retrace import Retracer
from mlxnan.record.stand_ins import recorded
from mlxnan.record.state import active, paused, setting

_compile = mx.compile
Recording = Callable[[], AbstractContextManager[Any]]
_UNRECORDED, _UNCOMPILED, _FIRST_TICKET = range(3)


@dataclass(eq=False)
class LiveTrace:
    """A trace, and the slots of its frozen arrays, which every recorded call reads."""

    trace: Trace
    frozen: list[LiveValue]
    output_bytes: int
    exchanges: collectives.Exchanges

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

    It returns a ticket beside the function's outputs. MLX keeps it with each cached trace, so
    every later call tells which trace it used.
    """

    _calling = threading.local()

    def __init__(self, function: Function) -> None:
        self.function = function
        self.traces: dict[int, LiveTrace] = {}
        self.users: weakref.WeakSet[CompiledFunction] = weakref.WeakSet()
        self._tickets = itertools.count(_FIRST_TICKET)
        self._returner = collectives.Returner()

    def __call__(self, /, *args: Any, **kwargs: Any) -> tuple[Any, Any, list[mx.array]]:
        owner, recording, spared = self._calling.now
        # When a user is collected MLX erases these traces, and before 0.32 even one in progress.
        spared += self.users
        with recording():
            result, traced = owner.trace(args, kwargs)
        with paused():
            number = _UNRECORDED if traced is None else self._keep(traced, owner.is_the_programs)
            return compat.to_ticket(number), result, self._returner(traced and traced.exchanges)

    def _keep(self, traced: LiveTrace, is_the_programs: bool) -> int:
        # With compile disabled every call is a trace, and only the last is needed.
        number = _UNCOMPILED if transform_probe.compile_is_disabled() else next(self._tickets)
        if number == _UNCOMPILED:
            traced.trace.again = None
        elif is_the_programs:
            failsafe(trace_log.remember)(traced.trace)
        self.traces[number] = traced
        return number


Tracers = MutableMapping[int, _TracedFunction]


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
            shared = {}
        self._use(shared.setdefault(id(function), _TracedFunction(function)))

    def _use(self, tracer: _TracedFunction) -> None:
        self._tracer = tracer
        tracer.users.add(self)
        self._compiled = _compile(tracer, self.inputs, self.outputs, self.shapeless)

    def forget_traces(self) -> None:
        self._use(_TracedFunction(self.function))

    def run(self, args: Args, kwargs: Kwargs, recording: Recording) -> tuple[Any, LiveTrace | None]:
        """Call the function. Should MLX trace it, that happens inside `recording()`."""
        self.calls += 1
        calling = _TracedFunction._calling
        spared: list[CompiledFunction] = []  # a local too, because a nested call replaces `now`
        calling.now = self, recording, spared
        try:
            ticket, result, received = self._compiled(*args, **kwargs)
        finally:
            calling.now = None
        number = ticket if type(ticket) is int else compat.from_ticket(ticket)  # spares a call
        self.last = traced = self._tracer.traces.get(number)
        if traced is not None:
            traced.trace.body.calls += 1
            traced.exchanges.results = received
        return result, traced

    def trace(self, args: Args, kwargs: Kwargs) -> tuple[Any, LiveTrace | None]:
        """Run the function for MLX's trace, and record it if this thread is recording."""
        recorder = active()
        if recorder is None:
            return self.function(*args, **kwargs), None
        step = PendingNode()
        with paused():
            if (started := self._start_trace(args, kwargs)) is None:
                return self.function(*args, **kwargs), None
        params, names, trace = started
        with setting(step=step, allowed=False, paused=True):
            with recorder.body("call", params) as body, stacks_end_at_caller():
                result = recorded(self.function)(*args, **kwargs)
            recorder.close_body(body, trees.arrays((result, self.outputs)))
            body.names = dict(zip(body.params, names, strict=True))
            return result, self._end_trace(replace(trace, body=body), step, result)

    @failsafe
    def _start_trace(self, args: Args, kwargs: Kwargs) -> tuple[list[mx.array], list[str], Trace]:
        params = trees.arrays((args, kwargs, self.inputs))
        names = argument_names(self.function, args, kwargs) + trees.names(self.inputs, "state")
        kinds = [(array.shape, array.dtype) for array in params]
        site, empty = sites.here()[0], Graph({}, [])
        trace = Trace(self.name, Body("call", []), empty, kinds, self.shapeless, [], site)
        retracer = Retracer(self.function, self.inputs, self.outputs, args, kwargs)
        trace.again = functools.partial(retracer.trace, trace_once)
        return params, names, trace

    @failsafe
    def _end_trace(self, trace: Trace, step: PendingNode, result: Any) -> LiveTrace:
        trace.output_names = trees.names(result, "output") + trees.names(self.outputs, "state")
        trace.frozen = graph_of(*upstream(step.inputs))
        trace.frozen_arrays = {s.var: s.array for s in step.inputs if s.array is not None}
        outputs = trees.arrays((result, self.outputs))
        size = sum(array.nbytes for array in outputs)
        exchanges = collectives.close_trace(step, trace, outputs)
        return LiveTrace(trace, list(step.inputs), size, exchanges)


def trace_once(function: Function, inputs: Any, outputs: Any, args: Args, kwargs: Kwargs) -> Trace:
    """A new trace, apart from those that the program uses."""
    fresh = CompiledFunction(function, inputs, outputs, False, {})
    fresh.is_the_programs = False
    traced = fresh.run(args, kwargs, resumed)[1]
    assert traced is not None
    traced.trace.again = None
    return traced.trace


def name_of(function: Function) -> str:
    return str(getattr(function, "__name__", type(function).__name__))


def resumed() -> AbstractContextManager[None]:
    return setting(paused=False)


def argument_names(function: Function, args: Args, kwargs: Kwargs) -> list[str]:
    """A name for each array in a call, from the function's signature where it has one."""
    try:
        parameters = list(inspect.signature(function).parameters.values())
    except (TypeError, ValueError):
        parameters = []
    known = [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
    labels = known[: len(args)] + [f"args.{i}" for i in range(len(known), len(args))]
    return trees.names(dict(zip(labels, args, strict=True))) + trees.names(kwargs)
