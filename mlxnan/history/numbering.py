"""Counts the steps of each model, from 1."""

from collections import Counter
from collections.abc import Callable, Hashable


class Numbering:
    """One count for each model, which goes on when layers are frozen or unfrozen."""

    def __init__(self) -> None:
        self._firsts: dict[Hashable, Hashable] = {}  # the first `Gradient.key` of each one's model
        self._counts: Counter[Hashable] = Counter()

    def last(self, key: Hashable, earlier: Callable[[], Hashable]) -> int:
        """Return the number of a model's last step. `earlier` gives a new key's old one, if any."""
        if key not in self._firsts:
            self._firsts[key] = self._firsts.get(earlier(), key)
        return self._counts[self._firsts[key]]

    def count(self, key: Hashable, earlier: Callable[[], Hashable], least: int = 0) -> int:
        """Count a step, and return its number."""
        number = max(self.last(key, earlier) + 1, least)
        self._counts[self._firsts[key]] = number
        return number
