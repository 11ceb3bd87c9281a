"""Replays that follow chosen non-finite elements, and no others, through the graph.

Every signal is pinned to the array that was observed, with its non-finite elements healed. Only
where the op makes an element non-finite again does that element stay so. Each op thus answers for
itself what passes through it, and a healed value never travels further than one op.
"""

import copy
from collections.abc import Container, Iterable, Iterator
from dataclasses import dataclass, field, replace

import mlx.core as mx

from mlxnan.diagnose import masks
from mlxnan.diagnose.healing import SCALES, Healer
from mlxnan.diagnose.masks import Masks
from mlxnan.diagnose.observation import Observation
from mlxnan.diagnose.piecemeal import in_pieces


@dataclass(frozen=True)
class _Rules:
    """Which elements may be non-finite in one replay."""

    sources: Masks = field(default_factory=dict)  # these are, whatever their op gives
    closed: Masks = field(default_factory=dict)  # these are not, unless they are sources
    spurious: Masks = field(default_factory=dict)  # Inf that the healed values themselves cause
    scales: dict[int, float] = field(default_factory=dict)  # of the healed values
    replaced: frozenset[int] = frozenset()  # signals whose finite elements are healed too
    only_inf: bool = False
    stop: Container[int] = ()


class Spread:
    """What some sources reach. `spread[i]` is non-finite where signal `i` then is.

    A signal that no source leads to is finite, and one before which nothing is healed is as it was
    observed. Only the others need a replay. Of those it keeps the results and the signals in
    `keep`, so a question about any further one costs a second replay.
    """

    def __init__(self, seen: Observation, healer: Healer, rules: _Rules, keep: Container[int] = ()):
        self._seen, self._healer, self._rules, self._keep = seen, healer, rules, keep
        self._reached = {
            i for i in seen.descendants(rules.sources, seen.bad) if i not in rules.stop
        }
        self._whole = self._as_observed()
        self._same: dict[int, int] = {}  # signals that only repeat another, and the first of them
        edited = rules.sources, rules.closed, rules.scales, rules.replaced, rules.stop
        for i in sorted(seen.bad & seen.repeats.keys()):
            if not any(i in signals for signals in edited):
                self._same[i] = self._same.get(seen.repeats[i], seen.repeats[i])
        self._carrying: set[int] | None = None
        self._kept: dict[int, mx.array] = {}

    def __getitem__(self, i: int) -> mx.array:
        value, source = self._seen.values[i], self._same.get(i, i)
        if not self.carrying([i]):
            return mx.broadcast_to(mx.zeros((), value.dtype), value.shape)
        if source in self._whole:
            return value
        if source not in self._kept:
            self._follow(keep=self._seen.bad)
        return self._kept[source]

    def carrying(self, signals: Iterable[int]) -> set[int]:
        """Those of the signals that have a non-finite element."""
        sources = {i: self._same.get(i, i) for i in signals}
        if self._carrying is None and any(map(self._needs_replay, sources.values())):
            self._follow(self._keep)
        return {i for i, s in sources.items() if s in self._whole or s in (self._carrying or ())}

    def given(self, signals: Iterable[int]) -> Iterator[tuple[int, mx.array]]:
        """What the ops gave for these signals, where that is not finite."""
        return self._nonfinite(self._replay(set(signals), as_given=True))

    def _as_observed(self) -> set[int]:
        seen, rules = self._seen, self._rules
        both = rules.closed.keys() & rules.sources.keys()
        healed = rules.closed.keys() - both
        healed |= masks.nonempty({i: rules.closed[i] & ~rules.sources[i] for i in both}).keys()
        healed |= (seen.bad - self._reached) | rules.replaced
        if rules.only_inf:
            healed |= seen.with_nan
        return self._reached - seen.descendants(healed, seen.bad)

    def _needs_replay(self, i: int) -> bool:
        return i in self._reached and i not in self._whole and i not in self._same

    def _follow(self, keep: Container[int]) -> None:
        results = set(self._seen.results.values())
        kept = {self._same.get(i, i) for i in self._reached if i in keep or i in results}
        carrying = set()
        for i, array in self._nonfinite(
            self._replay(set(filter(self._needs_replay, self._reached)))
        ):
            carrying.add(i)
            if i in kept:
                self._kept[i] = array
        self._carrying = carrying

    def _nonfinite(self, pending: dict[int, mx.array]) -> Iterator[tuple[int, mx.array]]:
        for piece in in_pieces(pending):
            yield from ((i, piece[i]) for i in self._seen.nonfinite(piece))

    def _replay(self, signals: set[int], as_given: bool = False) -> dict[int, mx.array]:
        seen, found = self._seen, {}

        def edit(i: int, given: mx.array) -> mx.array:
            if (i not in seen.bad and i not in self._rules.replaced) or i in self._whole:
                passed = seen.values[i]
            else:
                passed = given if i in self._same else self._pinned(i, given)
            if i in signals:
                found[i] = given if as_given else passed
            return passed

        seen.replay(edit)
        return found

    def _pinned(self, i: int, given: mx.array) -> mx.array:
        rules, value = self._rules, self._seen.values[i]
        heal = self._healer.replaced if i in rules.replaced else self._healer.healed
        array = heal(i, rules.scales.get(i, SCALES[0]))
        if i not in self._reached:
            return array
        passes = masks.inf(given) if rules.only_inf else masks.bad(given)
        if i not in self._seen.all_nan:
            passes &= masks.bad(value)
        if i in rules.spurious:
            passes &= ~(rules.spurious[i] & masks.inf(given))
        if i in rules.closed:
            passes &= ~rules.closed[i]
        array = mx.where(passes, given, array)
        return mx.where(rules.sources[i], value, array) if i in rules.sources else array


