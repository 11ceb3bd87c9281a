"""The Python state that a function can reach by name, to undo its changes and to name its parts."""

import functools
import inspect
import random
from collections import deque
from collections.abc import Callable, Iterator
from types import CellType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import mlx.core as mx
import numpy as np

from mlxnan import compat
from mlxnan.core.source import is_own_module

_MOST_OBJECTS = 200_000
_ABSENT = object()


class ReachableState:
    """What a function can reach now. The walk is breadth-first, for the shortest names."""

    def __init__(self, function: Any) -> None:
        self.arrays: list[tuple[str, mx.array]] = []
        self.holders: dict[str, str] = {}  # by name: the outermost tree that MLX could capture
        self.numbers: list[tuple[str, int | float]] = []
        self._containers: list[tuple[Any, Any]] = []
        self._cells: list[tuple[CellType, Any]] = []
        self._globals: list[tuple[dict[str, Any], str, Any]] = []
        self._rewinds: list[Callable[[], None]] = []
        self._save_generator(random)
        self._save_generator(np.random)
        queue = deque([("self", function)])
        seen: dict[int, Any] = {}  # holding each object keeps its id from being used again
        while queue and len(seen) < _MOST_OBJECTS:
            name, value = queue.popleft()
            if isinstance(value, (int, float)):
                self.numbers.append((name, value))
            elif id(value) not in seen:
                seen[id(value)] = value
                queue += self._parts(name, value)

    def _parts(self, name: str, value: Any) -> Iterator[tuple[str, Any]]:
        kind = type(value)
        if issubclass(kind, mx.array):
            self.arrays.append((name, value))
        elif issubclass(kind, (random.Random, np.random.RandomState, np.random.Generator)):
            self._save_generator(value)
        elif kind is FunctionType:
            yield from self._variables(value)
        elif kind is MethodType:
            yield from (("self", value.__self__), (name, value.__func__))
        elif kind is functools.partial:
            yield from ((name, value.func), (f"{name}.args", value.args), *value.keywords.items())
        elif kind in (compat.transformed_type(), mx.custom_function):
            yield from ((name, part) for part in reversed(compat.held_by(value)))
        elif is_own_module(kind.__module__):
            yield name, getattr(value, "__wrapped__", None)
        elif not issubclass(kind, (type, ModuleType)):
            yield from self._contents(name, value)

    def _save_generator(self, source: Any) -> None:
        if isinstance(source, np.random.Generator):
            bits = source.bit_generator
            self._rewinds.append(functools.partial(setattr, bits, "state", bits.state))
        elif hasattr(source, "get_state"):
            self._rewinds.append(functools.partial(source.set_state, source.get_state()))
        elif not isinstance(source, random.SystemRandom):
            self._rewinds.append(functools.partial(source.setstate, source.getstate()))

    def _contents(self, name: str, value: Any) -> Iterator[tuple[str, Any]]:
        kind = type(value)
        if issubclass(kind, (dict, list, set, deque)):
            self._containers.append((value, _copy(value)))
        is_module = issubclass(kind, dict) and callable(value)
        items = []
        if issubclass(kind, dict):
            keys = list(dict.items(value))
            items = [(f"{name}.{k}" if is_module else f"{name}[{k!r}]", item) for k, item in keys]
        elif issubclass(kind, (list, tuple)):
            items = [(f"{name}[{i}]", item) for i, item in enumerate(value)]
        holder = self.holders.get(name, f"{name}.state" if is_module else name)
        self.holders.update((part, holder) for part, _ in items)
        yield from items
        if kind.__dictoffset__:
            attributes = object.__getattribute__(value, "__dict__")
            self._containers.append((attributes, _copy(attributes)))
            yield from ((f"{name}.{key}", item) for key, item in list(attributes.items()))
            yield name, inspect.getattr_static(kind, "__call__", None)

    def _variables(self, function: FunctionType) -> Iterator[tuple[str, Any]]:
        code, namespace = function.__code__, function.__globals__
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            self._cells.append((cell, _contents_of(cell)))
            yield name, self._cells[-1][1]
        if "site-packages" not in code.co_filename:  # a library's globals are its own
            for name in _names(code):
                self._globals.append((namespace, name, namespace.get(name, _ABSENT)))
                yield name, self._globals[-1][2]

    def restore(self) -> None:
        """Put back whatever has been rebound, added or removed since the walk."""
        for rewind in self._rewinds:
            rewind()
        for now, then in self._containers:
            if list(map(id, _copy(now))) != list(map(id, then)):
                _refill(now, then)
        for cell, value in self._cells:
            if value is not _ABSENT and _contents_of(cell) is not value:
                cell.cell_contents = value
        for namespace, name, value in self._globals:
            if value is _ABSENT:
                namespace.pop(name, None)
            else:
                namespace[name] = value


def _contents_of(cell: CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:
        return _ABSENT


def _names(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names(constant)


def _copy(container: Any) -> list[Any]:
    if isinstance(container, dict):
        return [*dict.keys(container), *dict.values(container)]
    return [*container]


def _refill(container: Any, then: list[Any]) -> None:
    container.clear()
    if isinstance(container, dict):
        for key, value in zip(then, then[len(then) // 2 :], strict=False):
            container[key] = value
    elif isinstance(container, set):
        container.update(then)
    else:
        container.extend(then)
