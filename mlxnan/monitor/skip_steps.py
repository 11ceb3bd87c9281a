"""`on_nan="skip"` for `watch` and `bisect`: finds the program's training steps, and undoes the bad.

A fault is found as under any other `on_nan`. So that it is always the last step's, what a step has
left lazy of its state is evaluated when the next one begins.
"""

import threading
from collections import Counter
from collections.abc import Hashable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import mlx.core as mx

from mlxnan import checks
from mlxnan.containment import contained
from mlxnan.diagnose import aftermath, detect, preparation, repeat
from mlxnan.diagnose.fault import Fault
from mlxnan.diagnose.first_report import first_report
from mlxnan.diagnose.options import DiagnosisOptions
from mlxnan.graph import devices
from mlxnan.graph.nodes import Evaluation, Node, Use
from mlxnan.history.divergence import Finding
from mlxnan.history.evaluation_training import EvaluationTraining
from mlxnan.history.training_steps import gradients_in
from mlxnan.monitor.alarm import Alarm, sound
from mlxnan.monitor.output import say
from mlxnan.monitor.policy import Policy
from mlxnan.monitor.skip_log import SkipLog
from mlxnan.record import evaluations
from mlxnan.record.lazy import LiveValue
from mlxnan.record.recorder import Recorder
from mlxnan.report.report import Report
from mlxnan.report.sections.skips import NotSkipped, Skip, Skips
from mlxnan.undo import batch, blame, climb, rollback
from mlxnan.undo.step import Before, Effects, Step
from mlxnan.undo.variables import Variables

# After so many evaluations with no next step, training is taken to be over.
_MOST_EVALUATIONS = 1024


