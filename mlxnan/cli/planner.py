"""Measures one run of a program, or a capture, and makes or revises the plan."""

from dataclasses import replace
from pathlib import Path

import mlx.core as mx

from mlxnan.captures import files
from mlxnan.checks import masks
from mlxnan.cli import process, with_plan
from mlxnan.cli.rounds import MOST_RUNS, Round
from mlxnan.cli.shared_run import SharedRun
from mlxnan.cli.supervisor import Supervisor
from mlxnan.containment import contained, suppressed
from mlxnan.core import budget, progress, threads
from mlxnan.core.precision_plan import INPUTS_BACK, OUTPUTS_BACK, Plan
from mlxnan.diagnose.capture_changes import WhatIfOptions, apply_what_if
from mlxnan.graph import devices
from mlxnan.graph.nodes import Evaluation
from mlxnan.monitor.output import say
from mlxnan.planning import apply, casts, search
from mlxnan.planning.search import Draft
from mlxnan.planning.survey import Survey
from mlxnan.replay.limits import TooLarge
from mlxnan.report.plan import Outcome

_NOTHING = "there is nothing to plan: {} computed nothing in float16 or bfloat16"
_NO_MODEL = "with the plan, the program ended before it had computed anything"
_NO_FLOATS = (
    "cannot measure the {}: a result has no floats to compare with float32, as when its integers "
    "are made under vmap. Evaluate those floats too, in the same mx.eval."
)


def plan_capture(path: Path, tolerance: float, seconds: float) -> Outcome | int:
    """Return the plan for a capture, or an exit status if there can be none."""
    staged, survey = apply_what_if(files.read(path), WhatIfOptions()), Survey(seconds)
    with devices.made_default(devices.device_named(staged.device)):
        try:
            survey.see(staged.contents.evaluation, has_run=False)
        except TooLarge as refusal:
            say(f"cannot measure the capture: {refusal}")
            return 2
        if survey.dtype is None:
            say(_NOTHING.format("the capture's step"))
            return 2
        if not survey.knows_its_error:
            say(_NO_FLOATS.format("capture"))
            return 2
        draft, outcome = _first(survey, tolerance, seconds)
        found = search.replayed(survey, plan := draft.plan())
    error = found.error if found.is_finite else None
    return replace(outcome, figures=replace(search.figures(survey, plan), error=error))


def _first(survey: Survey, tolerance: float, seconds: float) -> tuple[Draft, Outcome]:
    with progress.tracking(), budget.Budget(seconds).enforced():
        progress.stage("searching for a plan")
        draft = search.first_draft(survey, tolerance)
    plan, before = _plan_of(draft), search.figures(survey)
    wants_bfloat16 = survey.dtype == "float16" and (plan or survey.worst.badness > tolerance)
    bfloat16 = search.error_in_bfloat16(survey) if wants_bfloat16 else None
    return draft, Outcome(
        plan, before, before, bfloat16, tolerance, is_cut_short=draft.is_cut_short
    )


def _plan_of(draft: Draft) -> Plan:
    return casts.shortened(draft.plan(), draft.flow.modules())


def _without_idle_casts(plan: Plan) -> Plan:
    """Drop each cast back that found no float32 in this run, as after a norm that casts itself."""
    idle = {cast for cast, has_cast in apply.effects.items() if not has_cast}
    idle = {cast for cast in idle if cast.kind in (INPUTS_BACK, OUTPUTS_BACK)}
    return replace(plan, casts=plan.casts - idle)


class Planner(Supervisor):
    """A supervisor that raises no alarm, so that the program goes on to its later faults."""

    def __init__(self, run: SharedRun, turn: Round) -> None:
        super().__init__(run)
        self._turn = turn
        self._survey = Survey(turn.seconds, turn.last.plan if turn.last else None)
        self._has_failed = False
        self.recorder.preview = None
        self.recorder.before_save = self._stop_before_saving_nan
        if turn.last is not None:
            with_plan.install(turn.last.plan)

    def __call__(self, evaluation: Evaluation) -> None:
        threads.note_use()
        with self._one_at_a_time:
            if self._is_finished or not self._run.is_root:
                return
            if self.is_stopped:
                self._stopper.see(evaluation)
                return
            with process.original_stderr():
                with contained("measuring") as failure, suppressed(TooLarge) as refusal:
                    self._survey.see(evaluation)
                if failure.error or refusal.error:
                    self._has_failed = True
                    say(f"cannot measure the program: {failure.error or refusal.error}")
                    self._stop()
                if self._survey.has_seen_enough:
                    say("stopping this run, which has no more to show")
                    self._stop()

    def _stop_before_saving_nan(self, arrays: list[mx.array]) -> None:
        if not self._survey.worst.is_finite and any(masks.nan(x).any() for x in arrays):
            with process.original_stderr():
                say("stopping this run before it saves NaN")
            self._stop()

    def conclude(self) -> int | None:
        """Say nothing, since `mlxnan plan` prints the outcome."""
        return None

    def finish(self, ended_well: bool, has_own_status: bool) -> int | None:
        """Search, once the program has ended, and save the outcome."""
        status = super().finish(ended_well, has_own_status)
        if not self._run.is_root:
            return status
        has_ended_well = self.is_stopped or not has_own_status
        with process.original_stderr():
            if self._has_failed or self.recorder.failed:
                return 2
            if not self._survey.measured:
                first = self._turn.last is None
                say(_NOTHING.format("the program's own process") if first else _NO_MODEL)
                return 2 if has_ended_well else None
            # A run that is not finite may get further with a plan, to results that are floats.
            if self._survey.worst.is_finite and not self._survey.knows_its_error:
                say(_NO_FLOATS.format("program"))
                return 2 if has_ended_well else None
            with contained("searching for a plan") as failure:
                outcome = self._outcome(has_ended_well)
                self._turn.save_outcome(replace(outcome, runs=self._turn.number))
        return 2 if failure.error else status

    def _outcome(self, has_ended_well: bool) -> Outcome:
        turn, survey = self._turn, self._survey
        if turn.last is None:
            draft, outcome = _first(survey, turn.tolerance, turn.seconds)
            turn.put("draft", draft)
            return replace(outcome, is_final=not outcome.plan, has_ended_well=has_ended_well)
        outcome = replace(turn.last, figures=search.figures(survey), has_ended_well=has_ended_well)
        if turn.number < MOST_RUNS:
            with progress.tracking(), budget.Budget(turn.seconds).enforced():
                progress.stage("revising the plan")
                draft = search.revised(turn.get("draft"), survey, turn.tolerance)
            if (plan := _plan_of(draft)) != turn.last.plan:
                return replace(outcome, plan=plan, is_cut_short=draft.is_cut_short)
        return replace(outcome, plan=_without_idle_casts(outcome.plan), is_final=True)
