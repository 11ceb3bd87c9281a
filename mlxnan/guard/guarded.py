"""`mlxnan.compile`: the real `mx.compile`, and one scan of its results."""

import functools
import numbers
import weakref
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from typing import Any, Literal, ParamSpec, TypeVar, overload

import mlx.core as mx

from mlxnan import compat
from mlxnan.failures import tell
from mlxnan.graph import trees
from mlxnan.guard import headlines, keeping, unheld, watcher
from mlxnan.guard.cells import Cells
from mlxnan.guard.held import HeldCall, any_nonfinite, carry_marks
from mlxnan.guard.histories import CallHistory
from mlxnan.guard.policy import Folder, OnNan, Policy
from mlxnan.guard.skipping import Skipping, excuse
from mlxnan.guard.stretch import Stretch
from mlxnan.record import tracing, windows
from mlxnan.record.calls import Args, Kwargs
from mlxnan.record.compiled import record_call
from mlxnan.record.patch import recording
from mlxnan.record.recorder import Recorder
from mlxnan.record.snapshot import Snapshot
from mlxnan.record.state import active, paused, thread
from mlxnan.record.traces import Compilation, Tracers

# Of MLX's memory limit: what is in use, and one more copy of what the call may overwrite.
_MOST_MEMORY = 0.9

# As with `mx.compile`, all live guards of one function share its traces.
_tracers: Tracers = weakref.WeakValueDictionary()

P = ParamSpec("P")
R = TypeVar("R")


@overload
def compile(
    fun: Callable[P, R],
    inputs: object = None,
    outputs: object = None,
    shapeless: bool = False,
    *,
    on_nan: OnNan | Literal["skip"] = "raise",
    every: int = 1,
    strict: bool = False,
    keep_inputs: bool = True,
    capture: Folder = None,
) -> Callable[P, R]: ...
@overload
def compile(
    *,
    inputs: object = None,
    outputs: object = None,
    shapeless: bool = False,
    on_nan: OnNan | Literal["skip"] = "raise",
    every: int = 1,
    strict: bool = False,
    keep_inputs: bool = True,
    capture: Folder = None,
) -> Callable[[Callable[P, R]], Callable[P, R]]: ...
def compile(
    fun: Callable[..., Any] | None = None,
    inputs: object = None,
    outputs: object = None,
    shapeless: bool = False,
    *,
    on_nan: OnNan | Literal["skip"] = "raise",
    every: int = 1,
    strict: bool = False,
    keep_inputs: bool = True,
    capture: Folder = None,
) -> Any:
    """`mx.compile`, with each call evaluated and checked.

    On an alarm it puts the captured state back and raises `NonFiniteError`. `on_nan` may instead
    be "warn" (once per origin) or a function that takes the report; the call then stands.
    With "skip" it warns, puts back all state but the random stream, and returns the bad results.

    With `every=N` only each Nth call is checked, and the first bad call is found by replay. With
    `keep_inputs=False` it holds no inputs, and an alarm has neither an origin nor a rollback.
    """
    if not isinstance(every, numbers.Integral) or isinstance(every, bool) or every < 1:
        raise ValueError(f"every must be a whole number of at least 1, and got {every!r}")
    if on_nan == "skip" and (every > 1 or not keep_inputs):
        raise ValueError(
            "on_nan='skip' must check each call and keep its inputs to undo it, "
            f"and got {f'every={every}' if every > 1 else 'keep_inputs=False'}"
        )
    shared = None if on_nan == "skip" else Policy(on_nan, capture, strict)

    def guard(function: Callable[..., Any]) -> Guarded:
        policy = shared or Skipping(capture, strict, has_state=outputs is not None)
        compilation = Compilation(function, inputs, outputs, shapeless, _tracers)
        return Guarded(compilation, policy, int(every), keep_inputs)

    return guard if fun is None else guard(fun)


