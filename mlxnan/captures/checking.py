"""Reads JSON that may be anything. Each function raises `ValueError` on what does not fit."""

from collections.abc import Callable
from typing import Any, Generic, TypeVar

T = TypeVar("T")


def typed(value: Any, kind: type[T]) -> T:
    if type(value) is not kind:
        raise ValueError(f"expected {kind.__name__}, and got {type(value).__name__}")
    return value


def optional(value: Any, kind: type[T]) -> T | None:
    return None if value is None else typed(value, kind)


def several(values: Any, kind: type[T]) -> tuple[T, ...]:
    return tuple(typed(value, kind) for value in typed(values, list))


def count(value: Any, most: int = (1 << 31) - 1) -> int:
    if not 0 <= typed(value, int) <= most:
        raise ValueError(f"{value} is out of range")
    return int(value)


def counts(values: Any) -> tuple[int, ...]:
    return tuple(map(count, typed(values, list)))


def one_of(value: Any, *choices: str) -> Any:
    if typed(value, str) not in choices:
        raise ValueError(f"{value[:40]!r} is none of {', '.join(choices)}")
    return value


class Table(Generic[T]):
    """Entries that others refer to by position. Each is read once, when first needed."""

    def __init__(self, entries: Any, read: Callable[[Any], T]) -> None:
        self._entries, self._read = typed(entries, list), read
        self._done: dict[int, T] = {}
        self._open: set[int] = set()

    def __getitem__(self, position: Any) -> T:
        if count(position, len(self._entries) - 1) not in self._done:
            if position in self._open:
                raise ValueError("an entry contains itself")
            self._open.add(position)
            self._done[position] = self._read(self._entries[position])
        return self._done[position]

    def each(self, positions: Any) -> list[T]:
        return [self[position] for position in typed(positions, list)]

    def get(self, position: Any) -> T | None:
        return None if position is None else self[position]
