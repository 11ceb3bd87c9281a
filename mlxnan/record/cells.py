"""Reads the arrays of captured state at every call, several times faster than a walk does."""

from functools import reduce
from operator import iadd, is_
from typing import Any

import mlx.core as mx

from mlxnan import compat


class Cells:
    """Keeps live views of a tree's lists and dicts, and walks again when their form changes."""

    def __init__(self, tree: Any) -> None:
        self._tree = tree
        self._learn()

    def peek(self) -> list[Any]:
        """All that the known lists and dicts hold now. If none of it changes, nothing has."""
        return reduce(iadd, self._views, [])

    def arrays_in(self, peeked: list[Any]) -> list[mx.array]:
        return list(map(peeked.__getitem__, self._arrays_at))

    def arrays(self) -> list[mx.array]:
        """As `trees.arrays`."""
        values = self.peek()
        inner = map(values.__getitem__, self._inner_at)
        if list(map(type, values)) != self._types or not all(map(is_, inner, self._inner)):
            self._learn()
            values = self.peek()
        return self.arrays_in(values)

    def _learn(self) -> None:
        self._views: list[Any] = []
        self._types: list[type] = []
        self._inner: list[Any] = []
        self._inner_at: list[int] = []
        self._arrays_at: list[int] = []
        self._add((self._tree,))
        self.dicts = [inner for inner in self._inner if isinstance(inner, dict)]
        self.lists = [inner for inner in self._inner if isinstance(inner, list)]
        self.has_random_state = any(
            inner is mx.random.state or compat.is_random_state(inner) for inner in self._inner
        )
        self.has_tuples = any(isinstance(inner, tuple) for inner in self._inner[1:])

    def _add(self, container: Any) -> None:
        view = dict.values(container) if isinstance(container, dict) else container
        start = len(self._types)
        self._views.append(view)
        self._types += map(type, view)
        for position, item in enumerate(view, start):
            if isinstance(item, mx.array):
                self._arrays_at.append(position)
            elif isinstance(item, (dict, list, tuple)) or compat.is_random_state(item):
                self._inner.append(item)
                self._inner_at.append(position)
                self._add(item)
