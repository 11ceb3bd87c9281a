"""Searches one pole of a draw for the fewest elements that make the step fail, and how near to
the pole they must come."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np

from mlxnan.core.search import shortest_prefix
from mlxnan.sampling.forced_draws import ForcedDraws
from mlxnan.sampling.quantiles import WORDS, Extreme

# A run of a billion calls has less than one chance in a thousand of meeting anything rarer.
NEGLIGIBLE = 1e-12
MOST_TOGETHER = 64
_GROUPS = 32
_LEAST_DEPTH, _MOST_DEPTH = 0.5 / WORDS, 0.999


@dataclass(frozen=True, eq=False)
class Tail:
    """The step fails when all of `elements` are within `depth` of the pole."""

    pole: Extreme
    elements: np.ndarray
    depth: float
    is_even: bool = True  # no element was seen to fail further out than the first that was found


def probes(size: int) -> Iterator[np.ndarray]:
    """Sets of elements to force. Forcing all at once is not enough: a softmax cancels that."""
    groups = _groups(size)
    yield np.flatnonzero(groups == 0)
    if size > 2:
        yield np.flatnonzero(groups % 2 == 0)
    if size > 1:
        yield from (np.flatnonzero(groups % 2), np.arange(size))


def _groups(size: int) -> np.ndarray:
    """A group for each element, at random and evenly."""
    numbers = np.tile(np.arange(_GROUPS, dtype=np.uint8), size // _GROUPS + 1)[:size]
    return np.random.default_rng(0).permutation(numbers)


def find(bench: ForcedDraws, pole: Extreme) -> Tail | None:
    """None if this pole is safe, or harms only when a negligible number of elements meet there."""
    if (group := _sparsest_failing(bench, pole, 0)) is None:
        return None
    most = most_needed(bench.size, _edge(bench, pole, group, 0))
    if (needed := needed_of(group, lambda some: bench.fails_with(pole, some, 0), most)) is None:
        return None
    tail = Tail(pole, needed, _edge(bench, pole, needed, 0))
    for step in (4, 1.25):
        while tail.depth * step < _MOST_DEPTH and (wider := _wider(bench, tail, step)):
            tail = wider
    return tail


def most_needed(size: int, chance: float) -> int:
    """How many elements, each with that chance, can meet without it being negligible."""
    return min(MOST_TOGETHER, int(math.log(NEGLIGIBLE / size**2) / math.log(chance)))


def _wider(bench: ForcedDraws, tail: Tail, step: float) -> Tail | None:
    """Other elements, no more in number, that fail further from the pole."""
    pole, depth = tail.pole, tail.depth * step
    if (group := _sparsest_failing(bench, pole, depth)) is None:
        return None
    needed = needed_of(group, lambda some: bench.fails_with(pole, some, depth), tail.elements.size)
    return None if needed is None else Tail(pole, needed, _edge(bench, pole, needed, depth), False)


def _sparsest_failing(bench: ForcedDraws, pole: Extreme, depth: float) -> np.ndarray | None:
    """Many forced elements may fail together, and so hide one that fails alone."""

    def first_failing(groups: Iterator[np.ndarray]) -> np.ndarray | None:
        return next((g for g in groups if g.size and bench.fails_with(pole, g, depth)), None)

    dense = first_failing(probes(bench.size))
    if dense is None or dense.size <= math.ceil(bench.size / _GROUPS):
        return dense
    groups = _groups(bench.size)
    sparse = first_failing(np.flatnonzero(groups == group) for group in range(1, _GROUPS))
    return dense if sparse is None else sparse


def needed_of(
    elements: np.ndarray, fails: Callable[[np.ndarray], bool], most: int
) -> np.ndarray | None:
    """Some of the elements that still fail, none of them spare. None if that takes over `most`.

    It searches down from each one that it finds, because those of a row are neighbours.
    """
    rest, needed = elements, elements[:0]
    last = shortest_prefix(len(rest), lambda n: fails(elements[:n])) - 1
    while len(needed) < most:
        rest, needed = rest[:last], np.append(rest[last], needed)
        if not rest.size or fails(needed):
            return needed
        last = len(rest) - shortest_prefix(len(rest), _dropping(rest, needed, fails))
    return None


def _dropping(
    rest: np.ndarray, needed: np.ndarray, fails: Callable[[np.ndarray], bool]
) -> Callable[[int], bool]:
    return lambda count: not fails(np.append(rest[:-count], needed))


def _edge(bench: ForcedDraws, pole: Extreme, elements: np.ndarray, failing: float) -> float:
    """The greatest depth at which the elements fail, to a hundredth."""
    low, high = max(failing, _LEAST_DEPTH), _MOST_DEPTH
    while high > low * 1.01:
        middle = math.sqrt(low * high)
        low, high = (middle, high) if bench.fails_with(pole, elements, middle) else (low, middle)
    return max(math.sqrt(low * high), 1 / WORDS)
