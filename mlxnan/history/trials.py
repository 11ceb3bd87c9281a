"""Tries changes on the kept steps of a run that diverged: which cure it, and so what caused it."""

import math
import statistics
from collections.abc import Iterator
from itertools import pairwise
from typing import NamedTuple

import mlx.core as mx

from mlxnan.checks.blocks import unravel
from mlxnan.checks.dtypes import widened
from mlxnan.graph import ops
from mlxnan.graph.names import Names
from mlxnan.graph.nodes import Graph, Node, Var
from mlxnan.history.course import Course
from mlxnan.history.rerun import Outcome, Rerun
from mlxnan.history.step_meter import Change, Measured
from mlxnan.history.training_steps import argument_names
from mlxnan.report.model import Fix, Verdict
from mlxnan.report.sections.divergence import Outlier
from mlxnan.report.words import at, listed

_FACTORS = (0.1, 0.01, 0.001, 0.0001)
_UNUSUAL = 4  # times the typical gradient norm, or the typical largest value of a batch
_SHORTEST_WARM_UP = 5
_FEW_STEPS = 16


class _Trial(NamedTuple):
    fix: Fix
    mean: float  # of its losses
    is_unsure: bool


class Trials:
    """Judges changed replays against `no_updates`, in which the weights keep their first values."""

    def __init__(self, rerun: Rerun, course: Course, since: int, no_updates: Outcome) -> None:
        self._rerun, self._course, self._since, self._no_updates = rerun, course, since, no_updates
        self._reference = {step.number: step.loss for step in no_updates.steps}

    def unusual_steps(self) -> list[int]:
        """Return the few steps whose batch gives a far larger gradient from the same weights."""
        norms = {step.number: _or_inf(step.gradient_norm) for step in self._no_updates.steps}
        usual = statistics.median_low(norms.values())
        found = [number for number, norm in norms.items() if norm > _UNUSUAL * usual]
        # The gradient of a confident wrong answer is bounded, and its loss is not.
        losses, margin = self._reference, self._course.margin
        level = statistics.median_low(map(_or_inf, losses.values()))
        found += [n for n, loss in losses.items() if loss > level + _UNUSUAL * max(margin, level)]
        # A replay ends at a loss that is not finite, so it cannot show what comes without it.
        found = [number for number in found if math.isfinite(losses[number])]
        near = sorted(number for number in set(found) if number <= self._since + 4)
        return sorted(set(found)) if near and len(set(found)) <= max(len(norms) // 3, 1) else []

    def leave_out(self, unusual: list[int]) -> tuple[Fix, int]:
        """Leave out the unusual batch nearest to the climb, or else all. Return its step too."""
        first = min(unusual, key=lambda number: (abs(number - self._since), number))
        for steps in dict.fromkeys([(first,), tuple(unusual)]):
            words = "the batch of step" if len(steps) == 1 else "the batches of steps"
            fix = self._try(f"leave out {words} {listed(steps)}", Change(left_out=steps)).fix
            if fix.verdict == "cures":
                break
        return fix, first

    def smaller_steps(self, rate: float | None, has_another_cause: bool) -> Fix:
        """Return the largest step that surely cures, unless the next one is clearly better.

        A step so small that it trains nothing survives any cause, so another gets only one try.
        """
        tried: list[_Trial] = []
        for factor in _FACTORS[: 1 if has_another_cause else None]:
            to = "" if rate is None else f" ({rate:.3g} to {rate * factor:.3g})"
            change = Change(lambda step, factor=factor: factor)  # type: ignore[misc]
            tried.append(new := self._try(f"learning rate x {factor:g}{to}", change))
            if len(tried) > 1 and (old := tried[-2]).fix.verdict == "cures" and not old.is_unsure:
                is_better = new.fix.verdict == "cures" and new.mean < old.mean - 0.2 * abs(old.mean)
                return (new if is_better else old).fix
        cures = [trial.fix for trial in tried if trial.fix.verdict == "cures"]
        return cures[-1] if cures else min(tried, key=lambda trial: not trial.fix.finite).fix

    def clipped(self, real: Outcome) -> Fix:
        """Clip the gradient to the norm that it had before the climb, or to 1."""
        norms = [step.gradient_norm for step in real.steps if step.number < self._since]
        usual = statistics.median_low(norms) if len(norms) > 2 else 1.0
        most = max(float(f"{usual:.1g}"), 1.0) if math.isfinite(usual) else 1.0
        return self._try(f"optim.clip_grad_norm(grads, {most:g})", Change(max_norm=most)).fix

    def warm_up(self) -> Iterator[Fix]:
        """Try a warm-up, if the run left its course at once and enough steps follow."""
        numbers = self._rerun.numbers
        length = len(numbers) // 2
        if numbers[0] == 1 and self._since <= length and length >= _SHORTEST_WARM_UP:
            change = Change(lambda step: min(step / length, 1.0))
            yield self._try(f"warm the learning rate up over {length} steps", change).fix

    def _try(self, title: str, change: Change) -> _Trial:
        outcome = self._rerun.measure(change)
        steps = [step for step in outcome.steps if step.number not in change.left_out]
        if outcome.bad == math.inf or outcome.bad > self._no_updates.bad or not steps:
            return _Trial(Fix(title, "fails"), math.inf, True)
        verdict, is_unsure = self._verdict(steps), False
        if len(steps) < _FEW_STEPS:  # too few to see a second climb, so look for its first signs
            no_updates = {step.number: step for step in self._no_updates.steps}
            pairs = [(step, no_updates[step.number]) for step in steps if step.number in no_updates]
            is_worse = any(a.loss > b.loss + 0.05 * abs(b.loss) for a, b in pairs[-1:])
            is_unsure = is_worse or any(a.gradient_norm > 2 * b.gradient_norm for a, b in pairs)
            verdict = "hides" if is_worse and jumps(steps) else verdict
        mean = statistics.fmean(step.loss for step in steps)
        return _Trial(Fix(title, verdict, value=steps[-1].loss), mean, is_unsure)

    def _verdict(self, steps: list[Measured]) -> Verdict:
        """A change cures if the loss ends no worse than with no training, and is not climbing."""
        # The loss of a corrupt batch says little about the weights.
        usual = self._reference.keys() - self.unusual_steps()
        course, known = self._course, [step for step in steps if step.number in usual]
        if course.is_falling or not known:
            return "hides"
        gaps = [step.loss - self._reference[step.number] for step in known]
        last = max(len(gaps) // 4, 1)
        reference = statistics.median(self._reference[step.number] for step in known[-last:])
        allowed = max(abs(reference), course.margin) / 2
        if self._rerun.numbers[0] >= self._since and reference > course.level + course.margin:
            allowed = -0.1 * abs(reference)  # the kept weights are off course, so it must recover
        rises = [0 <= earlier < later for earlier, later in pairwise(gaps)]
        is_climbing = len(rises) >= 6 and sum(rises) >= 0.9 * len(rises)
        return "cures" if statistics.fmean(gaps[-last:]) <= allowed and not is_climbing else "hides"


def jumps(steps: list[Measured]) -> bool:
    """Return whether the last update doubled the weights, before any loss could show it."""
    if len(steps) < 2:
        return False
    before, after = (math.hypot(*step.norms) for step in steps[-2:])
    return before > 0 and after > 2 * max(before, 1)


def _or_inf(value: float) -> float:
    return math.inf if math.isnan(value) else value


def outlier_in(
    rerun: Rerun, no_updates: Outcome, number: int, known: dict[Var, str]
) -> Outlier | None:
    """Return the value in a step's batch that is furthest past those of the other batches."""
    step = next(step for step in no_updates.steps if step.number == number)
    best: tuple[float, object, float] | None = None
    for place, (_, array) in step.data.items():
        others = [s.data[place][1] for s in no_updates.steps if s is not step and place in s.data]
        usual = statistics.median_low(map(_largest, others)) if others else math.inf
        ratio = _largest(array) / max(usual, 1e-30)
        if _UNUSUAL / 2 < ratio < math.inf and (best is None or ratio > best[0]):
            best = ratio, place, usual
    if best is None:
        return None
    (source, array), usual = step.data[best[1]], best[2]
    sizes = mx.abs(widened(array)).reshape(array.shape[0] if array.ndim else 1, -1)
    position = int(sizes.argmax().item())
    rows = int((sizes.max(axis=1) > _UNUSUAL / 2 * usual).sum().item())
    value = float(array.reshape(-1)[position].item())
    name = _name(step.node, source, known)
    return Outlier(name, unravel(position, array.shape), value, usual, rows, len(sizes))


def _largest(array: mx.array) -> float:
    return float(mx.abs(array).max().item())


def _name(step: Node, source: Var | Node, known: dict[Var, str]) -> str:
    if isinstance(source, Node):
        return f"the result of {ops.display_name(source)}{at(source.site.frame)} "
    if name := Names(Graph({}, [step])).of([source])[0] or known.get(source):
        return name
    is_passed = step.op in ops.GRADS and source in step.inputs
    return f"the loss's {argument_names(step)[step.inputs.index(source)]} " if is_passed else "data"