class Spreader:
    """`born` holds the elements that are non-finite even when all before them are healed."""

    def __init__(self, seen: Observation) -> None:
        self.seen = seen
        self._healer = Healer(seen)
        self._rules = _Rules()
        self.born = self._find_births()

    def spread(
        self,
        sources: Masks,
        barriers: Masks | None = None,
        only_inf: bool = False,
        stop: Container[int] = (),
        keep: Container[int] = (),
    ) -> Spread:
        """Let the `sources` be non-finite. No other element passes a birth, barrier or `stop`."""
        closed = masks.merge(self.born, barriers or {})
        rules = replace(self._rules, sources=sources, closed=closed, only_inf=only_inf, stop=stop)
        return Spread(self.seen, self._healer, rules, keep)

    def without_birth(self, i: int) -> "Spreader":
        """One in which the op of a signal has tame operands, and so can only pass values on."""
        other = copy.copy(self)
        other.born = {j: mask for j, mask in self.born.items() if j != i}
        other._rules = replace(self._rules, replaced=frozenset(self.seen.parents[i]))
        return other

    def conversions(self, sources: Masks) -> Masks:
        """The elements at which an Inf from `sources` becomes NaN."""
        seen = self.seen
        if not seen.with_nan:
            return {}
        sources = masks.nonempty({i: m & masks.inf(seen.values[i]) for i, m in sources.items()})
        reached = seen.descendants(sources, seen.bad) & seen.with_nan
        if not (candidates := [i for i in reached if seen.parents[i] and self._can_be_born(i)]):
            return {}
        found: Masks = {}
        for i, given in self.spread(sources, only_inf=True).given(candidates):
            converted = masks.nan(seen.values[i]) & masks.nan(given)
            found |= masks.nonempty({i: converted & ~self.born.get(i, mx.array(False))})
        return found

    def _can_be_born(self, i: int) -> bool:
        return i not in self.seen.repeats and not self.seen.signals[i].is_copy

    def _find_births(self) -> Masks:
        seen = self.seen
        possible = list(filter(self._can_be_born, seen.bad))
        mixed = [i for i in possible if not seen.bad.isdisjoint(seen.parents[i])]
        own, spurious = self._ask(mixed, {})
        for scale in SCALES[1:]:
            if fewer := self._fewer_with(scale, own):
                self._rules = _Rules(scales=self._rescaled(fewer, scale))
                own, spurious = self._ask(mixed, self._rules.scales)
        self._rules = replace(self._rules, spurious=spurious)
        return own | {i: masks.bad(seen.values[i]) for i in set(possible).difference(mixed)}

    def _ask(self, signals: list[int], scales: dict[int, float]) -> tuple[Masks, Masks]:
        """Given healed operands: the elements that stay as bad as they were, and spurious Inf."""
        own: Masks = {}
        spurious: Masks = {}
        if signals:
            for i, given in Spread(self.seen, self._healer, _Rules(scales=scales)).given(signals):
                value = self.seen.values[i]
                as_bad = masks.bad(value) & masks.nan(given) | masks.inf(value) & masks.bad(given)
                own |= masks.nonempty({i: as_bad})
                spurious |= masks.nonempty({i: masks.inf(given) & masks.nan(value)})
        return own, spurious

    def _fewer_with(self, scale: float, own: Masks) -> list[int]:
        """The births that other healed values show to be the fault of the first ones."""
        again = self._ask(list(own), self._rescaled(own, scale))[0]
        return [i for i in own if i not in again or masks.count(again[i]) < masks.count(own[i])]

    def _rescaled(self, signals: Iterable[int], scale: float) -> dict[int, float]:
        parents = (parent for i in signals for parent in self.seen.parents[i])
        return self._rules.scales | dict.fromkeys(parents, scale)
