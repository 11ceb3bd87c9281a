"""Runs a compiled function's Python again, after an alarm, and leaves no mark on the program."""

import contextlib
import io
from collections.abc import Callable
from typing import Any

import mlx.core as mx

from mlxnan.graph import trees
from mlxnan.graph.construct import Shape, blank
from mlxnan.graph.functions import Function
from mlxnan.graph.nodes import Trace
from mlxnan.record.calls import Args, Kwargs
from mlxnan.record.reachable_state import ReachableState
from mlxnan.record.state import paused, thread
from mlxnan.record.state_snapshot import Snapshot

TraceOnce = Callable[[Function, Any, Any, Args, Kwargs], Trace]


class Retracer:
    """Remembers the form of one call, and none of its data."""

    def __init__(
        self, function: Function, inputs: Any, outputs: Any, args: Args, kwargs: Kwargs
    ) -> None:
        self._function, self._inputs, self._outputs = function, inputs, outputs
        self._template, given = trees.split((args, kwargs))
        self._dtypes = [array.dtype for array in given]
        self._state = Snapshot(inputs, outputs)
        self._state.drop_values()

    def trace(self, trace_once: TraceOnce, shapes: list[Shape]) -> Trace:
        """The thread must be recording. `shapes` start with those of the arguments."""
        with paused(), contextlib.redirect_stdout(io.StringIO()):
            args, kwargs = trees.fill(self._template, map(blank, shapes, self._dtypes))
            now, reach = (
                Snapshot(self._inputs, self._outputs, mx.random.state),
                ReachableState(self._function),
            )
            values = [trees.snapshot(array) for _, array in reach.arrays]
            try:
                self._state.restore()
                trace = trace_once(self._function, self._inputs, self._outputs, args, kwargs)
                trace.sources = _sources(reach)
                trace.holders = {
                    name: reach.holders[name]
                    for name in trace.sources.values()
                    if name in reach.holders
                }
            finally:
                now.restore()
                reach.restore()
                _undo_updates_in_place(reach, values)
        return trace


def _sources(reach: ReachableState) -> dict[Any, str]:
    assert thread.recorder is not None
    sources: dict[Any, str] = {value: name for name, value in reversed(reach.numbers)}
    for name, array in reach.arrays:
        if (slot := thread.recorder.registry.get(array)) is not None:
            sources.setdefault(slot.var, name)
    return sources


def _undo_updates_in_place(reach: ReachableState, values: list[mx.array]) -> None:
    assert thread.recorder is not None
    for (_, array), value in zip(reach.arrays, values, strict=True):
        slot = thread.recorder.registry.get(array)
        if slot is not None and slot.step is not None:  # it has become an output of an op
            array[None] = value  # `...` is refused for a scalar by older versions
