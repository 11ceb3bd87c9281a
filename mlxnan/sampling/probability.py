"""The chance per call that a tail makes the step fail, without waiting for it to happen.

A *trial* draws every element afresh, but sends more of them into the tail than chance would, so
that about every other trial fails. If it takes `k` elements together, failures thin out with the
`k`-th power of the share that is sent, and that leads back to the true share.
"""

import math

import numpy as np

from mlxnan.sampling import tails
from mlxnan.sampling.forced_draws import ForcedDraws
from mlxnan.sampling.tails import Tail

_ALIKE = 12  # single elements that must fail in a row for all to count as vulnerable
_MOST_TRIALS = 240
_PRECISION = 0.1  # the standard deviation of the logarithm, at which trials stop
_MOST_RATE = 8.0  # leaves hardly an element outside the tail
_SETS_COUNTED = 8


def per_call(bench: ForcedDraws, tail: Tail) -> float:
    rng = np.random.default_rng(0)
    if tail.elements.size == 1 and tail.is_even and _all_are_vulnerable(bench, tail, rng):
        return -math.expm1(bench.size * math.log1p(-tail.depth))
    return _Trials(bench, tail, rng).estimate()


def _all_are_vulnerable(bench: ForcedDraws, tail: Tail, rng: np.random.Generator) -> bool:
    singles = rng.permutation(bench.size)[:_ALIKE, None]
    return all(bench.fails_with(tail.pole, one, tail.depth * 0.8) for one in singles)


class _Trials:
    """At a *rate* r, each element is sent into the tail r times on average, and keeps its worst."""

    def __init__(self, bench: ForcedDraws, tail: Tail, rng: np.random.Generator) -> None:
        self.bench, self.pole, self.rng = bench, tail.pole, rng
        # Where elements differ, one that was not tried may fail a little further out.
        self.depth = tail.depth if tail.is_even else min(2 * tail.depth, (1 + tail.depth) / 2)
        self.together = tail.elements.size

    def estimate(self) -> float:
        rate = 0.5 / self.bench.size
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
        """One element can fail each time that it is sent. In a set it counts once."""
        return rate if self.together == 1 else -math.expm1(-rate)

    def _thinned(self, rate: float, counts: list[int | None]) -> float:
        """The share of the failures at that rate that remain at the true one."""
        ratio = self._share(-math.log1p(-self.depth)) / self._share(rate)
        return float(np.mean([0 if count is None else ratio**count for count in counts]))

    def _drawn(self, rate: float, seed: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The elements that are sent, their rungs, and a rung outside the tail for every one."""
        rng, size = np.random.default_rng(seed), self.bench.size
        times = rng.poisson(rate, size)
        sent = np.flatnonzero(times)
        inside = self.depth * (1 - rng.random(sent.size) ** (1 / times[sent]))
        outside = rng.uniform(min(self.depth * 1.01, 1), 1, size)
        rungs = self.bench.rungs
        return sent, rungs(self.pole, sent, inside), rungs(self.pole, np.arange(size), outside)

    def _fails(self, rate: float, seed: int) -> bool:
        sent, inside, rungs = self._drawn(rate, seed)
        rungs[sent] = inside
        self.bench.set(rungs, order=self.pole.order)
        return self.bench.fails()

    def _count(self, rate: float, seed: int) -> int | None:
        """How many elements a failed trial needed. None if that is too many to matter."""
        sent, inside, outside = self._drawn(rate, seed)

        def fails(some: np.ndarray) -> bool:
            rungs = outside.copy()
            rungs[sent[some]] = inside[some]
            self.bench.set(rungs, order=self.pole.order)
            return self.bench.fails()

        if not sent.size:
            return self.together
        ratio = min(self.depth / -math.expm1(-rate), 0.99)
        needed = tails.needed_of(np.arange(sent.size), fails, tails.most_needed(10, ratio))
        return None if needed is None else needed.size

    def _counts(self, rate: float) -> list[int | None]:
        seeds = (self._new_seed() for _ in range(_SETS_COUNTED * 3))
        failed = [seed for seed in seeds if self._fails(rate, seed)][:_SETS_COUNTED]
        return [self._count(rate, seed) for seed in failed] or [self.together]

    def _calibrate(self, rate: float) -> tuple[float, float]:
        """A rate, and the failures that a trial at that rate has on average.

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
