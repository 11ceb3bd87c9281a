"""What `mlxnan plan` found, as data and as text."""

import textwrap
from collections.abc import Iterator
from dataclasses import dataclass

from mlxnan.core import precision_plan as plans
from mlxnan.core.console import WIDTH
from mlxnan.core.precision_plan import Plan
from mlxnan.report import plan_code
from mlxnan.report.words import counted, listed, number

_INDENT = 10  # of a row's text, as in a report
_MOST_NAMES = 8


@dataclass(frozen=True)
class Figures:
    """What one run measured."""

    error: float | None  # from float32, in the worst evaluation. None if one was not finite.
    wide_products: int
    products: int
    wide_bytes: int  # of weights
    bytes: int
    measured: int  # evaluations
    skipped: int
    margin: int
    tight: tuple[str, float] | None  # an op that has less than the margin, and its largest value
    is_nan_in_float32: bool


@dataclass(frozen=True)
class Outcome:
    """A plan, and how the program did with it."""

    plan: Plan
    figures: Figures
    before: Figures  # with no plan
    bfloat16_error: float | None
    tolerance: float
    runs: int = 0  # of the program. A capture has none.
    is_final: bool = True  # or else the plan has changed since it was measured
    is_cut_short: bool = False
    has_ended_well: bool = True

    @property
    def is_finite(self) -> bool:
        return self.figures.error is not None

    @property
    def is_close(self) -> bool:
        return self.figures.error is not None and self.figures.error <= self.tolerance


def lines(outcome: Outcome, command: str) -> Iterator[str]:
    """Yield the text. `command` is what runs the program with the plan, once that is written."""
    yield _headline(outcome)
    yield ""
    rows = _rows(outcome) if outcome.is_finite else _failure(outcome)
    for label, text in rows:
        first, rest = f"  {label}".ljust(_INDENT), " " * _INDENT
        yield from textwrap.wrap(text, WIDTH, initial_indent=first, subsequent_indent=rest)
    if outcome.is_finite and outcome.plan:
        yield f"  Next    {command}"
        yield from ("", "The same in plain MLX:", "")
        yield from plan_code.lines(outcome.plan)


def _headline(outcome: Outcome) -> str:
    dtype, error = outcome.plan.dtype, outcome.figures.error
    if error is None:
        return f"No plan was found that keeps the program finite in {dtype}."
    state = f"finite in {dtype}, and within {_percent(error)} of float32"
    if not outcome.plan:
        return f"With no change the program is {state}."
    return f"With this plan the program is {state}."


def _rows(outcome: Outcome) -> Iterator[tuple[str, str]]:
    plan, figures = outcome.plan, outcome.figures
    for label, kind, text in (
        ("Keep", plans.FLOAT32, "in float32: "),
        ("Widen", plans.OUTPUTS_UP, "to float32 the outputs of "),
        ("Cast", plans.OUTPUTS_BACK, f"back to {plan.dtype} the outputs of "),
        ("Cast", plans.INPUTS_BACK, f"back to {plan.dtype} the inputs of "),
    ):
        if names := [_shown(name, plan) for name in plan.names(kind)]:
            yield label, text + listed(names, _MOST_NAMES)
    for mask in sorted(plan.masks):
        yield "Mask", f"{mask.new:g} for {mask.old:g}, in {mask.function}() of {mask.file}"
    if plan.optimizer:
        yield "State", "of the optimizer in float32"
    if plan:
        products = f"{figures.wide_products:,} of {counted(figures.products, 'matrix product')}"
        products += f" ({figures.wide_products / (figures.products or 1):.1%})"
        share = figures.wide_bytes / (figures.bytes or 1)
        cost = f"{products} and {share:.1%} of the weights' bytes are float32."
        if already := outcome.before.wide_products:
            cost += f" Without the plan, {counted(already, 'product')} had that dtype."
        yield "Cost", cost
        yield "Before", _before(outcome)
    if figures.tight is None:
        yield "Margin", f"Each value left in {plan.dtype} can grow {figures.margin}-fold."
    yield from _checked(outcome)
    if not outcome.is_close:
        yield "Note", f"No plan was found that comes within {_percent(outcome.tolerance)}."


def _shown(name: plans.Name, plan: Plan) -> str:
    path = plans.path_of(name)
    return ".".join(name) if path and len(plan.models()) > 1 else path or f"each {name[0]}"


def _before(outcome: Outcome) -> str:
    before = outcome.before
    if before.error is None:
        return "Without the plan, a result has NaN or Inf."
    text = f"Without the plan it is finite, and {_percent(before.error)} from float32."
    if before.tight is not None:
        text += f" {before.tight[0]} reaches {number(before.tight[1])}."
    return text


def _failure(outcome: Outcome) -> Iterator[tuple[str, str]]:
    if outcome.figures.is_nan_in_float32:
        yield "Why", "A result has NaN when computed in float32 too."
    yield from _checked(outcome)
    yield "Next", "mlxnan bisect names the line where it begins."


def _checked(outcome: Outcome) -> Iterator[tuple[str, str]]:
    figures, dtype = outcome.figures, outcome.plan.dtype
    if figures.tight is not None:
        op, peak = figures.tight
        yield "Margin", f"{op} reaches {number(peak)} in {dtype}, and no cast at a module helps."
    if (error := outcome.bfloat16_error) is not None and (outcome.plan or not outcome.is_close):
        verdict = "would simply do:" if error <= outcome.tolerance else "is less close:"
        verdict = verdict if outcome.is_close or error <= outcome.tolerance else "would be"
        yield "Or", f"bfloat16 with no plan {verdict} finite, within {_percent(error)} of float32."
    measured = counted(figures.measured, "evaluation")
    if not outcome.runs:
        yield "Checked", "by replay of the capture only. Check the program with bisect --plan."
    else:
        text = f"{measured} of run {outcome.runs}, against a replay in float32."
        if figures.skipped:
            text += f" The budget ended, so {figures.skipped:,} more were only scanned for NaN."
        yield "Checked", text
    if outcome.is_cut_short:
        yield "Note", "The budget ended during the search. A larger one may give a smaller plan."
    if not outcome.has_ended_well:
        yield "Note", "The program ended with an error in that run, so the rest is unchecked."


def _percent(share: float) -> str:
    return f"{share:.2%}" if share < 0.1 else f"{share:,.0%}"
