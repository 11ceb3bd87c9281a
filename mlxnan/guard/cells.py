"""Reads the arrays of captured state at every call, several times faster than a walk does."""

from itertools import chain
from operator import is_
from typing import Any

import mlx.core as mx

from mlxnan import compat
from mlxnan.graph import trees


class Cells:
    """Keeps live views of a tree's lists and dicts, and walks again when their form changes."""

    def __init__(self, tree: Any) -> None:
        self._tree = tree
        self._views: list[Any] | None = None

    def arrays(self) -> list[mx.array]:
        """As `trees.arrays`."""
        if self._views is not None:
            values = list(chain.from_iterable(self._views))
            at = values.__getitem__
            if list(map(type, values)) == self._types and all(
                map(is_, map(at, self._inner_at), self._inner)
            ):
                return list(map(at, self._arrays_at))
        self._learn()
        return trees.arrays(self._tree)

    def _learn(self) -> None:
        self._views = []
        self._types: list[type] = []
        self._inner: list[Any] = []
        self._inner_at: list[int] = []
        self._arrays_at: list[int] = []
        self._add((self._tree,))

    def _add(self, container: Any) -> None:
        assert self._views is not None
        view = dict.values(container) if isinstance(container, dict) else container
        start = len(self._types)
        # The mark between views shows an item that moves from one to the next.
        self._views += view, (Cells,)
        self._types += [*map(type, view), type]
        for position, item in enumerate(view, start):
            if isinstance(item, mx.array):
                self._arrays_at.append(position)
            elif isinstance(item, (dict, list, tuple)) or compat.is_random_state(item):
                self._inner.append(item)
                self._inner_at.append(position)
                self._add(item)
