"""The alarm rules: which non-finite elements of a result are a fault."""

import mlx.core as mx

from mlxnan.checks import masks
from mlxnan.checks.masks import Masks
from mlxnan.graph.nodes import BirthKind
from mlxnan.origin.births import BirthAnalysis, sources
from mlxnan.origin.description import only_moves


def alarming(analysis: BirthAnalysis) -> Masks:
    """Return the elements of each wanted value that would raise an alarm if it were a result."""
    tapped = analysis.tapped
    computed = _computed(analysis)
    found = {i: masks.bad(tapped.values[i]) for i in tapped.results.values() if i in computed}
    for exemption in (_harmless_infs, _allowed):
        if found and (exempt := exemption(analysis, list(found))):
            found = masks.nonempty({i: mask & ~exempt[i] for i, mask in found.items()})
    return found


def _computed(analysis: BirthAnalysis) -> set[int]:
    """Return the bad taps that are more than data which was loaded, reshaped or cast."""
    tapped = analysis.tapped
    starts = [birth.tap for birth in analysis.of_kind(BirthKind.FAULT)]
    starts += [i for i in tapped.bad if not only_moves(tapped.taps[i])]
    return tapped.descendants(starts, tapped.bad)


def _harmless_infs(analysis: BirthAnalysis, taps: list[int]) -> Masks:
    """Return written Infs and logs of zero, unless they came by way of a loss or a gradient."""
    tapped = analysis.tapped
    births = analysis.of_kind(BirthKind.WRITTEN, BirthKind.BENIGN_INF)
    objectives = {i for i in tapped.bad if tapped.taps[i].objective}
    infs = masks.nonempty({i: masks.inf(tapped.values[i]) for i in taps}) if births else {}
    if not infs:
        return {}
    passed = analysis.propagator.propagate(sources(births), only_inf=True, stop=objectives)
    return {i: infs[i] & masks.inf(passed[i]) if i in infs else mx.array(False) for i in taps}


def _allowed(analysis: BirthAnalysis, taps: list[int]) -> Masks:
    """Return what `allow` blocks made, unless a fault elsewhere reaches the same element."""
    if not (births := analysis.of_kind(BirthKind.ALLOWED)):
        return {}
    allowed = analysis.propagator.propagate(sources(births))
    faults = analysis.propagate(analysis.suspects)
    return {i: masks.bad(allowed[i]) & ~analysis.reached(faults, i) for i in taps}
