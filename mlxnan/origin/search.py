"""Finds which birth, and which element of it, causes some bad elements: delta debugging."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import takewhile

import mlx.core as mx

from mlxnan.checks import masks
from mlxnan.checks.masks import Mask, Masks
from mlxnan.core.search import earliest_enough, shortest_prefix
from mlxnan.graph.nodes import BirthKind, Evaluation, Var
from mlxnan.origin.births import Birth, BirthAnalysis, sources
from mlxnan.origin.propagation import Propagation
from mlxnan.replay.edits import source_key
from mlxnan.replay.one_op import Index


@dataclass(frozen=True)
class BadElement:
    """A birth, and one of its elements without which the target would be finite."""

    birth: Birth
    index: Index

    @classmethod
    def first_of(cls, birth: Birth) -> "BadElement":
        """Return the first element of a birth."""
        return cls(birth, masks.first(birth.mask, 1)[1])


@dataclass(frozen=True)
class CausalPath:
    """The causal path from an origin to a target, in terms of one graph's taps."""

    origin: BadElement
    nan: BadElement | None  # where it became NaN
    written: Birth | None  # the written Inf, if one is part of it
    taps: list[int]  # from the origin to the target
    carriers: list[Birth]  # the births whose non-finite values arrive at the target


def locate(analysis: BirthAnalysis, elements: dict[Var, Mask]) -> CausalPath | None:
    """Return the causal path to those of some results' elements that are bad in the replay."""
    tapped = analysis.tapped
    taps = {tapped.results[var]: mask for var, mask in elements.items()}
    target = masks.nonempty(
        {i: mask & masks.bad(tapped.values.marks(i)) for i, mask in taps.items()}
    )
    return find(analysis, target) if target else None


def find(analysis: BirthAnalysis, target: Masks) -> CausalPath | None:
    """Return the causal path to the target's elements, or None if no replay shows one."""
    found = _find(analysis, target)
    for loss in _bad_losses(analysis, found.origin.birth) if found else ():
        earlier = _find(analysis, {loss: masks.bad(analysis.tapped.values.marks(loss))})
        if found and earlier and _is_differentiated(analysis, earlier, found.origin.birth):
            found = replace(earlier, taps=earlier.taps + found.taps, carriers=found.carriers)
    return found


def _bad_losses(analysis: BirthAnalysis, birth: Birth) -> list[int]:
    """Return the taps of the losses that were bad before their gradient failed, outermost first.

    They end at one that is finite, for whatever was bad inside that one has been discarded.
    """
    tapped, tap = analysis.tapped, analysis.tapped.taps[birth.tap]
    if tap.visit is None or not tap.derivative or birth.kind is not BirthKind.FAULT:
        return []
    around = (tapped.losses[grad] for grad in tap.visit.ancestry()[::-1] if grad in tapped.losses)
    return list(takewhile(tapped.bad.__contains__, around))


def _is_differentiated(analysis: BirthAnalysis, path: CausalPath, birth: Birth) -> bool:
    """Return whether a birth is in the gradient of an op on a path, or comes of such a gradient.

    Ops go by their source, since `checkpoint` differentiates a second run of them.
    """
    tapped = analysis.tapped
    behind = (tapped.taps[i] for i in tapped.ancestors([birth.tap], tapped.bad))
    failed = {source_key(t.visit) for t in behind if t.visit and t.derivative and t.is_computed}
    visits = (tapped.taps[i].visit for i in path.taps if i in tapped.bad)
    return any(visit and source_key(visit) in failed for visit in visits)


def _find(analysis: BirthAnalysis, target: Masks) -> CausalPath | None:
    found = _follow(analysis, target) or written_objective(analysis, target)
    if found is None:
        return None
    while earlier := _also_passed_on(analysis, found.origin):
        nan = (earlier.nan or found.nan) if found.nan is found.origin else found.nan
        path = earlier.taps + found.taps[1:]
        found = replace(earlier, nan=nan, taps=path, carriers=found.carriers)
    while hidden := _behind_finite_values(analysis, found.origin):
        if (earlier := _follow(analysis, hidden)) is None:
            break
        between = analysis.tapped.descendants(hidden, analysis.tapped.values)
        bridge = analysis.tapped.path_to(found.taps[0], between)
        found = replace(found, origin=earlier.origin, taps=earlier.taps + bridge[1:-1] + found.taps)
    return found


def first_if_enough(analysis: BirthAnalysis, target: Masks) -> Birth | None:
    """Return the first birth of all if it alone makes the target bad, for then it is the origin."""
    first = analysis.candidates[:1]
    if not first or not target or _bad_losses(analysis, first[0]):
        return None
    return first[0] if _Trial(analysis, target, [], {}).hits(first) else None


