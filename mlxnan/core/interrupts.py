"""Keeps exceptions from the program's signal handlers from being lost inside mlxnan.

Python runs a handler between any two instructions of the main thread, so Ctrl-C or a timeout
can be raised in the middle of our code. It belongs to the program, whatever its class.
"""

import _signal  # type: ignore[import-not-found]  # `signal.getsignal` swallows a ValueError
import dis
import inspect
import itertools
import signal
import threading
import traceback
from collections.abc import Callable
from types import FrameType
from typing import Any, TypeVar

F = TypeVar("F", bound=Callable[..., Any])

_RESUME_AFTER_YIELD_FROM = 2  # the operand with which RESUME runs no signal handler


class _Undelivered(threading.local):
    error: BaseException | None = None


# What was raised in a callback from C, which has no way to pass an exception on.
undelivered = _Undelivered()


def raise_undelivered() -> None:
    """Raise the exception that a callback from C left for this thread, if there is one."""
    error, undelivered.error = undelivered.error, None
    if error is not None:
        raise error


def pass_on(error: BaseException) -> None:
    """Raise `error` again if it is the program's. Call this before swallowing an exception."""
    raise_undelivered()  # of which `error` is only the echo
    if is_interrupt(error):
        raise error


def is_interrupt(error: BaseException) -> bool:
    """Return whether `error` is an exit or came out of a signal handler."""
    if not isinstance(error, Exception):
        return True
    return has_handler([frame for frame, _ in traceback.walk_tb(error.__traceback__)])


def has_handler(frames: list[FrameType]) -> bool:
    """Return whether a stack, outermost first, goes into a signal handler."""
    if len(frames) < 2:
        return False
    handlers = map(_signal.getsignal, range(1, signal.NSIG))
    installed = {getattr(getattr(each, "func", each), "__code__", None) for each in handlers}
    return any(
        frame.f_code in installed or _is_handler_call(frame, caller)
        for caller, frame in itertools.pairwise(frames)
    )


def _is_handler_call(frame: FrameType, caller: FrameType) -> bool:
    """Recognise a handler that is no longer installed: it got a number and the calling frame."""
    names, rest, _, values = inspect.getargvalues(frame)
    more = values.get(rest or "")
    given = [*map(values.get, names), *(more if isinstance(more, tuple) else ())]
    return any(isinstance(a, int) and b is caller for a, b in itertools.pairwise(given))


def entered_without_signals(function: F) -> F:
    """Keep Python from running a signal handler as `function` is entered.

    From 3.11 on it does so in the first instruction, which no `try` in the function can cover.
    """
    code = bytearray(function.__code__.co_code)
    first = next((i for i in dis.get_instructions(function) if i.opname == "RESUME"), None)
    if first is not None:
        code[first.offset + 1] = _RESUME_AFTER_YIELD_FROM
        function.__code__ = function.__code__.replace(co_code=bytes(code))
    return function
