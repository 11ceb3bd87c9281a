"""Walks over trees of arrays, in the order that MLX itself walks them."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import mlx.core as mx
import numpy as np
from mlx.core import array as Array

from mlxnan.compat import is_random_state, set_random_key

Path = tuple[Any, ...]

# Taken at import, when nothing is patched. The copy shares the data and outlives `x += 1`.
snapshot: Callable[[Array], Array] = mx.array.__copy__


_CONSTANTS = frozenset({int, float, bool, str, type(None), type(...), mx.Dtype})
PLAIN = _CONSTANTS | {Array, tuple, list, slice}  # of which MLX runs no Python


class Hole:
    """Stands in a template where an array was."""


_ARRAY = frozenset({Array})
_OF_ARRAYS: list[Any] = [((Hole,) * count, {}) for count in range(4)]


def arrays(tree: Any) -> list[Array]:
    """Return the arrays of a tree."""
    if type(tree) is Array:
        return [tree]
    found: list[Array] = []
    _collect(tree if type(tree) is tuple else (tree,), found)
    return found


def _collect(items: Iterable[Any], found: list[Array]) -> None:
    for item in items:
        if isinstance(item, Array):
            found.append(item)
        elif isinstance(item, dict):
            _collect(dict.values(item), found)
        elif isinstance(item, (list, tuple)) or is_random_state(item):
            _collect(item, found)


def with_paths(tree: Any, path: Path = ()) -> Iterator[tuple[Path, Array]]:
    """Yield the arrays of a tree, each with the keys that lead to it."""
    if isinstance(tree, Array):
        yield path, tree
    elif isinstance(tree, dict):
        for key, item in dict.items(tree):
            yield from with_paths(item, (*path, key))
    elif isinstance(tree, (list, tuple)) or is_random_state(tree):
        for key, item in enumerate(tree):
            yield from with_paths(item, (*path, key))


def names(tree: Any, *prefix: str) -> list[str]:
    """Return a dotted name for each array of a tree."""
    return [".".join(map(str, path)) for path, _ in with_paths(tree, prefix)]


def map_leaves(change: Callable[[Any], Any], tree: Any) -> Any:
    """Copy a tree into plain containers, with each leaf changed."""
    if isinstance(tree, tuple):
        items = [map_leaves(change, item) for item in tree]
        return type(tree)(*items) if hasattr(tree, "_fields") else tuple(items)
    if isinstance(tree, list):
        return [map_leaves(change, item) for item in tree]
    if isinstance(tree, dict):
        return {key: map_leaves(change, item) for key, item in dict.items(tree)}
    if isinstance(tree, slice):
        return slice(*map_leaves(change, (tree.start, tree.stop, tree.step)))
    return change(tree)


def map_arrays(change: Callable[[Array], Any], tree: Any) -> Any:
    """Copy a tree, with each array changed."""
    return map_leaves(lambda leaf: change(leaf) if isinstance(leaf, Array) else leaf, tree)


def leaves(tree: Any) -> list[Any]:
    """Return every leaf of a tree, array or not."""
    found: list[Any] = []
    map_leaves(found.append, tree)
    return found


def split(tree: Any) -> tuple[Any, list[Array]]:
    """Return a template of a tree, which nothing can change later, and the arrays that fill it."""
    found: list[Array] = []
    return _template(tree, found), found


def split_call(args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, Sequence[Array]]:
    """Do as `split` for a call. Those that take only arrays share their templates."""
    if not kwargs and len(args) < len(_OF_ARRAYS) and _ARRAY.issuperset(map(type, args)):
        return _OF_ARRAYS[len(args)], args
    found: list[Array] = []
    return (_template(args, found), _template(kwargs, found)), found


def _template(tree: Any, found: list[Array]) -> Any:
    """Do as `map_leaves` would. Each recorded op comes here, so the usual types go first."""
    kind = type(tree)
    if kind is tuple:
        items = []
        for item in tree:
            if type(item) is Array:
                found.append(item)
                items.append(Hole)
            else:
                items.append(item if type(item) in _CONSTANTS else _template(item, found))
        return tuple(items)
    if kind is dict:
        is_constant = _CONSTANTS.issuperset(map(type, tree.values()))
        return tree.copy() if is_constant else {k: _template(v, found) for k, v in tree.items()}
    if kind in _CONSTANTS or (kind is slice and _is_constant(tree)):
        return tree

    def take(leaf: Any) -> Any:
        if isinstance(leaf, Array):
            found.append(leaf)
            return Hole
        return leaf.copy() if isinstance(leaf, np.ndarray) else leaf

    return map_leaves(take, tree)


def _is_constant(item: slice) -> bool:
    return _CONSTANTS.issuperset((type(item.start), type(item.stop), type(item.step)))


def fill(template: Any, values: Iterable[Any]) -> Any:
    """Reverse `split`."""
    rest = iter(values)
    return map_leaves(lambda leaf: next(rest) if leaf is Hole else leaf, template)


def count_holes(template: Any) -> int:
    """Return how many arrays fill a template."""
    if isinstance(template, slice):
        template = template.start, template.stop, template.step
    if isinstance(template, (dict, list, tuple)):
        return sum(map(count_holes, template.values() if isinstance(template, dict) else template))
    return int(template is Hole)


def plain(template: Any) -> Any:
    """Strip a template of the program's own objects and tuple classes, which MLX only passes on."""
    if isinstance(template, dict):
        return {key: plain(item) for key, item in template.items()}
    if isinstance(template, (list, tuple)):
        return (list if isinstance(template, list) else tuple)(map(plain, template))
    return template if template is Hole or type(template) is int else None  # a vmap rule's axis


def assign(tree: Any, values: Iterator[Array]) -> Any:
    """Put other arrays into a tree's own lists and dicts, as a compiled call does."""
    if isinstance(tree, Array):
        return next(values)
    if is_random_state(tree):
        set_random_key(next(values))
    elif isinstance(tree, tuple):
        items = [assign(item, values) for item in tree]
        return type(tree)(*items) if hasattr(tree, "_fields") else tuple(items)
    elif isinstance(tree, (dict, list)):
        for key in list(tree) if isinstance(tree, dict) else range(len(tree)):
            tree[key] = assign(tree[key], values)
    return tree
