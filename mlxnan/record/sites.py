"""Reads the source stack, the current module and the names of arrays off the Python stack."""

import itertools
import sys
from collections.abc import Iterator
from types import CodeType, FrameType
from typing import Any

import mlx.core as mx

from mlxnan.core import threads
from mlxnan.core.source import Frame, is_own_frame, is_own_module
from mlxnan.graph.modules import module_type, path_of
from mlxnan.graph.nodes import Site, Var
from mlxnan.record.recorder import Recorder
from mlxnan.record.state import thread

# By code and instruction: the frame to show (None for our own), whether it may be a module's
# method, and the code itself, so that its id is not used again.
_KNOWN: dict[tuple[int, int], tuple[Frame | None, bool, CodeType]] = {}


def here() -> tuple[Site, Any]:
    """Return the site of the MLX call being recorded, and the innermost module on the stack."""
    threads.note_use()
    stack, methods = [], []
    boundary = thread.boundary
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and frame is not boundary:
        key = id(frame.f_code), frame.f_lasti
        shown, is_method, _ = _KNOWN.get(key) or _KNOWN.setdefault(key, _describe(frame))
        if shown is not None:
            stack.append(shown)
            if is_method:
                methods.append(frame)
        frame = frame.f_back
    innermost = _first_module(methods)
    module = None if innermost is None else path_of(innermost, _first_module(methods[::-1]))
    return Site(tuple(reversed(stack)), module, thread.allowed), innermost


def _first_module(methods: list[FrameType]) -> Any:
    """Return the first `self` that is a module. Reading locals is slow, so it stops there."""
    base = module_type()
    for frame in methods if base else ():
        # Not isinstance, which would run the `__class__` of a proxy or a lazy module.
        if base and issubclass(type(owner := frame.f_locals.get("self")), base):
            return owner
    return None


def _describe(frame: FrameType) -> tuple[Frame | None, bool, CodeType]:
    code = frame.f_code
    package = str(frame.f_globals.get("__name__")).partition(".")[0]
    if is_own_module(package) or package == "runpy":
        return None, False, code
    line, end_line, column, end_column = _position(frame)
    shown = Frame(
        code.co_filename,
        line or frame.f_lineno or code.co_firstlineno,
        code.co_name,
        qualified_name=getattr(code, "co_qualname", code.co_name),
        column=column,
        end_column=end_column if end_line == line else None,
        in_mlx=package == "mlx",
    )
    # A module under construction has no place in its parent yet.
    is_method = code.co_varnames[:1] == ("self",) and code.co_name != "__init__"
    return shown, is_method, code


def _position(frame: FrameType) -> tuple[int | None, ...]:
    if sys.version_info < (3, 11):
        return None, None, None, None
    positions = itertools.islice(frame.f_code.co_positions(), frame.f_lasti // 2, None)
    line, end_line, column, end_column = next(positions)
    return line, end_line, column, end_column


# A batch may be a tuple or a dict of arrays. Anything longer is more likely the data set.
_LONGEST = 32


def variable_names() -> dict[Var, str]:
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
