"""Remembers the captured state of a compiled function, to put it back later."""

import copy
import sys
from collections.abc import Iterable
from functools import reduce
from operator import iadd, is_
from typing import Any

import mlx.core as mx

from mlxnan import compat
from mlxnan.core import heap
from mlxnan.graph.construct import blank


class Snapshot:
    """What each list and dict of some trees holds now. It copies no array."""

    def __init__(self, *trees: Any) -> None:
        """Take trees, or a `StateView` of each, which spares the walk when many are taken."""
        self._dicts: list[dict[Any, Any]] = []
        self._lists: list[list[Any]] = []
        self._random_key: mx.array | None = None
        self.arrays: list[mx.array] = []  # of the first tree, in MLX's order
        for tree in reversed({id(tree): tree for tree in trees}.values()):
            view = tree if type(tree) is StateView else StateView(tree)
            self.arrays = view.arrays()
            self._dicts += view.dicts
            self._lists += view.lists
            if view.has_random_state:
                self._random_key = compat.random_key()
        self._copies: list[Any] = [*map(dict.copy, self._dicts), *map(list.copy, self._lists)]

    @property
    def _contents(self) -> Iterable[tuple[Any, Any]]:
        return zip([*self._dicts, *self._lists], self._copies, strict=True)

    def drop_values(self) -> None:
        """Keep only shapes and dtypes, which is all that a trace needs and holds no memory."""
        self.arrays, self._random_key = [], None
        for _, then in self._contents:
            for key, item in then.items() if isinstance(then, dict) else enumerate(then):
                if isinstance(item, mx.array):
                    then[key] = blank(item.shape, item.dtype)

    def form(self) -> "Snapshot":
        """Return a copy without the values."""
        other = copy.copy(self)
        other._copies = [then.copy() for then in self._copies]
        other.drop_values()
        return other

    def swap(self, arrays: dict[int, mx.array]) -> None:
        """Hold other arrays in the place of those with these ids."""
        self.arrays = [arrays.get(id(array), array) for array in self.arrays]
        for then in self._copies:
            for key, item in then.items() if isinstance(then, dict) else enumerate(then):
                if id(item) in arrays:
                    then[key] = arrays[id(item)]

    def restore(self) -> bool:
        """Put everything back. True if that removed entries, which only a trace can add again."""
        grown = [now for now, then in self._contents if len(now) != len(then)]
        for now, then in self._contents:
            now.clear()
            if isinstance(now, dict):
                for key, value in then.items():  # `nn.Module.update` is not dict's
                    now[key] = value
            else:
                now.extend(then)
        if self._random_key is not None:
            compat.set_random_key(self._random_key)
        if grown:
            _restart_optimizers(grown)
        return bool(grown)

    def restore_but_for_random_stream(self) -> bool:
        """Do as `restore`, but let the next draws follow the undone ones."""
        if self._random_key is None:
            return self.restore()
        key, shrank = compat.random_key(), self.restore()
        compat.set_random_key(key)
        return shrank


def _restart_optimizers(states: list[Any]) -> None:
    """Make the optimizers that own these states fill them again in their next update."""
    base = getattr(sys.modules.get("mlx.optimizers"), "Optimizer", None)
    for item in heap.instances(base) if base else ():
        if any(item.state is state for state in states):
            item.state = item.state  # the setter is what asks for a new start


class StateView:
    """Keeps live views of a tree's lists and dicts, and walks again when their form changes."""

    def __init__(self, tree: Any) -> None:
        self._tree = tree
        self._learn()

    def peek(self) -> list[Any]:
        """Return all that the known lists and dicts hold. If none of it changes, nothing has."""
        return reduce(iadd, self._views, [])

    def arrays_in(self, peeked: list[Any]) -> list[mx.array]:
        """Pick the arrays out of what `peek` returned."""
        return list(map(peeked.__getitem__, self._arrays_at))

    def arrays(self) -> list[mx.array]:
        """Return the tree's arrays, as `trees.arrays` would."""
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
