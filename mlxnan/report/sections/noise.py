"""What random draws, their schedules and `stop_gradient` have to do with a fault."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, Literal

from mlxnan.core.source import Frame
from mlxnan.report.model import Row, Section, json_fields
from mlxnan.report.words import at, counted, few, kernel_name, number

_Z = 1.96  # for an interval of 95%


def once_in(probability: float) -> str:
    """Return a probability per call in words, with two digits at most."""
    if probability > 0.5:
        return f"in about {probability:.0%} of calls"
    calls = float(f"{1 / probability:.2g}")
    for size, word in ((1e9, "billion"), (1e6, "million")):
        if calls >= size:
            return f"about once in {calls / size:,g} {word} calls"
    return f"about once in {calls:,.0f} calls"


@dataclass(frozen=True)
class Draw:
    """One run of a draw on the causal path."""

    op: str
    frame: Frame | None
    key: tuple[int, int] | None  # None if the draw ran too long ago
    index: tuple[int, ...] | None = None  # of the guilty element, if it has one
    value: str | None = None  # of that element
    repeats: bool = False  # a compiled function gives it the same key in every call

    def text(self) -> str:
        key = f", key [{self.key[0]}, {self.key[1]}]" if self.key else ""
        text = f"{self.op}{at(self.frame)}{key}"
        if self.index is None:
            return text
        return f"{text}: {f'element {list(self.index)}' if self.index else 'it'} is {self.value}"


@dataclass(frozen=True)
class Reruns:
    """The step again, with other keys for the draws on the causal path."""

    failed: int
    tried: int

    @property
    def verdict(self) -> str:
        return {0: "this key only", self.tried: "any key"}.get(self.failed, "some keys")

    @property
    def interval(self) -> tuple[float, float]:
        """Wilson's interval of the rate of failure, which holds when none fail or all do."""
        rate, weight = self.failed / self.tried, _Z**2 / self.tried
        middle = (rate + weight / 2) / (1 + weight)
        half = math.sqrt(weight * rate * (1 - rate) + weight**2 / 4) / (1 + weight)
        return max(round(middle - half, 6), 0.0), min(round(middle + half, 6), 1.0)

    def text(self, verbose: bool) -> str:
        """Return the verdict and the counts, and with `verbose` the interval."""
        counts = f"{self.failed} of {counted(self.tried, 'rerun')} with other random keys fail"
        low, high = (f"{100 * x:.3g}" if x > 0.1 else f"{100 * x:.2g}" for x in self.interval)
        interval = f" (95% interval {low}% to {high}%)" if verbose else ""
        return f"{self.verdict.capitalize()}: {counts}{interval}."

    def as_json(self) -> dict[str, Any]:
        return json_fields(self, "verdict failed tried interval")


@dataclass(frozen=True)
class Schedule:
    """A number that scales or divides noise, and the largest value of it that was seen to fail."""

    frame: Frame | None
    op: str
    name: str | None
    value: float
    fails_at: float
    needs_extreme: bool  # it fails there only if a draw takes an extreme

    def text(self) -> str:
        verb = "divides" if self.op == "divide" else "scales"
        subject = f"{self.name or 'A number'} {verb} the noise{at(self.frame)}"
        limit = f"at {self.fails_at:.2g} and nearer 0" if self.fails_at else "at 0"
        condition = ", if a draw takes an extreme" if self.needs_extreme else ""
        return f"{subject}. It is {number(self.value)} now, and the step fails {limit}{condition}."


Effect = Literal["fails", "cures", "hides", "healthy"]
AS_WRITTEN, BARRIER, FOLK, UNCOMPILED = "as written", "barrier", "folk remedy", "uncompiled"


@dataclass(frozen=True)
class Variant:
    """One way to write a `stop_gradient`, and what came of it."""

    name: str
    code: str
    effect: Effect
    finite: bool
    agrees: bool  # with the eager results
    fused: bool  # the ops of the original kernel are still in one kernel

    def outcome(self) -> str:
        """Return its effect in words."""
        if self.effect == "fails":
            return "fails" if not self.finite else "differs from eager"
        if self.effect == "hides":
            return f"only hides: {'still fused' if self.agrees else 'differs from eager'}"
        return self.effect


