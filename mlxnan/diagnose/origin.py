"""Finds which birth is to blame for some bad elements, and which element of that birth."""

from dataclasses import dataclass, replace

import mlx.core as mx

from mlxnan.diagnose import masks
from mlxnan.diagnose.births import Analysis, Birth, Kind, sources
from mlxnan.diagnose.masks import Masks
from mlxnan.diagnose.operands import Index
from mlxnan.diagnose.search import earliest_enough, shortest_prefix
from mlxnan.diagnose.spread import Spread


@dataclass(frozen=True)
class Culprit:
    """A birth, and one of its elements without which the target would be finite."""

    birth: Birth
    index: Index


@dataclass(frozen=True)
class Finding:
    """The causal path from an origin to a target, in terms of one graph's signals."""

    origin: Culprit
    nan: Culprit | None
    written: Birth | None  # the written Inf, if one is part of it
    path: list[int]
    carriers: list[Birth]  # the births whose non-finite values arrive at the target


def find(analysis: Analysis, target: Masks) -> Finding | None:
    """The origin of the target's elements. None if no replay shows one."""
    finding = _follow(analysis, target) or _written_objective(analysis, target)
    while finding is not None and (earlier := _also_passed_on(analysis, finding.origin)):
        nan = (earlier.nan or finding.nan) if finding.nan is finding.origin else finding.nan
        path = earlier.path + finding.path[1:]
        finding = replace(earlier, nan=nan, path=path, carriers=finding.carriers)
    while finding is not None and (hidden := _behind_finite_values(analysis, finding.origin)):
        earlier = _follow(analysis, hidden)
        if earlier is None:
            break
        between = analysis.seen.descendants(hidden, analysis.seen.values)
        bridge = analysis.seen.path_to(finding.path[0], between)
        path = earlier.path + bridge[1:-1] + finding.path
        finding = replace(finding, origin=earlier.origin, path=path)
    return finding


def another(analysis: Analysis, target: Masks, finding: Finding) -> Culprit | None:
    """A birth on another line that makes the target bad without the one that was found."""

    def source(birth: Birth) -> object:
        visit = analysis.seen.signals[birth.signal].visit
        return (visit.node.op, visit.site.stack) if visit else birth.signal

    known = {source(birth) for birth in (finding.origin.birth, *finding.carriers[:1])}
    others = [birth for birth in analysis.suspects if source(birth) not in known]
    blamed = _Trial(analysis, target, []).blame(others)
    return blamed[0] if blamed else None


class _Trial:
    """Asks whether some births, with all others healed, still make the target bad."""

    def __init__(
        self, analysis: Analysis, target: Masks, fixed: list[Birth], barriers: Masks | None = None
    ) -> None:
        self.analysis, self.target = analysis, target
        self._fixed, self._barriers = fixed, barriers
        self._answers: dict[frozenset[Birth], Masks] = {}
        self.spread: Spread  # of the last trial that reached the target

    def hits(self, births: list[Birth]) -> Masks:
        key = frozenset(births)
        if key not in self._answers:
            spread = self.analysis.spread(self._fixed + births, self._barriers, keep=self.target)
            hits = {i: mask & self.analysis.reached(spread, i) for i, mask in self.target.items()}
            self._answers[key] = masks.nonempty(hits)
            if self._answers[key]:
                self.spread = spread
        return self._answers[key]

    def blame(self, candidates: list[Birth]) -> tuple[Culprit, list[Birth]] | None:
        """The earliest guilty birth with an element of it, and all that is needed with it."""
        if not candidates or not self.hits(candidates):
            return None
        first, *others = earliest_enough(candidates, lambda some: bool(self.hits(some)))

        def part(n: int) -> Birth:
            return replace(first, mask=masks.first(first.mask, n)[0])

        n = shortest_prefix(masks.count(first.mask), lambda n: bool(self.hits([part(n), *others])))
        return Culprit(first, masks.first(first.mask, n)[1]), [first, *others]


def _follow(analysis: Analysis, target: Masks) -> Finding | None:
    """Follow non-finite values back from the target, as far as they go."""
    seen = analysis.seen
    upstream = seen.ancestors(target, seen.bad)
    trial = _Trial(analysis, target, [])
    blamed = trial.blame([birth for birth in analysis.suspects if birth.signal in upstream])
    if blamed is None:
        return None
    origin, needed = blamed
    nan: Culprit | None = origin
    if not masks.nan(seen.values[origin.birth.signal][origin.index]):
        nan, trial = _became_nan(analysis, trial, needed)
    path = _path(analysis, trial, [origin] if nan is None else [origin, nan])
    return Finding(origin, nan, _written_behind(analysis, origin.birth), path, needed)


def _became_nan(
    analysis: Analysis, trial: _Trial, needed: list[Birth]
) -> tuple[Culprit | None, _Trial]:
    """Where the needed Infs turn into the NaN of the target. Those places are births too."""
    values = analysis.seen.values
    target = masks.nonempty({i: m & masks.nan(values[i]) for i, m in trial.target.items()})
    if not target:
        return None, trial
    converted = analysis.spreader.conversions(masks.merge(analysis.written, sources(needed)))
    second = _Trial(analysis, target, needed, barriers=converted)
    blamed = second.blame([Birth(i, converted[i], Kind.FAULT) for i in sorted(converted)])
    return (blamed[0], second) if blamed else (None, trial)


