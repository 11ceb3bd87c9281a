"""Replays that follow chosen non-finite elements, and no others, through the graph.

Every signal is pinned to the array that was observed, with its non-finite elements healed. Only
where the op makes an element non-finite again does that element stay so. Each op thus answers for
itself what passes through it, and a healed value never travels further than one op.
"""

import functools
from collections.abc import Container
from dataclasses import dataclass

import mlx.core as mx
import numpy as np

from mlxnan.diagnose import masks
from mlxnan.diagnose.masks import Masks
from mlxnan.diagnose.observation import Observation

# Healed values are first near 0.5. The others are for ops that fail on that, such as `arccosh`.
_SCALES = (1.0, 4.0, 1e-3)


@dataclass(frozen=True)
class Spread:
    """Lazy arrays for the signals that were non-finite in the observation."""

    given: dict[int, mx.array]  # what each op gave
    passed: dict[int, mx.array]  # what went on from there


class Spreader:
    """`born` holds the elements that are non-finite even when all before them are healed."""

    def __init__(self, seen: Observation) -> None:
        self.seen = seen
        self.bad: Masks = {i: masks.bad(seen.values[i]) for i in seen.bad}
        self.born: Masks = {}
        self._scale: dict[int, float] = {}
        self._healed: dict[tuple[int, float], mx.array] = {}
        self._spurious: dict[int, mx.array] = {}  # Inf that the healed values themselves cause
        self._find_births()

    def spread(
        self,
        sources: Masks,
        barriers: Masks | None = None,
        only_inf: bool = False,
        stop: Container[int] = (),
    ) -> Spread:
        """Let the `sources` be non-finite. No other element passes a birth, barrier or `stop`."""
        seen, result = self.seen, Spread({}, {})
        reached = seen.descendants(sources, seen.bad)
        closed = masks.merge(self.born, barriers or {})

        def edit(i: int, given: mx.array) -> mx.array:
            if i not in seen.bad:
                return seen.values[i]
            array = self._heal(i)
            if i in reached and i not in stop:
                passes = masks.inf(given) if only_inf else masks.bad(given)
                if i in self._spurious:
                    passes &= ~(self._spurious[i] & masks.inf(given))
                passes &= self.bad[i] & ~closed[i] if i in closed else self.bad[i]
                array = mx.where(passes, given, array)
                if i in sources:
                    array = mx.where(sources[i], seen.values[i], array)
            result.given[i], result.passed[i] = given, array
            return array

        seen.replay(edit)
        return result

    def conversions(self, sources: Masks) -> Masks:
        """The elements at which an Inf from `sources` becomes NaN."""
        seen = self.seen
        sources = masks.nonempty({i: m & masks.inf(seen.values[i]) for i, m in sources.items()})
        reached = seen.descendants(sources, seen.bad)
        candidates = [i for i in reached if seen.parents[i] and not seen.signals[i].is_copy]
        nans = masks.nonempty({i: masks.nan(seen.values[i]) for i in candidates})
        if not nans:
            return {}
        given = self.spread(sources, only_inf=True).given
        found = {i: mask & masks.nan(given[i]) for i, mask in nans.items()}
        return masks.nonempty({i: m & ~self.born.get(i, mx.array(False)) for i, m in found.items()})

    def _heal(self, i: int) -> mx.array:
        key = i, self._scale.get(i, _SCALES[0])
        if key not in self._healed:
            value = self.seen.values[i]
            self._healed[key] = mx.where(self.bad[i], _filler(value, key[1]), value)
        return self._healed[key]

    def _find_births(self) -> None:
        seen = self.seen
        possible = [i for i in seen.bad if not seen.signals[i].is_copy]
        mixed = [i for i in possible if not seen.bad.isdisjoint(seen.parents[i])]
        own = self._ask(mixed)
        for scale in _SCALES[1:]:
            own = self._ask_with(scale, own, mixed)
        self.born = own | {i: self.bad[i] for i in set(possible).difference(mixed)}

    def _ask(self, signals: list[int]) -> Masks:
        """Which elements of these signals stay as bad as they were, given healed operands?"""
        if not signals:
            return {}
        given = self.spread({}).given
        still = self.seen.nonfinite({i: given[i] for i in signals})
        values = self.seen.values
        self._spurious = masks.nonempty(
            {i: masks.inf(given[i]) & masks.nan(values[i]) for i in still}
        )
        same = {i: masks.nan(given[i]) | masks.inf(values[i]) for i in still}
        return masks.nonempty({i: masks.bad(given[i]) & self.bad[i] & same[i] for i in still})

    def _ask_with(self, scale: float, own: Masks, mixed: list[int]) -> Masks:
        """Heal with other values wherever that shows a birth to be the healed value's fault."""
        if not own:
            return own
        kept, spurious = self._scale, self._spurious

        def rescaled(signals: list[int]) -> dict[int, float]:
            return kept | {parent: scale for i in signals for parent in self.seen.parents[i]}

        self._scale = rescaled(list(own))
        again = self._ask(list(own))
        fewer = [i for i in own if i not in again or masks.count(again[i]) < masks.count(own[i])]
        self._scale, self._spurious = rescaled(fewer), spurious
        return self._ask(mixed) if fewer else own


@functools.cache
def _noise() -> np.ndarray:
    return np.random.default_rng(0).uniform(0.3, 0.7, 1021).astype(np.float32)


def _filler(like: mx.array, scale: float) -> mx.array:
    """Uneven values, so that a healed matrix is not singular and a healed row has a variance."""
    tile = (mx.array(_noise()) * scale).astype(like.dtype)
    return mx.tile(tile, like.size // tile.size + 1)[: like.size].reshape(like.shape)
