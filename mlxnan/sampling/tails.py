"""The tails of a draw that make the step fail, and the chance per call of meeting them.

`find` gives the fewest elements that fail near one extreme, and how near they must come.
`per_call` estimates the chance of that by importance sampling.

A *trial* draws every element afresh, but sends more of them into the tail than chance would, so
that about every other trial fails. If it takes `k` elements together, failures thin out with the
`k`-th power of the share that is sent, and that leads back to the true share.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

import mlx.core as mx
import numpy as np

from mlxnan.core.search import shortest_prefix
from mlxnan.graph.walk import walk
from mlxnan.sampling.forced_draws import ForcedDraws
from mlxnan.sampling.overrides import DRAWN
from mlxnan.sampling.quantiles import WORDS, Extreme, nearest_indices, quantile_keys

# A run of a billion calls has less than one chance in a thousand of meeting anything rarer.
NEGLIGIBLE = 1e-12
MOST_TOGETHER = 64
_GROUPS = 32
_NARROWEST, _WIDEST = 0.5 / WORDS, 0.999
_ALIKE = 12  # single elements that must fail in a row for all to count as vulnerable
_MOST_TRIALS = 240
_PRECISION = 0.1  # the standard deviation of the logarithm, at which trials stop
_MOST_RATE = 8.0  # leaves hardly an element outside the tail
_SETS_COUNTED, _DRIFT_TRIALS, _MOST_REPLAYS = 8, 200, 600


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


def per_call(forced: ForcedDraws, tail: Tail) -> float:
    """Return the chance that one call has enough elements in the tail to fail."""
    rng = np.random.default_rng(0)
    if tail.elements.size == 1 and tail.is_even and _all_are_vulnerable(forced, tail, rng):
        return -math.expm1(forced.size * math.log1p(-tail.probability))
    return _Trials(forced, tail, rng).estimate()


def _all_are_vulnerable(forced: ForcedDraws, tail: Tail, rng: np.random.Generator) -> bool:
    singles = rng.permutation(forced.size)[:_ALIKE, None]
    return all(forced.fails_with(tail.extreme, one, tail.probability * 0.8) for one in singles)


class _Trials:
    """At a *rate* r, each element is sent into the tail r times on average, and keeps its worst."""

    def __init__(self, forced: ForcedDraws, tail: Tail, rng: np.random.Generator) -> None:
        self.forced, self.extreme, self.rng = forced, tail.extreme, rng
        # Where elements differ, one that was not tried may fail a little further out.
        wider = min(2 * tail.probability, (1 + tail.probability) / 2)
        self.probability = tail.probability if tail.is_even else wider
        self.together = tail.elements.size

    def estimate(self) -> float:
        rate = 0.5 / self.forced.size
        while not self._fails(rate, seed := self._new_seed()):
            if (rate := rate * 1.5) > _MOST_RATE * 1.5:
                return 0
        # What the program drew may have done part of the work, so the count is taken anew.
        if (together := self._count(rate, seed)) is None:
            return 0
        self.together = together
        if self._thinned(rate, [together]) * 1e3 < NEGLIGIBLE:
            return 0
        rate, expected = self._calibrate(rate)
        counts: list[int | None] = self._counts(rate) if together > 1 else [1]
        return -math.expm1(-expected * self._thinned(rate, counts))

    def _new_seed(self) -> int:
        return int(self.rng.integers(1 << 62))

    def _share(self, rate: float) -> float:
        """Return the share that is sent. One element can fail each time; in a set, only once."""
        return rate if self.together == 1 else -math.expm1(-rate)

    def _thinned(self, rate: float, counts: list[int | None]) -> float:
        """Return the share of the failures at that rate that remain at the true one."""
        ratio = self._share(-math.log1p(-self.probability)) / self._share(rate)
        return float(np.mean([0 if count is None else ratio**count for count in counts]))

    def _drawn(self, rate: float, seed: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return the sent elements, their indices, and an index outside the tail for all."""
        rng, size = np.random.default_rng(seed), self.forced.size
        times = rng.poisson(rate, size)
        sent = np.flatnonzero(times)
        inside = self.probability * (1 - rng.random(sent.size) ** (1 / times[sent]))
        outside = rng.uniform(min(self.probability * 1.01, 1), 1, size)
        indices = partial(self.forced.indices, self.extreme)
        return sent, indices(sent, inside), indices(np.arange(size), outside)

    def _fails(self, rate: float, seed: int) -> bool:
        sent, inside, indices = self._drawn(rate, seed)
        indices[sent] = inside
        return self.forced.fails_at(indices, order=self.extreme.order)

    def _count(self, rate: float, seed: int) -> int | None:
        """Return how many elements a failed trial needed, or None if too many to matter."""
        sent, inside, outside = self._drawn(rate, seed)

        def fails(some: np.ndarray) -> bool:
            indices = outside.copy()
            indices[sent[some]] = inside[some]
            return self.forced.fails_at(indices, order=self.extreme.order)

        if not sent.size:
            return self.together
        ratio = min(self.probability / -math.expm1(-rate), 0.99)
        needed = needed_of(np.arange(sent.size), fails, most_needed(10, ratio))
        return None if needed is None else needed.size

    def _counts(self, rate: float) -> list[int | None]:
        seeds = (self._new_seed() for _ in range(_SETS_COUNTED * 3))
        failed = [seed for seed in seeds if self._fails(rate, seed)][:_SETS_COUNTED]
        return [self._count(rate, seed) for seed in failed] or [self.together]

    def _calibrate(self, rate: float) -> tuple[float, float]:
        """Return a rate, and the failures that a trial at that rate has on average.

        Each trial runs at the rate that the likelihood of all before it makes the most telling.
        """
        # Aim lower for sets: a draw may hold only one, and its failures are then not Poisson.
        aim, power = (1.2, 1) if self.together == 1 else (0.5, self.together)
        first = self._share(rate)
        scales = np.linspace(-8, 8, 641)  # the logarithm of the average at the first rate
        likelihood = np.zeros_like(scales)
        for _ in range(_MOST_TRIALS):
            averages = np.exp(scales) * (self._share(rate) / first) ** power
            failed = self._fails(rate, self._new_seed())
            likelihood += np.log(-np.expm1(-averages)) if failed else -averages
            weights = np.exp(likelihood - likelihood.max())
            mean = float(np.average(scales, weights=weights))
            rate = self._rate(first * (aim / math.exp(mean)) ** (1 / power))
            if np.average((scales - mean) ** 2, weights=weights) < _PRECISION**2:
                break
        return rate, math.exp(mean) * (self._share(rate) / first) ** power

    def _rate(self, share: float) -> float:
        rate = share if self.together == 1 else -math.log1p(-min(share, 1 - 1e-9))
        return min(rate, _MOST_RATE)


