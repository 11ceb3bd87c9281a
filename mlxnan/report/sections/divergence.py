"""A climb of the loss over several steps that ends in the fault, and its cause."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Literal

from mlxnan.report.model import Row, Section
from mlxnan.report.words import counted

Cause = Literal["step-size", "batch", "unbounded-loss", "unknown"]

_TITLES = {
    "step-size": "the learning rate is too high",
    "batch": "one batch threw the weights off",
    "unbounded-loss": "the loss has no floor",
}
_ADVICE = {
    "step-size": "No one batch is to blame, and with smaller steps the same batches train.",
    "batch": "Without that batch the same steps train.",
    "unbounded-loss": "Nothing bounds the loss from below, so training grows the weights for ever. "
    "Check its sign, and that it gets log-probabilities where it expects them.",
}


@dataclass(frozen=True)
class StepFigures:
    """What one step gave. A figure that is unknown or not finite is None."""

    step: int
    loss: float | None
    gradient_norm: float | None = None
    learning_rate: float | None = None


@dataclass(frozen=True)
class Outlier:
    """The value in a batch that is furthest from those of the batches around it."""

    name: str
    index: tuple[int, ...]
    value: float
    usual: float  # the largest magnitude in a typical batch
    rows: int  # that are far past it
    size: int  # the rows of the batch

    def sentence(self) -> str:
        """Return it in words."""
        where = f"{self.name}{list(self.index) if self.index else ''} is {_figure(self.value)}"
        usual = f"{where}, where other batches reach {_figure(self.usual)}."
        if not self.index:
            return usual
        if self.rows == 1:
            return f"{usual} Only row {self.index[0]} of {self.size:,} is so large."
        return f"{usual} {self.rows:,} of {self.size:,} rows are far too large."


@dataclass(frozen=True)
class Divergence(Section):
    """When a run left its course, what went first, and why."""

    json_field = "divergence"

    cause: Cause
    since: int  # the first step off course, counted from 1
    usual_loss: float | None  # before that. None if one update did the harm, with no climb to see.
    steps: tuple[StepFigures, ...]  # around the climb
    parameter: str | None = None  # the first to grow
    outlier: Outlier | None = None
    replayed: tuple[int, int] | None = None  # the first and last step of the replays
    kept_bytes: int = 0

    @property
    def headline(self) -> str:
        """The report's headline."""
        title = f": {_TITLES[self.cause]}" if self.cause in _TITLES else ""
        return f"diverged from step {self.since:,}{title}"

    def short_rows(self) -> Iterable[Row]:
        yield "Climb", [" ".join(self._climb())]
        if self.cause == "batch" and self.outlier is not None:
            yield "Cause", [f"In step {self.since:,}, {self.outlier.sentence()}"]
        else:
            yield "Cause", [self._why()]

    def rows(self) -> Iterator[Row]:
        yield from self.short_rows()
        if self.replayed is not None:
            first, last = self.replayed
            kept = f"They and the state before them took {self.kept_bytes / 1e6:,.1f} MB."
            yield "Replays", [f"Of steps {first:,} to {last:,}, uncompiled. {kept}"]

    def _why(self) -> str:
        if self.cause in _ADVICE:
            return _ADVICE[self.cause]
        if self.replayed is None:
            return "Unknown: the steps of the climb were not kept, or could not be replayed."
        if self.replayed[0] >= self.since:
            return f"Unknown: the steps before step {self.replayed[0]:,} were not kept."
        steps = counted(self.replayed[1] - self.replayed[0] + 1, "step")
        return f"Unknown: neither a smaller step nor a batch left out cured a replay of {steps}."

    def _climb(self) -> Iterator[str]:
        losses = [(s.step, s.loss) for s in self.steps if s.loss is not None]
        if climb := [(step, loss) for step, loss in losses if step >= self.since]:
            ends = dict([climb[0], climb[-1]]).items()
            went = " and ".join(f"{_figure(loss)} at step {step:,}" for step, loss in ends)
            usual = "" if self.usual_loss is None else f"near {_figure(self.usual_loss)}, then "
            yield f"The loss was {usual}{went}."
            if self.usual_loss is None:
                yield "That step's update more than doubled the weights."
        before = [s for s in self.steps if s.step < self.since and s.gradient_norm is not None]
        first = next((s for s in self.steps if s.step >= self.since and s.gradient_norm), None)
        if first is not None and first.gradient_norm is not None:
            norms = sorted(s.gradient_norm or 0.0 for s in before)
            usual = f" (before, {_figure(norms[(len(norms) - 1) // 2])})" if norms else ""
            rate = first.learning_rate
            rate_words = "" if rate is None else f" and the learning rate {_figure(rate)}"
            norm = _figure(first.gradient_norm)
            yield f"At step {first.step:,} the gradient norm was {norm}{usual}{rate_words}."
        if self.parameter is not None:
            yield f"{self.parameter} went first."

    def as_a_note(self, cures: list[str]) -> str:
        """Return what to say at the end of a run that stayed finite."""
        cause = f" {_ADVICE[self.cause]}" if self.cause in _ADVICE else ""
        outlier = f" In that step, {self.outlier.sentence()}" if self.outlier else ""
        climb = " ".join(self._climb())
        cure = f" This cured a replay: {cures[0]}." if cures else ""
        return f"The run stayed finite, but {self.headline}. {climb}{outlier or cause}{cure}"


def _figure(value: float) -> str:
    return f"{value:,.0f}" if 1e3 <= abs(value) < 1e6 else f"{value:.3g}"
