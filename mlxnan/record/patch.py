"""Puts the stand-ins into MLX for as long as anything records, and takes them out again."""

import functools
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from mlxnan.failures import warn_once
from mlxnan.record import api, bindings, kernel_objects, type_slots
from mlxnan.record.recorder import Recorder
from mlxnan.record.stand_ins import STAND_INS
from mlxnan.record.state import ThreadState, setting

_lock = threading.RLock()
_users = 0
_installed = ExitStack()
_ABSENT = object()


@functools.cache
def _replacements() -> list[tuple[Any, str, Any]]:
    return list(api.replacements())


def _install(undo: ExitStack) -> None:
    replacements = _replacements()
    # First, so that it does not find the originals that we keep below.
    try:
        undo.callback(bindings.rebind(list(STAND_INS.values())))
    except Exception as error:  # their calls will count as unseen
        warn_once("finding functions that were imported from MLX", error)
    undo.enter_context(type_slots.mutable(owner for owner, _, _ in replacements))
    for owner, attribute, stand_in in replacements:
        if type_slots.is_immutable(owner):  # its calls will count as unseen, with the warning below
            continue
        if (current := vars(owner).get(attribute, _ABSENT)) is not stand_in:
            undo.callback(_put, owner, attribute, current)
            setattr(owner, attribute, stand_in)
    try:
        undo.callback(type_slots.install())
    except RuntimeError as error:
        warn_once("watching mx.array() and numpy", error)
    try:
        undo.enter_context(kernel_objects.recorded())
    except Exception as error:  # their calls will count as unseen
        warn_once("finding custom kernels", error)


def _put(owner: Any, attribute: str, value: Any) -> None:
    if value is _ABSENT:
        delattr(owner, attribute)
    else:
        setattr(owner, attribute, value)


@contextmanager
def _patched() -> Iterator[None]:
    global _users
    try:
        with _lock:
            _users += 1
            if _users == 1:
                _install(_installed)
        yield
    finally:
        with _lock:
            _users -= 1
            if _users == 0:
                _installed.close()


@contextmanager
def recording(recorder: Recorder) -> Iterator[None]:
    """Record this thread's MLX calls for a block."""
    try:
        with _patched(), setting(recorder=recorder, paused=False, step=None, nodes=None):
            recorder.note_existing()
            yield
    finally:
        recorder.registry.clear()


@contextmanager
def recording_everywhere(recorder: Recorder) -> Iterator[None]:
    """Record the MLX calls of every thread, those started later included."""
    with _patched():
        ThreadState.recorder = recorder
        try:
            yield
        finally:
            ThreadState.recorder = None