class Skipper:
    """Follows the steps under one policy. The thread must be paused."""

    def __init__(self, recorder: Recorder, policy: Policy, training: EvaluationTraining) -> None:
        self._recorder, self._policy, self._training = recorder, policy, training
        self.log = SkipLog()
        self._step: Step | None = None
        self._before: Before | None = None  # of the call that is being made
        self._counts: Counter[Hashable] = Counter()
        self._changes = climb.Changes()
        self._trains: dict[object, bool] = {}  # by the code of a compiled function
        self._key: Hashable = None  # of the fault for which the step was undone
        self._must_not_run = self._is_settling = False
        self._ops = 0  # when the step was last undone

    @property
    def _own_step(self) -> Step | None:
        step = self._step
        return step if step is not None and step.thread == threading.get_ident() else None

    def before_call(self, compiled: Any = None, captured: Any = None) -> None:
        """Note the state before a gradient, or before a compiled function that may train."""
        self._before = None
        if compiled is not None and not self._trains.get(_code_of(compiled), True):
            return
        variables = self.settle(captured)
        with contained("following the training state"):
            self._before = Before(self._recorder, variables or Variables(captured), captured)

    def after_call(self, node: Node, compiled: Any = None) -> None:
        """Begin a step, if the call that was just made is one."""
        before, self._before = self._before, None
        trains = bool(node.outputs and gradients_in(node))
        if compiled is not None:
            self._trains[_code_of(compiled)] = trains or self._trains.get(_code_of(compiled), False)
        if not trains:
            return
        previous, self._step = self._step, None
        if before is None:
            return
        if previous is not None:
            self._changes.add(previous, before)
            self.log.in_a_row = self.log.in_a_row if previous.is_undone else 0
        step = self._step = Step(node, before, previous)
        self._counts[step.key] = step.number = self._counts[step.key] + 1
        self.log.total = max(self.log.total, step.number)

    def settle(self, captured: Any = None) -> Variables | None:
        """Check all that the last step has left for later ones. Return the variables, if read."""
        evaluations.flush(self._recorder)
        if (step := self._own_step) is None:
            return None
        found = None
        if not step.is_undone:
            find, before = self._recorder.registry.get, step.before.places
            with contained("following the training state"):
                found = Variables(step.before.captured, step.before.owners)
            values = ((path, find(array)) for path, array in found.arrays.items()) if found else ()
            if any(
                live and before.get(path) is not live.var and _is_unchecked(live)
                for path, live in values
            ):
                self._check_state(step, found)
        if step.is_undone:
            self._undo_the_rest(step, found)
        return (
            found
            if found and found.is_current and _is_same(captured, step.before.captured)
            else None
        )

    def _check_state(self, step: Step, variables: Variables | None) -> None:
        """Evaluate the state, and then any sum of gradients. That order lets a program mask NaN."""
        with contained("following the training state") as following:
            effects = Effects(step, self._recorder, variables)
        if following.error is not None:
            return
        held = effects.held
        state = [(x, live) for x, live in held if live.var in effects.state]
        self._evaluate([x for x, live in state if live.input is None or live.input.provenance])
        lazy = ((x, live.var) for x, live in held if live.input is None and not step.is_undone)
        self._evaluate([array for array, var in lazy if effects.is_like_a_weight(var)])

    def _evaluate(self, arrays: list[mx.array]) -> None:
        if arrays:
            evaluate = partial(devices.evaluate, arrays)
            evaluations.evaluate(self._recorder, arrays, evaluate, Use.EVALUATE)

    def before_evaluation(self, use: Use) -> None:
        """Undo what the program has made of a skipped step since the alarm, such as its update."""
        step = self._own_step
        if step and step.is_undone and (self._recorder.ops != self._ops or use is Use.SAVE):
            self._undo_the_rest(step)

    def _undo_the_rest(self, step: Step, variables: Variables | None = None) -> None:
        with contained("undoing a step"):
            self._undo(Effects(step, self._recorder, variables))

    def _undo(self, effects: Effects, earlier: Any = None) -> None:
        effects.step.is_undone, self._ops = True, self._recorder.ops
        aftermath.mark(rollback.undo(effects, self._must_not_run, earlier), self._key)

    def see(self, evaluation: Evaluation) -> bool:
        """Take an evaluation that has run. Return whether it needs no check, as in a repeat."""
        if (step := self._step) is None:
            return False
        if not step.is_undone:
            step.graphs.append(evaluation.graph)
        elif step.node in evaluation.graph.nodes:  # which `async_eval` began before the alarm
            return True
        if len(step.graphs) > _MOST_EVALUATIONS:
            self._step = None
        if step.is_undone or not self.log.origins or step is not self._own_step:
            return False
        if not self.log.may_repeat(any(m.in_trouble for m in self._training.models.values())):
            return False
        with contained("undoing a step"):
            bad = {value.var: value.held.array for value in detect.bad_values(evaluation)}
            if not bad:
                return False
            preparation.add_missing_traces(evaluation.graph)
            effects = Effects(step, self._recorder)
            state = (x for var, x in bad.items() if var in effects.state and var.shape)
            if bad.keys().isdisjoint(step.losses) and not any(
                checks.statistics(x).nan for x in state
            ):
                return False
            if origin := repeat.origin_among(self.log.origins.values(), evaluation.graph):
                self._key, self._must_not_run = origin.key, False
                self.log.add(Skip(step.number, self._batch(effects, ())))
                self._training.leave_out(evaluation.graph)
                self._undo(effects)
                return True
        return False

    def has_undone(self, evaluation: Evaluation) -> bool:
        """Return whether an evaluation is of a step that was skipped."""
        step = self._step
        return step is not None and step.is_undone and step.node in evaluation.graph.nodes

    def sound(self, alarm: Alarm, policies: Sequence[Policy], options: DiagnosisOptions) -> bool:
        """Raise an alarm, and undo its step before the policies act. Stop if that cannot be."""
        fault, policy, outcomes = alarm.fault, self._policy, list[Report]()

        def respond(report: Report, diverged: Finding | None) -> Report:
            outcomes.append(self._respond(report, alarm, diverged))
            return outcomes[0]

        skipped = len(self.log.skips)
        try:
            sound(replace(alarm, respond=respond), policies, options)
            if not outcomes:  # its origin has had a report
                report = respond(first_report(fault), alarm.climb(options))
                if policy.is_stopping:
                    policy.act(report, fault)
                elif skipped == 0 < len(self.log.skips):
                    for _, lines in Skips(tuple(self.log.skips)).rows():
                        say("skipped: " + "\n  ".join(lines))
        finally:
            policy.is_stopping = False
        if alarm.evaluation is not None and not alarm.evaluation.values:
            raise evaluations.StartOver
        return True

    def _respond(self, report: Report, alarm: Alarm, diverged: Finding | None) -> Report:
        """Undo the step of a fault, and return the report with what was done."""
        outcome: Skip | str = NotSkipped.FAILED.value
        with contained("undoing a step"):
            outcome = self._skip(report, alarm, diverged)
        if isinstance(outcome, Skip):
            return report.with_section(Skips((outcome,)))
        self._policy.is_stopping = outcome != NotSkipped.HARMLESS.value
        return report.with_notes(outcome)

    def _skip(self, report: Report, alarm: Alarm, diverged: Finding | None) -> Skip | str:
        fault, evaluation, step = alarm.fault, alarm.evaluation, self._own_step
        if step is not None and evaluation is not None and not evaluation.values:
            step.graphs.append(evaluation.graph)
            preparation.add_missing_traces(evaluation.graph)
        effects = None if step is None or step.is_undone else Effects(step, self._recorder)
        if effects is None or evaluation is None or not _is_to_blame(effects, fault, evaluation):
            return self._outside_a_step(fault, evaluation).value
        if (obstacle := blame.obstacle(effects, evaluation)) is not None:
            return obstacle.value
        step, earlier = effects.step, None
        skip = Skip(step.number, self._batch(effects, report.batch.bad if report.batch else ()))
        if diverged is not None and (state := climb.state_before(diverged)) is not None:
            earlier = self._changes.way_back(effects, diverged, state)
            skip = replace(skip, back_to=state.number if earlier else None)
        self._key, self._must_not_run = fault.key, not evaluation.values
        self._training.leave_out(evaluation.graph)
        self._undo(effects, earlier)
        if skip.back_to is not None:
            self._training.go_back(skip.back_to)
        return self.log.add(skip, fault, diverged) or skip

    def _outside_a_step(self, fault: Fault, evaluation: Evaluation | None) -> NotSkipped:
        """Go on if it is only a measurement, such as a validation loss."""
        if evaluation is not None and (not evaluation.values or evaluation.use is Use.SAVE):
            return NotSkipped.NO_STEP
        are_scalars = bool(fault.results) and all(not result.shape for result in fault.results)
        return NotSkipped.HARMLESS if self.log.total or are_scalars else NotSkipped.NO_STEP

    def _batch(self, effects: Effects, rows: Sequence[int]) -> tuple[Any, ...]:
        with contained("describing the batch"):
            return batch.of_a_step(effects, rows)
        return ()


def _code_of(function: Any) -> object:
    return getattr(function, "__code__", type(function))


def _is_same(captured: Any, other: Any) -> bool:
    return all(a is b for a, b in zip(captured or (None, None), other or (None, None), strict=True))


def _is_unchecked(live: LiveValue) -> bool:
    return bool(live.input.provenance) if live.input else True


def _is_to_blame(effects: Effects, fault: Fault, evaluation: Evaluation) -> bool:
    if fault.bad_index is not None:
        return blame.has_silent_fault(effects, evaluation, fault.bad_index[1].top)
    is_silent = fault.silent is not None and fault.silent.kind != "tested"
    if (is_silent or not evaluation.values) and blame.has_silent_fault(effects, evaluation, None):
        return True
    return blame.is_spoiled(effects, evaluation)
