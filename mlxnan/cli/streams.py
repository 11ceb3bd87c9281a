"""The stderr that the command was started with, which the program may redirect or close."""

import fcntl
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import TextIO

_OUT_OF_THE_WAY = 200  # so that the program's files get the numbers that they would
_kept: list[tuple[TextIO, os.stat_result]] = []


def keep_stderr() -> None:
    with suppress(OSError):
        copy = fcntl.fcntl(2, fcntl.F_DUPFD_CLOEXEC, _OUT_OF_THE_WAY)
        encoding = getattr(sys.__stderr__, "encoding", None)
        file = open(copy, "w", 1, encoding, "backslashreplace", closefd=False)  # noqa: SIM115
        _kept.append((file, os.fstat(copy)))
        os.register_at_fork(after_in_child=_let_go)


def _let_go() -> None:
    """A child that detaches itself must not hold the user's pipe open."""
    if (file := _original()) is not None:
        os.close(file.fileno())
    _kept.clear()


def _original() -> TextIO | None:
    return next((file for file, _ in _kept if _is_original(file)), None)


def _is_original(file: TextIO | None) -> bool:
    try:
        return file is not None and os.path.samestat(os.fstat(file.fileno()), _kept[0][1])
    except (AttributeError, IndexError, OSError, ValueError):
        return False


@contextmanager
def original_stderr() -> Iterator[None]:
    """Make `sys.__stderr__`, where mlxnan writes, lead to the user for a block."""
    theirs = sys.__stderr__
    if _is_original(theirs) or (ours := _original()) is None:
        yield
        return
    sys.__stderr__ = ours  # type: ignore[assignment, misc]
    try:
        yield
    finally:
        sys.__stderr__ = theirs  # type: ignore[misc]


def write(text: str) -> None:
    with original_stderr(), suppress(AttributeError, OSError, ValueError):
        print(text, end="", file=sys.__stderr__, flush=True)
