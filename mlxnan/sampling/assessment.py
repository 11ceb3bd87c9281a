"""Audits the draws of one line in one healthy evaluation."""

import math
from dataclasses import dataclass

import numpy as np

from mlxnan.checks.dtypes import dtype_name
from mlxnan.core.source import Frame, Origin, Place
from mlxnan.graph import ops
from mlxnan.origin import description
from mlxnan.report.model import Fix, Hazard
from mlxnan.report.sections.noise import Reruns, once_in
from mlxnan.report.words import at, number, spelled
from mlxnan.sampling import bulk, tail_fixes, tails
from mlxnan.sampling.forced_draws import ForcedDraws
from mlxnan.sampling.probability import per_call
from mlxnan.sampling.quantiles import FIRST, LAST, Extreme
from mlxnan.sampling.tails import NEGLIGIBLE, Tail
from mlxnan.silent.inspection import BadIndex, Swallow

# Plain reruns find what lies between the extremes. Integers and permutations have much there.
_RERUNS_OF_FLOATS, _RERUNS_OF_OTHERS, _RERUNS_TO_COUNT = 4, 24, 200
_ENOUGH_FAILURES = 16  # for a count to be good to a quarter
_COMMON = 0.1  # a chance at which counting beats estimating
_HALFWAY = 0.5  # the depth of a drift, in which no one element need be in a tail
_FAILS = "The step then fails."


@dataclass(frozen=True)
class Risk:
    probability: float
    tails: list[Tail]  # the likeliest first
    seed: int | None  # of a plain rerun that failed


def assess(bench: ForcedDraws) -> Risk | None:
    dial, inner = bench.first, bulk.inner_pole(bench)
    found = {pole: tails.find(bench, pole) for pole in [*dial.poles(), *filter(None, [inner])]}
    chances = {tail: per_call(bench, tail) for tail in filter(None, found.values())}
    chances = {tail: p for tail, p in chances.items() if p >= NEGLIGIBLE}
    probability = 1 - math.prod(1 - p for p in chances.values())
    if any(tail.pole.order for tail in chances):  # these are the same classes in other orders
        probability = max(chances.values())
    ranked = sorted(chances, key=lambda tail: -chances[tail])
    crowded = [pole for pole, tail in found.items() if _takes_a_crowd(bench, pole, tail)]
    drifts = {pole: bulk.drift(bench, pole) for pole in crowded}
    if sum(drifts.values()) > max(2 * probability, NEGLIGIBLE):
        probability, everything = min(sum(drifts.values()), 1), np.arange(bench.size)
        ranked = [
            Tail(pole, everything, _HALFWAY) for pole in sorted(drifts, key=lambda p: -drifts[p])
        ]
    reruns = _RERUNS_OF_FLOATS if dial.can_force and dial.is_float else _RERUNS_OF_OTHERS
    reruns = max(reruns, bulk.affordable_replays(bench)) if crowded else reruns
    checked, seed = _checked_by_counting(bench, probability, reruns)
    is_explained = checked < 4 * probability  # or else the tails are not what usually fails
    return Risk(checked, ranked if is_explained else [], seed) if checked else None


def _takes_a_crowd(bench: ForcedDraws, pole: Extreme, tail: Tail | None) -> bool:
    """Do many elements fail together where one does not? Moderate ones may then do so too."""
    if not bench.first.is_float or pole not in (FIRST, LAST):
        return False
    if tail is not None and tail.elements.size > 1:
        return True
    return bench.fails_with(pole, np.arange(bench.size), min(tail.depth * 8, 0.5) if tail else 0)


