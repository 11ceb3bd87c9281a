"""Ends a supervised program as Python would have."""

import gc
import io
import sys
from contextlib import suppress
from types import TracebackType
from typing import Any

from mlxnan.cli.target import Target
from mlxnan.core.source import is_own_frame

_BUFFERED = (io.TextIOWrapper, io.BufferedWriter, io.BufferedRandom)


def flush() -> None:
    for stream in (sys.stdout, sys.stderr, sys.__stdout__, sys.__stderr__):
        with suppress(AttributeError, OSError, ValueError):
            stream.flush()  # type: ignore[union-attr]


def set_status(status: int) -> None:
    """Have the process end with `status`, after all that Python does as it shuts down.

    An exit handler of Python's has only `os._exit`, which would leave files unflushed and archives
    unfinished. One of C's runs later, and may call `exit` again.
    """
    import ctypes

    libc = ctypes.PyDLL(None)
    libc["__cxa_atexit"](libc.exit, ctypes.c_void_p(status), None)


def exit_from_here(status: int) -> None:
    """Shut Python down without unwinding, for a main thread that catches all that is raised."""
    import ctypes

    ctypes.pythonapi.Py_Exit(status)


def flush_files() -> None:
    """Flush all files, because Python never closes those that a blocked thread holds."""
    for file in [item for item in gc.get_objects() if type(item) in _BUFFERED]:
        with suppress(OSError, ValueError):
            if file.writable():
                file.flush()


def trim_traceback() -> None:
    """Python will print the error and set the status, for Ctrl-C too. We only trim our frames."""
    hook = sys.excepthook

    def trimmed(kind: Any, value: BaseException, trace: TracebackType | None) -> None:
        trace = _without_our_frames(trace)
        hook(kind, value.with_traceback(trace), trace)

    sys.excepthook = trimmed


def _without_our_frames(trace: TracebackType | None) -> TracebackType | None:
    entries: list[TracebackType] = []
    while trace is not None:
        if trace.tb_frame.f_code is Target.run.__code__:
            entries = []  # all before it is the command
        elif not is_own_frame(trace.tb_frame):
            entries.append(trace)
        trace = trace.tb_next
    for entry in reversed(entries):
        trace = TracebackType(trace, entry.tb_frame, entry.tb_lasti, entry.tb_lineno)
    return trace
