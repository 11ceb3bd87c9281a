"""Weak containers that run no Python as an entry ends.

Those of `weakref` do, and an exception that a signal handler raises there is lost.
"""

import weakref
from functools import partial
from typing import Generic, TypeVar

K = TypeVar("K")
V = TypeVar("V")


class WeakKeys(Generic[K, V]):
    """Keeps a value for each object, by identity, until the object is freed."""

    def __init__(self) -> None:
        self.entries: dict[int, tuple[weakref.ref[K], V]] = {}

    def __setitem__(self, key: K, value: V) -> None:
        self.entries[id(key)] = weakref.ref(key, partial(self.entries.pop, id(key))), value

    def __contains__(self, key: K) -> bool:
        return id(key) in self.entries

    def __getitem__(self, key: K) -> V:
        return self.entries[id(key)][1]

    def pop(self, key: K) -> V | None:
        """Remove and return the value of `key`, if it has one."""
        return self.entries.pop(id(key), (None, None))[1]

    def setdefault(self, key: K, value: V) -> V:
        """Return the value of `key`, which becomes `value` if it has none."""
        if key not in self:
            self[key] = value
        return self[key]

    def keys(self) -> list[K]:
        """Return the objects that still exist."""
        found = (reference() for reference, _ in list(self.entries.values()))
        return [key for key in found if key is not None]


class WeakValues(Generic[K, V]):
    """Keeps each value for as long as something else does."""

    def __init__(self) -> None:
        self._references: dict[K, weakref.ref[V]] = {}

    def setdefault(self, key: K, value: V) -> V:
        """Return the value of `key`, which becomes `value` if it has none."""
        if (reference := self._references.get(key)) and (found := reference()) is not None:
            return found
        self._references[key] = weakref.ref(value, partial(self._references.pop, key))
        return value
