"""The training steps that `on_nan="skip"` left out, and why one could not be."""

import enum
import math
from collections.abc import Iterator
from dataclasses import dataclass

from mlxnan.report.model import Row, Section
from mlxnan.report.words import counted, listed, number

_SHOWN_VALUES, _SHOWN_TEXT, _SHOWN_STEPS = 6, 100, 10


class NotSkipped(enum.Enum):
    """What a report says of a fault for which no step is undone. The first two let it go on."""

    HARMLESS = "It is outside the training steps, so no step was skipped and the run goes on."
    CLIMBING = "It is outside the training steps, so the climb is undone only once a step fails."
    NO_STEP = (
        "Nothing can be skipped, because this is no part of a training step: a call of grad or "
        "value_and_grad, compiled or not, and the update that follows."
    )
    BAD_BEFORE = "The step cannot be undone, because the weights held NaN before it."
    OUTSIDE = "The step cannot be undone, because its weights are updated outside MLX."
    RANKS = (
        "The step cannot be undone on this rank alone, or the ranks' weights would part. "
        'mlxnan.compile(on_nan="skip") has all ranks skip together.'
    )
    NOT_KEPT = (
        "The step cannot be undone: earlier steps ruined the weights, and the state from before "
        "them is gone. Start again from a checkpoint."
    )
    DIVERGES = "The run has gone back to before a climb {times} times, and diverges each time."
    IN_A_ROW = "{times} {unit}s in a row have failed, so training has stopped."
    FAILED = "The step cannot be undone, because mlxnan failed to put its state back."


@dataclass(frozen=True)
class BatchArray:
    """One array of a batch, by its first values."""

    name: str
    dtype: str
    shape: tuple[int, ...]
    nonfinite: int
    row: int | None  # that `values` are from. None for the whole array.
    values: tuple[float | str, ...]  # NaN and Inf are strings
    text: str | None = None  # the same values, decoded as tokens

    def line(self) -> str:
        """Return it in words."""
        words = f"{self.name}: {self.dtype} {list(self.shape)}"
        words += f" with {self.nonfinite:,} NaN or Inf" if self.nonfinite else ""
        return (
            words + f"{f', row {self.row} is' if self.is_one_of_several else ' ='} {self.start()}"
        )

    @property
    def is_one_of_several(self) -> bool:
        """Whether `values` are of one row among others."""
        return self.row is not None and self.shape[0] > 1

    def start(self, most: int = _SHOWN_TEXT) -> str:
        """Return its first values, or at most so many characters of its text."""
        size = math.prod(self.shape if self.row is None else self.shape[1:])
        if self.text is not None:
            is_cut = len(self.text) > most or size > len(self.values)
            return repr(self.text[:most]) + (" ..." if is_cut else "")
        shown = [number(x) if type(x) is float else str(x) for x in self.values[:_SHOWN_VALUES]]
        return ", ".join(shown) + (", ..." if size > _SHOWN_VALUES else "")


@dataclass(frozen=True)
class Skip:
    """One step that was left out."""

    step: int  # counted from 1
    batch: tuple[BatchArray, ...] = ()
    back_to: int | None = None  # the state is as before this earlier step
    ruined: tuple[str, ...] = ()  # the files that hold weights from the climb

    @property
    def steps(self) -> str:
        """Its number, or those of all the steps that were undone."""
        return f"{self.step:,}" if self.back_to is None else f"{self.back_to:,}-{self.step:,}"


@dataclass(frozen=True)
class Skips(Section):
    """Steps that were left out: the report's own, or all of a run that has ended."""

    json_field = "skipped"

    steps: tuple[Skip, ...]

    def rows(self) -> Iterator[Row]:
        first = self.steps[0]
        if first.back_to is not None:
            lead = f"Steps {first.back_to:,} to {first.step:,}. The state is as before them."
        else:
            lead = f"Step {first.step:,}, and the run goes on."
            lead += " Its batch:" if first.batch else ""
        batch = first.batch if first.back_to is None else ()
        later = [skip.steps for skip in self.steps[1:]]
        rest = [f"Later: {listed(later, len(later))}."] if later else []
        yield "Skipped", [lead, *(array.line() for array in batch), *self._ruined(), *rest]

    def _ruined(self) -> Iterator[str]:
        if files := [file for skip in self.steps for file in skip.ruined]:
            names, verb = listed(files, len(files)), "were" if files[1:] else "was"
            yield f"Do not resume from {names}, which {verb} saved during a climb."

    def as_news(self) -> list[str]:
        """Return the same as lines of their own, for a skip whose origin has had its report."""
        ((_, (lead, *batch)),) = self.rows()
        return [f"skipped {lead[0].lower()}{lead[1:]}", *(f"  {line}" for line in batch)]

    def summary(self, total: int, unit: str) -> list[str]:
        """Return the lines for the end of a run of `total` steps."""
        count = sum(skip.step + 1 - (skip.back_to or skip.step) for skip in self.steps)
        numbers = listed([skip.steps for skip in self.steps], len(self.steps))
        lines = [f"skipped {count:,} of {counted(total, unit)}: {numbers}"]
        seen: dict[str, list[str]] = {}
        for skip in self.steps if len(self.steps) > 1 else ():
            if skip.batch and skip.back_to is None:
                array = next((each for each in skip.batch if each.nonfinite), skip.batch[0])
                row = f"[{array.row}]" if array.is_one_of_several else ""
                words = f"{array.name}{row} = {array.start(40)}"
                seen.setdefault(words, []).append(skip.steps)
        for words, steps in list(seen.items())[:_SHOWN_STEPS]:
            lines.append(f"  {unit}{'s' if steps[1:] else ''} {listed(steps)}: {words}")
        return [*lines, *self._ruined()]
