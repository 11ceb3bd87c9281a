"""Records the trace of a function that was compiled before the recording, if MLX makes it now.

MLX holds the function itself, so no stand-in can go around it. Python's profile hook shows its
arguments and its result all the same, and so its Python need not run again.
"""

import functools
import inspect
import sys
from collections.abc import Callable
from dataclasses import replace
from types import CodeType, FrameType
from typing import Any

from mlxnan.graph.functions import Function
from mlxnan.graph.nodes import Call, Trace
from mlxnan.record.lazy import PendingNode
from mlxnan.record.recorder import Recorder, failsafe
from mlxnan.record.state import allowed, allowing, setting, thread
from mlxnan.record.traces import CompiledFunction, LiveTrace, Tracers


class ForeignTrace:
    """Observes one call of such a function. The thread must be paused."""

    def __init__(
        self, recorder: Recorder, function: Function, inputs: Any, outputs: Any, call: Call
    ) -> None:
        self._recorder, self._call, self._code = recorder, call, _code_of(function)
        self._compiled = CompiledFunction(function, inputs, outputs, False, Tracers())
        self._frame: FrameType | None = None
        self._open: tuple[Trace, PendingNode] | None = None
        self._made: LiveTrace | None = None

    def observe(self, run: Callable[[], Any]) -> tuple[Any, LiveTrace | None]:
        """Return what `run` returns, and the trace if it made one."""
        if self._code is None or sys.getprofile() is not None:
            return run(), None
        state = {name: getattr(thread, name) for name in ("pending", "nodes", "paused", "boundary")}
        with setting(**state), allowing(allowed.get()):
            try:
                sys.setprofile(self._see)
                result = run()
            finally:
                sys.setprofile(None)
        # What a collective gives would have to be returned from the trace.
        return result, None if self._made is None or self._made.exchanges.listed else self._made

    def _see(self, frame: FrameType, event: str, result: Any) -> None:
        if event == "call" and self._frame is None and frame.f_code is self._code:
            self._frame = frame
            self._start(frame)
        elif event == "return" and frame is self._frame:
            thread.paused = True
            self._end(result)

    @failsafe
    def _start(self, frame: FrameType) -> None:
        call = _as_received(self._compiled.function, self._call, frame)
        if call is None or (started := self._compiled.start_trace(*call)) is None:
            return
        params, names, trace = started
        thread.pending = pending = PendingNode()
        body = self._recorder.open_body("call", params)
        body.names = dict(zip(body.params, names, strict=True))
        self._open = replace(trace, body=body), pending
        allowed.set(False)
        thread.nodes, thread.boundary, thread.paused = body.nodes, frame.f_back, False

    def _end(self, result: Any) -> None:
        if self._open is not None:
            self._made = self._compiled.end_trace(self._recorder, *self._open, result)


def _code_of(function: Any) -> CodeType | None:
    while isinstance(function, functools.partial):
        function = function.func
    code = getattr(function if inspect.isroutine(function) else function.__call__, "__code__", None)
    return code if isinstance(code, CodeType) else None


def _as_received(function: Function, call: Call, frame: FrameType) -> Call | None:
    """Return a call with the tracers that a new frame holds in the place of its arguments."""
    args, kwargs = call
    signature = inspect.signature(function, follow_wrapped=False)
    try:
        places = signature.bind(*range(len(args)), **{name: name for name in kwargs}).arguments
    except TypeError:
        return None
    received: dict[int | str, Any] = {}
    for name, place in places.items():
        value = frame.f_locals[name]
        if isinstance(place, tuple):  # after those of a partial
            received |= dict(zip(reversed(place), reversed(value), strict=False))
        else:
            received |= value if isinstance(place, dict) else {place: value}
    return tuple(received[i] for i in range(len(args))), {name: received[name] for name in kwargs}
