"""The alarm rules: which non-finite elements of a result are a fault, and which only suspect."""

from collections.abc import Collection
from typing import NamedTuple

import mlx.core as mx

from mlxnan.checks import masks
from mlxnan.checks.masks import Masks
from mlxnan.graph import ops
from mlxnan.graph.nodes import BirthKind, Use
from mlxnan.origin import gradient_overflow
from mlxnan.origin.births import Birth, BirthAnalysis, sources
from mlxnan.origin.description import only_moves
from mlxnan.replay.tapped_run import op_name
from mlxnan.replay.taps import Tap

_MISSING = BirthKind.DATA, BirthKind.MISSING
SUSPECT = *_MISSING, BirthKind.GRADIENT_OVERFLOW
_IN_PLACE = ops.ELEMENTWISE | ops.MOVES


class Verdict(NamedTuple):
    """The elements of each wanted value that would count if it were a result."""

    faults: Masks
    suspects: Masks  # healthy programs make these too, so only what follows tells

    @property
    def both(self) -> Masks:
        return masks.merge(self.faults, self.suspects)


def judge(analysis: BirthAnalysis, saved_weights: Collection[int] = ()) -> Verdict:
    """Judge the wanted values. `saved_weights` are the taps of those that go into a model file."""
    tapped = analysis.tapped
    counted = _computed(analysis) | (tapped.bad & set(saved_weights))
    found = {i: masks.bad(tapped.values.marks(i)) for i in tapped.results.values() if i in counted}
    for exemption in (_harmless_infs, _allowed):
        if found and (exempt := exemption(analysis, list(found))):
            found = masks.nonempty({i: mask & ~exempt[i] for i, mask in found.items()})
    suspects = _suspects(analysis, {i: m for i, m in found.items() if i not in saved_weights})
    faults = {i: mask & ~suspects[i] if i in suspects else mask for i, mask in found.items()}
    return Verdict(masks.nonempty(faults), suspects)


def _computed(analysis: BirthAnalysis) -> set[int]:
    """Return the bad taps that are more than data which was loaded, reshaped or cast."""
    tapped = analysis.tapped
    kinds = BirthKind.FAULT, BirthKind.MISSING, BirthKind.GRADIENT_OVERFLOW
    starts = [birth.tap for birth in analysis.of_kind(*kinds)]
    starts += [i for i in tapped.bad if not only_moves(tapped.taps[i])]
    return tapped.descendants(starts, tapped.bad)


def _harmless_infs(analysis: BirthAnalysis, taps: list[int]) -> Masks:
    """Return masks and logs of zero, unless they came by way of a loss or a gradient."""
    tapped = analysis.tapped
    births = analysis.of_kind(BirthKind.WRITTEN, BirthKind.BENIGN_INF)
    objectives = {i for i in tapped.bad if tapped.taps[i].objective}
    infs = masks.nonempty({i: masks.inf(tapped.values.marks(i)) for i in taps}) if births else {}
    if not infs:
        return {}
    passed = analysis.propagator.propagate(sources(births), only_inf=True, stop=objectives)
    for i in _infinite_losses(analysis, births, list(infs)):
        infs[i] &= mx.real(tapped.values.marks(i)) < 0
    return {i: infs[i] & masks.inf(passed[i]) if i in infs else mx.array(False) for i in taps}


def _infinite_losses(analysis: BirthAnalysis, births: list[Birth], taps: list[int]) -> list[int]:
    """Return the scalars, and what MLX's losses give, in which an op has made +inf of -inf."""
    tapped = analysis.tapped
    in_losses = [i for i in tapped.bad if _is_in_mlx(tapped.taps[i], "losses.py")]
    losses = tapped.descendants(in_losses, tapped.bad)
    taps = [i for i in taps if tapped.layouts[i].size == 1 or i in losses]
    if not (taps := [i for i in taps if (mx.real(tapped.values.marks(i)) == mx.inf).any()]):
        return []

    def negative(birth: Birth) -> Masks:
        earlier = birth.earlier_origin
        was_negative = earlier is not None and (earlier.written or earlier.place).value == "-inf"
        return {
            birth.tap: birth.mask & ((mx.real(tapped.values.marks(birth.tap)) < 0) | was_negative)
        }

    starts = masks.nonempty(masks.merge(*map(negative, births)))
    passed = analysis.propagator.propagate(starts, only_inf=True)
    return [i for i in taps if (mx.real(passed[i]) == mx.inf).any()]


