"""Changes that may make a tail safe. One counts only if the search then finds no hazard."""

import math
from collections.abc import Callable, Iterator
from itertools import islice

import numpy as np

from mlxnan.checks import compare, masks
from mlxnan.containment import REFUSALS, suppressed
from mlxnan.fixes import candidates
from mlxnan.fixes.candidates import Candidate
from mlxnan.graph import ops
from mlxnan.graph.nodes import Graph
from mlxnan.origin.births import BirthAnalysis
from mlxnan.origin.search import CausalPath
from mlxnan.replay.edits import Edit, rewritten
from mlxnan.replay.scopes import Scope
from mlxnan.replay.symptom import Results
from mlxnan.report.model import Baseline, Fix
from mlxnan.sampling.forced_draws import ForcedDraws
from mlxnan.sampling.quantiles import FIRST, LAST
from mlxnan.sampling.tails import Tail

_MOST_TRIED = 6
_LEAST_CLIPPED = 2.0**-14  # of the draws, which keeps a bound a normal float16


def first_cure(
    forced: ForcedDraws,
    found: list[Tail],
    diagnosis: tuple[BirthAnalysis, CausalPath] | None,
    is_safe: Callable[[ForcedDraws], bool],
) -> Fix | None:
    """Return the first fix that is safe at every extreme, or else the first that was tried."""
    failed = None
    for change in islice(_candidates(forced, found, diagnosis), _MOST_TRIED):
        fixed = forced.on(rewritten(forced.graph, change.edits))
        with suppressed(*REFUSALS) as trial:
            still = any(fixed.fails_with(tail.pole, tail.elements, 0) for tail in found)
            if not still and is_safe(fixed):
                fixed.set()
                moved = compare.distance(*(_floats(fixed, g) for g in (fixed.graph, forced.graph)))
                return Fix(
                    change.title, True, moved, None if moved is None else Baseline("results")
                )
        if trial.error is None:
            failed = failed or Fix(change.title, False)
    return failed


def _floats(forced: ForcedDraws, graph: Graph) -> Results:
    return {var: x for var, x in forced.oracle.run(graph).items() if masks.is_float(x) and x.size}


def _candidates(
    forced: ForcedDraws, found: list[Tail], diagnosis: tuple[BirthAnalysis, CausalPath] | None
) -> Iterator[Candidate]:
    """Yield a clip of the draw, which changes the least, then the guards of the failing op."""
    if found and all(tail.pole in (FIRST, LAST) for tail in found):
        yield from filter(None, (_clip(forced, found, margin) for margin in (4, 64)))
    if diagnosis is not None:
        yield from candidates.candidates(*diagnosis)


def _clip(forced: ForcedDraws, found: list[Tail], margin: float) -> Candidate | None:
    override = forced.first
    probabilities = {tail.pole: max(tail.depth * margin, _LEAST_CLIPPED) for tail in found}
    if (
        override.values is None
        or not masks.is_float(override.values)
        or max(probabilities.values()) > 0.05
    ):
        return None
    middle, bounds = override.values[override.values.size // 2].item(), {}
    for extreme, probability in probabilities.items():
        value = override.values[int(extreme.rungs(np.array(probability), np.array(True)))].item()
        if not math.isfinite(value):
            return None
        bounds[value > middle] = _rounded_inwards(value, middle)
    low, high = bounds.get(False), bounds.get(True)
    name = ops.display_name(override.visit.node).removeprefix("random.")
    title = f"clip({name}, {low}, {high})"
    if low is None or high is None:
        title = f"maximum({name}, {low:g})" if high is None else f"minimum({name}, {high:g})"
    lines = dict.fromkeys(Scope.line_of(each.visit) for each in forced.starts)
    return Candidate(title, tuple(Edit(line, "clip", (low, high)) for line in lines))


def _rounded_inwards(value: float, middle: float) -> float:
    """Round towards `middle`, to as few digits as keep the value within a small step."""
    for digits in range(2, 8):
        unit = 10.0 ** (math.floor(math.log10(abs(value) or 1)) + 1 - digits)
        rounded = (math.ceil if value < middle else math.floor)(value / unit) * unit
        if abs(rounded - value) <= abs(middle - value) * 0.005 * (1 + 4 * (abs(value) > 1)):
            return float(f"{rounded:.{digits}g}")
    return value
