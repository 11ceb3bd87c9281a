"""`on_nan="skip"` for `watch` and `bisect`: undoes the step of each alarm, or stops the run."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial

import mlx.core as mx

from mlxnan import checks
from mlxnan.containment import contained
from mlxnan.core.source import Place
from mlxnan.diagnose import divergence, preparation
from mlxnan.diagnose.fault import Fault
from mlxnan.diagnose.first_report import first_report
from mlxnan.diagnose.options import DiagnosisOptions
from mlxnan.graph.nodes import Evaluation, Use, Var
from mlxnan.history.divergence import Finding
from mlxnan.history.evaluation_training import EvaluationTraining
from mlxnan.history.kept import MOST_STEPS
from mlxnan.monitor.alarm import Alarm, sound
from mlxnan.monitor.output import say_to_the_user
from mlxnan.monitor.policy import Policy
from mlxnan.monitor.skip_log import SkipLog
from mlxnan.monitor.steps import Steps
from mlxnan.record import evaluations
from mlxnan.record.recorder import Recorder
from mlxnan.record.state import paused
from mlxnan.report.report import Report
from mlxnan.report.sections.model_location import ModelLocation
from mlxnan.report.sections.skips import BatchArray, NotSkipped, Skip, Skips
from mlxnan.undo import batch, blame, climb, flow
from mlxnan.undo.step import Effects
from mlxnan.undo.variables import Variables


class Skipper:
    """Acts on the alarms under one policy. The thread must be paused."""

    def __init__(
        self,
        recorder: Recorder,
        policy: Policy,
        training: EvaluationTraining,
        options: DiagnosisOptions,
    ) -> None:
        self._policy, self._training, self._options = policy, training, options
        self.log = SkipLog()
        self.steps = Steps(recorder, self.log, training)
        self._saved: dict[str, list[Var]] = {}  # what each of the last files holds

    def note_saved(self, file: str, saved: list[Var]) -> None:
        """Take a file that the program has written."""
        self.log.forget_file(file)
        self._saved.pop(file, None)
        self._saved[file] = saved
        if len(self._saved) > MOST_STEPS:
            del self._saved[next(iter(self._saved))]

    def skips_a_repeat(self, evaluation: Evaluation) -> bool:
        """Undo the step of an evaluation that fails at a known origin. Return whether it did."""
        step = self.steps.own
        if step is None or step.is_undone or not self.log.may_repeat:
            return False
        with contained("undoing a step"):
            if not (bad := {v.var: v.held.array for v in evaluation.bad_values()}):
                return False
            preparation.add_missing_traces(evaluation.graph)
            effects = self.steps.effects(step)
            # An Inf may be a mask, or a loss scaler's, unless it is in the loss or a weight.
            state = [array for var, array in bad.items() if var in effects.state]
            is_sure = not bad.keys().isdisjoint([*step.losses, *effects.new_weights])
            if not is_sure and not checks.any_nan(state):
                return False
            if (fault := self.log.repeated_in(evaluation.graph)) is None:
                return False
            if self.log.suspects_the_weights(self._training.models.values()):
                run = partial(self._training.run, evaluation)
                if divergence.before(fault, run, self._options) is not None:
                    return False
            self._skip(effects, fault, evaluation, (), None, fault.place)
            return True
        return False

    def sound(self, alarm: Alarm, policies: Sequence[Policy], options: DiagnosisOptions) -> bool:
        """Raise an alarm, and undo its step before the policies act. Stop if that cannot be."""
        fault, policy, reports = alarm.fault, self._policy, list[Report]()

        def respond(report: Report, diverged: Finding | None) -> Report:
            reports.append(self._respond(report, alarm, diverged))
            return reports[0]

        is_first = not self.log.skips
        try:
            sound(replace(alarm, respond=respond), policies, options)
            if not reports:  # its origin has had a report
                report = respond(first_report(fault), alarm.climb(options))
                if policy.is_stopping:
                    policy.act(report, fault)
                elif is_first and (skips := report.section(Skips)):
                    for line in skips.as_news():
                        say_to_the_user(line)
        finally:
            policy.is_stopping = False
        if alarm.evaluation is not None and not alarm.evaluation.values and self.steps.is_undone:
            raise evaluations.StartOver
        return True

    def _respond(self, report: Report, alarm: Alarm, diverged: Finding | None) -> Report:
        """Undo the step of a fault, and return the report with what was done."""
        outcome: Skip | str = NotSkipped.FAILED.value
        rows = report.batch.bad if report.batch and report.batch.rest_finite else ()
        with contained("undoing a step"):
            outcome = self._outcome(alarm.fault, alarm.evaluation, rows, diverged)
        report = self._with_step_number(report, alarm.evaluation)
        if isinstance(outcome, Skip):
            return report.with_section(Skips((outcome,)))
        self._policy.is_stopping = outcome != NotSkipped.HARMLESS.value
        if diverged is not None and not self._policy.is_stopping:
            outcome = NotSkipped.CLIMBING.value
        return report.with_notes(outcome)

    def _with_step_number(self, report: Report, evaluation: Evaluation | None) -> Report:
        """Number the step as the skips do. An optimizer's own count leaves out the skipped ones."""
        where, step = report.section(ModelLocation), self.steps.own
        if where is None or where.step is None or step is None or evaluation is None:
            return report
        is_failing = step.node in evaluation.graph.nodes
        return report.with_section(replace(where, step=step.number)) if is_failing else report

    def _outcome(
        self,
        fault: Fault,
        evaluation: Evaluation | None,
        rows: Sequence[int],
        diverged: Finding | None,
    ) -> Skip | str:
        step = self.steps.own
        if step is None or step.is_undone or evaluation is None:
            return self._outside_a_step(fault, evaluation).value
        if not evaluation.values:
            step.graphs.append(evaluation.graph)
            preparation.add_missing_traces(evaluation.graph)
        effects = self.steps.effects(step)
        if not _is_to_blame(effects, fault, evaluation):
            return self._outside_a_step(fault, evaluation).value
        if (obstacle := blame.obstacle(effects, evaluation)) is not None:
            return obstacle.value
        place = fault.place if fault.bad_index else None
        return self._skip(effects, fault, evaluation, rows, diverged, place)

    def _skip(
        self,
        effects: Effects,
        fault: Fault,
        evaluation: Evaluation,
        rows: Sequence[int],
        diverged: Finding | None,
        place: Place | None,
    ) -> Skip | str:
        contents: tuple[BatchArray, ...] = ()
        with contained("describing the batch"):
            contents = batch.of_a_step(effects, rows, place)
        skip, earlier = Skip(effects.step.number, contents), None
        state = climb.state_before(diverged) if diverged else None
        if diverged and state:
            earlier = self.steps.changes.way_back(effects, diverged, state)
        self._training.leave_out(evaluation.graph)
        self.steps.undo(effects, fault.key, not evaluation.values, earlier)
        if diverged and state and earlier:
            # The history is ahead if it began before this policy's block did.
            ahead = (self._training.number_of(effects.step.node) or skip.step) - skip.step
            ruined = self._ruined_files(effects, diverged)
            skip = replace(skip, back_to=state.number - ahead, ruined=ruined)
            self._training.go_back(state.number)
        return self.log.add(skip, fault, diverged) or skip

    def _ruined_files(self, effects: Effects, diverged: Finding) -> tuple[str, ...]:
        """Return the files with weights that an update of the climb has gone into."""
        rerun, section = diverged.rerun, diverged.section
        if rerun is None or not self._saved:
            return ()
        # Unless its batch is to blame, the first high loss comes of the update before it.
        since = section.since if section.cause == "batch" else section.since - 1
        later = (node for node in rerun.steps if rerun.run.numbers[node] >= since)
        first = next(later, effects.step.node)
        nodes = list(dict.fromkeys([*rerun.run.graph.nodes, *effects.graph.nodes]))
        marks = flow.marks(first, nodes[nodes.index(first) + 1 :])
        shapes = {var.shape for var in effects.step.weights}
        ruined = {v for v, bits in marks.items() if bits & flow.GRADIENT and v.shape in shapes}
        return tuple(file for file, saved in self._saved.items() if not ruined.isdisjoint(saved))

    def _outside_a_step(self, fault: Fault, evaluation: Evaluation | None) -> NotSkipped:
        """Go on if it is a measurement, such as a validation loss, or a batch to come."""
        if evaluation is not None and (not evaluation.values or evaluation.use is Use.SAVE):
            return NotSkipped.NO_STEP
        are_scalars = bool(fault.results) and all(not result.shape for result in fault.results)
        trains = self.log.total or Variables().optimizers
        return NotSkipped.HARMLESS if trains or are_scalars else NotSkipped.NO_STEP


