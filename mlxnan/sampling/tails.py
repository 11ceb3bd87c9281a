"""Finds the fewest elements that fail near one extreme of a draw, and how near they must come."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

import numpy as np

from mlxnan.core.search import shortest_prefix
from mlxnan.sampling.forced_draws import ForcedDraws
from mlxnan.sampling.quantiles import WORDS, Extreme

# A run of a billion calls has less than one chance in a thousand of meeting anything rarer.
NEGLIGIBLE = 1e-12
MOST_TOGETHER = 64
_GROUPS = 32
_NARROWEST, _WIDEST = 0.5 / WORDS, 0.999


@dataclass(frozen=True, eq=False)
class Tail:
    """The step fails when all of `elements` are in the tail of this `probability`."""

    extreme: Extreme
    elements: np.ndarray
    probability: float
    is_even: bool = True  # no element was seen to fail further out than the first that was found


def probes(size: int) -> Iterator[np.ndarray]:
    """Yield sets of elements to force. All at once is not enough: a softmax cancels that."""
    groups = _groups(size)
    yield np.flatnonzero(groups == 0)
    if size > 2:
        yield np.flatnonzero(groups % 2 == 0)
    if size > 1:
        yield from (np.flatnonzero(groups % 2), np.arange(size))


def _groups(size: int) -> np.ndarray:
    """Return a group for each element, at random and evenly."""
    numbers = np.tile(np.arange(_GROUPS, dtype=np.uint8), size // _GROUPS + 1)[:size]
    return np.random.default_rng(0).permutation(numbers)


def find(forced: ForcedDraws, extreme: Extreme) -> Tail | None:
    """Return the tail that fails, or None if it takes so many elements that it is negligible."""
    if (group := _sparsest_failing(forced, extreme, 0)) is None:
        return None
    most = most_needed(forced.size, _edge(forced, extreme, group, 0))
    if (needed := needed_of(group, lambda some: forced.fails_with(extreme, some, 0), most)) is None:
        return None
    tail = Tail(extreme, needed, _edge(forced, extreme, needed, 0))
    for step in (4, 1.25):
        while tail.probability * step < _WIDEST and (wider := _wider(forced, tail, step)):
            tail = wider
    return tail


def most_needed(size: int, chance: float) -> int:
    """Return how many elements, each with that chance, can meet without it being negligible."""
    return min(MOST_TOGETHER, int(math.log(NEGLIGIBLE / size**2) / math.log(chance)))


def _wider(forced: ForcedDraws, tail: Tail, step: float) -> Tail | None:
    """Return other elements, no more in number, that fail further from the extreme."""
    extreme, probability = tail.extreme, tail.probability * step
    if (group := _sparsest_failing(forced, extreme, probability)) is None:
        return None
    fails = partial(forced.fails_with, extreme, probability=probability)
    if (needed := needed_of(group, fails, tail.elements.size)) is None:
        return None
    return Tail(extreme, needed, _edge(forced, extreme, needed, probability), False)


def _sparsest_failing(
    forced: ForcedDraws, extreme: Extreme, probability: float
) -> np.ndarray | None:
    """Return a failing set, sparse if possible, since many may hide one that fails alone."""
    fails = partial(forced.fails_with, extreme, probability=probability)

    def first_failing(groups: Iterator[np.ndarray]) -> np.ndarray | None:
        return next((group for group in groups if group.size and fails(group)), None)

    dense = first_failing(probes(forced.size))
    if dense is None or dense.size <= math.ceil(forced.size / _GROUPS):
        return dense
    groups = _groups(forced.size)
    sparse = first_failing(np.flatnonzero(groups == group) for group in range(1, _GROUPS))
    return dense if sparse is None else sparse


def needed_of(
    elements: np.ndarray, fails: Callable[[np.ndarray], bool], most: int
) -> np.ndarray | None:
    """Return a minimal failing subset by delta debugging, or None if that takes over `most`.

    It searches down from each one that it finds, because those of a row are neighbours.
    """
    rest, needed = elements, elements[:0]

    def passes_without_last(count: int) -> bool:
        return not fails(np.append(rest[:-count], needed))

    last = shortest_prefix(len(rest), lambda n: fails(elements[:n])) - 1
    while len(needed) < most:
        rest, needed = rest[:last], np.append(rest[last], needed)
        if not rest.size or fails(needed):
            return needed
        last = len(rest) - shortest_prefix(len(rest), passes_without_last)
    return None


def _edge(forced: ForcedDraws, extreme: Extreme, elements: np.ndarray, failing: float) -> float:
    """Return the greatest tail probability at which the elements fail, to a hundredth."""
    low, high = max(failing, _NARROWEST), _WIDEST
    fails = partial(forced.fails_with, extreme, elements)
    while high > low * 1.01:
        middle = math.sqrt(low * high)
        low, high = (middle, high) if fails(middle) else (low, middle)
    return max(math.sqrt(low * high), 1 / WORDS)
