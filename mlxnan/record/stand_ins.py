"""What takes the place of an MLX function while a program is recorded."""

import functools
from collections.abc import Callable
from typing import Any

from mlxnan.graph import functions
from mlxnan.record.calls import Args, Kwargs
from mlxnan.record.recorder import Recorder
from mlxnan.record.state import thread, unrecorded

Handler = Callable[[Recorder, str, functions.Function, Args, Kwargs], Any]


def _dispatch(
    handler: Handler, op: str, real: functions.Function, args: Args, kwargs: Kwargs
) -> Any:
    recorder = thread.recorder
    if recorder is None or thread.paused:
        unrecorded.calls += not thread.paused
        return real(*args, **kwargs)
    thread.paused = True
    try:
        return handler(recorder, op, real, args, kwargs)
    finally:
        thread.paused = False


class StandIn:
    """For a free function. Like MLX's own, it does not bind `self` when a class holds it."""

    def __init__(self, op: str, real: functions.Function, handler: Handler) -> None:
        functools.update_wrapper(self, real, updated=())
        self.op, self.real, self.handler = op, real, handler

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return _dispatch(self.handler, self.op, self.real, args, kwargs)

    def __eq__(self, other: object) -> bool:
        """A set or a dict that has the real function as a key must still find it."""
        return other is self or other is self.real

    def __hash__(self) -> int:
        return hash(self.real)

    def __repr__(self) -> str:
        return repr(self.real)

    def __deepcopy__(self, memo: Any) -> "StandIn":
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return functions.resolve, (self.op,)


# One for each of MLX's functions, by its id, so that `mx.pow is mx.power` stays true.
STAND_INS: dict[int, StandIn] = {}


def recorded(function: functions.Function) -> functions.Function:
    """`mx.grad(mx.sin)` holds the real `sin` where no patch can reach it."""
    return STAND_INS.get(id(function), function)


def method(op: str, real: functions.Function, handler: Handler) -> functions.Function:
    """For a method or an operator."""

    @functools.wraps(real, updated=())
    def stand_in(*args: Any, **kwargs: Any) -> Any:
        return _dispatch(handler, op, real, args, kwargs)

    return stand_in
