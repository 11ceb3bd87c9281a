"""Reads the source stack, the current module and the names of arrays off the Python stack."""

import itertools
import sys
from types import CodeType, FrameType
from typing import Any

from mlxnan.core import threads
from mlxnan.core.source import Frame, is_own_module
from mlxnan.graph.modules import module_type, path_of
from mlxnan.graph.nodes import Site
from mlxnan.record.state import allowed, thread

# By code and instruction: the frame to show (None for our own), whether it may be a module's
# method, and the code itself, so that its id is not used again.
_KNOWN: dict[tuple[int, int], tuple[Frame | None, bool, CodeType]] = {}
# These run a test or a cell. A stack starts below them, as a script's does below `runpy`.
_RUNNERS = frozenset({"_pytest", "pluggy", "IPython"})
_RUNNER = Frame("", 0, "")


def here() -> tuple[Site, Any]:
    """Return the site of the MLX call being recorded, and the innermost module on the stack."""
    threads.note_use()
    stack, methods = [], []
    boundary = thread.boundary
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and frame is not boundary:
        key = id(frame.f_code), frame.f_lasti
        shown, is_method, _ = _KNOWN.get(key) or _KNOWN.setdefault(key, _describe(frame))
        if shown is _RUNNER:
            break
        if shown is not None:
            stack.append(shown)
            if is_method:
                methods.append(frame)
        frame = frame.f_back
    innermost = _first_module(methods)
    module = None if innermost is None else path_of(innermost, _first_module(methods[::-1]))
    return Site(tuple(reversed(stack)), module, allowed.get()), innermost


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
    if package in _RUNNERS:
        return _RUNNER, False, code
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