def _allowed(analysis: BirthAnalysis, taps: list[int]) -> Masks:
    """Return what `allow` blocks made, unless a fault elsewhere reaches the same element."""
    if not (births := analysis.of_kind(BirthKind.ALLOWED)):
        return {}
    allowed = analysis.propagator.propagate(sources(births))
    faults = analysis.propagate(analysis.candidates)
    return {i: masks.bad(allowed[i]) & ~analysis.reached(faults, i) for i in taps}


def _suspects(analysis: BirthAnalysis, found: Masks) -> Masks:
    """Return the elements that only missing values and overflowed gradients make bad."""
    suspect = analysis.of_kind(*SUSPECT)
    harmed = harmed_taps(analysis) if suspect and found else set()
    if not suspect or not (found := {i: m for i, m in found.items() if i not in harmed}):
        return {}
    theirs = analysis.propagate(suspect)
    others = analysis.propagate(birth for birth in analysis.candidates if birth not in suspect)
    return masks.nonempty(
        {
            i: mask & analysis.reached(theirs, i) & ~analysis.reached(others, i)
            for i, mask in found.items()
        }
    )


def harmed_taps(analysis: BirthAnalysis) -> set[int]:
    """Return the bad taps from where a suspect value reaches a loss, a weight or an optimizer."""
    tapped, names = analysis.tapped, analysis.names
    missing = _from(analysis, *_MISSING)
    overflowed = _from(analysis, BirthKind.GRADIENT_OVERFLOW)
    parameters = gradient_overflow.parameters(tapped.graph) if overflowed else set()

    def does_harm(i: int) -> bool:
        tap = tapped.taps[i]
        if (names.is_weight(tap.var) and not tap.derivative) or _is_in_optimizer(tap):
            return True
        if i not in overflowed or tap.visit is None:
            return tap.objective is not None
        updates = op_name(tap) in ("add", "subtract") and not tap.visit.transformed
        inputs = tap.visit.node.inputs if updates else [tap.var]
        return not tap.derivative and not parameters.isdisjoint(inputs)

    return tapped.descendants(filter(does_harm, missing | overflowed), tapped.bad)


def harmed_by_use(analysis: BirthAnalysis, use: Use) -> set[int]:
    """Return the taps whose suspect elements are a fault if the program does this with them."""
    tapped, missing = analysis.tapped, _from(analysis, *_MISSING)
    if use is Use.EVALUATE:
        return set()
    if use is Use.READ:  # a loss scaler may test a gradient in Python, where we cannot see it
        return missing
    if use is Use.SAVE:
        return tapped.bad
    # A guard cannot see what follows, and so goes by what the call has done.
    computed = (i for i in missing if tapped.taps[i].is_computed)
    mixed = [i for i in computed if op_name(tapped.taps[i]) not in _IN_PLACE]
    harmed = tapped.descendants(mixed, tapped.bad) | (missing & tapped.all_nan)
    is_scaled = gradient_overflow.loss_scaling(tapped.graph)
    return harmed if is_scaled else harmed | _from(analysis, BirthKind.GRADIENT_OVERFLOW)


def _from(analysis: BirthAnalysis, *kinds: BirthKind) -> set[int]:
    starts = (birth.tap for birth in analysis.of_kind(*kinds))
    return analysis.tapped.descendants(starts, analysis.tapped.bad)


def _is_in_mlx(tap: Tap, file: str) -> bool:
    stack = tap.visit.site.stack if tap.visit else ()
    return any(frame.in_mlx and frame.file.endswith(file) for frame in stack)


def _is_in_optimizer(tap: Tap) -> bool:
    stack = tap.visit.site.stack if tap.visit else ()
    return any(frame.in_mlx and frame.function == "apply_gradients" for frame in stack)
