"""Remembers the captured state of a compiled function, to put it back later."""

import gc
import sys
from collections.abc import Iterable
from typing import Any

import mlx.core as mx

from mlxnan import compat
from mlxnan.graph.program import blank


class Snapshot:
    """What each list and dict of some trees holds now. It copies no array."""

    def __init__(self, *trees: Any) -> None:
        self._contents: list[tuple[Any, Any]] = []
        self._random_key: mx.array | None = None
        self.arrays: list[mx.array] = []  # of the first tree, in MLX's order
        self._remember(trees[:1], self.arrays)
        self._remember([tree for tree in trees[1:] if tree is not trees[0]], [])

    def _remember(self, items: Iterable[Any], found: list[mx.array]) -> None:
        for item in items:
            if isinstance(item, mx.array):
                found.append(item)
            elif isinstance(item, dict):
                self._contents.append((item, dict.copy(item)))
                self._remember(dict.values(item), found)
            elif isinstance(item, list):
                self._contents.append((item, item[:]))
                self._remember(item, found)
            elif isinstance(item, tuple):
                self._remember(item, found)
            elif compat.is_random_state(item):
                self._random_key = compat.random_key()
                found.append(self._random_key)

    def drop_values(self) -> None:
        """Keep only shapes and dtypes, which is all that a trace needs and holds no memory."""
        self.arrays, self._random_key = [], None
        for _, then in self._contents:
            for key, item in then.items() if isinstance(then, dict) else enumerate(then):
                if isinstance(item, mx.array):
                    then[key] = blank(item.shape, item.dtype)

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
        """As `restore`. The next draws are those that follow the undone ones."""
        is_a_list = any(now is mx.random.state for now, _ in self._contents)  # in older versions
        if self._random_key is None and not is_a_list:
            return self.restore()
        key, shrank = compat.random_key(), self.restore()
        compat.set_random_key(key)
        return shrank


def _restart_optimizers(states: list[Any]) -> None:
    """An optimizer fills its state in its first update, and must now do so again."""
    base = getattr(sys.modules.get("mlx.optimizers"), "Optimizer", None)
    everything: list[Any] = gc.get_objects() if base else []
    for item in everything:
        if base and issubclass(type(item), base) and any(item.state is s for s in states):
            item.state = item.state  # the setter is what asks for a new start
