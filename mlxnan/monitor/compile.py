"""`mlxnan.compile`: the real `mx.compile`, and one scan of its results."""

import functools
import numbers
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any, ParamSpec, TypeVar, overload

import mlx.core as mx

from mlxnan.core import ranks
from mlxnan.core.tracebacks import hide_own_frames
from mlxnan.diagnose.preparation import own_recording
from mlxnan.failures import forget_warnings, warn
from mlxnan.graph import trees
from mlxnan.graph.nodes import Input
from mlxnan.monitor import monitor
from mlxnan.monitor.call_checker import CallChecker
from mlxnan.monitor.checked_call import CheckedCall
from mlxnan.monitor.every_n import UncheckedCalls
from mlxnan.monitor.last_calls import LastCalls
from mlxnan.monitor.no_inputs import NoInputsChecker
from mlxnan.monitor.policy import Folder, OnNan, Policy
from mlxnan.monitor.skip_calls import SkipPolicy
from mlxnan.record import transform_probe
from mlxnan.record.calls import Args, Kwargs
from mlxnan.record.compiled import record_call
from mlxnan.record.recorder import Recorder, active
from mlxnan.record.state import allowed, paused, thread
from mlxnan.record.state_snapshot import Snapshot, StateView
from mlxnan.record.traces import CompiledFunction, LiveTrace, Tracers
from mlxnan.replay import limits

# As with `mx.compile`, all live guards of one function share its traces.
_tracers = Tracers()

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
    on_nan: OnNan = "raise",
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
    on_nan: OnNan = "raise",
    every: int = 1,
    strict: bool = False,
    keep_inputs: bool = True,
    capture: Folder = None,
) -> Any:
    """Compile a function as `mx.compile` does, and evaluate and check each call.

    Args:
        fun: The function. Without it, this returns a decorator.
        inputs: The captured state that it reads, as for `mx.compile`.
        outputs: The captured state that it writes, which a rollback puts back.
        shapeless: As for `mx.compile`.
        on_nan: "raise" rolls back and raises `NonFiniteError`. "skip" warns, rolls back all but
            the random stream, and returns the bad results. With "warn" (once for each origin) or a
            function that takes the `Report`, the call stands.
        every: Check only each Nth call, and find the first bad one by replay.
        strict: Also look for the silent faults that take a replay, such as a NaN that an op
            swallows. Labels and ids among the arguments are checked without it.
        keep_inputs: False frees the inputs' memory, but an alarm has no origin and no rollback.
        capture: A folder in which to save a failing call.

    Example:
        >>> state = [mx.ones(2)]
        >>> @mlxnan.compile(inputs=state, outputs=state, on_nan=lambda report: print(report.when))
        ... def step(x):
        ...     state[0] = state[0] * mx.log(x)
        >>> step(mx.array(-1.0))
        call 1 of step()
    """
    if not isinstance(every, numbers.Integral) or isinstance(every, bool) or every < 1:
        raise ValueError(f"every must be a whole number of at least 1, and got {every!r}")
    if on_nan == "skip" and (every > 1 or not keep_inputs):
        raise ValueError(
            "on_nan='skip' must check each call and keep its inputs to undo it, "
            f"and got {f'every={every}' if every > 1 else 'keep_inputs=False'}"
        )
    shared = None if on_nan == "skip" else Policy(on_nan, capture, strict)

    def guard(function: Callable[..., Any]) -> GuardedFunction:
        policy = shared or SkipPolicy(capture, strict, has_state=outputs is not None)
        compiled = CompiledFunction(function, inputs, outputs, shapeless, _tracers)
        return GuardedFunction(compiled, policy, 1 if strict else int(every), keep_inputs)

    return guard if fun is None else guard(fun)