def affordable_replays(forced: ForcedDraws) -> int:
    """Return under a second's worth, judged by the step's size so that every run agrees."""
    graph = forced.oracle.graph
    elements = forced.size + sum(held.array.size for held in graph.inputs.values())
    work = sum(1 for _ in walk(graph.nodes)) * (1 + elements / 10_000)
    return min(_MOST_REPLAYS, int(5000 / work))


def drift(forced: ForcedDraws, extreme: Extreme) -> float:
    """Return the chance that all elements together lean far enough towards an end.

    Each element's quantile is that of a normal number. Trials shift those numbers until half of
    them fail, and weigh each failure by how much likelier the shift made it.
    """
    rng, every = np.random.default_rng(0), np.arange(forced.size)

    def fails(normals: np.ndarray) -> bool:
        probabilities = np.array(0.5 - 0.5 * mx.erf(mx.array(normals / math.sqrt(2))), np.float64)
        return forced.fails_with(extreme, every, probabilities)

    shift, most = 0.0, 8 / math.sqrt(forced.size)  # beyond that, the chance is negligible
    if not fails(rng.normal(most, size=forced.size)):
        return 0
    for step in range(1, 25):
        failed = fails(rng.normal(shift, size=forced.size))
        shift = min(max(shift + most / (step + 1) * (-1 if failed else 1), 0), most)
    total = 0.0
    for _ in range(_DRIFT_TRIALS):
        if fails(normals := rng.normal(shift, size=forced.size)):
            total += math.exp(forced.size * shift**2 / 2 - shift * normals.sum())
    return min(total / _DRIFT_TRIALS, 1)


def inner_extreme(forced: ForcedDraws) -> Extreme | None:
    """Return an integer between the ends that fails. Each is tried once, if that is affordable."""
    values = forced.first.values
    if values is None or not mx.issubdtype(values.dtype, mx.integer):
        return None
    _, starts, counts = np.unique(np.array(values), return_index=True, return_counts=True)
    words = quantile_keys().words
    inner = nearest_indices((words[starts] + words[starts + counts - 1]) / 2)[1:-1]

    def fails(indices: np.ndarray, some: np.ndarray) -> bool:
        chosen = np.full(forced.size, DRAWN, np.int32)
        chosen[some] = indices[some]
        return forced.fails_at(chosen)

    every = np.arange(forced.size)
    for start in range(0, len(inner), forced.size)[: affordable_replays(forced)]:
        indices = np.resize(inner[start : start + forced.size], forced.size)
        if fails(indices, every):
            needed = needed_of(every, partial(fails, indices), 1)
            if needed is not None:
                return Extreme(float(words[indices[needed[0]]]))
    return None