def another(analysis: BirthAnalysis, target: Masks, causal_path: CausalPath) -> BadElement | None:
    """Return a birth on another line that makes the target bad without the one that was found."""

    def source(birth: Birth) -> object:
        visit = analysis.tapped.taps[birth.tap].visit
        return source_key(visit) if visit else birth.tap

    known = {source(birth) for birth in (causal_path.origin.birth, *causal_path.carriers[:1])}
    others = [birth for birth in analysis.candidates if source(birth) not in known]
    blamed = _Trial(analysis, target, [], {}).blame(others)
    return blamed[0] if blamed else None


class _Trial:
    """Asks whether some births, with all others healed, still make the target bad."""

    def __init__(
        self, analysis: BirthAnalysis, target: Masks, fixed: list[Birth], barriers: Masks
    ) -> None:
        self.analysis, self.target = analysis, target
        self._fixed, self._barriers = fixed, barriers
        self._answers: dict[frozenset[Birth], bool] = {}
        self.propagation: Propagation  # of the last trial that reached the target

    def hits(self, births: list[Birth]) -> bool:
        key = frozenset(births)
        if key not in self._answers:
            propagation = self.analysis.propagate(self._fixed + births, self._barriers, self.target)
            self._answers[key] = any(self.reached(propagation))
            if self._answers[key]:
                self.propagation = propagation
        return self._answers[key]

    def reached(self, propagation: Propagation) -> Iterator[list[int]]:
        """Yield the target's taps that are reached: if the first is, then if any is.

        The first is usually the loss, which spares the backward pass.
        """
        taps, analysis = sorted(self.target), self.analysis
        for some in (taps[:1], taps) if taps[1:] else (taps,):
            propagation.follow_to(some)
            hits = {i: self.target[i] & analysis.reached(propagation, i) for i in some}
            yield list(masks.nonempty(hits))

    def blame(self, candidates: list[Birth]) -> tuple[BadElement, list[Birth]] | None:
        """Return an element of the earliest birth that is needed, and all the needed births."""
        if not candidates or not self.hits(candidates):
            return None
        first, *others = earliest_enough(candidates, self.hits)

        def part(n: int) -> Birth:
            return replace(first, mask=masks.first(first.mask, n)[0])

        n = shortest_prefix(masks.count(first.mask), lambda n: self.hits([part(n), *others]))
        return BadElement(first, masks.first(first.mask, n)[1]), [first, *others]


def _follow(analysis: BirthAnalysis, target: Masks) -> CausalPath | None:
    """Follow non-finite values back from the target, as far as they go."""
    tapped = analysis.tapped
    upstream = tapped.ancestors(target, tapped.bad)
    trial = _Trial(analysis, target, [], {})
    blamed = trial.blame([birth for birth in analysis.candidates if birth.tap in upstream])
    if blamed is None:
        return None
    origin, needed = blamed
    nan: BadElement | None = origin
    if not masks.nan(tapped.values.marks(origin.birth.tap)[origin.index]):
        nan, trial = _became_nan(analysis, trial, needed)
    path = _path(analysis, trial, [origin] if nan is None else [origin, nan])
    before = _written_path(analysis, origin.birth.tap) if origin.birth.from_written else []
    written = _written_at(analysis, before[0]) if before else None
    return CausalPath(origin, nan, written, path, needed)


def _became_nan(
    analysis: BirthAnalysis, trial: _Trial, needed: list[Birth]
) -> tuple[BadElement | None, _Trial]:
    """Find where the needed Infs turn into the target's NaN, by the same search as for births."""
    values = analysis.tapped.values
    target = masks.nonempty({i: m & masks.nan(values.marks(i)) for i, m in trial.target.items()})
    if not target:
        return None, trial
    converted = analysis.propagator.conversions(masks.merge(analysis.written, sources(needed)))
    second = _Trial(analysis, target, needed, barriers=converted)
    blamed = second.blame([Birth(i, converted[i], BirthKind.FAULT) for i in sorted(converted)])
    return (blamed[0], second) if blamed else (None, trial)


def _path(analysis: BirthAnalysis, trial: _Trial, stops: list[BadElement]) -> list[int]:
    """Return the taps from the first stop to the target, by way of the other stops."""
    tapped = analysis.tapped
    taps = [stop.birth.tap for stop in stops]
    after, path = tapped.descendants(taps[:1], tapped.bad), taps[:1]
    for hits in trial.reached(trial.propagation):
        on_the_way = after & tapped.ancestors([*taps, *hits], after)
        carrying, path = trial.propagation.carrying(on_the_way), taps[:1]
        for ends in [*([i] for i in taps[1:]), hits]:
            ahead = tapped.descendants(path[-1:], carrying)
            path += tapped.path_to(next((i for i in ends if i in ahead), path[-1]), ahead)[1:]
        if path[-1] in hits:
            break
    return path


def _written_path(analysis: BirthAnalysis, end: int) -> list[int]:
    tapped = analysis.tapped
    upstream = tapped.ancestors([end], tapped.bad)
    return tapped.path_to(end, analysis.baseline.carrying(upstream))


