"""Makes a plan of what a run has shown.

The largest value of each op in float32 says which ops need its range, and `casts.py` places the
casts for them. A replay then tries that plan. What is still wrong, such as an underflow, a gradient
or lost precision, is found by bisection over masks, the optimizer and modules.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace

import mlx.core as mx

from mlxnan.checks.dtypes import dtype_named
from mlxnan.containment import suppressed
from mlxnan.core import budget, progress
from mlxnan.core.precision_plan import FLOAT32, Cast, MaskChange, Name, Plan, in_any_layer
from mlxnan.core.search import earliest_enough
from mlxnan.graph import ops
from mlxnan.planning.casts import Dtypes, casts_for
from mlxnan.planning.flow import OPTIMIZER, OUTSIDE, Flow, Key, Op
from mlxnan.planning.sample import Comparison
from mlxnan.planning.survey import MARGIN, Survey
from mlxnan.report.plan import Figures

# Outliers move between layers with the input: some in flan-t5-small grow 75-fold with the prompt.
# So a line that lacks the margin in one layer must have this much in the others.
_MARGIN_IN_OTHER_LAYERS = 256

Step = MaskChange | Name  # one thing that the bisection may add to a plan


@dataclass(frozen=True)
class Draft:
    """What a plan is made from. It holds no array, so that a later run's process can revise it."""

    flow: Flow
    peaks: dict[Key, float]
    start: Plan  # the part that is not worked out from the flow
    exact: frozenset[Name] = frozenset()  # modules whose own ops need float32's precision
    is_cut_short: bool = False  # the budget ended before the bisection did

    def large(self) -> set[Key]:
        """Return the keys of the ops whose values leave too little room in half precision."""
        tight = _without_room(self.peaks, self.start.dtype, MARGIN)
        lines = {(in_any_layer(module), line) for module, line in tight}
        others = _without_room(self.peaks, self.start.dtype, _MARGIN_IN_OTHER_LAYERS)
        return {(module, line) for module, line in others if (in_any_layer(module), line) in lines}

    def plan(self) -> Plan:
        return casts_for(self.flow, self.large(), self.start, self.exact)

    def with_steps(self, steps: list[Step]) -> "Draft":
        masks = frozenset(step for step in steps if isinstance(step, MaskChange))
        modules = {step for step in steps if not isinstance(step, MaskChange)}
        start = self.start | Plan(masks=masks, optimizer=OPTIMIZER in modules)
        return replace(self, start=start, exact=self.exact | modules)


def _without_room(peaks: dict[Key, float], dtype: str, margin: float) -> set[Key]:
    limit = mx.finfo(dtype_named(dtype)).max
    return {key for key, peak in peaks.items() if peak * margin > limit}


def first_draft(survey: Survey, tolerance: float) -> Draft:
    """Return the draft for a run that had no plan."""
    assert survey.dtype is not None
    start = Plan(survey.dtype, masks=frozenset(survey.overflowing_masks))
    draft, steps = Draft(survey.flow, survey.peaks, start), _steps(survey)
    if found := _bisect(draft, [*sorted(survey.masks), *steps], survey, tolerance):
        return found
    # Scores may be so large that a finite mask does not hide them, or a number may be no mask.
    unmasked = replace(draft, start=Plan(survey.dtype))
    if survey.masks and (found := _bisect(unmasked, steps, survey, tolerance)):
        return found
    # The tolerance is out of reach, but a finite plan is better than none.
    steps = [*sorted(survey.masks), *steps]
    with budget.suspended():
        best = replayed(survey, draft.with_steps(steps).plan())
    return (_bisect(draft, steps, survey, 2 * best.error) if best.is_finite else None) or draft


def revised(draft: Draft, survey: Survey, tolerance: float) -> Draft:
    """Return a draft with what a run under its plan has shown: other values, and other code."""
    before, known = draft.plan(), draft.flow.keys()
    peaks = {key: max(peak, survey.peaks.get(key, 0)) for key, peak in draft.peaks.items()}
    # The casts that are new are the plan's own.
    new = {op.key for op in survey.flow.ops if op.key not in known and op.name not in ops.CASTS}
    start = Plan(before.dtype, masks=frozenset(survey.overflowing_masks))
    later = Draft(survey.flow, {key: survey.peaks.get(key, 0) for key in new}, start)
    steps = [*sorted(survey.masks), *_steps(survey)]
    # Where the program casts by a weight's dtype, float32 ends unless the weight is float32 too.
    expected = {op.key for op in Dtypes.under(before, draft.flow).wide_ops}
    stuck = {op.module for op in lacking_room(survey) if op.key in expected} - {OUTSIDE, OPTIMIZER}
    if survey.worst.badness <= tolerance:  # a margin is not worth a whole layer in float32
        stuck -= survey.flow.parents()
    kept = Plan(casts=frozenset(Cast(FLOAT32, module) for module in stuck))
    draft = replace(draft, peaks=peaks, start=draft.start | later.plan() | kept)
    if draft.plan() == before and (found := _bisect(later, steps, survey, tolerance)):
        return replace(draft, start=draft.start | found.plan(), is_cut_short=found.is_cut_short)
    return draft


