"""Finds the places that took an MLX function before it was patched, and swaps it there too.

`from mlx.core import exp`, `self.act = mx.tanh` and `partial(mx.maximum, 0)` all hold the original.
"""

import functools
import gc
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from types import CellType, FunctionType, WrapperDescriptorType
from typing import Any, NamedTuple

from mlxnan.core.source import is_own_module
from mlxnan.patch.known_holders import KnownHolders
from mlxnan.patch.stand_ins import StandIn

Setter = Callable[[Any], None]


@dataclass(slots=True)
class _Rebinding:
    get: Callable[[], Any]
    put: Setter
    old: Any
    new: Any


def rebind(stand_ins: list[StandIn]) -> Callable[[], None]:
    """Put each stand-in wherever its real function is held, and return what undoes that."""
    changes = _changes(stand_ins)
    for change in changes:
        change.put(change.new)

    def undo() -> None:
        while changes:
            change = changes.pop()
            if change.get() is change.new:  # or else the program has put something else there
                change.put(change.old)

    return undo


class _Search(NamedTuple):
    """What the last search found. It holds while no reference to a function has come or gone."""

    holders: KnownHolders
    references: list[int]  # to each function, and to each tuple among the holders
    changes: int


_searches: list[_Search] = []  # the last one


def _changes(stand_ins: list[StandIn]) -> list[_Rebinding]:
    if _searches and (changes := _as_before(stand_ins, _searches[0])) is not None:
        return changes
    _searches.clear()
    holders = _search(stand_ins)
    known = KnownHolders(holders, {id(stand_in.real) for stand_in in stand_ins})
    references, changes = _references(stand_ins, holders), _rebindings(stand_ins, holders)
    _searches.append(_Search(known, references, len(changes)))
    return changes


def _as_before(stand_ins: list[StandIn], last: _Search) -> list[_Rebinding] | None:
    holders = last.holders.get()
    if holders is None or _references(stand_ins, holders) != last.references:
        return None
    changes = _rebindings(stand_ins, holders)
    return changes if len(changes) == last.changes else None


def _references(stand_ins: list[StandIn], holders: list[Any]) -> list[int]:
    tuples = [holder for holder in holders if type(holder) is tuple]
    return list(map(sys.getrefcount, [stand_in.real for stand_in in stand_ins] + tuples))


def _search(stand_ins: list[StandIn]) -> list[Any]:
    """Return what holds a real function, or a tuple with one."""
    ours = {id(part) for stand_in in stand_ins for part in (stand_in, vars(stand_in))}
    holders = _holders(_widely_held(stand_ins), ours)
    tuples = [holder for holder in holders if type(holder) is tuple]
    holders += _holders(tuples, ours | {id(holders)})
    classes = _classes_by_dict(holders)
    return list({id(holder): classes.get(id(holder), holder) for holder in holders}.values())


def _rebindings(stand_ins: list[StandIn], holders: list[Any]) -> list[_Rebinding]:
    new_for: dict[int, Any] = {id(stand_in.real): stand_in for stand_in in stand_ins}
    # A tuple cannot change, so a changed copy replaces it in turn.
    for old in holders:
        if type(old) is tuple and not new_for.keys().isdisjoint(map(id, old)):
            new_for[id(old)] = tuple(new_for.get(id(item), item) for item in old)
    return [
        _Rebinding(get, put, get(), new_for[id(get())])
        for holder in holders
        for get, put in _places(holder)
        if id(get()) in new_for
    ]


def _widely_held(stand_ins: list[StandIn]) -> list[Any]:
    """Return the functions with more holders than the rest, since a heap search is slow."""
    counts = [sys.getrefcount(stand_in.real) for stand_in in stand_ins]
    fewest = min(counts)
    return [s.real for s, count in zip(stand_ins, counts, strict=True) if count > fewest]


def _holders(items: list[Any], ignored: set[int]) -> list[Any]:
    sought = tuple(items)  # which the call passes on as it is
    ignored = ignored | {id(items), id(sought)}
    found = gc.get_referrers(*sought) if sought else []
    return [h for h in found if id(h) not in ignored and type(h) is not _Rebinding]


def _classes_by_dict(holders: list[Any]) -> dict[int, type]:
    """Find the classes whose dicts are among `holders`: they cache attributes, so must be told."""
    dicts = [holder for holder in holders if type(holder) is dict and "__module__" in holder]
    classes = [owner for owner in _holders(dicts, set()) if issubclass(type(owner), type)]
    return {id(gc.get_referents(type.__dict__["__dict__"].__get__(c))[0]): c for c in classes}


def _places(holder: Any) -> Iterator[tuple[Callable[[], Any], Setter]]:
    """Yield a getter and a setter for each reference that `holder` keeps."""
    bind = functools.partial
    kind = type(holder)
    if issubclass(kind, dict):
        if not is_own_module(dict.get(holder, "__name__")):
            for key in list(dict.keys(holder)):
                yield bind(dict.get, holder, key), bind(dict.__setitem__, holder, key)
    elif kind is list:
        for i in range(len(holder)):
            yield bind(_item, holder, i), bind(holder.__setitem__, i)
    elif kind is functools.partial:
        for i in range(2):
            yield bind(_partial_part, holder, i), bind(_set_partial_part, holder, i)
    if issubclass(kind, type):
        for name in list(vars(holder)):
            yield bind(vars(holder).get, name), bind(_set_attribute, holder, name)
    else:
        for name in _attributes(holder):
            yield bind(_attribute, holder, name), bind(_set_attribute, holder, name)


def _attributes(holder: Any) -> list[str]:
    kind = type(holder)
    if kind is CellType:
        return ["cell_contents"]
    if kind is FunctionType:
        return ["__defaults__"]
    slots = [name for base in kind.__mro__ for name in vars(base).get("__slots__", ())]
    return [*(_attribute(holder, "__dict__") or ()), *slots]


def _attribute(holder: Any, name: str) -> Any:
    try:
        return object.__getattribute__(holder, name)
    except (AttributeError, ValueError):
        return None


def _set_attribute(holder: Any, name: str, value: Any) -> None:
    """Set an attribute through the nearest `__setattr__` written in C, skipping any in Python."""
    setters = (vars(base).get("__setattr__") for base in type(holder).__mro__)
    next(s for s in setters if isinstance(s, WrapperDescriptorType))(holder, name, value)


def _item(items: list[Any], position: int) -> Any:
    return items[position] if position < len(items) else None


def _partial_part(bound: Any, position: int) -> Any:
    return (bound.func, bound.args)[position]


def _set_partial_part(bound: Any, position: int, value: Any) -> None:
    state = [bound.func, bound.args, bound.keywords, vars(bound)]
    state[position] = value
    bound.__setstate__(tuple(state))