def _path(analysis: Analysis, trial: _Trial, stops: list[Culprit]) -> list[int]:
    """From the first stop to the target, by way of the others."""
    seen = analysis.seen
    hits = {i: m & analysis.reached(trial.spread, i) for i, m in trial.target.items()}
    signals = [stop.birth.signal for stop in stops]
    carrying = trial.spread.carrying(seen.descendants(signals[:1], seen.bad))
    path = signals[:1]
    for end in [*signals[1:], None]:
        ahead = seen.descendants(path[-1:], carrying)
        ends = [end] if end is not None else sorted(masks.nonempty(hits))
        path += seen.path_to(next((i for i in ends if i in ahead), path[-1]), ahead)[1:]
    return path


def _written_path(analysis: Analysis, end: int) -> list[int]:
    seen = analysis.seen
    upstream = seen.ancestors([end], seen.bad)
    return seen.path_to(end, analysis.baseline.carrying(upstream))


def _written_at(analysis: Analysis, signal: int) -> Birth | None:
    written = analysis.of_kind(Kind.WRITTEN, Kind.MEANT)
    return next((birth for birth in written if birth.signal == signal), None)


def _written_behind(analysis: Analysis, birth: Birth) -> Birth | None:
    if not birth.from_written:
        return None
    return _written_at(analysis, _written_path(analysis, birth.signal)[0])


def _written_objective(analysis: Analysis, target: Masks) -> Finding | None:
    """A written Inf that reaches a loss or a gradient and never becomes NaN.

    The line that wrote it is not at fault. We blame the op that makes +inf of a -inf mask, as the
    negative log-likelihood of a masked label does, or else the last op on the way.
    """
    seen = analysis.seen
    if not analysis.written:
        return None
    passed = analysis.baseline
    hits = masks.nonempty({i: m & masks.bad(passed[i]) for i, m in target.items()})
    path = _written_path(analysis, min(hits)) if hits else []
    computed = [i for i in path[1:] if seen.signals[i].is_computed]
    if not computed:
        return None
    positive = masks.nonempty({i: (mx.real(passed[i]) == mx.inf).any() for i in path})
    blamed = next((i for i in computed if i in positive and path[0] not in positive), computed[-1])
    birth = Birth(blamed, masks.bad(passed[blamed]), Kind.FAULT, from_written=True)
    culprit = Culprit(birth, masks.first(birth.mask, 1)[1])
    return Finding(culprit, None, _written_at(analysis, path[0]), path[path.index(blamed) :], [])


def _also_passed_on(analysis: Analysis, culprit: Culprit) -> Finding | None:
    """An earlier birth that arrives at an element which its op would have spoiled anyway.

    A mean of huge values overflows, but if one of them is Inf already, that came first.
    """
    seen, i = analysis.seen, culprit.birth.signal
    upstream = seen.ancestors([i], seen.bad) - {i}
    if culprit.birth.from_written or not any(b.signal in upstream for b in analysis.suspects):
        return None
    tamed = analysis.without_birth(i)
    if any(masks.bad(given[culprit.index]) for _, given in tamed.spread([]).given([i])):
        return None
    return _follow(tamed, {i: masks.only(seen.values[i].shape, culprit.index)})


def _behind_finite_values(analysis: Analysis, culprit: Culprit) -> Masks:
    """Earlier non-finite elements whose healing cures the culprit, though they ended as finite.

    These replays run free, because here it is the finite values that must change.
    """
    seen, birth = analysis.seen, culprit.birth
    upstream = seen.ancestors([birth.signal], seen.values) - {birth.signal}
    starts = [b.signal for b in analysis.suspects if b.signal in upstream]
    earlier = sorted((seen.descendants(starts, seen.bad) & upstream) - seen.repeats.keys())
    if not earlier:
        return {}
    healable = {i: masks.bad(seen.values[i]) for i in earlier}
    if analysis.written:
        healable = {i: m & ~masks.bad(analysis.baseline[i]) for i, m in healable.items()}

    def cured(heal: Masks) -> bool:
        outcome = []

        def edit(i: int, array: mx.array) -> mx.array:
            if i == birth.signal:
                outcome.append(array[culprit.index])
            return mx.where(heal[i], _large_but_finite(array), array) if i in heal else array

        seen.replay(edit)
        return not masks.bad(outcome[0])

    def first(n: int) -> Masks:
        return {i: healable[i] for i in earlier[:n]}

    if not cured(healable):
        return {}
    n = shortest_prefix(len(earlier), lambda n: cured(first(n)))
    signal, mask = earlier[n - 1], healable[earlier[n - 1]]
    enough = shortest_prefix(
        masks.count(mask), lambda k: cured(first(n - 1) | {signal: masks.first(mask, k)[0]})
    )
    return {signal: masks.only(mask.shape, masks.first(mask, enough)[1])}


def _large_but_finite(array: mx.array) -> mx.array:
    """Near enough to Inf that `1 / x` is still about 0, and far enough to be summed and squared."""
    if array.dtype == mx.complex64:
        return mx.where(masks.bad(array), 0.5, array)
    large = mx.finfo(array.dtype).max ** 0.4
    return mx.nan_to_num(array, nan=0.5, posinf=min(large, 1e30), neginf=-min(large, 1e30))
