"""Keeps threads that have used MLX from aborting the process as Python ends.

MLX holds Python objects in C++ thread-locals: the random state, and what a compiled function
returned. Their destructors run after `join` has returned, and take the GIL. If Python is shutting
down by then it unwinds the thread, and C++ aborts. A recording gives such objects to threads that
would have none. A daemon thread that is still inside MLX aborts in the same way.
"""

import _imp
import _thread
import atexit
import os
import signal
import sys
import threading
import time
from types import FrameType, SimpleNamespace

from mlxnan.core.source import frames, module_of

_INTERCEPTING = ("mlxnan.patch.", "mlxnan.record.")
_MOST_SECONDS = 2.0
# The system's id of each, by Python's. Python's is used again, but only once its thread is gone.
_users: dict[int, int] = {}
_exit = SimpleNamespace(by=None)  # the one thread that may still use MLX
_parked: set[int] = set()


class _PerThread(threading.local):
    is_noted = False


_own = _PerThread()


def note_use() -> None:
    """Say that this thread is about to use MLX."""
    if not _own.is_noted:
        _own.is_noted, _users[_thread.get_ident()] = True, _thread.get_native_id()
    if _exit.by is not None and _exit.by != _thread.get_ident():
        park()


def park() -> None:
    """Block this thread for good. It never asks for the GIL again, so Python can end under it."""
    _parked.add(_thread.get_ident())
    threading.Event().wait()


def park_the_others() -> None:
    """Hold each daemon thread at its next use of MLX or import, and wait for those in one."""
    _exit.by = _thread.get_ident()
    deadline = time.monotonic() + _MOST_SECONDS
    while _another_is_in_mlx() and time.monotonic() < deadline:
        time.sleep(0.002)
    # Never released. Python needs it as it shuts down, and would hang if a daemon thread had it.
    _imp.acquire_lock()


def _another_is_in_mlx() -> bool:
    return any(
        ident not in _parked and ident != _exit.by and is_in_mlx(innermost)
        for ident, innermost in sys._current_frames().items()
    )


def is_in_mlx(innermost: FrameType) -> bool:
    """Return whether a stack is inside a call of MLX, as a frame that intercepts one shows."""
    return any(module_of(frame).startswith(_INTERCEPTING) for frame in frames(innermost))


@atexit.register
def wait_until_gone() -> None:
    """Wait for the system to be done with the threads that Python is done with."""
    deadline = time.monotonic() + _MOST_SECONDS
    for ident, native_id in list(_users.items()):
        while _is_ending(ident, native_id) and time.monotonic() < deadline:
            time.sleep(0.001)


def _is_ending(ident: int, native_id: int) -> bool:
    if ident in sys._current_frames():
        return False
    if sys.platform == "linux":
        return os.path.exists(f"/proc/self/task/{native_id}")
    try:
        signal.pthread_kill(ident, 0)  # macOS looks it up first, which glibc does not
    except OSError:
        return False
    return True
