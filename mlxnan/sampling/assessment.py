"""Audits the draws of one line in one healthy evaluation, and tries fixes for a risky tail."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice

import numpy as np

from mlxnan.checks import compare, masks
from mlxnan.checks.dtypes import dtype_name
from mlxnan.containment import REFUSALS, suppressed
from mlxnan.core.source import Frame, Origin, Place
from mlxnan.fixes import candidates
from mlxnan.fixes.candidates import Candidate
from mlxnan.graph import ops
from mlxnan.graph.nodes import Graph
from mlxnan.origin import description
from mlxnan.replay.edits import Edit, Scope, rewritten
from mlxnan.replay.symptom import Results
from mlxnan.report.model import Baseline, Fix, Hazard
from mlxnan.report.sections.noise import Reruns, once_in
from mlxnan.report.words import at, number, spelled
from mlxnan.sampling import tails
from mlxnan.sampling.forced_draws import Diagnosis, ForcedDraws
from mlxnan.sampling.quantiles import FIRST, LAST, Extreme
from mlxnan.sampling.tails import NEGLIGIBLE, Tail
from mlxnan.silent.inspection import BadIndex, Swallow

# Plain reruns find what lies between the extremes. Integers and permutations have much there.
_RERUNS_OF_FLOATS, _RERUNS_OF_OTHERS, _RERUNS_TO_COUNT = 4, 24, 200
_ENOUGH_FAILURES = 16  # for a count to be good to a quarter
_COMMON = 0.1  # a chance at which counting beats estimating
_HALFWAY = 0.5  # the tail probability of a drift, in which no one element need be in a tail
_MOST_TRIED = 6
_LEAST_CLIPPED = 2.0**-14  # of the draws, which keeps a bound a normal float16
_FAILS = "The step then fails."


@dataclass(frozen=True)
class Risk:
    """The chance per call that a line's draws make the step fail, and how they do."""

    probability: float
    tails: list[Tail]  # the likeliest first
    seed: int | None  # of a plain rerun that failed


def assess(forced: ForcedDraws) -> Risk | None:
    """Return the risk of some draws, or None if it is negligible."""
    draw, inner = forced.first, tails.inner_extreme(forced)
    extremes = [*draw.extremes(), *filter(None, [inner])]
    found = {extreme: tails.find(forced, extreme) for extreme in extremes}
    chances = {tail: tails.per_call(forced, tail) for tail in filter(None, found.values())}
    chances = {tail: p for tail, p in chances.items() if p >= NEGLIGIBLE}
    probability = 1 - math.prod(1 - p for p in chances.values())
    if any(tail.extreme.order for tail in chances):  # these are the same classes in other orders
        probability = max(chances.values())
    ranked = sorted(chances, key=lambda tail: -chances[tail])
    collective = [extreme for extreme, tail in found.items() if _takes_many(forced, extreme, tail)]
    drifts = {extreme: tails.drift(forced, extreme) for extreme in collective}
    if sum(drifts.values()) > max(2 * probability, NEGLIGIBLE):
        probability, everything = min(sum(drifts.values()), 1), np.arange(forced.size)
        ranked = [Tail(x, everything, _HALFWAY) for x in sorted(drifts, key=lambda x: -drifts[x])]
    reruns = _RERUNS_OF_FLOATS if draw.can_force and draw.is_float else _RERUNS_OF_OTHERS
    reruns = max(reruns, tails.affordable_replays(forced)) if collective else reruns
    checked, seed = _checked_by_counting(forced, probability, reruns)
    is_explained = checked < 4 * probability  # or else the tails are not what usually fails
    return Risk(checked, ranked if is_explained else [], seed) if checked else None


def _takes_many(forced: ForcedDraws, extreme: Extreme, tail: Tail | None) -> bool:
    """Return whether many elements fail together where one does not, as moderate ones then may."""
    if not forced.first.is_float or extreme not in (FIRST, LAST):
        return False
    if tail is not None and tail.elements.size > 1:
        return True
    probability = min(tail.probability * 8, 0.5) if tail else 0
    return forced.fails_with(extreme, np.arange(forced.size), probability)


def _checked_by_counting(
    forced: ForcedDraws, estimate: float, reruns: int
) -> tuple[float, int | None]:
    """Return the chance after a check against plain reruns, and the seed of one that failed."""
    failing = forced.failing_seeds(range(reruns))
    if not failing and estimate <= _COMMON:
        return estimate, None
    is_news = len(failing) < _ENOUGH_FAILURES and estimate < len(failing) / reruns / 4
    total = max(_RERUNS_TO_COUNT, reruns * 5 if is_news else reruns)
    failing += forced.failing_seeds(range(reruns, total))
    count = Reruns(len(failing), total)
    rate = count.failed / count.tried
    # A few failures are too rough a count, unless the search explains far fewer.
    if failing and (max(rate, estimate) > _COMMON or estimate < count.interval[0] / 2):
        estimate = rate
    return estimate, next(iter(failing), None)