def lacking_room(survey: Survey) -> list[Op]:
    """Return the ops that ran in half precision with less than the margin to spare."""
    tight = _without_room(survey.peaks, survey.dtype or "float16", MARGIN)
    return [op for op in survey.flow.ops if op.is_half and op.key in tight]


def replayed(survey: Survey, plan: Plan, enough: float = float("inf")) -> Comparison:
    """Return the worst that the samples give under a plan, or the first that is over `enough`."""
    worst = Comparison()
    for kept in sorted(survey.kept.values(), key=lambda kept: -kept.comparison.badness):
        progress.replaying()
        found = kept.sample.under(plan) if plan else kept.comparison
        worst = max(worst, found, key=lambda comparison: comparison.badness)
        if worst.badness > enough or not worst.is_finite:
            break
    return worst


def _bisect(draft: Draft, steps: list[Step], survey: Survey, tolerance: float) -> Draft | None:
    """Return the draft with the fewest further steps that pass, or None if none do."""
    passing: list[Draft] = []
    tried: dict[Plan, Comparison] = {}

    def passes(steps: list[Step]) -> bool:
        plan = (candidate := draft.with_steps(steps)).plan()
        if plan not in tried:
            tried[plan] = replayed(survey, plan, tolerance)
        if tried[plan].badness <= tolerance:
            passing.append(candidate)
        return tried[plan].badness <= tolerance

    with budget.suspended():
        if passes([]):
            return draft
        if not passes(steps):
            return None
    with suppressed(budget.OutOfTime):
        return draft.with_steps(earliest_enough(steps, passes))
    return replace(min(passing, key=_cost(survey)), is_cut_short=True)


def _steps(survey: Survey) -> list[Step]:
    """Return the modules whose ops could be made float32, the cheapest first."""
    products = {op.module for op in survey.flow.ops if op.is_product}
    modules = dict.fromkeys(
        op.module
        for op in survey.flow.ops
        if op.outputs and any(v.is_half for v in (*op.inputs, *op.outputs))
    )
    return sorted(modules, key=lambda module: (module in products, module != OPTIMIZER))


def _cost(survey: Survey) -> Callable[[Draft], tuple[int, int]]:
    def cost(draft: Draft) -> tuple[int, int]:
        plan = draft.plan()
        return figures(survey, plan).wide_products, len(plan.casts)

    return cost


def figures(survey: Survey, plan: Plan | None = None) -> Figures:
    """Return what the run measured, with the shares that it would have under a further plan."""
    dtypes = Dtypes.under(plan or Plan(), survey.flow)
    products = [op for op in survey.flow.ops if op.is_product]
    wide = {op.key for op in products if op in dtypes.wide_ops or not op.is_half}
    sizes = {True: 0, False: 0}
    for (module, _), (weight, size) in survey.weights.items():
        is_wide = weight.dtype == "float32" or (weight.is_half and dtypes.is_kept(module))
        sizes[is_wide] += size * (4 if is_wide else dtype_named(weight.dtype).size)
    tight = [op for op in lacking_room(survey) if op not in dtypes.wide_ops]
    return Figures(
        survey.worst.error if survey.worst.is_finite else None,
        len(wide),
        len({op.key for op in products}),
        sizes[True],
        sum(sizes.values()),
        survey.measured,
        survey.skipped,
        MARGIN,
        next(((op.name + op.where, survey.peaks[op.key]) for op in tight), None),
        survey.is_nan_in_float32,
    )


def error_in_bfloat16(survey: Survey) -> float | None:
    """Return the distance from float32 with bfloat16 for float16, or None if that fails too."""
    found = [kept.sample.in_bfloat16() for kept in survey.kept.values()]
    errors = [one.error for one in found if one is not None and one.is_finite]
    return max(errors) if errors and len(errors) == len(found) else None
