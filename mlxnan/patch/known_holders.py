"""Remembers what held MLX's functions at the last patch, so that the next needs no heap search."""

import gc
import sys
import weakref
from collections.abc import Callable
from types import CellType, FunctionType
from typing import Any

_SCALARS = frozenset({bool, int, float, str, type(None)})


class KnownHolders:
    """The holders that one search found. It keeps none of the program's data alive."""

    def __init__(self, holders: list[Any], functions: set[int]) -> None:
        """Take the holders, and the ids of MLX's functions."""
        self._functions = functions
        self._references = list(map(self._reference, holders))

    def get(self) -> list[Any] | None:
        """Return the holders, or None if one is gone or could not be kept."""
        found = [reference() for reference in self._references]
        return None if any(holder is None for holder in found) else found

    def _reference(self, holder: Any) -> Callable[[], Any]:
        if type(holder).__weakrefoffset__:
            return weakref.ref(holder)
        name = holder.get("__name__") if type(holder) is dict else None
        if type(name) is str and _globals_of(name) is holder:
            return lambda: _globals_of(name)
        return (lambda: holder) if self._is_small(holder, depth=2) else lambda: None

    def _is_small(self, item: Any, depth: int) -> bool:
        kind = type(item)
        if kind in _SCALARS or id(item) in self._functions or issubclass(kind, type):
            return True
        if kind in (dict, list, set, tuple, CellType):
            parts = gc.get_referents(item)
            if not depth or (kind is not tuple and any(part is None for part in parts)):
                return False  # data may yet take the place of a None
            return all(self._is_small(part, depth - 1) for part in parts)
        if kind is FunctionType:
            return item.__closure__ is None and self._is_small(item.__defaults__, 1)
        return any(item is value for value in (_globals_of("mlx.nn") or {}).values())


def _globals_of(name: str) -> dict[str, Any] | None:
    module = sys.modules.get(name)
    return vars(module) if type(module) is type(sys) else None
