"""The alarm rules: which non-finite elements of a result are a fault. See docs/alarms.md."""

import mlx.core as mx

from mlxnan.diagnose import masks
from mlxnan.diagnose.births import Analysis, Kind, sources
from mlxnan.diagnose.masks import Masks
from mlxnan.diagnose.telling import only_moves


def alarming(analysis: Analysis) -> Masks:
    """For each wanted value, the elements that would raise an alarm if it were a result."""
    seen = analysis.seen
    computed = _computed(analysis)
    found = {i: masks.bad(seen.values[i]) for i in seen.results.values() if i in computed}
    for excuse in (_harmless_infs, _meant):
        if found and (excused := excuse(analysis, list(found))):
            found = masks.nonempty({i: mask & ~excused[i] for i, mask in found.items()})
    return found


def _computed(analysis: Analysis) -> set[int]:
    """The bad signals that are more than data which was loaded, reshaped or cast."""
    seen = analysis.seen
    starts = [birth.signal for birth in analysis.of_kind(Kind.FAULT)]
    starts += [i for i in seen.bad if not only_moves(seen.signals[i])]
    return seen.descendants(starts, seen.bad)


def _harmless_infs(analysis: Analysis, signals: list[int]) -> Masks:
    """Written Infs and the log of zero, except by way of a loss or a gradient."""
    seen = analysis.seen
    births = analysis.of_kind(Kind.WRITTEN, Kind.QUIET)
    objectives = {i for i in seen.bad if seen.signals[i].objective}
    infs = masks.nonempty({i: masks.inf(seen.values[i]) for i in signals}) if births else {}
    if not infs:
        return {}
    passed = analysis.spreader.spread(sources(births), only_inf=True, stop=objectives)
    return {i: infs[i] & masks.inf(passed[i]) if i in infs else mx.array(False) for i in signals}


def _meant(analysis: Analysis, signals: list[int]) -> Masks:
    """What `allow` blocks made, unless a fault elsewhere reaches the same element."""
    if not (births := analysis.of_kind(Kind.MEANT)):
        return {}
    meant = analysis.spreader.spread(sources(births))
    faults = analysis.spread(analysis.suspects)
    return {i: masks.bad(meant[i]) & ~analysis.reached(faults, i) for i in signals}
