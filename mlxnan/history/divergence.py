"""Decides whether a run diverged, from its losses and from replays of its kept steps."""

import math
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field, replace
from typing import get_args

from mlxnan.containment import REFUSALS, suppressed
from mlxnan.core.budget import OutOfTime
from mlxnan.graph.nodes import Var
from mlxnan.history.course import Course
from mlxnan.history.rerun import NO_UPDATES, Outcome, Rerun, State
from mlxnan.history.training import Model, Run
from mlxnan.history.training_steps import gradients_in
from mlxnan.history.trials import Trials, jumps, outlier_in
from mlxnan.replay.interpreter import CannotReplay
from mlxnan.replay.limits import TooLarge
from mlxnan.report.model import Fix, Verdict
from mlxnan.report.sections.divergence import Divergence, StepFigures

_ENDS_A_REPLAY = (*REFUSALS, CannotReplay, OutOfTime, TooLarge)
_STEEP = 30  # a climb of so many margins needs no other proof
_AROUND, _MOST_FIGURES = 8, 128  # steps before the climb, and in all, that a report keeps


@dataclass
class Finding:
    """A divergence, the changes that were tried on it, and the way back to before it."""

    section: Divergence
    fixes: list[Fix] = field(default_factory=list)
    rerun: Rerun | None = None
    variables: dict[Var, str] = field(default_factory=dict)  # the program's names for arrays
    made_the_fault: bool = False  # a replay without the updates did not have it

    @property
    def key(self) -> Hashable:
        """What is the same for every fault that one climb leads to."""
        return self.section.since, self.section.usual_loss

    def state(self, earliest: bool = False) -> State | None:
        """Return the state before the first step off course, or else the earliest that is kept.

        With `earliest` it is the latter in any case: a rate that is too high does harm a step or
        two before the loss shows it. `State.number` says which step it is.
        """
        if self.rerun is None:
            return None
        numbers, since = self.rerun.numbers, self.section.since
        return self.rerun.state_before(since if since in numbers and not earliest else numbers[0])


def find(run: Run, is_overflow: bool, variables: Callable[[], dict[Var, str]]) -> Finding | None:
    """Return the divergence that led to the fault at the end of a run, if there was one."""
    keys = {gradient.key: None for node in run.numbers for gradient in gradients_in(node)}
    models = {key: Model() for key in keys} | dict(run.models)
    for key, model in sorted(models.items(), key=lambda item: -item[1].course.height):
        if is_overflow or model.in_trouble or model.lacks_losses:
            finding = _Analysis(run, key, model.course, variables).of_a_fault(is_overflow)
            if finding is not None:
                return finding
    return None


def find_in_a_finite_run(run: Run, variables: Callable[[], dict[Var, str]]) -> Finding | None:
    """Return the divergence of a run that has ended far off course, with no fault."""
    for key, model in run.models.items():
        if model.course.has_blown_up or (model.in_trouble and model.lacks_losses):
            analysis = _Analysis(run, key, model.course, variables)
            if (finding := analysis.of_a_finite_run()) is not None:
                return finding
    return None


