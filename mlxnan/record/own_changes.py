"""Tells what one run of some Python has changed from what others changed meanwhile.

Nothing can pause other threads or signal handlers. But Python's profile hook shows which code a
run executes and which methods it calls, and that code spells the names that it assigns.
"""

import dis
import sys
from collections import defaultdict, deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cached_property
from itertools import islice
from types import CodeType, FrameType, ModuleType
from typing import Any

import numpy as np

_ASSIGNING = frozenset(
    f"{verb}_{place}" for verb in ("STORE", "DELETE") for place in ("ATTR", "GLOBAL", "DEREF")
)
_SUBSCRIPTING = ("STORE_SUBSCR", "DELETE_SUBSCR")
_MUTATING = frozenset(
    """add append appendleft clear discard extend extendleft insert pop popitem popleft remove
    reverse rotate setdefault sort update""".split()  # noqa: SIM905
)


class OwnChanges:
    """What the profile hook saw of one run."""

    def __init__(self, is_own: Callable[[FrameType], bool]) -> None:
        """Take the test of whether a frame is part of the run."""
        self.appended: dict[int, list[Any]] = defaultdict(list)  # by the id of a list or a deque
        self.mutated: set[int] = set()  # the ids of containers that another method has changed
        self._is_own = is_own
        self._ran: dict[CodeType, dict[str, Any]] = {}  # with its globals

    @contextmanager
    def observing(self) -> Iterator[None]:
        """Observe this thread for a block. It must have no profiler."""
        try:
            sys.setprofile(self._see)
            yield
        finally:
            sys.setprofile(None)

    def _see(self, frame: FrameType, event: str, function: Any) -> None:
        if event == "call":
            if frame.f_code not in self._ran and self._is_own(frame):
                self._ran[frame.f_code] = frame.f_globals
        elif event == "c_return" and frame.f_code in self._ran and function.__name__ in _MUTATING:
            container: Any = getattr(function, "__self__", None)
            if issubclass(type(container), (dict, list, set, deque)) and self._is_own(frame):
                if function.__name__ == "append":
                    self.appended[id(container)] += islice(reversed(container), 1)
                else:
                    self.mutated.add(id(container))

    @cached_property
    def named(self) -> set[str]:
        """The names and the strings in the code that ran."""
        spelled = (text for code in self._ran for text in (*code.co_names, *code.co_consts))
        return {text for text in spelled if type(text) is str}

    @cached_property
    def assigned(self) -> set[str]:
        """The variables, attributes and literal keys that it assigns."""
        return {name for code in self._ran for name in _assigned_in(code)}

    def draws_from(self, module: ModuleType) -> bool:
        """Return whether it names a module of random functions, or one of those functions."""
        own = {id(module), *(id(getattr(module, name)) for name in module.__all__)}
        for code, namespace in self._ran.items():
            named = {id(namespace.get(name)) for name in code.co_names}
            by_numpy = module is np.random and id(np) in named and "random" in code.co_names
            if by_numpy or not own.isdisjoint(named):
                return True
        return False


def _assigned_in(code: CodeType) -> Iterator[str]:
    lines = {offset: line for start, end, line in code.co_lines() for offset in range(start, end)}
    strings: dict[int | None, list[str]] = defaultdict(list)
    by_key = set()
    for each in dis.get_instructions(code):
        if each.opname in _ASSIGNING:
            yield each.argval
        elif each.opname in _SUBSCRIPTING or each.argval == "setattr":
            by_key.add(lines.get(each.offset))
        elif each.opname == "LOAD_CONST" and type(each.argval) is str:
            strings[lines.get(each.offset)].append(each.argval)
    yield from (text for line in by_key for text in strings[line])
