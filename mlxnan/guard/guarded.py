"""`mlxnan.compile`: the real `mx.compile`, and one scan of its results."""

import functools
import weakref
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any, ParamSpec, TypeVar, overload

import mlx.core as mx

from mlxnan import checks
from mlxnan.failures import warn_once
from mlxnan.graph import trees
from mlxnan.graph.nodes import Graph, Input, Node, Value, Var, Window
from mlxnan.guard import inquiry, session
from mlxnan.guard.policy import OnNan, Policy
from mlxnan.record import sites, tracing, windows
from mlxnan.record.calls import Args, Kwargs
from mlxnan.record.compiled import Compilation, Traced, attach
from mlxnan.record.patch import recording
from mlxnan.record.recorder import Recorder
from mlxnan.record.snapshot import Snapshot
from mlxnan.record.state import active, paused, thread

P = ParamSpec("P")
R = TypeVar("R")


@overload
def compile(
    fun: Callable[P, R],
    inputs: object = None,
    outputs: object = None,
    shapeless: bool = False,
    *,
    on_nan: OnNan = "raise",
) -> Callable[P, R]: ...
@overload
def compile(
    *,
    inputs: object = None,
    outputs: object = None,
    shapeless: bool = False,
    on_nan: OnNan = "raise",
) -> Callable[[Callable[P, R]], Callable[P, R]]: ...
def compile(
    fun: Callable[..., Any] | None = None,
    inputs: object = None,
    outputs: object = None,
    shapeless: bool = False,
    *,
    on_nan: OnNan = "raise",
) -> Any:
    """`mx.compile`, with each call evaluated and checked.

    On an alarm it puts the captured state back and raises `NonFiniteError`. `on_nan` may instead
    be "warn" (once per origin) or a function that takes the report; the call then stands.
    """
    policy = Policy(on_nan)

    def guard(function: Callable[..., Any]) -> Guarded:
        return Guarded(Compilation(function, inputs, outputs, shapeless, shared=False), policy)

    return guard if fun is None else guard(fun)


class Guarded:
    """Like MLX's compiled functions, it does not bind `self` and has its function's attributes."""

    def __init__(self, compilation: Compilation, policy: Policy) -> None:
        functools.update_wrapper(self, compilation.function, updated=())
        self._compilation, self._policy = compilation, policy

    def __getattr__(self, name: str) -> Any:
        if name == "_compilation":
            raise AttributeError(name)
        return getattr(self._compilation.function, name)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if thread.recorder is None:
            return self._alone(args, kwargs)
        recorder = active()
        if recorder is None:
            return self._compilation.run(args, kwargs, nullcontext)[0]
        with paused():
            return self._recorded(recorder, args, kwargs)

    def _alone(self, args: Args, kwargs: Kwargs) -> Any:
        compilation = self._compilation
        before = Snapshot(compilation.inputs, compilation.outputs)
        operands = trees.arrays((args, kwargs)) + before.arrays
        if tracing.inside_transform():
            # Nothing can be evaluated here. But a trace that MLX keeps will serve later calls.
            inline = tracing.runs_inline(operands)
            return compilation.run(args, kwargs, nullcontext if inline else _own_recording)[0]
        result, traced = compilation.run(args, kwargs, _own_recording)
        outputs = trees.arrays((result, compilation.outputs))
        mx.eval(outputs)
        if traced is not None and _needs_a_look(traced, operands, outputs):
            window = _window(compilation, traced, operands, outputs)
            with paused():
                report = inquiry.examine(window, _when(compilation), self._policy.is_new)
            _remember(window)
            if report is not None:
                self._undo_if_it_raises(before, lambda: self._policy.act(report))
        return result

    def _recorded(self, recorder: Recorder, args: Args, kwargs: Kwargs) -> Any:
        """Inside `watch` or `bisect`, whose recording reaches back before the call."""
        compilation, checking = self._compilation, session.current()
        if checking is None or tracing.inside_transform():
            return compilation.record(recorder, args, kwargs)[0]
        checking.catch_up()
        before = Snapshot(compilation.inputs, compilation.outputs)
        result, _ = compilation.record(recorder, args, kwargs)
        outputs = trees.arrays((result, compilation.outputs))
        names = trees.names(result, "output") + trees.names(compilation.outputs, "state")

        def check() -> None:
            with checking.under(self._policy):
                windows.evaluate(recorder, outputs, lambda: mx.eval(outputs), names=names)

        self._undo_if_it_raises(before, check)
        return result

    def _undo_if_it_raises(self, before: Snapshot, action: Callable[[], None]) -> None:
        try:
            action()
        except BaseException:
            if before.restore():
                self._compilation.forget_traces()
            raise


def _own_recording() -> AbstractContextManager[None]:
    return recording(Recorder())


def _when(compilation: Compilation) -> str:
    return f"call {compilation.calls:,} of {compilation.name}()"


# The marks of non-finite outputs, for when one comes back as an input of any guarded call.
_marks: dict[int, tuple[weakref.ref[Any], tuple[Any, ...]]] = {}


def _keep_marks(array: mx.array, marks: tuple[Any, ...]) -> None:
    key = id(array)
    _marks[key] = weakref.ref(array, lambda _: _marks.pop(key, None)), marks


def _marks_of(array: mx.array) -> tuple[Any, ...]:
    return _marks[id(array)][1] if id(array) in _marks else ()


def _needs_a_look(traced: Traced, operands: list[mx.array], outputs: list[mx.array]) -> bool:
    unchanged = traced.passed_through
    if _marks:
        for output, source in unchanged.items():
            if marks := _marks_of(operands[source]):
                _keep_marks(outputs[output], marks)
    try:
        return any(checks.nonfinite([x for i, x in enumerate(outputs) if i not in unchanged]))
    except Exception as error:
        warn_once("the scan", error)
        return False


def _window(
    compilation: Compilation, traced: Traced, operands: list[mx.array], outputs: list[mx.array]
) -> Window:
    site = sites.here()[0]
    inputs = {Var(x.dtype): Input(x, "given", site, marks=_marks_of(x)) for x in operands}
    node = Node(
        "compile", (((trees.Hole,) * len(operands)), {}), list(inputs), site, mx.default_device()
    )
    node.options = {"name": compilation.name, "call": compilation.calls}
    node.outputs = [Var(x.dtype) for x in outputs]
    attach(node, traced.trace)
    values = [
        Value(var, Input(array, "earlier"), True, name)
        for i, (var, array, name) in enumerate(
            zip(node.outputs, outputs, traced.trace.output_names, strict=True)
        )
        if i not in traced.passed_through
    ]
    frozen = traced.trace.frozen
    return Window(Graph(frozen.inputs | inputs, [*frozen.nodes, node]), values)


def _remember(window: Window) -> None:
    for value in window.values:
        if value.held.marks:
            _keep_marks(value.held.array, value.held.marks)
