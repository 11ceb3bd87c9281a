"""The program's own names for arrays, read off its frames while it waits at an alarm."""

import sys
from collections.abc import Iterator
from types import FrameType
from typing import Any

import mlx.core as mx

from mlxnan.core.source import is_own_frame
from mlxnan.graph.nodes import Var
from mlxnan.record.recorder import Recorder
from mlxnan.record.state import thread

# A batch may be a tuple or a dict of arrays. Anything longer is more likely the data set.
_LONGEST = 32


def names() -> dict[Var, str]:
    """Name values by the innermost variable that holds each. The thread must be paused."""
    found: dict[Var, str] = {}
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and isinstance(recorder := thread.recorder, Recorder):
        if not is_own_frame(frame):
            for name, array in _arrays(dict(frame.f_locals)):
                if (live := recorder.registry.get(array)) is not None:
                    found.setdefault(live.var, name)
        frame = frame.f_back
    return found


def _arrays(variables: dict[str, Any]) -> Iterator[tuple[str, mx.array]]:
    pairs = list(variables.items())
    for name, value in variables.items():
        if type(value) in (tuple, list, dict) and len(value) <= _LONGEST:
            items = value.items() if type(value) is dict else enumerate(value)
            pairs += [(f"{name}.{key}", item) for key, item in items]
    # Not isinstance, which would wake a lazy proxy.
    return ((str(name), value) for name, value in pairs if issubclass(type(value), mx.array))