class _Analysis:
    """The analysis of one model. It starts with a replay of the steps as they were."""

    def __init__(
        self, run: Run, key: Hashable, course: Course, variables: Callable[[], dict[Var, str]]
    ) -> None:
        self._rerun, self._variables = Rerun(run, key), variables
        self._real: Outcome | None = None
        self._no_updates: Outcome | None = None
        losses = dict(course.points)
        if len(self._rerun.steps) > 1:
            with suppressed(*_ENDS_A_REPLAY):
                self._real = self._rerun.measure()
        replayed = {step.number: step.loss for step in self._real.steps} if self._real else {}
        is_from_start = not course.points or min(losses | replayed) == 1
        self.course = Course.of(
            sorted((replayed | losses).items()), None if is_from_start else course.scale
        )
        if self._real is not None and not self._repeats(self._real, losses):
            self._real = None

    def _repeats(self, real: Outcome, losses: dict[int, float]) -> bool:
        """Return whether the replay leaves the course too. Its last bits may differ, and grow."""
        course = self.course
        pairs = [(losses[step.number], step.loss) for step in real.steps if step.number in losses]
        went = [
            max((abs(x - course.level) for x in side), default=0)
            for side in zip(*pairs, strict=True)
        ]
        return real.bad > 0 or not went or went[1] >= min(went[0] / 2, _STEEP * course.margin)

    def of_a_fault(self, is_overflow: bool) -> Finding | None:
        """Return the finding if the climb is what led to the fault."""
        course, real = self.course, self._real
        start: tuple[int, float | None]
        if course.is_off and (course.is_falling or course.points[-1][1] > course.level):
            start = course.start()
            step, loss = course.points[-1]
            # A loss that has come most of the way back was a spike, or noise.
            least = 1 if course.is_falling else min(max(course.height / 10, 1), _STEEP)
            lasted = step - start[0] if abs(loss - course.level) > least * course.margin else 0
        elif is_overflow and real is not None and jumps(real.steps):
            start, lasted = (real.steps[-2].number, None), 0
        else:
            return None
        is_obvious = course.height >= _STEEP and lasted > 0
        if real is None or not self._rerun.run.is_whole:
            # No replay can link the two, so only a climb that lasted up to the fault counts.
            return self.explained(start) if is_obvious or (is_overflow and lasted >= 3) else None
        is_obvious = is_obvious and not self._fails_anyway(start[0], is_overflow)
        return self.explained(start) if is_obvious or self._needs_the_climb(start[0]) else None

    def of_a_finite_run(self) -> Finding | None:
        """Return the finding if training has blown the loss up, and no loss scale or new data."""
        if not self.course.has_blown_up:
            return None
        start = self.course.start()
        real, no_updates = self._real, self._without_updates(start[0])
        is_from_before = real is not None and self._rerun.numbers[0] < start[0]
        if real and no_updates and is_from_before and not self._has_moved(real, no_updates):
            return None
        finding = self.explained(start)
        is_obvious = finding.section.cause != "unknown" or self.course.height >= _STEEP / 3
        return finding if is_obvious else None

    def _has_moved(self, real: Outcome, no_updates: Outcome) -> bool:
        """Return whether the last losses are far from those that the weights from before give."""
        pairs = [(a.loss, b.loss) for a, b in zip(real.steps, no_updates.steps, strict=False)]
        last = [(loss, before) for loss, before in pairs if math.isfinite(loss)][-2:]
        if self.course.is_falling:
            return any(loss < before - self.course.scale for loss, before in last)
        return any(
            loss - before > max(self.course.margin, abs(before)) / 2 for loss, before in last
        )

    def _without_updates(self, since: int) -> Outcome | None:
        if self._no_updates is None and self._real is not None:
            with suppressed(*_ENDS_A_REPLAY):
                self._no_updates = self._rerun.measure(
                    NO_UPDATES, range(since - _AROUND, since + _AROUND)
                )
        return self._no_updates

    def _fails_anyway(self, since: int, is_overflow: bool) -> bool:
        """Return whether the last step, and no other, fails with the weights from before too."""
        real, no_updates = self._real, self._without_updates(since)
        if real is None or no_updates is None or len(no_updates.steps) != len(real.steps):
            return False
        if is_overflow and self._rerun.numbers[0] >= since:  # the first weights may be ruined
            return False
        # Without norms the weights were not found, and so were not held back.
        return no_updates.bad >= real.bad > 0 and any(step.norms for step in real.steps)

    def _needs_the_climb(self, since: int) -> bool:
        """Return whether the weights from before give neither the fault nor the climb."""
        real, no_updates = self._real, self._without_updates(since)
        if real is None or no_updates is None or no_updates.bad >= real.bad:
            return False
        return (
            self._has_moved(real, no_updates) or self.course.height >= _STEEP or jumps(real.steps)
        )

    def explained(self, start: tuple[int, float | None]) -> Finding:
        """Return the finding for a climb from a step and its usual loss, with what replays show."""
        (since, usual), real, rerun = start, self._real, self._rerun
        cause = "unbounded-loss" if self.course.is_falling else "unknown"
        finding = Finding(Divergence(cause, since, usual, (), kept_bytes=rerun.run.size))  # type: ignore[arg-type]
        if real is not None:
            finding.rerun, finding.variables = rerun, self._names_in_every_step()
            with suppressed(*_ENDS_A_REPLAY):
                self._try_changes(finding, real)
            finding.fixes.sort(key=lambda fix: get_args(Verdict).index(fix.verdict))
            parameter = self._first_to_grow(real, finding)
            finding.section = replace(finding.section, parameter=parameter)
        finding.section = replace(finding.section, steps=self._figures(finding.section.since))
        return finding

    def _try_changes(self, finding: Finding, real: Outcome) -> None:
        """Add each result to the finding at once, as the budget may end at any time."""
        rerun, since = self._rerun, finding.section.since
        if (no_updates := self._without_updates(since)) is None:
            return
        finding.made_the_fault = no_updates.bad < real.bad
        trials = Trials(rerun, self.course, since, no_updates)
        if not self.course.is_falling and (unusual := trials.unusual_steps()):
            fix, guilty = trials.leave_out(unusual)
            finding.fixes.append(fix)
            if fix.verdict == "cures":
                outlier = outlier_in(rerun, no_updates, guilty, finding.variables)
                finding.section = replace(
                    finding.section, cause="batch", since=guilty, outlier=outlier
                )
        rates = {float(f"{step.rate:.3g}") for step in real.steps if step.rate is not None}
        rate = rates.pop() if len(rates) == 1 else None
        fix = trials.smaller_steps(rate, has_another_cause=finding.section.cause != "unknown")
        finding.fixes.append(fix)
        # A batch from before the kept steps may be to blame, unless the loss was seen on course.
        is_from_the_start = (
            rerun.numbers[0] < since
            or since == 1
            or (rerun.numbers[0] == since and since - 1 in dict(self.course.points))
        )
        if finding.section.cause == "unknown" and fix.verdict == "cures" and is_from_the_start:
            finding.section = replace(finding.section, cause="step-size")
        finding.section = replace(finding.section, replayed=(rerun.numbers[0], rerun.numbers[-1]))
        if finding.section.cause == "step-size":
            finding.fixes += trials.warm_up()
        finding.fixes.append(trials.clipped(real))

    def _names_in_every_step(self) -> dict[Var, str]:
        """Give the arrays of each step the names that those of the last one have now."""
        reads, known = [self._rerun.reads[node] for node in self._rerun.steps], self._variables()
        by_position = {i: known[v] for step in reads[-2:] for i, v in enumerate(step) if v in known}
        alike = (step for step in reads if len(step) == len(reads[-1]))
        names = {s[i]: name for s in alike for i, name in by_position.items() if i < len(s)}
        return self._rerun.names_of_updates(known) | names

    def _first_to_grow(self, real: Outcome, finding: Finding) -> str | None:
        """Name the first weight to double, or else the one that grew most."""
        steps = [step for step in real.steps if step.number >= finding.section.since - 1]
        if len(steps) < 2 or not (first := steps[0].norms):
            return None
        # A bias that starts at 0 has doubled at once, so it is held against the others too.
        least = math.hypot(*first) / math.sqrt(len(first)) / 4 or 1.0
        growth: list[float] = []
        for step in steps[1:]:
            pairs = zip(first, step.norms, strict=False)
            growth = [math.inf if math.isnan(b) else b / max(a, least) for a, b in pairs]
            if max(growth, default=0) >= 2:
                break
        if len(growth) != len(first) or max(growth) <= 1:
            return None
        names = list(self._rerun.names(steps[0].node, finding.variables).values())
        if len(names) != len(growth):
            return None
        return names[growth.index(max(growth))]

    def _figures(self, since: int) -> tuple[StepFigures, ...]:
        found = {step: StepFigures(step, loss) for step, loss in self.course.points}
        for step in self._real.steps if self._real else ():
            loss = found[step.number].loss if step.number in found else None
            figures = _finite(step.gradient_norm), _finite(step.rate)
            found[step.number] = StepFigures(step.number, loss, *figures)
        steps = sorted(found)
        before, after = [n for n in steps if n < since], [n for n in steps if n >= since]
        thinned = after[:: -(-len(after) // _MOST_FIGURES) or 1] + after[-2:]
        return tuple(found[n] for n in dict.fromkeys(sorted(before[-_AROUND:] + thinned)))


def _finite(value: float | None) -> float | None:
    return value if value is not None and math.isfinite(value) else None