class GuardedFunction:
    """What `compile` returns. Like MLX's, it has its function's attributes and binds no `self`."""

    def __init__(
        self, compiled: CompiledFunction, policy: Policy, every: int, keep_inputs: bool
    ) -> None:
        forget_warnings()
        functools.update_wrapper(self, compiled.function, updated=())
        self._compiled, self._checker = compiled, CallChecker(compiled, policy)
        # Among several ranks the first call is checked, as it may turn out to hold a collective.
        self._every, self._since_check = every, every - 1 if ranks.own() and keep_inputs else 0
        self._no_inputs = None if keep_inputs else NoInputsChecker(compiled, policy)
        self._check_last_calls = (self._no_inputs or self._checker).check_last_calls
        self._last_calls = LastCalls(self._check_last_calls) if every > 1 else None
        self._checker.indices.may_have_any = not policy.strict  # which checks them all
        self._checker.indices.sees_new_traces = self._every == 1 and keep_inputs
        # A `StateView` holds on to the tuples of the state, and so to the arrays in them.
        self._inputs = StateView(compiled.inputs if keep_inputs else None)
        has_own_outputs = keep_inputs and compiled.outputs is not compiled.inputs
        self._outputs = StateView(compiled.outputs) if has_own_outputs else self._inputs

    def __getattr__(self, name: str) -> Any:
        if name == "_compiled":
            raise AttributeError(name)
        return getattr(self._compiled.function, name)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        try:
            if thread.recorder is not None:
                if (recorder := active()) is None:
                    return self._compiled.run(args, kwargs, nullcontext)[0]
                with paused():
                    return self._recorded(recorder, args, kwargs)
            if allowed.get() or transform_probe.inside_transform():
                return self._passed_through(args, kwargs)
            self._since_check = (self._since_check + 1) % self._every
            checker = self._checker
            has_new = checker.indices.may_have_any and checker.indices.are_new(args, kwargs)
            if self._no_inputs is not None:
                return self._without_inputs(self._no_inputs, args, kwargs, has_new)
            if has_new or not self._since_check:
                return self._checked(args, kwargs, has_new)
            if checker.unchecked is None:
                checker.unchecked = UncheckedCalls(self._compiled, self._inputs, self._outputs)
            return checker.unchecked.call(args, kwargs)
        except FloatingPointError as error:
            hide_own_frames(error)
            raise

    def _passed_through(self, args: Args, kwargs: Kwargs) -> Any:
        """Call without a check. A trace that MLX keeps is still recorded, for later calls."""
        compiled = self._compiled
        operands = trees.arrays((args, kwargs, compiled.inputs))
        inline = transform_probe.inside_transform() and transform_probe.runs_inline(operands)
        return compiled.run(args, kwargs, nullcontext if inline else own_recording)[0]

    def _checked(self, args: Args, kwargs: Kwargs, has_new_indices: bool) -> Any:
        before = Snapshot(self._inputs, self._outputs)
        result, call = self._call(args, kwargs, before, self._outputs)
        if call is None:
            self._checker.unchecked = None
            return self._checker.check_unrecorded(result, before)
        call.carry_provenance()
        new = (args, kwargs) if has_new_indices or call.made_trace else None
        result = self._checker.check(call, result, before, new)
        if call.made_trace:
            self._warn_of_memory(call)
        return result

    def _call(
        self, args: Args, kwargs: Kwargs, before: Snapshot, state: StateView
    ) -> tuple[Any, CheckedCall | None]:
        compiled, operands = self._compiled, trees.arrays((args, kwargs)) + before.arrays
        result, traced = compiled.run(args, kwargs, own_recording)
        if traced is None:
            return result, None
        outputs, is_new = trees.arrays(result) + state.arrays(), traced.trace.body.calls == 1
        received = self._take_received(traced) if traced.exchanges.listed else ()
        call = CheckedCall(compiled, compiled.calls, traced, operands, outputs, is_new, received)
        return result, call

    def _take_received(self, traced: LiveTrace) -> list[Input]:
        """Return what collectives gave. From now on check each call, since a replay needs that."""
        if self._every > 1:
            self._every = 1
            warn(f"{self._compiled.name}() holds a collective, so every call is checked.")
        return traced.exchanges.take_inputs()

    def _warn_of_memory(self, call: CheckedCall) -> None:
        """Warn if the inputs, which are still held, are what takes a call past the limit."""
        used, kept = mx.get_active_memory(), call.traced.changed_bytes
        if used - kept <= limits.memory_limit() < used:
            warn(
                f"keeping the inputs of {self._compiled.name}() takes {kept / 1e6:,.0f} MB, "
                "which passes the memory limit. keep_inputs=False would free that, but then an "
                "alarm has no origin and no rollback."
            )

    def _without_inputs(
        self, checker: NoInputsChecker, args: Args, kwargs: Kwargs, has_new_indices: bool
    ) -> Any:
        checker.look_at_inputs(args, kwargs)
        compiled = self._compiled
        if self._checker.policy.strict or has_new_indices:
            result, traced = self._inspected(args, kwargs), compiled.last
        else:
            result, traced = compiled.run(args, kwargs, own_recording)
        checker.see(traced, result, is_due=not self._since_check)
        return result

    def _inspected(self, args: Args, kwargs: Kwargs) -> Any:
        """Check by replay, holding the inputs only until the call is made but not evaluated."""
        before = Snapshot(self._compiled.inputs, self._compiled.outputs)
        result, call = self._call(args, kwargs, before, StateView(self._compiled.outputs))
        if call is not None and self._checker.policy.strict:
            self._checker.inspect_by_replay(call, before)
        elif call is not None:
            self._checker.check_indices(call, (args, kwargs), before)
        return result

    def _recorded(self, recorder: Recorder, args: Args, kwargs: Kwargs) -> Any:
        compiled, checking = self._compiled, monitor.current()
        if not transform_probe.inside_transform():
            self._check_last_calls()
        if checking is None or transform_probe.inside_transform():
            return record_call(compiled, recorder, args, kwargs)
        checking.catch_up()
        before = Snapshot(compiled.inputs, compiled.outputs)
        result = record_call(compiled, recorder, args, kwargs)
        return self._checker.check_watched(checking, result, before)
