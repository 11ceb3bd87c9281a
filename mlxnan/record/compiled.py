"""Records compiled functions once, during MLX's own trace, and each call as one node."""

import functools
import inspect
import itertools
import math
import threading
import weakref
from collections.abc import Callable, MutableMapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from typing import Any

import mlx.core as mx

from mlxnan import compat
from mlxnan.graph import trees
from mlxnan.graph.nodes import Body, Graph, Node, Trace
from mlxnan.graph.ops import Function
from mlxnan.record import history, sites, tracing
from mlxnan.record.calls import Args, Kwargs
from mlxnan.record.lazy import Slot, Step, graph_of, upstream
from mlxnan.record.recorder import Recorder, failsafe, stacks_end_at_caller
from mlxnan.record.retrace import Retracer
from mlxnan.record.stand_ins import recorded
from mlxnan.record.state import active, paused, setting

_compile = mx.compile
Recording = Callable[[], AbstractContextManager[Any]]
_UNRECORDED, _UNCOMPILED, _FIRST_TICKET = range(3)


@dataclass(eq=False)
class Traced:
    """A trace, and the slots of its frozen arrays, which every recorded call reads."""

    trace: Trace
    frozen: list[Slot]
    output_bytes: int
    made_by_call: int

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
    def changed_bytes(self) -> int:
        """The size of the inputs that the call does not give back, and so may overwrite."""
        kept = set(self.passed_through.values())
        kinds = [kind for i, kind in enumerate(self.trace.kinds) if i not in kept]
        given_up = sum(math.prod(shape) * dtype.size for shape, dtype in kinds)
        return min(given_up, self.output_bytes)


class _Tracer:
    """What MLX compiles in place of the program's function.

    It returns a ticket beside the function's outputs. MLX keeps it with each cached
    trace, so every later call tells which trace it used.
    """

    _calling = threading.local()

    def __init__(self, function: Function) -> None:
        self.function = function
        self.traces: dict[int, Traced] = {}
        self._tickets = itertools.count(_FIRST_TICKET)

    def __call__(self, /, *args: Any, **kwargs: Any) -> tuple[Any, Any]:
        owner, recording = self._calling.now
        with recording():
            result, traced = owner.trace(args, kwargs)
        with paused():
            number = _UNRECORDED if traced is None else self._keep(traced, owner.is_the_programs)
            return compat.to_ticket(number), result

    def _keep(self, traced: Traced, is_the_programs: bool) -> int:
        # With compile disabled every call is a trace, and only the last is needed.
        number = _UNCOMPILED if tracing.compile_is_disabled() else next(self._tickets)
        if number == _UNCOMPILED:
            traced.trace.again = None
        elif is_the_programs:
            failsafe(history.remember)(traced.trace)
        self.traces[number] = traced
        return number


# MLX shares traces between all live `mx.compile(f)` of one `f`, so we share its stand-in.
Tracers = MutableMapping[int, _Tracer]
_tracers: Tracers = weakref.WeakValueDictionary()


class Compiled:
    """`mx.compile(fun, ...)` as it is while MLX is patched."""

    def __init__(
        self, fun: Function, inputs: Any = None, outputs: Any = None, shapeless: bool = False
    ) -> None:
        functools.update_wrapper(self, fun, updated=())
        self._mlxnan = Compilation(fun, inputs, outputs, shapeless, _tracers)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        recorder = active()
        if recorder is None:
            return self._mlxnan.run(args, kwargs, nullcontext)[0]
        with paused():
            return self._mlxnan.record(recorder, args, kwargs)[0]

    def __getattr__(self, name: str) -> Any:
        if name == "_mlxnan":
            raise AttributeError(name)
        return getattr(self._mlxnan.function, name)


class Compilation:
    """One compiled function with its captured state."""

    def __init__(
        self, function: Function, inputs: Any, outputs: Any, shapeless: bool, shared: Tracers
    ) -> None:
        if not callable(function):
            raise TypeError(f"compile needs a function, and got {type(function).__name__}")
        self.function, self.inputs, self.outputs = function, inputs, outputs
        self.name, self.shapeless = _name(function), shapeless
        self.calls = 0
        self.is_the_programs = True  # not one that we make to trace again
        self._use(shared.setdefault(id(function), _Tracer(function)))

    def _use(self, tracer: _Tracer) -> None:
        self._tracer = tracer
        self._compiled = _compile(tracer, self.inputs, self.outputs, self.shapeless)

    def forget_traces(self) -> None:
        self._use(_Tracer(self.function))

    def run(self, args: Args, kwargs: Kwargs, recording: Recording) -> tuple[Any, Traced | None]:
        """Call the function. Should MLX trace it, that happens inside `recording()`."""
        self.calls += 1
        calling = _Tracer._calling
        calling.now = self, recording
        try:
            ticket, result = self._compiled(*args, **kwargs)
        finally:
            calling.now = None
        if (traced := self._tracer.traces.get(compat.from_ticket(ticket))) is not None:
            traced.trace.body.calls += 1
        return result, traced

    def trace(self, args: Args, kwargs: Kwargs) -> tuple[Any, Traced | None]:
        """Run the function for MLX's trace, and record it if this thread is recording."""
        recorder = active()
        if recorder is None:
            return self.function(*args, **kwargs), None
        step = Step()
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
        trace.again = functools.partial(retracer.trace, _trace_once)
        return params, names, trace

    @failsafe
    def _end_trace(self, trace: Trace, step: Step, result: Any) -> Traced:
        trace.output_names = trees.names(result, "output") + trees.names(self.outputs, "state")
        trace.frozen = graph_of(*upstream(step.inputs))
        size = sum(array.nbytes for array in trees.arrays((result, self.outputs)))
        return Traced(trace, list(step.inputs), size, self.calls)

    def record(self, recorder: Recorder, args: Args, kwargs: Kwargs) -> tuple[Any, Traced | None]:
        """Call the function as part of a recording. The thread must be paused."""
        call = CompiledCall(self.function, self.inputs, self.outputs, args, kwargs, self.calls + 1)
        return call.record(recorder, lambda: self.run(args, kwargs, _resumed))


