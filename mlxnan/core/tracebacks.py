"""Takes mlxnan's frames out of tracebacks, so that they end at the user's line."""

from types import TracebackType

from mlxnan.core.source import is_own_frame


def without_own_frames(trace: TracebackType | None) -> TracebackType | None:
    """Return a copy of a traceback that has none of mlxnan's frames."""
    entries = []
    while trace is not None:
        if not is_own_frame(trace.tb_frame):
            entries.append(trace)
        trace = trace.tb_next
    for entry in reversed(entries):
        trace = TracebackType(trace, entry.tb_frame, entry.tb_lasti, entry.tb_lineno)
    return trace


def hide_own_frames(error: BaseException) -> None:
    """Trim the traceback of a caught error. A bare `raise` then adds no frame to it."""
    if (caught := error.__traceback__) is not None:
        # Python 3.10 raises again with the entry that it caught, and so keeps that one.
        error.__traceback__ = caught.tb_next = without_own_frames(caught.tb_next)