class Skippers:
    """The skippers of one monitor, of which each thread or task has at most one."""

    def __init__(
        self, recorder: Recorder, policies: Callable[[], list[Policy]], options: DiagnosisOptions
    ) -> None:
        self._recorder, self._policies, self._options = recorder, policies, options
        self._by_policy: dict[Policy, Skipper] = {}

    def current(self) -> Skipper | None:
        """Return that of this thread or task."""
        found = map(self._by_policy.get, self._policies()) if self._by_policy else ()
        return next(filter(None, found), None)

    def start(self, policy: Policy, training: EvaluationTraining) -> Skipper:
        """Follow the training steps under a policy."""
        self._recorder.find_follower = lambda: found.steps if (found := self.current()) else None
        self._recorder.after_save = self._note_saved
        self._by_policy[policy] = Skipper(self._recorder, policy, training, self._options)
        return self._by_policy[policy]

    def _note_saved(self, file: str, arrays: list[mx.array]) -> None:
        if skipper := self.current():
            values = filter(None, map(self._recorder.registry.get, arrays))
            skipper.note_saved(file, [live.var for live in values])

    @contextmanager
    def block(self, policy: Policy, training: EvaluationTraining) -> Iterator[None]:
        """Undo the bad steps of a block if its policy asks for it, and list them at its end."""
        if not policy.skips_steps or self.current() is not None:
            yield
            return
        skipper = self.start(policy, training)
        try:
            yield
            with paused():
                skipper.steps.settle()
        finally:
            del self._by_policy[policy]
            with paused():
                skipper.steps.before_evaluation(Use.SAVE)  # it may have raised after its update
            skipper.log.say()

    def have_undone(self, evaluation: Evaluation) -> bool:
        """Return whether an evaluation is of a step that was skipped."""
        return any(skipper.steps.has_undone(evaluation) for skipper in self._by_policy.values())

    @property
    def are_evaluating(self) -> bool:
        """Whether the evaluation under way is a skipper's, and not the program's."""
        return any(skipper.steps.is_evaluating for skipper in self._by_policy.values())


def _is_to_blame(effects: Effects, fault: Fault, evaluation: Evaluation) -> bool:
    if fault.bad_index is not None:
        return blame.has_silent_fault(effects, evaluation, fault.bad_index[1].top)
    is_silent = fault.silent is not None and fault.silent.kind != "tested"
    if (is_silent or not evaluation.values) and blame.has_silent_fault(effects, evaluation, None):
        return True
    return blame.is_spoiled(effects, evaluation)