class CompiledCall:
    """A call that is about to be made, while a program is recorded."""

    def __init__(
        self,
        function: Function,
        inputs: Any,
        outputs: Any,
        args: Args,
        kwargs: Kwargs,
        number: int | None = None,
    ) -> None:
        self.function, self.inputs, self.outputs = function, inputs, outputs
        self.args, self.kwargs = args, kwargs
        self.options = {"name": _name(function), "call": number}

    def record(
        self,
        recorder: Recorder,
        run: Callable[[], tuple[Any, Traced | None]],
        is_foreign: bool = False,
    ) -> tuple[Any, Traced | None]:
        """Record the call that `run` makes. The thread must be paused.

        A foreign function was compiled before the patch, so none of its traces is recorded.
        """
        operands = trees.arrays((self.args, self.kwargs, self.inputs))
        if tracing.runs_inline(operands):
            return self._run_inline(recorder), None
        begun = recorder.begin("compile", (tuple(operands), {}), **self.options)
        state = recorder.slots_by_path(self.inputs)
        late = self._late_trace(recorder, operands) if is_foreign else None
        result, traced = run()
        if begun is not None:
            if traced is None:
                library = str(getattr(self.function, "__module__", "")).partition(".")[0]
                begun[0].options["is_pure"] = library in ("mlx", "mlx_lm")
                begun[0].late_trace = late or self._late_trace(recorder, operands)
            self._add(recorder, *begun, traced, trees.arrays((result, self.outputs)))
        recorder.recognise(self.inputs, state)
        return result, traced

    def _run_inline(self, recorder: Recorder) -> Any:
        """What MLX does inside another transform: run the Python, on new objects."""
        args, kwargs = trees.map_arrays(recorder.alias, (self.args, self.kwargs))
        with _resumed():
            result = recorded(self.function)(*args, **kwargs)
        return trees.map_arrays(recorder.alias, result)

    @failsafe
    def _add(
        self,
        recorder: Recorder,
        node: Node,
        slots: list[Slot],
        traced: Traced | None,
        outputs: list[mx.array],
    ) -> None:
        if traced is None:
            recorder.finish(node, recorder.step_for(node, slots), outputs)
            return
        attach(node, traced.trace)
        recorder.finish(node, recorder.step_for(node, slots + traced.frozen), outputs)
        for output, source in traced.passed_through.items():
            recorder.registry.bind(outputs[output], slots[source])

    @failsafe
    def _late_trace(self, recorder: Recorder, operands: list[mx.array]) -> Callable[[], Trace]:
        """All calls of one kind share it, so that the Python runs again only once."""
        template = trees.split((self.args, self.kwargs))[0]
        key = id(self.function), repr((template, [(x.shape, x.dtype) for x in operands]))
        if key not in recorder.late_traces:
            retracer = Retracer(self.function, self.inputs, self.outputs, self.args, self.kwargs)
            shapes = [array.shape for array in operands]
            recorder.late_traces[key] = functools.cache(lambda: retracer.trace(_trace_once, shapes))
        return recorder.late_traces[key]


def attach(node: Node, trace: Trace) -> None:
    """Give a compiled call the trace that it has just used."""
    node.trace, node.bodies = trace, [trace.body]
    node.options["made_trace"] = trace.body.calls <= 1


def _trace_once(function: Function, inputs: Any, outputs: Any, args: Args, kwargs: Kwargs) -> Trace:
    fresh = Compilation(function, inputs, outputs, False, {})
    fresh.is_the_programs = False
    traced = fresh.run(args, kwargs, _resumed)[1]
    assert traced is not None
    traced.trace.again = None
    return traced.trace


def _name(function: Function) -> str:
    return str(getattr(function, "__name__", type(function).__name__))


def _resumed() -> AbstractContextManager[None]:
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
