"""Keeps a second run of the program's Python from showing outside the process.

What it prints, logs or writes to a file is dropped. Other threads and signal handlers go on as
they would, so every stand-in here asks who is calling.
"""

import builtins
import gc
import io
import itertools
import logging
import os
import sys
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from pathlib import Path
from types import FrameType
from typing import Any

from mlxnan.core import heap, interrupts
from mlxnan.core.source import frames, is_own_frame
from mlxnan.record.own_changes import OwnChanges
from mlxnan.record.state import thread

_FILE: Any = io.IOBase.__base__  # of which the files that are written in C are subclasses too
_ABSENT = object()


class SideEffect(RuntimeError):
    """The second run was about to do what can be neither dropped nor undone."""


class SecondRun:
    """One such run. `changes` tells what it has changed, unless the program has a profiler."""

    def __init__(self, iterators: Mapping[int, str], may_stop: bool) -> None:
        """Take the names of the program's iterators by id, and whether to raise `SideEffect`."""
        self.changes: OwnChanges | None = None
        self._iterators, self._may_stop = iterators, may_stop
        self._undo = ExitStack()

    def call(self, function: Callable[[], Any]) -> Any:
        """Return what `function` returns. The program's Python in it must run unpaused."""
        with self._undo:
            for file in _outermost_files():
                self._mute(file)
            self._replace(logging.Logger, "callHandlers", lambda *record: None)
            for owner in builtins, io, Path:  # whose `open` has its own `io.open` in Python 3.10
                self._replace(owner, "open", self._open)
            if self._iterators and self._may_stop:
                self._replace(builtins, "next", self._next)
            if sys.getprofile() is None:
                self.changes = OwnChanges(self._is_running)
                self._undo.enter_context(self.changes.observing())
            return function()

    def _is_running(self, innermost: FrameType) -> bool:
        """Return whether a stack is in the program's Python of this run, and in no handler."""
        if thread.paused or is_own_frame(innermost):
            return False
        inside = []
        for frame in frames(innermost):
            inside.append(frame)
            if frame.f_code is SecondRun.call.__code__:
                return frame.f_locals["self"] is self and not interrupts.has_handler(inside[::-1])
        return False

    def _replace(self, owner: Any, name: str, instead: Callable[..., Any]) -> None:
        real, earlier = getattr(owner, name), vars(owner).get(name, _ABSENT)

        def stand_in(*args: Any, **kwargs: Any) -> Any:
            return (instead if self._is_running(sys._getframe(1)) else real)(*args, **kwargs)

        if issubclass(type(owner), _FILE):  # whose own `__setattr__` may pass it on
            vars(owner)[name] = stand_in
        else:
            setattr(owner, name, stand_in)
        self._undo.callback(_put_back, owner, name, earlier)

    def _mute(self, file: Any) -> None:
        self._replace(file, "write", len)
        # A flush would bring earlier text to a file underneath, which would drop it.
        for name in "writelines", "flush":
            self._replace(file, name, lambda *lines: None)

    def _open(self, file: Any, mode: str = "r", *args: Any, **kwargs: Any) -> Any:
        is_path = isinstance(file, str | bytes | os.PathLike) and "opener" not in kwargs
        if self._may_stop and is_path and ("w" in mode or "x" in mode):
            raise SideEffect(f"it would write {os.fsdecode(file)} again")
        opened = open(file, mode, *args, **kwargs)  # noqa: SIM115, it is the program's to close
        if is_path and "a" in mode:
            self._mute(opened)
        return opened

    def _next(self, iterator: Any, *default: Any) -> Any:
        if name := self._iterators.get(id(iterator)):
            raise SideEffect(f"it would take another item from {name}")
        return next(iterator, *default)


def _outermost_files() -> list[Any]:
    """Return the files but for the buffers in them, where dropping a write could lose others."""
    files = [file for file in heap.instances(_FILE) if hasattr(type(file), "write")]
    inner = set(map(id, itertools.chain.from_iterable(map(gc.get_referents, files))))
    return [file for file in files if id(file) not in inner]


def _put_back(owner: Any, name: str, earlier: Any) -> None:
    if earlier is _ABSENT:
        vars(owner).pop(name, None)
    elif issubclass(type(owner), _FILE):
        vars(owner)[name] = earlier
    else:
        setattr(owner, name, earlier)
