"""The Python state that a function can reach by name, to undo its changes and to name its parts."""

import functools
import inspect
import random
import threading
from collections import deque
from collections.abc import Callable, Iterator
from types import CellType, CodeType, FunctionType, MethodType, ModuleType, WrapperDescriptorType
from typing import Any

import mlx.core as mx
import numpy as np

from mlxnan import compat
from mlxnan.core.source import is_own_module
from mlxnan.record.own_changes import OwnChanges

_MOST_OBJECTS = 200_000
_ABSENT = object()


class ReachableState:
    """What a function can reach now. The walk is breadth-first, for the shortest names."""

    def __init__(self, function: Any) -> None:
        self.arrays: list[tuple[str, mx.array]] = []
        self.holders: dict[str, str] = {}  # by name: the outermost tree that MLX could capture
        self.numbers: list[tuple[str, int | float]] = []
        self.iterators: dict[int, str] = {}  # by id, those that cannot be put back
        self._root = id(function)
        self._seen: dict[int, Any] = {}  # holding each object keeps its id from being used again
        self._inner: dict[int, list[int]] = {}  # what each object holds, attributes aside
        self._attributes: dict[int, tuple[dict[str, Any], dict[str, Any]]] = {}  # now, and then
        self._containers: dict[int, list[Any]] = {}
        self._cells: list[tuple[CellType, str, Any]] = []
        self._globals: list[tuple[dict[str, Any], str, Any]] = []
        self._rewinds: dict[int, Callable[[], None]] = {}
        self._save_generator(random)
        self._save_generator(np.random)
        queue = deque([("self", function)])
        while queue and len(self._seen) < _MOST_OBJECTS:
            name, value = queue.popleft()
            if isinstance(value, (int, float)):
                self.numbers.append((name, value))
            elif id(value) not in self._seen:
                self._seen[id(value)] = value
                queue += (parts := list(self._parts(name, value)))
                self._inner[id(value)] = [id(part) for _, part in parts]
                _, attributes = self._attributes.get(id(value), (None, {}))
                queue += ((f"{name}.{key}", item) for key, item in attributes.items())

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
            self._rewinds[id(source)] = functools.partial(setattr, bits, "state", bits.state)
        elif hasattr(source, "get_state"):
            self._rewinds[id(source)] = functools.partial(source.set_state, source.get_state())
        elif not isinstance(source, random.SystemRandom):
            self._rewinds[id(source)] = functools.partial(source.setstate, source.getstate())

    def _contents(self, name: str, value: Any) -> Iterator[tuple[str, Any]]:
        kind = type(value)
        if issubclass(kind, (dict, list, set, deque)):
            self._containers[id(value)] = _copy(value)
        elif type(getattr(kind, "__next__", None)) is WrapperDescriptorType:
            self.iterators[id(value)] = name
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
            self._attributes[id(value)] = attributes, dict(attributes)
            yield name, inspect.getattr_static(kind, "__call__", None)

    def _variables(self, function: FunctionType) -> Iterator[tuple[str, Any]]:
        code, namespace = function.__code__, function.__globals__
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            self._cells.append((cell, name, _contents_of(cell)))
            yield name, self._cells[-1][2]
        if "site-packages" not in code.co_filename:  # a library's globals are its own
            for name in _names(code):
                self._globals.append((namespace, name, namespace.get(name, _ABSENT)))
                yield name, self._globals[-1][2]

    def restore(
        self,
        own: OwnChanges | None = None,
        is_traced: Callable[[mx.array], bool] = lambda array: False,
    ) -> None:
        """Put back whatever has been rebound, added or removed since the walk.

        Given a run's `own` changes, it leaves what another thread or a signal handler may have
        done. What now holds an array that `is_traced` is the run's in any case.
        """
        shared = own if threading.active_count() > 1 else None

        def is_own(name: object, value: Any) -> bool:
            if shared is None:
                return own is None or name in own.named or is_traced_in(value)
            return name in shared.assigned or is_traced_in(value)

        def is_traced_in(value: Any) -> bool:
            return any(is_traced(array) for _, array in ReachableState(value).arrays)

        for key in self._reached(own.named if own else None):
            if key in self._rewinds:
                self._rewinds[key]()
            if key in self._containers:
                now, then = self._seen[key], self._containers[key]
                if shared is None or key in shared.mutated:
                    _refill(now, then)
                elif isinstance(now, dict):
                    _put_back(now, dict(_pairs(then)), is_own)
                else:
                    _take_out(now, then, shared.appended.get(key, []), is_traced_in)
            if key in self._attributes:
                _put_back(*self._attributes[key], is_own)
        for module in random, np.random:
            if shared is None or shared.draws_from(module):
                self._rewinds[id(module)]()
        for cell, name, value in self._cells:
            now = _contents_of(cell)
            if value is not _ABSENT and now is not value and (not shared or is_own(name, now)):
                cell.cell_contents = value
        for namespace, name, value in self._globals:
            if (now := namespace.get(name, _ABSENT)) is not value and is_own(name, now):
                _rebind(namespace, name, value)

    def _reached(self, names: set[str] | None) -> set[int]:
        """Return the ids of the objects that attributes of these names lead to."""
        if names is None:
            return set(self._seen)
        found, stack = set(), [self._root]
        while stack:
            if (key := stack.pop()) not in found and key in self._seen:
                found.add(key)
                _, attributes = self._attributes.get(key, (None, {}))
                stack += self._inner[key]
                stack += (id(item) for name, item in attributes.items() if name in names)
        return found


def _put_back(
    now: dict[Any, Any], then: dict[Any, Any], is_own: Callable[[Any, Any], bool]
) -> None:
    for key in [*then, *(dict.keys(now) - then.keys())]:
        old, new = then.get(key, _ABSENT), dict.get(now, key, _ABSENT)
        if new is not old and is_own(key, new):
            _rebind(now, key, old)


def _take_out(
    now: Any, then: list[Any], appended: list[Any], is_traced_in: Callable[[Any], bool]
) -> None:
    """Remove what a run appended, and leave what others did."""
    for item in reversed(appended):
        if places := [i for i, other in enumerate([*now]) if other is item]:
            del now[places[-1]]
    earlier = set(map(id, then))
    if any(is_traced_in(item) for item in [*now] if id(item) not in earlier):
        _refill(now, then)


def _pairs(copied: list[Any]) -> Iterator[tuple[Any, Any]]:
    return zip(copied, copied[len(copied) // 2 :], strict=False)


def _rebind(namespace: dict[str, Any], name: str, value: Any) -> None:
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
        items = list(dict.items(container))  # at once, for another thread may be adding to it
        return [*(key for key, _ in items), *(value for _, value in items)]
    return [*container]


def _refill(container: Any, then: list[Any]) -> None:
    if list(map(id, _copy(container))) == list(map(id, then)):
        return
    container.clear()
    if isinstance(container, dict):
        for key, value in _pairs(then):
            container[key] = value
    elif isinstance(container, set):
        container.update(then)
    else:
        container.extend(then)
