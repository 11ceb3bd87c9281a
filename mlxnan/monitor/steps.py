"""Follows a program's training steps, so that the last one can be undone.

A fault must always be the last step's. So what a step has left lazy of its state is evaluated,
and checked, when the next one begins.
"""

import threading
from collections.abc import Hashable
from functools import partial
from typing import Any

import mlx.core as mx

from mlxnan.containment import contained
from mlxnan.diagnose import aftermath
from mlxnan.graph import devices
from mlxnan.graph.nodes import Evaluation, Input, Node, Use, Var
from mlxnan.history.evaluation_training import EvaluationTraining
from mlxnan.history.numbering import Numbering
from mlxnan.history.training_steps import gradients_in
from mlxnan.monitor.skip_log import SkipLog
from mlxnan.record import evaluations
from mlxnan.record.lazy import LiveValue
from mlxnan.record.recorder import Recorder
from mlxnan.undo import rollback
from mlxnan.undo.climb import Changes
from mlxnan.undo.step import Before, Effects, Step
from mlxnan.undo.variables import Variables

# After so many evaluations with no next step, training is taken to be over.
_MOST_EVALUATIONS = 1024
_FOLLOWING = "following the training state"


class Steps:
    """A recorder's `StepFollower`. The thread must be paused."""

    def __init__(self, recorder: Recorder, log: SkipLog, training: EvaluationTraining) -> None:
        self._recorder, self._log, self.changes = recorder, log, Changes()
        self._step: Step | None = None
        self._before: Before | None = None  # of the call that is being made
        self._training, self._numbering = training, Numbering()
        self._failing: Hashable = None  # the model whose step was skipped last
        self._trains: dict[object, bool] = {}  # by the code of a compiled function
        # Of the last undoing: the fault's key, whether the step must not run, and the ops so far.
        self._key: Hashable = None
        self._must_not_run, self._ops = False, 0
        self.is_evaluating = False  # what the program has left lazy, and may never use

    @property
    def own(self) -> Step | None:
        """The last step, if this thread made it."""
        step = self._step
        return step if step is not None and step.thread == threading.get_ident() else None

    @property
    def is_undone(self) -> bool:
        """Whether the last step was skipped."""
        return self._step is not None and self._step.is_undone

    def has_undone(self, evaluation: Evaluation) -> bool:
        """Return whether an evaluation is of a step that was skipped."""
        step = self._step
        return step is not None and step.is_undone and step.node in evaluation.graph.nodes

    def effects(self, step: Step, variables: Variables | None = None) -> Effects:
        """Return what a step has changed by now."""
        return Effects(step, self._recorder, variables)

    def before_call(self, compiled: Any = None, captured: Any = None) -> None:
        self._before = None
        if compiled is None or self._trains.get(_code_of(compiled), True):
            found, step = self.settle(), self._step
            with contained(_FOLLOWING):
                if not (found and found.is_current and step and step.before.captures(captured)):
                    found = Variables(captured)
                self._before = Before(self._recorder, found, captured)

    def after_call(self, node: Node, compiled: Any = None) -> None:
        before, self._before = self._before, None
        with contained(_FOLLOWING):
            trains = bool(node.outputs and gradients_in(node))
            if compiled is not None:
                code = _code_of(compiled)
                self._trains[code] = trains or self._trains.get(code, False)
            if trains:
                previous, self._step = self._step, None
                if before is not None:
                    self._begin(node, before, previous)

    def _begin(self, node: Node, before: Before, previous: Step | None) -> None:
        if previous is not None:
            self.changes.add(previous, before)
            if previous.is_undone:
                self._failing = previous.key
            elif previous.key == self._failing:  # not another model that trains beside it
                self._log.in_a_row = 0
        step = self._step = Step(node, before, previous)
        step.number = self._numbering.count(
            step.key,
            lambda: self._training.earlier_key(node, step.gradients[0], self.effects(step).graph),
        )
        self._log.total = max(self._log.total, step.number)
        self._training.expect(node, step.number)  # so that its history has the same numbers

    def see(self, evaluation: Evaluation) -> None:
        """Take an evaluation that has run."""
        if (step := self._step) is not None and not step.is_undone:
            step.graphs.append(evaluation.graph)
            if len(step.graphs) > _MOST_EVALUATIONS:
                self._step = None

    def settle(self) -> Variables | None:
        """Check all that the last step has left for later ones. Return the program's variables."""
        evaluations.flush(self._recorder)
        if (step := self.own) is None:
            return None
        found = effects = None
        with contained(_FOLLOWING):
            found, before = Variables(step.before.captured, step.before.owners), step.before.places
            values = ((path, self._recorder.registry.get(x)) for path, x in found.arrays.items())
            changed = (live for path, live in values if live and before.get(path) is not live.var)
            if not step.is_undone and any(map(_is_unchecked, changed)):
                effects = self.effects(step, found)
        if effects is not None:
            self._check_state(effects)
        elif step.is_undone:
            self._undo_the_rest(step, found)
        return found

    def _check_state(self, effects: Effects) -> None:
        """Evaluate the state, and then any sum of gradients. That order lets a program mask NaN."""
        state = [x for x, live in effects.held if live.var in effects.state and _is_unchecked(live)]
        # Until the update, a loss scaler may yet test a sum that has overflowed.
        self._evaluate(state, Use.SAVE if effects.new_weights else Use.EVALUATE)
        if not effects.step.is_undone:
            lazy = ((array, live.var) for array, live in effects.held if live.input is None)
            self._evaluate([x for x, var in lazy if effects.is_like_a_weight(var)], Use.EVALUATE)

    def _evaluate(self, arrays: list[mx.array], use: Use) -> None:
        if arrays:
            self.is_evaluating = True
            try:
                evaluations.evaluate(self._recorder, arrays, partial(devices.evaluate, arrays), use)
            finally:
                self.is_evaluating = False

    def undo(
        self, effects: Effects, key: Hashable, must_not_run: bool, earlier: dict[Var, Input] | None
    ) -> None:
        """Undo a step for a fault with this key, or go back to an `earlier` state."""
        self._key, self._must_not_run, self._ops = key, must_not_run, self._recorder.ops
        effects.step.is_undone = True
        aftermath.mark(rollback.undo(effects, must_not_run, earlier), key)

    def before_evaluation(self, use: Use) -> None:
        step = self.own
        if step is not None and step.is_undone:
            may_have_moved = step.has_loose_state or use is Use.SAVE
            if may_have_moved or self._recorder.ops != self._ops:
                self._undo_the_rest(step)

    def _undo_the_rest(self, step: Step, variables: Variables | None = None) -> None:
        """Undo what the program has made of a skipped step since the alarm, such as its update."""
        if variables is None or step.has_loose_state or self._recorder.ops != self._ops:
            with contained("undoing a step"):
                self.undo(self.effects(step, variables), self._key, self._must_not_run, None)


def _code_of(function: Any) -> object:
    return getattr(function, "__code__", type(function))


def _is_unchecked(live: LiveValue) -> bool:
    return bool(live.input.provenance) if live.input else True
