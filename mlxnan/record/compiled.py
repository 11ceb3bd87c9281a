"""Records compiled functions once, during MLX's own trace, and each call as one node."""

import functools
import inspect
import itertools
import threading
import weakref
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any

import mlx.core as mx

from mlxnan.graph import trees
from mlxnan.graph.nodes import Body, Node, Trace
from mlxnan.graph.ops import Function
from mlxnan.record import calls, tracing
from mlxnan.record.calls import Args, Kwargs
from mlxnan.record.lazy import Slot, Step, graph_of, upstream
from mlxnan.record.recorder import Recorder, failsafe, stacks_end_at_caller
from mlxnan.record.snapshot import Snapshot
from mlxnan.record.stand_ins import recorded
from mlxnan.record.state import active, paused, setting

_compile = mx.compile
Recording = Callable[[], AbstractContextManager[Any]]


@dataclass(eq=False)
class Traced:
    """One trace of a compiled function. Its params and outputs include the captured state."""

    body: Body
    frozen: list[Slot]  # arrays that the function read without being given them
    output_names: list[str]

    @functools.cached_property
    def passed_through(self) -> dict[int, int]:
        """For each output that is just one of the inputs, the position of that input."""
        params = {var: i for i, var in enumerate(self.body.params)}
        return {i: params[var] for i, var in enumerate(self.body.outputs) if var in params}

    def trace(self) -> Trace:
        return Trace(self.body, graph_of(*upstream(self.frozen)))


class _Tracer:
    """What MLX compiles in place of the program's function.

    It returns a ticket beside the function's outputs. MLX keeps constants with each cached
    trace, so every later call tells which trace it used.
    """

    _calling = threading.local()

    def __init__(self, function: Function) -> None:
        self.function = function
        self.traces: dict[int, Traced] = {}
        self._tickets = itertools.count()

    def __call__(self, /, *args: Any, **kwargs: Any) -> tuple[Any, int | None]:
        owner, recording = self._calling.now
        with recording():
            result, traced = owner.trace(args, kwargs)
        if traced is None:
            return result, None
        with paused():  # with compile disabled every call is a trace, and only the last is needed
            ticket = -1 if tracing.compile_is_disabled() else next(self._tickets)
        self.traces[ticket] = traced
        return result, ticket


# MLX shares traces between all live `mx.compile(f)` of one `f`, so we share its stand-in.
_tracers: weakref.WeakValueDictionary[int, _Tracer] = weakref.WeakValueDictionary()


class Compiled:
    """`mx.compile(fun, ...)` as it is while MLX is patched."""

    def __init__(
        self, fun: Function, inputs: Any = None, outputs: Any = None, shapeless: bool = False
    ) -> None:
        functools.update_wrapper(self, fun, updated=())
        self._mlxnan = Compilation(fun, inputs, outputs, shapeless)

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
        self, function: Function, inputs: Any, outputs: Any, shapeless: bool, shared: bool = True
    ) -> None:
        if not callable(function):
            raise TypeError(f"compile needs a function, and got {type(function).__name__}")
        self.function, self.inputs, self.outputs = function, inputs, outputs
        self.name, self.shapeless = _name(function), shapeless
        self.calls = 0
        tracer = _Tracer(function)
        self._use(_tracers.setdefault(id(function), tracer) if shared else tracer)

    def _use(self, tracer: _Tracer) -> None:
        self._tracer = tracer
        self._compiled = _compile(tracer, self.inputs, self.outputs, self.shapeless)

    def forget_traces(self) -> None:
        self._use(_Tracer(self.function))

    def run(self, args: Args, kwargs: Kwargs, recording: Recording) -> tuple[Any, Traced | None]:
        """Call the function. Should MLX trace it, that happens inside `recording()`."""
        self.calls += 1
        _Tracer._calling.now = self, recording
        try:
            result, ticket = self._compiled(*args, **kwargs)
        finally:
            _Tracer._calling.now = None
        return result, self._tracer.traces.get(ticket)

    def trace(self, args: Args, kwargs: Kwargs) -> tuple[Any, Traced | None]:
        """Run the function for MLX's trace, and record it if this thread is recording."""
        recorder = active()
        if recorder is None:
            return self.function(*args, **kwargs), None
        step = Step()
        with setting(step=step, allowed=False, paused=True):
            params = trees.arrays((args, kwargs, self.inputs))
            names = argument_names(self.function, args, kwargs) + trees.names(self.inputs, "state")
            with recorder.body("call", params) as body, stacks_end_at_caller():
                result = recorded(self.function)(*args, **kwargs)
            recorder.close_body(body, trees.arrays((result, self.outputs)))
        body.names = dict(zip(body.params, names, strict=True))
        output_names = trees.names(result, "output") + trees.names(self.outputs, "state")
        return result, Traced(body, list(step.inputs), output_names)

    def record(self, recorder: Recorder, args: Args, kwargs: Kwargs) -> tuple[Any, Traced | None]:
        """Call the function as part of a recording. The thread must be paused."""
        call = CompiledCall(self.function, self.inputs, self.outputs, args, kwargs, self.calls + 1)
        return call.record(recorder, lambda: self.run(args, kwargs, _resumed))


