"""What the command owns of the process: its first stderr, one signal, and how it ends."""

import fcntl
import gc
import io
import os
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from types import FrameType, TracebackType
from typing import Any, TextIO

from mlxnan.cli.target import Target
from mlxnan.core import interrupts
from mlxnan.core.tracebacks import without_own_frames

_OUT_OF_THE_WAY = 200  # so that the program's files get the numbers that they would
_kept: list[tuple[TextIO, os.stat_result]] = []
# Interrupts the main thread. Hardly any program uses it, and it does nothing by default.
_SIGNAL = signal.SIGURG
_handlers: list[Callable[[FrameType | None], None]] = []
_on_waking: list[Callable[[], None]] = []
_elsewhere: list[TextIO] = []  # stands for stderr in a child
_BUFFERED = (io.TextIOWrapper, io.BufferedWriter, io.BufferedRandom)


def keep_stderr() -> None:
    """Keep a copy of stderr, which the program may redirect or close."""
    with suppress(OSError):
        copy = fcntl.fcntl(2, fcntl.F_DUPFD_CLOEXEC, _OUT_OF_THE_WAY)
        encoding = getattr(sys.__stderr__, "encoding", None)
        file = open(copy, "w", 1, encoding, "backslashreplace", closefd=False)  # noqa: SIM115
        _kept.append((file, os.fstat(copy)))
        os.register_at_fork(after_in_child=_close_copy)


def write_to(file: TextIO) -> None:
    """Send all that mlxnan says to a file, in place of stderr."""
    _elsewhere[:] = [file]


def _close_copy() -> None:
    """Close the copy in a child, which must not hold the user's pipe open if it detaches."""
    if (file := _original()) is not None:
        os.close(file.fileno())
    _kept.clear()


def _original() -> TextIO | None:
    return next((file for file, _ in _kept if _is_original(file)), None)


def _is_original(file: TextIO | None) -> bool:
    try:
        return file is not None and os.path.samestat(os.fstat(file.fileno()), _kept[0][1])
    except (AttributeError, IndexError, OSError, ValueError) as error:
        interrupts.pass_on(error)
        return False


@contextmanager
def original_stderr() -> Iterator[None]:
    """Make `sys.__stderr__`, where mlxnan writes, lead to the user for a block."""
    theirs = sys.__stderr__
    ours = _elsewhere[0] if _elsewhere else None if _is_original(theirs) else _original()
    if ours is None:
        yield
        return
    sys.__stderr__ = ours  # type: ignore[assignment, misc]
    try:
        yield
    finally:
        sys.__stderr__ = theirs  # type: ignore[misc]


def write_stderr(text: str) -> None:
    """Write to the stderr that the command was started with."""
    with original_stderr(), suppress(AttributeError, OSError, ValueError):
        print(text, end="", file=sys.__stderr__, flush=True)


def write_unbuffered(data: bytes) -> None:
    """Write to the same stderr from a signal handler, which may have interrupted a write."""
    file = _original()
    while data and file is not None:
        data = data[os.write(file.fileno(), data) :]


def reserve_signal(on_waking: Callable[[], None]) -> None:
    """Take the signal. Only the main thread may, so it cannot wait until there is a fault."""
    _on_waking[:] = [on_waking]
    if threading.current_thread() is threading.main_thread():
        signal.signal(_SIGNAL, _handle)


def wake(pid: int) -> None:
    """Have another process of the run call its `on_waking`, even out of a wait."""
    with suppress(OSError):
        os.kill(pid, _SIGNAL)


def _handle(number: int, frame: FrameType | None) -> None:
    if _handlers:
        _handlers.pop()(frame)
    _on_waking[0]()


def interrupt_main(handler: Callable[[FrameType | None], None]) -> None:
    """Have the main thread call `handler`, even out of a wait."""
    _handlers[:] = [handler]
    signal.pthread_kill(threading.main_thread().ident or 0, _SIGNAL)


def flush() -> None:
    """Flush the program's output, so that a report comes after it."""
    for stream in (sys.stdout, sys.stderr, sys.__stdout__, sys.__stderr__):
        try:
            stream.flush()  # type: ignore[union-attr]
        except (AttributeError, OSError, ValueError) as error:
            interrupts.pass_on(error)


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


def is_failure(error: BaseException) -> bool:
    """Return whether an uncaught exception gives the process a status other than 0."""
    return not isinstance(error, SystemExit) or error.code not in (0, None)


def trim_traceback() -> None:
    """Take our frames out of the traceback that Python prints for an uncaught error."""
    hook = sys.excepthook

    def trimmed(kind: Any, value: BaseException, trace: TracebackType | None) -> None:
        entry = trace
        while entry is not None and entry.tb_frame.f_code is not Target.run.__code__:
            entry = entry.tb_next  # all before it is the command
        trace = without_own_frames(entry or trace)
        hook(kind, value.with_traceback(trace), trace)

    sys.excepthook = trimmed