def explain(forced: ForcedDraws, risk: Risk, frame: Frame) -> tuple[Hazard, Fix | None]:
    """Return the hazard with what comes of the draw, and a fix that was tried against it."""
    if risk.tails:
        forced.force(risk.tails[0].extreme, risk.tails[0].elements, 0)
    else:
        forced.set(seed=risk.seed)
    diagnosis = forced.oracle.diagnose(forced.graph)
    sentences = [_consequence(description.describe_origin(*diagnosis))] if diagnosis else []
    if fault := forced.oracle.silent_fault(forced.graph):
        sentences.append(_silent(fault))
    outcome = " ".join(sentences) or _FAILS
    # The candidates read the diagnosis, which holds its values, so the draws may be set again.
    fix = _first_fix(forced, risk.tails, diagnosis)
    return hazard(forced, risk, frame, outcome), fix


def hazard(forced: ForcedDraws, risk: Risk, frame: Frame, outcome: str = _FAILS) -> Hazard:
    """Return the hazard that describes a risk."""
    advice = f"{once_in(risk.probability)}, {_event(forced, risk)}. {outcome}"
    return Hazard("sampling-tail", frame, advice, risk.probability)


def _event(forced: ForcedDraws, risk: Risk) -> str:
    draw = forced.first
    name = draw.op.removeprefix("random.")
    if draw.is_float:
        name = f"{dtype_name(draw.dtype)} {name}"
    if not risk.tails:
        return f"{name} draws values that fail"
    tail = risk.tails[0]
    if tail.probability == _HALFWAY:
        return f"{name} leans one way in many elements together"
    where = " in several elements together" if tail.elements.size > 1 else ""
    if tail.extreme.order:
        return f"{name} picks one of its {tail.extreme.order} classes{where}"
    if draw.values is None:
        return f"{name} takes an extreme{where}"
    indices = tail.extreme.indices(np.array([0, tail.probability * 0.99]), np.array(True))
    extreme, edge = (draw.values[int(i)].item() for i in indices)
    text = str(edge) if isinstance(edge, int) else number(float(f"{edge:.4g}"))
    if tail.extreme not in (FIRST, LAST):
        text = f"a value within {abs(edge):.2g} of 0" if draw.is_float and edge else f"{extreme:g}"
    elif extreme != edge:
        text += " or less" if extreme < edge else " or more"
    return f"{name} gives {text}{where}"


def _silent(fault: BadIndex | Swallow) -> str:
    visit = fault.visit if isinstance(fault, BadIndex) else fault.operand.visit
    op = f"{ops.display_name(visit.node)}{at(visit.site.frame)}"
    if isinstance(fault, BadIndex):
        return f"Then {op} takes an index that is out of range."
    if fault.bad.kind != "no-finite-logit":
        return f"No result shows it: {op} swallows it."
    return f"Then {op} gets a row with no finite value."


def _consequence(origin: Origin) -> str:
    def named(place: Place) -> str:
        op = place.op if place.part == "value" else f"the {place.part} of {place.op}"
        return f"{op}{at(place.frame)}"

    place, nan = origin.place, origin.nan
    if nan is not None and nan != place and place.op.startswith("random."):
        return f"Then {named(nan)} gives NaN."
    text = f"Then {named(place)} gives {spelled(place.value)}"
    return f"{text}, and {named(nan)} NaN." if nan and nan != place else f"{text}."


def _first_fix(forced: ForcedDraws, found: list[Tail], diagnosis: Diagnosis) -> Fix | None:
    """Return the first fix that is safe at every extreme, or else the first that was tried."""
    failed = None
    for candidate in islice(_fixes(forced, found, diagnosis), _MOST_TRIED):
        fixed = forced.on(rewritten(forced.graph, candidate.edits))
        with suppressed(*REFUSALS) as trial:
            still = any(fixed.fails_with(tail.extreme, tail.elements, 0) for tail in found)
            if not still and assess(fixed) is None:
                fixed.set()
                moved = compare.distance(*(_floats(fixed, g) for g in (fixed.graph, forced.graph)))
                baseline = None if moved is None else Baseline("results")
                return Fix(candidate.title, "guards", moved, baseline)
        if trial.error is None:
            failed = failed or Fix(candidate.title, "fails")
    return failed


def _floats(forced: ForcedDraws, graph: Graph) -> Results:
    return {var: x for var, x in forced.oracle.run(graph).items() if masks.is_float(x) and x.size}


def _fixes(forced: ForcedDraws, found: list[Tail], diagnosis: Diagnosis) -> Iterator[Candidate]:
    """Yield a clip of the draw, which changes the least, then the guards of the failing op."""
    if found and all(tail.extreme in (FIRST, LAST) for tail in found):
        yield from filter(None, (_clip(forced, found, margin) for margin in (4, 64)))
    if diagnosis is not None:
        yield from candidates.candidates(*diagnosis)


def _clip(forced: ForcedDraws, found: list[Tail], margin: float) -> Candidate | None:
    values = forced.first.values
    probabilities = {tail.extreme: max(tail.probability * margin, _LEAST_CLIPPED) for tail in found}
    if values is None or not masks.is_float(values) or max(probabilities.values()) > 0.05:
        return None
    middle, bounds = values[values.size // 2].item(), {}
    for extreme, probability in probabilities.items():
        value = values[int(extreme.indices(np.array(probability), np.array(True)))].item()
        if not math.isfinite(value):
            return None
        bounds[value > middle] = _rounded_inwards(value, middle)
    low, high = bounds.get(False), bounds.get(True)
    name = ops.display_name(forced.first.visit.node).removeprefix("random.")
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