@dataclass(frozen=True)
class Stop:
    """A `stop_gradient`. None stands for a comparison that did not run."""

    frame: Frame | None
    compiled: bool
    leaks: bool | None
    kernel: str | None = None
    values_agree: bool | None = None
    gradients_agree: bool | None = None
    variants: tuple[Variant, ...] = ()
    problem: str | None = None  # why the compiled replays did not all run

    @property
    def is_sound(self) -> bool:
        return self._works and all(variant.effect == "healthy" for variant in self.variants)

    @property
    def is_bystander(self) -> bool:
        """Whether it works, and the step fails however it is written."""
        return self._works and {variant.effect for variant in self.variants} == {"fails"}

    @property
    def _works(self) -> bool:
        return self.leaks is False and False not in (self.values_agree, self.gradients_agree)

    def text(self) -> str:
        if self.leaks is None:
            return f"stop_gradient{at(self.frame)}. {self.problem}"
        where = f"fused into {kernel_name(self.kernel)}" if self.kernel else "in no fused kernel"
        where = where if self.compiled else "not compiled"
        sentences = [f"stop_gradient{at(self.frame)} is {where}."]
        checks = {"values": self.values_agree, "gradients": self.gradients_agree}
        for verb, outcome in (("agree", True), ("differ", False)):
            if parts := [part for part, agrees in checks.items() if agrees is outcome]:
                sentences.append(f"Compiled and eager {' and '.join(parts)} {verb}.")
        sentences.append("A gradient leaks through." if self.leaks else "No gradient leaks.")
        return " ".join([*sentences, *filter(None, [self.problem])])

    def table(self) -> list[str]:
        """Return a line for each variant."""
        width = max((len(variant.code) for variant in self.variants), default=0)
        return [f"  {variant.code:{width}}  {variant.outcome()}" for variant in self.variants]


@dataclass(frozen=True)
class Audited:
    """One line that draws, in a healthy run."""

    op: str
    frame: Frame | None
    evaluations: int  # in which it was forced to its extremes
    problem: str | None = None  # why it was not, or not in all that were due


@dataclass(frozen=True)
class Noise(Section):
    """The draws behind a fault, or those that an audit forced to their extremes."""

    json_field = "noise"

    draws: tuple[Draw, ...] = ()
    reruns: Reruns | None = None
    schedules: tuple[Schedule, ...] = ()
    stops: tuple[Stop, ...] = ()
    audited: tuple[Audited, ...] = ()

    def short_rows(self) -> Iterator[Row]:
        """Leave out keys, a draw that is the origin itself, and what is not to blame."""
        draws = [replace(d, key=None) for d in self.draws if d.value not in ("NaN", "+inf", "-inf")]
        stops = tuple(stop for stop in self.stops if not stop.is_bystander)
        if self.reruns is not None and self.reruns.verdict == "any key":
            return replace(self, draws=(), reruns=None, stops=stops).rows(verbose=False)
        return replace(self, draws=tuple(draws), stops=stops).rows(verbose=False)

    def rows(self, verbose: bool = True) -> Iterator[Row]:
        if lines := self._about_draws(verbose):
            yield "Noise", lines
        if self.schedules:
            yield "Scale", [schedule.text() for schedule in self.schedules]
        if lines := self._about_stops():
            yield "Stop", lines
        if missed := [draw for draw in self.audited if draw.problem]:
            yield "Skipped", few([f"{d.op}{at(d.frame)}: {d.problem}" for d in missed])

    def _about_draws(self, verbose: bool) -> list[str]:
        """Return the lines of the draws. Where any key fails, one is enough."""
        guilty = [draw.text() for draw in self.draws if draw.index is not None]
        if self.reruns is None:
            return guilty
        if self.reruns.verdict == "any key" or guilty:
            return [*guilty, self.reruns.text(verbose)]
        return [*few([draw.text() for draw in self.draws]), self.reruns.text(verbose)]

    def _about_stops(self) -> list[str]:
        """Return the lines of each `stop_gradient` that is compiled or unsound."""
        notable = [stop for stop in self.stops if stop.compiled or not stop.is_sound]
        if not notable:
            return []
        first, *others = sorted(notable, key=lambda stop: (stop.is_sound, not stop.variants))
        return [first.text(), *first.table(), *few([stop.text() for stop in others], 2)]

    def as_json(self) -> dict[str, Any]:
        names = "draws reruns schedules stop_gradients audited"
        return json_fields(self, names, stop_gradients=self.stops)