class CompiledCall:
    """A call that is about to be made, described well enough to record it or trace it again."""

    def __init__(
        self,
        function: Function,
        inputs: Any,
        outputs: Any,
        args: Args,
        kwargs: Kwargs,
        number: int | None = None,
        before: Snapshot | None = None,
    ) -> None:
        self.function, self.inputs, self.outputs = function, inputs, outputs
        self.before = before or Snapshot(inputs, outputs)
        self.template, given = trees.split((args, kwargs))
        self.operands = given + self.before.arrays
        self._kinds = [(array.shape, array.dtype) for array in given]
        self.options = {"name": _name(function), "call": number}

    def record(
        self, recorder: Recorder, run: Callable[[], tuple[Any, Traced | None]]
    ) -> tuple[Any, Traced | None]:
        """Record the call that `run` makes. The thread must be paused."""
        calls.known_random_key(recorder)
        operands, self.operands = self.operands, []  # the node must not keep them alive
        if tracing.runs_inline(operands):
            return self._run_inline(recorder, operands), None
        begun = recorder.begin("compile", (tuple(operands), {}), **self.options)
        state = recorder.slots_by_path(self.inputs)
        result, traced = run()
        if begun is not None:
            self._add(recorder, *begun, traced, trees.arrays((result, self.outputs)))
        recorder.recognise(self.inputs, state)
        return result, traced

    def _run_inline(self, recorder: Recorder, operands: list[mx.array]) -> Any:
        """What MLX does inside another transform: run the Python, on new objects."""
        args, kwargs = trees.fill(self.template, map(recorder.alias, operands))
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
            # All calls of one kind share a trace, so that the Python runs again only once.
            kinds = [(a.shape, a.dtype) for a in self.before.arrays] + self._kinds
            key = id(self.function), repr((self.template, kinds))
            node.trace_again = recorder.late_traces.setdefault(key, self._late_trace())
            recorder.finish(node, recorder.step_for(node, slots), outputs)
            return
        node.bodies = [traced.body]
        node.options["outputs"] = traced.output_names
        recorder.finish(node, recorder.step_for(node, slots + traced.frozen), outputs)
        for output, source in traced.passed_through.items():
            recorder.registry.bind(outputs[output], slots[source])

    def _late_trace(self) -> Callable[[], Trace]:
        self.before.drop_values()
        return functools.cache(self.trace_again)

    def trace_again(self) -> Trace:
        """Run the function's Python for a new trace. The thread must be recording."""
        with paused():
            now = Snapshot(self.inputs, self.outputs, mx.random.state)
            args, kwargs = trees.fill(self.template, (mx.zeros(*kind) for kind in self._kinds))
            fresh = Compilation(self.function, self.inputs, self.outputs, False, shared=False)
            try:
                self.before.restore()
                traced = fresh.run(args, kwargs, _resumed)[1]
            finally:
                now.restore()
        assert traced is not None
        return traced.trace()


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
