"""Audits the draws of one line in one healthy evaluation."""

import math
from dataclasses import dataclass

import numpy as np

from mlxnan.checks.formats import dtype_name
from mlxnan.diagnose import knowledge, telling
from mlxnan.diagnose.silent.inspection import Stray, Swallow
from mlxnan.diagnose.story import Story
from mlxnan.report.data import Fix, Frame, Hazard, Place
from mlxnan.report.noise import Reruns, at, once_in
from mlxnan.report.words import number, spelled
from mlxnan.sampling import chance, keys, remedies, tails
from mlxnan.sampling.bench import Bench
from mlxnan.sampling.ladder import FIRST, LAST
from mlxnan.sampling.tails import NEGLIGIBLE, Tail

# Plain reruns find what lies between the extremes. Integers and permutations have much there.
_RERUNS_OF_FLOATS, _RERUNS_OF_OTHERS, _RERUNS_TO_COUNT = 4, 24, 200
_COMMON = 0.1  # a chance at which counting beats estimating
_FAILS = "The step then fails."


@dataclass(frozen=True)
class Risk:
    probability: float
    tails: list[Tail]  # the likeliest first
    seed: int | None  # of a plain rerun that failed


def assess(bench: Bench) -> Risk | None:
    dial = bench.first
    found = filter(None, (tails.find(bench, pole) for pole in dial.poles()))
    chances = {tail: p for tail in found if (p := chance.per_call(bench, tail)) >= NEGLIGIBLE}
    probability = 1 - math.prod(1 - p for p in chances.values())
    if any(tail.pole.order for tail in chances):  # these are the same classes in other orders
        probability = max(chances.values())
    is_smooth = dial.can_force and dial.is_float
    failing = bench.failing_seeds(range(_RERUNS_OF_FLOATS if is_smooth else _RERUNS_OF_OTHERS))
    if failing or probability > _COMMON:
        failing = bench.failing_seeds(range(_RERUNS_TO_COUNT))
        counted = len(failing) / _RERUNS_TO_COUNT
        least = Reruns(len(failing), _RERUNS_TO_COUNT).interval[0]
        # A few failures are too rough a count, unless the search explains far fewer.
        if max(counted, probability) > _COMMON or probability < least / 2:
            probability = counted or probability
    if not probability:
        return None
    return Risk(probability, sorted(chances, key=lambda t: -chances[t]), next(iter(failing), None))


def explain(bench: Bench, risk: Risk, frame: Frame) -> tuple[Hazard, Fix | None]:
    """The hazard with what comes of the draw, and a change that was tried against it."""
    _provoke(bench, risk)
    diagnosis = bench.judge.diagnose(bench.graph)
    said = [_consequence(telling.tell(*diagnosis))] if diagnosis else []
    if fault := bench.judge.silent_fault(bench.graph):
        said.append(_silent(fault))
    outcome = " ".join(said) or _FAILS
    # The candidates read the diagnosis, which holds its values, so the dials may move.
    fix = remedies.first_cure(bench, risk.tails, diagnosis, lambda fixed: assess(fixed) is None)
    return hazard(bench, risk, frame, outcome), fix


def hazard(bench: Bench, risk: Risk, frame: Frame, outcome: str = _FAILS) -> Hazard:
    advice = f"{once_in(risk.probability)}, {_event(bench, risk)}. {outcome}"
    return Hazard("sampling-tail", frame, advice, risk.probability)


def _provoke(bench: Bench, risk: Risk) -> None:
    if risk.tails:
        bench.force(risk.tails[0].pole, risk.tails[0].elements, 0)
    else:
        bench.set(seed=risk.seed)


def _event(bench: Bench, risk: Risk) -> str:
    dial = bench.first
    name = dial.op.removeprefix("random.")
    if dial.is_float:
        name = f"{dtype_name(dial.dtype)} {name}"
    if not risk.tails:
        return f"{name} draws values that fail"
    tail = risk.tails[0]
    where = " in several elements together" * (tail.elements.size > 1)
    if tail.pole.order:
        return f"{name} picks one of its {tail.pole.order} classes{where}"
    if dial.values is None:
        return f"{name} takes an extreme{where}"
    rungs = tail.pole.rungs(np.array([0, tail.depth * 0.99]), np.array(True))
    extreme, edge = (dial.values[int(rung)].item() for rung in rungs)
    text = str(edge) if isinstance(edge, int) else number(float(f"{edge:.4g}"))
    if tail.pole not in (FIRST, LAST) and edge:
        text = f"a value within {abs(edge):.2g} of 0"
    elif extreme != edge:
        text += " or less" if extreme < edge else " or more"
    return f"{name} gives {text}{where}"


def _silent(fault: Stray | Swallow) -> str:
    visit = fault.visit if isinstance(fault, Stray) else fault.operand.visit
    op = f"{knowledge.name(visit.node)}{at(keys.line_of(visit))}"
    if isinstance(fault, Stray):
        return f"Then {op} takes an index that is out of range."
    if fault.bad.kind == "swallowed":
        return f"No result shows it: {op} swallows it."
    return f"Then {op} gets a row with no finite value."


def _consequence(story: Story) -> str:
    def told(place: Place) -> str:
        op = place.op if place.part == "value" else f"the {place.part} of {place.op}"
        return f"{op}{at(place.frame)}"

    origin, nan = story.origin, story.nan
    if nan is not None and nan != origin and origin.op.startswith("random."):
        return f"Then {told(nan)} gives NaN."
    text = f"Then {told(origin)} gives {spelled(origin.value)}"
    return f"{text}, and {told(nan)} NaN." if nan and nan != origin else f"{text}."