def _written_at(analysis: BirthAnalysis, tap: int) -> Birth | None:
    written = analysis.of_kind(BirthKind.WRITTEN, BirthKind.ALLOWED)
    return next((birth for birth in written if birth.tap == tap), None)


def written_objective(analysis: BirthAnalysis, target: Masks) -> CausalPath | None:
    """Return the path of a written Inf that reaches a loss or a gradient and never becomes NaN.

    The line that wrote it is not at fault. We blame the op that makes +inf of a -inf mask, as the
    negative log-likelihood of a masked label does, or else the last op on the way.
    """
    tapped = analysis.tapped
    if not analysis.written:
        return None
    passed = analysis.baseline
    hits = masks.nonempty({i: m & masks.bad(passed[i]) for i, m in target.items()})
    path = _written_path(analysis, min(hits)) if hits else []
    computed = [i for i in path[1:] if tapped.taps[i].is_computed]
    written = _written_at(analysis, path[0]) if path else None
    if written and written.earlier_origin and written.earlier_origin.written:  # negated back then
        return CausalPath(BadElement.first_of(written), None, written, path, [])
    if not computed:
        return None
    tapped.values.mark(path)
    positive = masks.nonempty({i: (mx.real(passed[i]) == mx.inf).any() for i in path})
    blamed = next((i for i in computed if i in positive and path[0] not in positive), computed[-1])
    birth = Birth(blamed, masks.bad(passed[blamed]), BirthKind.FAULT, from_written=True)
    return CausalPath(BadElement.first_of(birth), None, written, path[path.index(blamed) :], [])


def _also_passed_on(analysis: BirthAnalysis, bad_element: BadElement) -> CausalPath | None:
    """Return the path of an earlier birth that arrives at an element which is a birth too.

    A mean of huge values overflows, but if one of them is Inf already, that came first.
    """
    tapped, i = analysis.tapped, bad_element.birth.tap
    upstream = tapped.ancestors([i], tapped.bad) - {i}
    if bad_element.birth.from_written or not any(b.tap in upstream for b in analysis.candidates):
        return None
    tamed = analysis.without_birth(i)
    if any(masks.bad(x[bad_element.index]) for x in tamed.propagate([]).given([i]).values()):
        return None
    return _follow(tamed, {i: masks.only(tapped.layouts[i].shape, bad_element.index)})


def _behind_finite_values(analysis: BirthAnalysis, bad_element: BadElement) -> Masks:
    """Return an earlier bad element that ended as finite, but whose healing cures this one.

    These replays pin no tap, because here it is the finite values that must change.
    """
    tapped, birth = analysis.tapped, bad_element.birth
    upstream = tapped.ancestors([birth.tap], tapped.values) - {birth.tap}
    starts = [b.tap for b in analysis.candidates if b.tap in upstream]
    earlier = sorted((tapped.descendants(starts, tapped.bad) & upstream) - tapped.repeats.keys())
    if not earlier:
        return {}
    tapped.values.mark(earlier)
    healable = {i: masks.bad(tapped.values.marks(i)) for i in earlier}
    if analysis.written:
        healable = {i: m & ~masks.bad(analysis.baseline[i]) for i, m in healable.items()}
    masks.nonempty(healable)  # which leaves them compact

    def cured(heal: Masks) -> bool:
        def edit(i: int, array: mx.array) -> mx.array:
            return mx.where(heal[i], _large_but_finite(array), array) if i in heal else array

        given = next(tapped.rerun([birth.tap], edit))[birth.tap]
        return not masks.bad(given[bad_element.index])

    def first(n: int) -> Masks:
        return {i: healable[i] for i in earlier[:n]}

    if not cured(healable):
        return {}
    n = shortest_prefix(len(earlier), lambda n: cured(first(n)))
    tap, mask = earlier[n - 1], healable[earlier[n - 1]]
    before, count = first(n - 1), masks.count(mask)
    enough = shortest_prefix(count, lambda k: cured(before | {tap: masks.first(mask, k)[0]}))
    return {tap: masks.only(mask.shape, masks.first(mask, enough)[1])}


def _large_but_finite(array: mx.array) -> mx.array:
    """Replace Inf so that `1 / x` is still about 0, but `x` can be summed and squared."""
    if array.dtype == mx.complex64:
        return mx.where(masks.bad(array), 0.5, array)
    large = mx.finfo(array.dtype).max ** 0.4
    return mx.nan_to_num(array, nan=0.5, posinf=min(large, 1e30), neginf=-min(large, 1e30))


@dataclass(frozen=True, eq=False)
class ReplayedFault:
    """A faulty evaluation with the arrays of its uncompiled replay."""

    evaluation: Evaluation
    analysis: BirthAnalysis
    causal_path: CausalPath | None  # None if no birth accounts for it, as with a wrong kernel
    alarming: dict[Var, Mask]  # the elements of the results that raised the alarm
    reproduces: bool  # the replay fails too
