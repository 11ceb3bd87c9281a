"""Searches in which every question costs a replay, and the answer is usually near the start."""

from collections.abc import Callable
from typing import TypeVar

T = TypeVar("T")


def shortest_prefix(length: int, enough: Callable[[int], bool]) -> int:
    """Return the least n of at least 1 for which `enough(n)`, given that `enough(length)`."""
    too_few, n = 0, 1
    while n < length and not enough(n):
        too_few, n = n, min(length, max(2, n * n))
    while n - too_few > 1:
        middle = (too_few + n) // 2
        too_few, n = (too_few, middle) if enough(middle) else (middle, n)
    return n


def earliest_enough(items: list[T], enough: Callable[[list[T]], bool]) -> list[T]:
    """Return the earliest items that are enough together, given that all of them are.

    Each one returned is needed. There are several when, say, two overflows meet as inf - inf.
    """
    needed: list[T] = []
    while items and not (needed and enough(needed)):
        n = shortest_prefix(len(items), lambda n: enough(items[:n] + needed))  # noqa: B023
        needed, items = [items[n - 1], *needed], items[: n - 1]
    return needed