def _checked_by_counting(
    bench: ForcedDraws, estimate: float, reruns: int
) -> tuple[float, int | None]:
    """The chance, and the seed of a plain rerun that failed."""
    failing = bench.failing_seeds(range(reruns))
    if not failing and estimate <= _COMMON:
        return estimate, None
    is_news = len(failing) < _ENOUGH_FAILURES and estimate < len(failing) / reruns / 4
    total = max(_RERUNS_TO_COUNT, reruns * 5 if is_news else reruns)
    failing += bench.failing_seeds(range(reruns, total))
    count = Reruns(len(failing), total)
    rate = count.failed / count.tried
    # A few failures are too rough a count, unless the search explains far fewer.
    if failing and (max(rate, estimate) > _COMMON or estimate < count.interval[0] / 2):
        estimate = rate
    return estimate, next(iter(failing), None)


def explain(bench: ForcedDraws, risk: Risk, frame: Frame) -> tuple[Hazard, Fix | None]:
    """The hazard with what comes of the draw, and a change that was tried against it."""
    _provoke(bench, risk)
    diagnosis = bench.oracle.diagnose(bench.graph)
    said = [_consequence(description.describe_origin(*diagnosis))] if diagnosis else []
    if fault := bench.oracle.silent_fault(bench.graph):
        said.append(_silent(fault))
    outcome = " ".join(said) or _FAILS
    # The candidates read the diagnosis, which holds its values, so the dials may move.
    fix = tail_fixes.first_cure(bench, risk.tails, diagnosis, lambda fixed: assess(fixed) is None)
    return hazard(bench, risk, frame, outcome), fix


def hazard(bench: ForcedDraws, risk: Risk, frame: Frame, outcome: str = _FAILS) -> Hazard:
    advice = f"{once_in(risk.probability)}, {_event(bench, risk)}. {outcome}"
    return Hazard("sampling-tail", frame, advice, risk.probability)


def _provoke(bench: ForcedDraws, risk: Risk) -> None:
    if risk.tails:
        bench.force(risk.tails[0].pole, risk.tails[0].elements, 0)
    else:
        bench.set(seed=risk.seed)


def _event(bench: ForcedDraws, risk: Risk) -> str:
    dial = bench.first
    name = dial.op.removeprefix("random.")
    if dial.is_float:
        name = f"{dtype_name(dial.dtype)} {name}"
    if not risk.tails:
        return f"{name} draws values that fail"
    tail = risk.tails[0]
    if tail.depth == _HALFWAY:
        return f"{name} leans one way in many elements together"
    where = " in several elements together" * (tail.elements.size > 1)
    if tail.pole.order:
        return f"{name} picks one of its {tail.pole.order} classes{where}"
    if dial.values is None:
        return f"{name} takes an extreme{where}"
    rungs = tail.pole.rungs(np.array([0, tail.depth * 0.99]), np.array(True))
    extreme, edge = (dial.values[int(rung)].item() for rung in rungs)
    text = str(edge) if isinstance(edge, int) else number(float(f"{edge:.4g}"))
    if tail.pole not in (FIRST, LAST):
        text = f"a value within {abs(edge):.2g} of 0" if dial.is_float and edge else f"{extreme:g}"
    elif extreme != edge:
        text += " or less" if extreme < edge else " or more"
    return f"{name} gives {text}{where}"


def _silent(fault: BadIndex | Swallow) -> str:
    visit = fault.visit if isinstance(fault, BadIndex) else fault.operand.visit
    op = f"{ops.display_name(visit.node)}{at(visit.site.frame)}"
    if isinstance(fault, BadIndex):
        return f"Then {op} takes an index that is out of range."
    if fault.bad.kind == "swallowed":
        return f"No result shows it: {op} swallows it."
    return f"Then {op} gets a row with no finite value."


def _consequence(story: Origin) -> str:
    def told(place: Place) -> str:
        op = place.op if place.part == "value" else f"the {place.part} of {place.op}"
        return f"{op}{at(place.frame)}"

    origin, nan = story.place, story.nan
    if nan is not None and nan != origin and origin.op.startswith("random."):
        return f"Then {told(nan)} gives NaN."
    text = f"Then {told(origin)} gives {spelled(origin.value)}"
    return f"{text}, and {told(nan)} NaN." if nan and nan != origin else f"{text}."
