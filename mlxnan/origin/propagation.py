"""Taint tracking that asks each op what passes through it, and so needs no rule for any op.

To *heal* an element is to put a finite value in its place. The invariant of every replay here:
each tap holds the array that was observed, and each of its bad elements is healed unless it is a
chosen source, or the op makes it bad again from the operands that it got in this replay. So a
healed value travels through one op at most, and cannot start a fault of its own further on.

With no source, what an op still makes bad was *born* there. With some births as the sources,
what stays bad is what they cause.
"""

import copy
from collections.abc import Container, Iterable, Iterator
from dataclasses import dataclass, field, replace

import mlx.core as mx
import numpy as np

from mlxnan.checks import masks
from mlxnan.checks.masks import Masks
from mlxnan.replay.tapped_run import TappedRun

# Healed values are first near 0.5. The others are for ops that fail on that, such as `arccosh`.
_SCALES = (1.0, 4.0, 1e-3)


class _Healer:
    """Gives finite values in place of bad ones, as views of a few shared buffers."""

    def __init__(self, tapped: TappedRun) -> None:
        self._tapped = tapped
        self._buffers: dict[tuple[mx.Dtype, float], mx.array] = {}
        self._fillers: dict[tuple[tuple[int, ...], mx.Dtype, float], mx.array] = {}

    def healed(self, i: int, value: mx.array, scale: float) -> mx.array:
        filler = self._filler(value, scale)
        return filler if i in self._tapped.all_nan else mx.where(masks.bad(value), filler, value)

    def replaced(self, i: int, value: mx.array, scale: float) -> mx.array:
        """Return the tap's array with its finite elements healed as well."""
        return self._filler(value, scale) if masks.is_float(value) else value

    def _filler(self, like: mx.array, scale: float) -> mx.array:
        """Return uneven values, so that a healed matrix is not singular, nor a row constant."""
        key = tuple(like.shape), like.dtype, scale
        if key not in self._fillers:
            if key[1:] not in self._buffers or self._buffers[key[1:]].size < like.size:
                noise = np.random.default_rng(0).uniform(0.3, 0.7, 1021).astype(np.float32)
                tile = (mx.array(noise) * scale).astype(like.dtype)
                self._buffers[key[1:]] = mx.tile(tile, like.size // tile.size + 1)
            self._fillers[key] = self._buffers[key[1:]][: like.size].reshape(like.shape)
        return self._fillers[key]


@dataclass(frozen=True)
class _Rules:
    """Which elements may be non-finite in one replay."""

    sources: Masks = field(default_factory=dict)  # these are, whatever their op gives
    closed: Masks = field(default_factory=dict)  # these are not, unless they are sources
    spurious: Masks = field(default_factory=dict)  # Inf that the healed values themselves cause
    scales: dict[int, float] = field(default_factory=dict)  # of the healed values
    replaced: frozenset[int] = frozenset()  # taps whose finite elements are healed too
    only_inf: bool = False
    stop: Container[int] = ()


class Propagation:
    """What some sources reach. `propagation[i]` is non-finite where tap `i` then is.

    A tap that no source leads to is finite, and one before which nothing is healed is as it was
    observed. Only the others need a replay. Of those it keeps the NaN and Inf of the
    results and of the taps in `keep`, so a question about any further one costs a second replay.
    """

    def __init__(
        self, tapped: TappedRun, healer: _Healer, rules: _Rules, keep: Container[int] = ()
    ):
        self._tapped, self._healer, self._rules, self._keep = tapped, healer, rules, keep
        downstream = tapped.descendants(rules.sources, tapped.bad)
        self._reached = {i for i in downstream if i not in rules.stop}
        self._whole = self._as_observed()
        self._same: dict[int, int] = {}  # taps that only repeat another, and the first of them
        edited = rules.sources, rules.closed, rules.scales, rules.replaced, rules.stop
        for i in sorted(tapped.bad & tapped.repeats.keys()):
            if not any(i in taps for taps in edited):
                self._same[i] = self._same.get(tapped.repeats[i], tapped.repeats[i])
        self._followed: set[int] = set()
        self._carrying: set[int] = set()
        self._kept: dict[int, mx.array] = {}

    def __getitem__(self, i: int) -> mx.array:
        layout, source = self._tapped.layouts[i], self._same.get(i, i)
        if not self.carrying([i]):
            return mx.broadcast_to(mx.zeros((), layout.dtype), layout.shape)
        if source in self._whole:
            return self._tapped.values.marks(i)
        if source not in self._kept:
            self._follow(self._carrying - self._kept.keys(), keep=self._tapped.bad)
        return self._kept[source]

    def carrying(self, taps: Iterable[int]) -> set[int]:
        """Return those of the taps that have a non-finite element."""
        sources = {i: self._same.get(i, i) for i in taps}
        if any(self._needs_replay(i) and i not in self._followed for i in sources.values()):
            self._follow(self._reached - self._followed, self._keep)
        return {i for i, s in sources.items() if s in self._whole or s in self._carrying}

    def follow_to(self, taps: Iterable[int]) -> None:
        """Replay only as far as these taps, for a caller who may ask about no later one."""
        self._follow(self._tapped.ancestors(taps, self._reached) - self._followed, self._keep)

    def given(self, taps: Iterable[int]) -> dict[int, mx.array]:
        """Return what the ops gave for these taps before any healing, where that is not finite."""
        found: dict[int, mx.array] = {}
        for piece in self._replay(set(taps), as_given=True):
            found |= masks.marks({i: piece[i] for i in self._tapped.nonfinite(piece)})
        return found

    def _as_observed(self) -> set[int]:
        tapped, rules = self._tapped, self._rules
        both = rules.closed.keys() & rules.sources.keys()
        healed = rules.closed.keys() - both
        healed |= masks.nonempty({i: rules.closed[i] & ~rules.sources[i] for i in both}).keys()
        healed |= (tapped.bad - self._reached) | rules.replaced
        if rules.only_inf:
            healed |= tapped.with_nan
        return self._reached - tapped.descendants(healed, tapped.bad)

    def _needs_replay(self, i: int) -> bool:
        return i in self._reached and i not in self._whole and i not in self._same

    def _follow(self, taps: set[int], keep: Container[int]) -> None:
        if not (taps := set(filter(self._needs_replay, taps))):
            return
        results = set(self._tapped.results.values())
        kept = {self._same.get(i, i) for i in self._reached if i in keep or i in results}
        for piece in self._replay(taps):
            self._carrying |= (carrying := self._tapped.nonfinite(piece))
            self._kept |= masks.marks({i: piece[i] for i in carrying & kept})
        self._followed |= taps

    def _replay(self, taps: set[int], as_given: bool = False) -> Iterator[dict[int, mx.array]]:
        changed = (self._tapped.bad | self._rules.replaced) - self._whole
        return self._tapped.rerun_pinned(taps, changed, self._pinned, as_given)

    def _pinned(self, i: int, given: mx.array, value: mx.array) -> mx.array:
        """Return the array that the invariant puts at a tap whose op gave `given`."""
        if i in self._same:
            return given
        rules = self._rules
        heal = self._healer.replaced if i in rules.replaced else self._healer.healed
        array = heal(i, value, rules.scales.get(i, _SCALES[0]))
        if i not in self._reached:
            return array
        passes = masks.inf(given) if rules.only_inf else masks.bad(given)
        if i not in self._tapped.all_nan:
            passes &= masks.bad(value)
        if i in rules.spurious:
            passes &= ~(rules.spurious[i] & masks.inf(given))
        if i in rules.closed:
            passes &= ~rules.closed[i]
        array = mx.where(passes, given, array)
        return mx.where(rules.sources[i], value, array) if i in rules.sources else array


class Propagator:
    """Makes propagations. `born` holds the elements that are bad even with healed operands."""

    def __init__(self, tapped: TappedRun) -> None:
        self.tapped = tapped
        self._healer = _Healer(tapped)
        self._rules = _Rules()
        self.born = self._find_births()

    def propagate(
        self,
        sources: Masks,
        barriers: Masks | None = None,
        only_inf: bool = False,
        stop: Container[int] = (),
        keep: Container[int] = (),
    ) -> Propagation:
        """Let the `sources` be non-finite. No other element passes a birth, barrier or `stop`."""
        closed = masks.merge(self.born, barriers or {})
        rules = replace(self._rules, sources=sources, closed=closed, only_inf=only_inf, stop=stop)
        return Propagation(self.tapped, self._healer, rules, keep)

    def without_birth(self, i: int) -> "Propagator":
        """Return a copy in which a tap's op has harmless operands, and can only pass values on."""
        other = copy.copy(self)
        other.born = {j: mask for j, mask in self.born.items() if j != i}
        other._rules = replace(self._rules, replaced=frozenset(self.tapped.parents[i]))
        return other

    def conversions(self, sources: Masks) -> Masks:
        """Return the elements at which an Inf from `sources` becomes NaN."""
        tapped = self.tapped
        if not tapped.with_nan:
            return {}
        marks = tapped.values.marks
        infinite = tapped.with_inf.intersection(sources)
        sources = masks.nonempty({i: sources[i] & masks.inf(marks(i)) for i in infinite})
        reached = tapped.descendants(sources, tapped.bad) & tapped.with_nan
        if not (candidates := [i for i in reached if tapped.parents[i] and self._can_be_born(i)]):
            return {}
        given = self.propagate(sources, only_inf=True).given(candidates)
        nans = {i: masks.nan(x) & ~self.born.get(i, mx.array(False)) for i, x in given.items()}
        tapped.values.mark(nans := masks.nonempty(nans))
        return masks.nonempty({i: mask & masks.nan(marks(i)) for i, mask in nans.items()})

    def _can_be_born(self, i: int) -> bool:
        return i not in self.tapped.repeats and not self.tapped.taps[i].is_copy

    def _find_births(self) -> Masks:
        tapped = self.tapped
        possible = list(filter(self._can_be_born, tapped.bad))
        mixed = [i for i in possible if not tapped.bad.isdisjoint(tapped.parents[i])]
        own, spurious = self._ask(mixed, {})
        for scale in _SCALES[1:]:
            if fewer := self._fewer_with(scale, own):
                self._rules = _Rules(scales=self._rescaled(fewer, scale))
                own, spurious = self._ask(mixed, self._rules.scales)
        self._rules = replace(self._rules, spurious=spurious)
        first = set(possible).difference(mixed)
        return own | masks.nonempty({i: masks.bad(tapped.values.marks(i)) for i in first})

    def _ask(self, taps: list[int], scales: dict[int, float]) -> tuple[Masks, Masks]:
        """Heal the taps' operands. Return the elements that stay as bad, and spurious Infs."""
        own: Masks = {}
        spurious: Masks = {}
        if not taps:
            return own, spurious
        found = Propagation(self.tapped, self._healer, _Rules(scales=scales)).given(taps)
        self.tapped.values.mark(found)
        for i, given in found.items():
            value = self.tapped.values.marks(i)
            own[i] = masks.bad(value) & masks.nan(given) | masks.inf(value) & masks.bad(given)
            spurious[i] = masks.inf(given) & masks.nan(value)
        return masks.nonempty(own), masks.nonempty(spurious)

    def _fewer_with(self, scale: float, own: Masks) -> list[int]:
        """Return the births that shrink with other healed values, and so came from the healing."""
        again = self._ask(list(own), self._rescaled(own, scale))[0]
        return [i for i in own if i not in again or masks.count(again[i]) < masks.count(own[i])]

    def _rescaled(self, taps: Iterable[int], scale: float) -> dict[int, float]:
        parents = (parent for i in taps for parent in self.tapped.parents[i])
        return self._rules.scales | dict.fromkeys(parents, scale)
