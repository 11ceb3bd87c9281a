"""Ends a supervised program as Python would have."""

import _thread
import gc
import io
import multiprocessing
import os
import sys
from contextlib import suppress
from types import TracebackType
from typing import Any

from mlxnan.cli.target import Target


def flush() -> None:
    for stream in (sys.stdout, sys.stderr, sys.__stdout__, sys.__stderr__):
        with suppress(AttributeError, OSError, ValueError):
            stream.flush()  # type: ignore[union-attr]


def _flush_all(files: list[Any], done: Any) -> None:
    flush()
    for file in files:
        with suppress(Exception):
            if file.writable():
                file.flush()
    done.release()


def exit_now(status: int) -> None:
    """An exit handler has no other way to set the status. This does what Python then skips."""
    for child in multiprocessing.active_children():
        child.terminate()
    files = [item for item in gc.get_objects() if issubclass(type(item), io.IOBase)]
    # On another thread, because a file that some thread is stuck in would hold us too.
    done = _thread.allocate_lock()
    done.acquire()
    try:
        _thread.start_new_thread(_flush_all, (files, done))
    except RuntimeError:  # Python starts no thread while it shuts down
        _flush_all(files, done)
    done.acquire(timeout=2)
    os._exit(status)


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
        elif str(trace.tb_frame.f_globals.get("__name__")).partition(".")[0] != "mlxnan":
            entries.append(trace)
        trace = trace.tb_next
    for entry in reversed(entries):
        trace = TracebackType(trace, entry.tb_frame, entry.tb_lasti, entry.tb_lineno)
    return trace
