"""Finds the places that took an MLX function before it was patched, and swaps it there too.

`from mlx.core import exp`, `self.act = mx.tanh` and `partial(mx.maximum, 0)` all hold the original.
"""

import functools
import gc
from collections.abc import Callable, Iterator
from types import CellType, FunctionType
from typing import Any

Setter = Callable[[Any], None]
_OUR_OWN = "mlxnan"


def rebind(swaps: list[tuple[Any, Any]]) -> Callable[[], None]:
    """Replace each old object by its new one wherever possible, and return what undoes that."""
    new_for = {id(old): new for old, new in swaps}
    changes = _changes(new_for, [old for old, _ in swaps], ignore=[swaps, *swaps])
    for _, put, _, new in changes:
        put(new)

    def undo() -> None:
        for get, put, old, new in reversed(changes):
            if get() is new:  # or else the program has put something else there
                put(old)

    return undo


def _changes(
    new_for: dict[int, Any], olds: list[Any], ignore: list[Any]
) -> list[tuple[Callable[[], Any], Setter, Any, Any]]:
    skipped = {id(olds), *map(id, ignore), *(id(vars(new)) for new in new_for.values())}
    skipped |= set(map(id, new_for.values()))
    everything = gc.get_objects()
    holders = [h for h in gc.get_referrers(*olds) if id(h) not in skipped and h is not everything]
    # A tuple cannot change, so a changed copy replaces it in turn.
    tuples = [h for h in holders if type(h) is tuple and len(h) < len(olds)]
    for old in tuples:
        new_for[id(old)] = tuple(new_for.get(id(item), item) for item in old)
    if tuples:
        ours = {id(holders), id(tuples), id(everything)} | skipped
        holders += [h for h in gc.get_referrers(*tuples) if id(h) not in ours]
    classes = {id(_class_dict(c)): c for c in everything if issubclass(type(c), type)}
    found = []
    for holder in {id(h): h for h in holders}.values():
        for get, put in _places(classes.get(id(holder), holder)):
            if id(old := get()) in new_for:
                found.append((get, put, old, new_for[id(old)]))
    return found


def _class_dict(cls: type) -> Any:
    return next(iter(gc.get_referents(type.__dict__["__dict__"].__get__(cls))), None)


def _places(holder: Any) -> Iterator[tuple[Callable[[], Any], Setter]]:
    """A getter and a setter for each reference that `holder` keeps."""
    bind = functools.partial
    kind = type(holder)
    if issubclass(kind, dict):
        if str(dict.get(holder, "__name__")).partition(".")[0] != _OUR_OWN:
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
            yield bind(vars(holder).get, name), bind(type.__setattr__, holder, name)
    else:
        for name in _attributes(holder):
            yield bind(_attribute, holder, name), bind(object.__setattr__, holder, name)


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


def _item(items: list[Any], position: int) -> Any:
    return items[position] if position < len(items) else None


def _partial_part(bound: Any, position: int) -> Any:
    return (bound.func, bound.args)[position]


def _set_partial_part(bound: Any, position: int, value: Any) -> None:
    state = [bound.func, bound.args, bound.keywords, vars(bound)]
    state[position] = value
    bound.__setstate__(tuple(state))
