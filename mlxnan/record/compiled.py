"""Records each call of a compiled function as one node, whose body is the trace that it used."""

import functools
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import mlx.core as mx

from mlxnan.core.weak import WeakKeys
from mlxnan.graph import trees
from mlxnan.graph.functions import Function
from mlxnan.graph.nodes import Call, Node, Trace
from mlxnan.patch.stand_ins import intercepted
from mlxnan.record import collectives, transform_probe
from mlxnan.record.calls import Args, Kwargs
from mlxnan.record.foreign_trace import ForeignTrace
from mlxnan.record.lazy import LiveValue
from mlxnan.record.recorder import Recorder, active, failsafe
from mlxnan.record.state import paused, thread
from mlxnan.record.traces import CompiledFunction, LiveTrace, Retracer, Tracers, name_of, resumed

# MLX shares traces between all live `mx.compile(f)` of one `f`, so we share its stand-in.
_tracers = Tracers()
Form = tuple[int, str]  # a function's id, and what of its arguments selects a trace
_foreign_traces: WeakKeys[Recorder, dict[Form, LiveTrace | None]] = WeakKeys()


class CompiledStandIn:
    """What `mx.compile(fun, ...)` returns while MLX is patched."""

    def __init__(
        self, fun: Function, inputs: Any = None, outputs: Any = None, shapeless: bool = False
    ) -> None:
        functools.update_wrapper(self, fun, updated=())
        self._mlxnan = CompiledFunction(fun, inputs, outputs, shapeless, _tracers)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        recorder = active()
        if recorder is None:
            return self._mlxnan.run(args, kwargs, nullcontext)[0]
        with paused():
            return record_call(self._mlxnan, recorder, args, kwargs)

    def __getattr__(self, name: str) -> Any:
        if name == "_mlxnan":
            raise AttributeError(name)
        return getattr(self._mlxnan.function, name)


def record_call(compiled: CompiledFunction, recorder: Recorder, args: Args, kwargs: Kwargs) -> Any:
    """Call a compiled function as part of a recording. The thread must be paused."""
    state = compiled.inputs, compiled.outputs
    call = CompiledCall(compiled.function, *state, (args, kwargs), compiled.calls + 1)
    return call.record(recorder, lambda: compiled.run(args, kwargs, resumed), is_foreign=False)


class CompiledCall:
    """A call of a compiled function that is about to be made and recorded."""

    def __init__(
        self, function: Function, inputs: Any, outputs: Any, call: Call, number: int | None = None
    ) -> None:
        self.function, self.inputs, self.outputs = function, inputs, outputs
        self.args, self.kwargs = call
        self.options = {"name": name_of(function), "call": number}

    def record(
        self, recorder: Recorder, run: Callable[[], tuple[Any, LiveTrace | None]], is_foreign: bool
    ) -> Any:
        """Record the call that `run` makes. The thread must be paused.

        A foreign function was compiled before the patch, so only its new traces are recorded.
        """
        operands = trees.arrays((self.args, self.kwargs, self.inputs))
        if transform_probe.runs_inline(operands):
            return self._run_inline(recorder)
        if follower := recorder.follower():
            follower.before_call(self.function, (self.inputs, self.outputs))
        begun = recorder.begin("compile", (tuple(operands), {}), **self.options)
        state = recorder.values_by_path(self.inputs)
        key = failsafe(self._key)(operands) if is_foreign else None
        late = self._late_trace(recorder, operands, key) if key else None
        if key is None or self._is_the_librarys:
            result, live_trace = run()
        else:
            result, live_trace = self._run_foreign(recorder, key, run)
        if begun is not None:
            if live_trace is None:
                begun[0].options["is_pure"] = self._is_the_librarys
                begun[0].late_trace = late or self._late_trace(recorder, operands)
            self._add(recorder, *begun, live_trace, trees.arrays((result, self.outputs)))
        recorder.rebind(self.inputs, state)
        if follower is not None and begun is not None:
            follower.after_call(begun[0], self.function)
        if recorder.after_compiled_call and begun is not None and thread.pending is None:
            recorder.after_compiled_call(begun[0])
        return result

    @property
    def _is_the_librarys(self) -> bool:
        """Whether it is one of MLX's or mlx-lm's, whose Python has no side effects."""
        return str(getattr(self.function, "__module__", "")).partition(".")[0] in ("mlx", "mlx_lm")

    def _run_foreign(
        self, recorder: Recorder, key: Form, run: Callable[[], tuple[Any, Any]]
    ) -> tuple[Any, LiveTrace | None]:
        """Observe the first call of each form, which MLX may trace. Later ones use its trace."""
        traces = _foreign_traces.setdefault(recorder, {})
        if key in traces:
            result, live_trace = run()[0], traces[key]
        else:
            call = self.args, self.kwargs
            observer = ForeignTrace(recorder, self.function, self.inputs, self.outputs, call)
            result, live_trace = observer.observe(lambda: run()[0])
            if not transform_probe.compile_is_disabled():
                traces[key] = live_trace
        if live_trace is not None:
            live_trace.trace.body.calls += 1
        return result, live_trace

    def _key(self, operands: list[mx.array]) -> Form:
        template = trees.split((self.args, self.kwargs))[0]
        return id(self.function), repr((template, [(x.shape, x.dtype) for x in operands]))

    def _run_inline(self, recorder: Recorder) -> Any:
        """Run the Python on new array objects, as MLX does inside another transform."""
        args, kwargs = trees.map_arrays(recorder.alias, (self.args, self.kwargs))
        with resumed():
            result = intercepted(self.function)(*args, **kwargs)
        return trees.map_arrays(recorder.alias, result)

    @failsafe
    def _add(
        self,
        recorder: Recorder,
        node: Node,
        values: list[LiveValue],
        live_trace: LiveTrace | None,
        outputs: list[mx.array],
    ) -> None:
        if live_trace is None:
            recorder.finish(node, recorder.pending_for(node, values), outputs)
            return
        attach(node, live_trace.trace)
        values = values + collectives.join(node, live_trace.exchanges)
        recorder.finish(node, recorder.pending_for(node, values + live_trace.frozen), outputs)
        for output, source in live_trace.passed_through.items():
            recorder.registry.bind(outputs[output], values[source])

    @failsafe
    def _late_trace(
        self, recorder: Recorder, operands: list[mx.array], key: Form | None = None
    ) -> Callable[[], Trace]:
        """Return what traces the call on demand. Like calls share it, so the Python runs once."""
        key = key or self._key(operands)
        if key not in recorder.late_traces:
            retracer = Retracer(self.function, self.inputs, self.outputs, self.args, self.kwargs)
            shapes = [array.shape for array in operands]
            # Without this trace there is no origin, so no side effect stops it.
            recorder.late_traces[key] = functools.cache(lambda: retracer.trace(shapes, False))
        return recorder.late_traces[key]


def attach(node: Node, trace: Trace) -> None:
    """Give a compiled call the trace that it has just used."""
    node.trace, node.bodies = trace, [trace.body]
    node.options["made_trace"] = trace.body.calls <= 1
