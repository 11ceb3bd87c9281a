"""Reads the source stack, the current module and the names of arrays off the Python stack."""

import itertools
import sys
import weakref
from operator import attrgetter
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
_MOST_STACKS = 20_000
_MOST_MODULES = 2_000  # for one stack
_code_of, _instruction_of = attrgetter("f_code"), attrgetter("f_lasti")


class _Stack:
    """One Python stack, which a loop meets again and again, and the sites that were made of it."""

    __slots__ = ("_codes", "methods", "plain", "sites")

    def __init__(self, chain: list[FrameType]) -> None:
        self._codes = list(map(_code_of, chain))  # so that their ids are not used again
        self.methods: list[int] = []  # the frames that may be a module's, innermost first
        self.sites: dict[int, tuple[weakref.ref[Any], Site]] = {}  # by the innermost module
        shown_frames = []
        for position, frame in enumerate(chain):
            key = id(frame.f_code), frame.f_lasti
            shown, is_method, _ = _KNOWN.get(key) or _KNOWN.setdefault(key, _describe(frame))
            if shown is _RUNNER:
                break
            if shown is not None:
                shown_frames.append(shown)
                self.methods += [position] if is_method else []
        self.plain = Site(tuple(reversed(shown_frames)))


_STACKS: dict[tuple[int, ...], _Stack] = {}


def here(own_frames: int = 0) -> tuple[Site, Any]:
    """Return the site of the MLX call being recorded, and the innermost module on the stack.

    The caller may know that so many more frames are mlxnan's, which then need no look.
    """
    threads.note_use()
    chain, boundary = [], thread.boundary
    frame: FrameType | None = sys._getframe(1 + own_frames)
    while frame is not None and frame is not boundary:
        chain.append(frame)
        frame = frame.f_back
    key = (*map(id, map(_code_of, chain)), *map(_instruction_of, chain))
    if (stack := _STACKS.get(key)) is None:
        if len(_STACKS) >= _MOST_STACKS:
            _STACKS.clear()
        stack = _STACKS[key] = _Stack(chain)
    site, module = stack.plain, _first_module(chain, stack.methods)
    if module is not None:
        known = stack.sites.get(id(module))
        if known is None or known[0]() is not module or not _is_current(known[1]):
            if len(stack.sites) >= _MOST_MODULES:
                stack.sites.clear()
            path = path_of(module, _first_module(chain, stack.methods[::-1]))
            known = stack.sites[id(module)] = weakref.ref(module), Site(site.stack, path)
        site = known[1]
    return Site(site.stack, site.module, True) if allowed.get() else site, module


def _is_current(site: Site) -> bool:
    """Return False if the model that named a site's module is gone, and another may hold it now."""
    return site.module is not None and site.module.root.module() is not None


def _first_module(chain: list[FrameType], methods: list[int]) -> Any:
    """Return the first `self` that is a module. Reading locals is slow, so it stops there."""
    base = module_type()
    for position in methods if base else ():
        # Not isinstance, which would run the `__class__` of a proxy or a lazy module.
        if base and issubclass(type(owner := chain[position].f_locals.get("self")), base):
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
