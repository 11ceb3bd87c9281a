"""Estimates the chance per call that a draw makes the step fail, by importance sampling.

A *trial* draws every element afresh, but sends more of them into the tail than chance would, so
that about every other trial fails. If it takes `k` elements together, failures thin out with the
`k`-th power of the share that is sent, and that leads back to the true share.
"""

import functools
import math

import mlx.core as mx
import numpy as np

from mlxnan.graph.walk import walk
from mlxnan.sampling import tails
from mlxnan.sampling.forced_draws import ForcedDraws
from mlxnan.sampling.overrides import DRAWN
from mlxnan.sampling.quantiles import Extreme, nearest_indices, quantile_keys
from mlxnan.sampling.tails import Tail

_ALIKE = 12  # single elements that must fail in a row for all to count as vulnerable
_MOST_TRIALS = 240
_PRECISION = 0.1  # the standard deviation of the logarithm, at which trials stop
_MOST_RATE = 8.0  # leaves hardly an element outside the tail
_SETS_COUNTED, _DRIFT_TRIALS, _MOST_REPLAYS = 8, 200, 600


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
        if self._thinned(rate, [together]) * 1e3 < tails.NEGLIGIBLE:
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
        indices = functools.partial(self.forced.indices, self.extreme)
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
        needed = tails.needed_of(np.arange(sent.size), fails, tails.most_needed(10, ratio))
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
            needed = tails.needed_of(every, functools.partial(fails, indices), 1)
            if needed is not None:
                return Extreme(float(words[indices[needed[0]]]))
    return None
