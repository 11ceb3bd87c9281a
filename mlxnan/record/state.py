"""What each thread is doing, as far as recording goes."""

import threading
from collections.abc import Callable
from contextlib import AbstractContextManager
from contextvars import ContextVar
from types import FrameType, SimpleNamespace
from typing import Any, Protocol

from mlxnan.core.interrupts import entered_without_signals
from mlxnan.graph import deep_stack
from mlxnan.graph.nodes import Evaluation, Node
from mlxnan.record.lazy import PendingNode


class Recording(Protocol):
    """What a thread's state shows of its `Recorder`. `recorder.active` gives all of it."""

    listener: Callable[[Evaluation], None] | None
    failed: bool


class ThreadState(threading.local):
    """One thread's recording state. Setting an attribute on the class sets it for all."""

    recorder: Recording | None = None
    paused = False  # MLX or mlxnan is running, not the program
    pending: PendingNode | None = None  # the outermost open transform, or the innermost trace
    nodes: list[Node] | None = None  # of the innermost open body
    boundary: FrameType | None = None  # recorded stacks end here


thread = ThreadState()
deep_stack.CARRIED.append(thread)
# Counts MLX calls from threads that do not record, such as one that loads batches.
unrecorded = SimpleNamespace(calls=0)


class setting:
    """Changes this thread's state for a block.

    A signal handler may raise after any call. So the change is the last thing done on the way in,
    and its undoing the first on the way out, and neither makes a call. Keep it out of a
    `contextmanager`: interrupted on its way out, that would undo the change at some later time.
    """

    def __init__(self, **values: Any) -> None:
        self._values, self._own = values, vars(thread)
        self._earlier = {name: getattr(thread, name) for name in values}
        self._inherited = values.keys() - self._own.keys()

    def __enter__(self) -> None:
        self._own |= self._values

    @entered_without_signals
    def __exit__(self, *error: object) -> None:
        self._own |= self._earlier
        for name in self._inherited:
            del self._own[name]


# Inside `mlxnan.allow()`. It is no part of the thread's state, since tasks share a thread.
allowed: ContextVar[bool] = ContextVar("allowed", default=False)


class allowing:
    """Sets `allowed` for a block."""

    def __init__(self, value: bool) -> None:
        self._value = value

    def __enter__(self) -> None:
        self._earlier = allowed.get()
        allowed.set(self._value)

    @entered_without_signals
    def __exit__(self, *error: object) -> None:
        allowed.set(self._earlier)


def paused() -> AbstractContextManager[None]:
    """Keep a block's MLX calls out of the recording."""
    return setting(paused=True)
