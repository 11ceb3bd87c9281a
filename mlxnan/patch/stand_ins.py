"""The objects that take the place of MLX's functions and methods while it is patched."""

import functools
from collections.abc import Callable
from typing import Any

from mlxnan.core.tracebacks import hide_own_frames
from mlxnan.graph import functions

# Takes a call in MLX's place, given the op's name, the real function, and the args and kwargs.
Handler = Callable[[str, functions.Function, tuple[Any, ...], dict[str, Any]], Any]


class StandIn:
    """Replaces a free function. Like MLX's own, it does not bind `self` when a class holds it."""

    def __init__(self, op: str, real: functions.Function, handler: Handler) -> None:
        functools.update_wrapper(self, real, updated=())
        self.op, self.real, self.handler = op, real, handler

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        try:
            return self.handler(self.op, self.real, args, kwargs)
        except FloatingPointError as error:
            hide_own_frames(error)
            raise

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


def intercepted(function: functions.Function) -> functions.Function:
    """Return a function's stand-in, if any: `mx.grad(mx.sin)` holds `sin` beyond our reach."""
    return STAND_INS.get(id(function), function)


def method(op: str, real: functions.Function, handler: Handler) -> functions.Function:
    """Make the stand-in for a method or an operator."""

    @functools.wraps(real, updated=())
    def stand_in(*args: Any, **kwargs: Any) -> Any:
        try:
            return handler(op, real, args, kwargs)
        except FloatingPointError as error:
            hide_own_frames(error)
            raise

    return stand_in