class Guarded:
    """Like MLX's compiled functions, it does not bind `self` and has its function's attributes."""

    def __init__(
        self, compilation: Compilation, policy: Policy, every: int, keep_inputs: bool
    ) -> None:
        functools.update_wrapper(self, compilation.function, updated=())
        self._compilation, self._policy = compilation, policy
        self._skipping = policy if isinstance(policy, Skipping) else None
        self._every, self._unchecked = every, 0
        self._outputs = Cells(compilation.outputs if every > 1 and keep_inputs else None)
        self._stretch: Stretch | None = None
        self._history = CallHistory()
        self._unheld = None if keep_inputs else unheld.Checker(compilation)

    def __getattr__(self, name: str) -> Any:
        if name == "_compilation":
            raise AttributeError(name)
        return getattr(self._compilation.function, name)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if thread.recorder is not None:
            self._stretch = None
            if (recorder := active()) is None:
                return self._compilation.run(args, kwargs, nullcontext)[0]
            with paused():
                return self._recorded(recorder, args, kwargs)
        if thread.allowed or tracing.inside_transform():
            return self._passed_through(args, kwargs)
        self._unchecked = (self._unchecked + 1) % self._every
        if self._unheld is not None:
            return self._without_inputs(self._unheld, args, kwargs)
        if not self._unchecked:
            return self._checked(args, kwargs)
        if self._stretch is None:
            self._stretch = Stretch(self._compilation, self._outputs, _own_recording)
        return self._stretch.call(args, kwargs)

    def _passed_through(self, args: Args, kwargs: Kwargs) -> Any:
        """Nothing is evaluated here. But a trace that MLX keeps will serve later calls."""
        compilation = self._compilation
        operands = trees.arrays((args, kwargs, compilation.inputs))
        inline = tracing.inside_transform() and tracing.runs_inline(operands)
        return compilation.run(args, kwargs, nullcontext if inline else _own_recording)[0]

    def _checked(self, args: Args, kwargs: Kwargs) -> Any:
        compilation, stretch = self._compilation, self._stretch
        before = Snapshot(compilation.inputs, compilation.outputs)
        operands = trees.arrays((args, kwargs)) + before.arrays
        result, traced = compilation.run(args, kwargs, _own_recording)
        outputs = trees.arrays((result, compilation.outputs))
        self._stretch = None
        if traced is None:
            return result
        made_trace = traced.trace.body.calls == 1
        call = HeldCall(compilation, compilation.calls, traced, operands, outputs, made_trace)
        carry_marks(call)
        if any_nonfinite(call.changed() + (stretch.results if stretch else [])):
            self._look_closer(call, before, stretch)
        if self._skipping is None:
            self._mind_the_memory(call)
        elif self._skip_if_bad(self._skipping, before):
            return result
        self._history.note(call.number, traced.trace, outputs)
        return result

    def _skip_if_bad(self, skipping: Skipping, before: Snapshot) -> bool:
        try:
            if not skipping.must_skip():
                return False
        except BaseException:
            self._undo(before.restore)
            raise
        self._undo(before.restore_but_for_random_stream)
        return True

    def _look_closer(self, call: HeldCall, before: Snapshot, stretch: Stretch | None) -> None:
        """No recorder is active here, so nothing needs to be paused."""
        undo = stretch.undo if stretch else before.restore
        try:
            for report in stretch.alarms(call, self._policy, self._history) if stretch else ():
                self._policy.act(report)
            undo = before.restore
            if (found := call.examine(self._policy, self._history)) is not None:
                lost = (headlines.STRETCH_LOST,) * bool(stretch and stretch.is_lost)
                self._policy.act(replace(found, notes=found.notes + lost))
        except BaseException:  # Ctrl-C during the diagnosis too
            self._undo(undo)
            raise

    def _mind_the_memory(self, call: HeldCall) -> None:
        needed = mx.get_active_memory() + call.traced.changed_bytes
        if needed > _MOST_MEMORY * compat.memory_limit():
            self._unheld = unheld.Checker(self._compilation)
            tell(
                f"memory is near MLX's limit, so {self._compilation.name}() now runs as with "
                "keep_inputs=False: an alarm will have no origin and no rollback."
            )

    def _without_inputs(self, checker: unheld.Checker, args: Args, kwargs: Kwargs) -> Any:
        checker.look_at_inputs(args, kwargs)
        result, traced = self._compilation.run(args, kwargs, _own_recording)
        outputs = trees.arrays((result, self._compilation.outputs))
        checker.expect(outputs)
        if traced is not None and not self._unchecked:
            number, report = self._compilation.calls, checker.report(traced, outputs)
            if report is not None and self._policy.is_new(report):
                report = self._history.add_to(report, number, traced.trace, [])
                self._policy.act(keeping.keep(report, None, self._policy.capture))
            self._history.note(number, traced.trace, outputs)
        return result

    def _recorded(self, recorder: Recorder, args: Args, kwargs: Kwargs) -> Any:
        """Inside `watch` or `bisect`, whose recording reaches back before the call."""
        compilation, checking = self._compilation, watcher.current()
        if checking is None or tracing.inside_transform():
            return record_call(compilation, recorder, args, kwargs)
        checking.catch_up()
        before = Snapshot(compilation.inputs, compilation.outputs)
        result = record_call(compilation, recorder, args, kwargs)
        outputs = trees.arrays((result, compilation.outputs))
        names = trees.names(result, "output") + trees.names(compilation.outputs, "state")
        try:
            with checking.under(self._policy):
                windows.evaluate(recorder, outputs, lambda: mx.eval(outputs), names=names)
        except BaseException:
            self._undo(before.restore)
            raise
        if self._skipping is not None and self._skip_if_bad(self._skipping, before):
            excuse(recorder, trees.arrays(result))
        return result

    def _undo(self, restore: Callable[[], bool]) -> None:
        if self._skipping is not None:
            self._skipping.start_call()
        if restore():
            self._compilation.forget_traces()


def _own_recording() -> AbstractContextManager[None]:
    return recording(Recorder())
