"""Asks MLX whether a transform is running, and which arrays are its tracers.

MLX has no call for either. But a compiled function that is given a tracer runs its Python
instead of its cached trace, and that shows. Where MLX finds no C++ compiler it never compiles, and
the answers are coarser. Ask while the thread is paused.
"""

import threading
import weakref
from collections.abc import Sequence
from typing import Any

import mlx.core as mx

from mlxnan.core import threads
from mlxnan.graph.dag import Dag
from mlxnan.record.state import paused

_compile = mx.compile
_per_thread = threading.local()


class _Probe:
    def __init__(self) -> None:
        self.runs = 0
        # No cycle, so that it is freed with its thread: MLX can abort at exit if it outlives that.
        probe = weakref.proxy(self)
        self.compiled = _compile(lambda *arrays: probe._count(), shapeless=True)
        self.plain = mx.array(0)
        # Without an op if possible: a process's first op changes how often MLX traces after it.
        _compile(self._leak)(self.plain)
        if self._never_compiles():
            mx.vmap(lambda x: self._leak(-x) or x)(mx.array([0]))  # it unmarks what it returns

    def _never_compiles(self) -> bool:
        for _ in range(2):
            self.compiled(self.plain)
        return self.runs == 2

    def _count(self) -> None:
        self.runs += 1

    def _leak(self, tracer: mx.array) -> Any:
        """Keep a tracer, which counts as one again whenever a transform runs."""
        self.tracer = tracer


def _ready() -> _Probe:
    """Return this thread's probe. MLX's compile cache is per thread too."""
    if not hasattr(_per_thread, "probe"):
        threads.note_use()
        with paused():
            _per_thread.probe = _Probe()
    return _per_thread.probe  # type: ignore[no-any-return]


def runs_inline(arrays: Sequence[mx.array]) -> bool:
    """Return whether a compiled function would just run its Python on these arrays."""
    probe = _ready()
    for _ in range(2):  # the first call may be a trace
        before = probe.runs
        probe.compiled(*arrays)
        if probe.runs == before:
            return False
    return True


def compile_is_disabled() -> bool:
    """Return whether MLX runs every compiled function as plain Python."""
    return runs_inline([_ready().plain])


def is_tracer(array: mx.array) -> bool:
    """Return whether a running transform traces this array."""
    if not runs_inline([array]):
        return False
    if not compile_is_disabled():
        return True
    mx.enable_compile()  # or else every array looks like one
    if compile_is_disabled():  # for want of a compiler, so any pending array may be one
        return inside_transform() and not Dag([array]).is_evaluated(0)
    try:
        return runs_inline([array])
    finally:
        mx.disable_compile()


def inside_transform() -> bool:
    """Return whether a transform is running."""
    probe = getattr(_per_thread, "probe", None) or _ready()
    runs = probe.runs
    probe.compiled(probe.tracer)  # a guard asks at every call, and this is the usual answer
    if probe.runs == runs or not runs_inline([probe.tracer]):
        return False
    if not compile_is_disabled():
        return True
    try:
        mx.async_eval(_ready().tracer)  # it has no value, so MLX refuses one way or the other
    except ValueError:
        return True
    except RuntimeError:
        pass
    return False
