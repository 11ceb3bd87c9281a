"""A recording whose evaluations are checked: what `watch`, `explain` and `bisect` share."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, replace
from functools import partial
from typing import Protocol

import mlx.core as mx

from mlxnan import compat
from mlxnan.checks.dtypes import INTEGERS
from mlxnan.containment import contained
from mlxnan.core import interrupts
from mlxnan.diagnose import bad_index, divergence, preparation, silent_faults
from mlxnan.diagnose.aftermath import Aftermath
from mlxnan.diagnose.detect import detect
from mlxnan.diagnose.fault import Fault, Suspicion
from mlxnan.diagnose.options import DEFAULT_OPTIONS, DiagnosisOptions
from mlxnan.failures import forget_warnings, warn, warn_once
from mlxnan.graph.nodes import Evaluation, Graph, Node, Use, Value, Var
from mlxnan.graph.walk import walk
from mlxnan.history.evaluation_training import EvaluationTraining
from mlxnan.history.sources import EvaluationHistory
from mlxnan.monitor.alarm import Alarm, sound, teller
from mlxnan.monitor.mask_fast_path import MaskFastPath
from mlxnan.monitor.policy import NonFiniteError, Policy
from mlxnan.monitor.skip_steps import Skipper, Skippers
from mlxnan.monitor.suspects import Suspect, Suspects
from mlxnan.record import evaluations
from mlxnan.record.lazy import LiveValue
from mlxnan.record.patch import recording
from mlxnan.record.recorder import Recorder
from mlxnan.record.state import paused, thread
from mlxnan.report import wording
from mlxnan.report.report import Report
from mlxnan.report.words import counted
from mlxnan.sampling import earlier_draws
from mlxnan.silent.inspection import Inspection

_UNCHECKED = (
    "{}() first ran before the watch began, so its labels and tokens are not checked. "
    "Make its first call inside the block, or compile it with mlxnan.compile."
)


class Listener(Protocol):
    """Measures healthy evaluations, and adds what it has learnt to a report."""

    def see(self, evaluation: Evaluation) -> None:
        """Take a healthy evaluation. None comes after the first fault. The thread is paused."""

    def add_to(self, report: Report) -> Report:
        """Return the report of the first fault, or the summary of a healthy run, with more."""


@dataclass(eq=False)
class Block:
    """A stretch of one thread or task, in which a monitor's alarms go to another policy."""

    monitor: "Monitor"
    policy: Policy
    is_strict: bool
    outer: "Block | None"
    is_open: bool = True  # a task that it started may outlive it
    scope: "Block | None" = None  # the block at whose end its suspect values are judged


_block: ContextVar[Block | None] = ContextVar("block", default=None)


class Monitor:
    """Checks each evaluation of a recording. Inner blocks may take over its policy for a while.

    With `sees_all`, its own policy gets every alarm first, whatever inner blocks do with it.
    """

    # May it run the Python of a function that was compiled before the recording, with no alarm?
    traces_again = False

    def __init__(
        self,
        policy: Policy,
        listeners: Sequence[Listener] = (),
        from_start: bool = False,
        sees_all: bool = False,
        options: DiagnosisOptions = DEFAULT_OPTIONS,
    ) -> None:
        forget_warnings()
        self.recorder = Recorder(self, from_start)
        self.recorder.preview = self._preview
        self.policy, self._sees_all, self._options = policy, sees_all, options
        self.arrays = 0
        self.faulty: Evaluation | None = None  # the one whose alarm is under way
        self._listeners = listeners
        self._fast_path = MaskFastPath()
        self._notes: dict[str, None] = {}
        self._unchecked: set[str] = set()
        self._skippers = Skippers(self.recorder, self.policies, options)
        self.start_run()

    def start_run(self) -> None:
        """Forget the evaluations so far, for what follows has nothing to do with them."""
        self.evaluations = 0
        self._history, self._aftermath = EvaluationHistory(), Aftermath()
        self._suspects, self._harmless = Suspects(), silent_faults.HarmlessInfs()

    def __call__(self, evaluation: Evaluation) -> None:
        """Check one evaluation. One without values has not run, and may crash MLX if it does."""
        number, inspection = self.evaluations + 1, silent_faults.inspection_of(evaluation)
        when, fault = f"evaluation {number:,}", None
        if evaluation.values:
            self.evaluations, self.arrays = number, self.arrays + len(evaluation.values)
            _remember_draws(evaluation)
            if (values := self._unexplained(evaluation)) is None:
                evaluation.inspection = None
                return
            if not self._fast_path.explains(evaluation):
                is_whole = values is evaluation.values
                checked = evaluation if is_whole else replace(evaluation, values=values)
                fault = detect(checked, when, teller(self.policies()))
            self._fast_path.note(evaluation)
            self._follow_suspects(evaluation, inspection, number)
        evaluation.inspection = None
        # Such an index has had its alarm before the evaluation ran, and the program went on.
        has_had_its_alarm = inspection and inspection.bad_index and evaluation.values
        if not has_had_its_alarm and not self._judge(fault, evaluation, number):
            silent = silent_faults.detect_silent(inspection, when, evaluation.use, self._harmless)
            self._judge(silent, evaluation, number)
        if self._aftermath.has_begun and self._is_undone(evaluation):
            self.training.leave_out(evaluation.graph)
        elif evaluation.values:
            self._history.note(evaluation, number)
            for listener in self._listeners:
                listener.see(evaluation)

    def _unexplained(self, evaluation: Evaluation) -> list[Value] | None:
        """Return the values to check, or None if all that can be wrong has had its report."""
        skipper = self._skippers.current()
        if skipper is not None:
            skipper.steps.see(evaluation)
            # `async_eval` may have begun it before the alarm.
            if skipper.steps.has_undone(evaluation) or skipper.skips_a_repeat(evaluation):
                return None
        if self._aftermath.has_begun and (policies := self.policies()):
            with contained("following reported values"):
                return self._aftermath.unexplained(
                    evaluation, lambda key: all(p.has_reported(key) for p in policies), not skipper
                )
        return evaluation.values

    def _is_undone(self, evaluation: Evaluation) -> bool:
        by_a_guard = any(policy.undoes_the_call for policy in self.policies())
        return by_a_guard or self._skippers.have_undone(evaluation)

    @property
    def training(self) -> EvaluationTraining:
        """The training steps that have been evaluated."""
        return self._history.training

    def start_skipping(self, policy: Policy) -> Skipper:
        """Undo the bad training steps under a policy, for the rest of the run."""
        return self._skippers.start(policy, self.training)

    def _follow_suspects(
        self, evaluation: Evaluation, inspection: Inspection | None, number: int
    ) -> None:
        """Settle the suspects that an evaluation deals with, and sound those that it cannot."""
        if inspection is not None:
            if inspection.has_tests:
                held = evaluation.graph.inputs | {v.var: v.held for v in evaluation.values}
                for var in inspection.uses.tested.intersection(held):
                    held[var].is_tested = True
            for found in inspection.discarded:
                self._notes[bad_index.note_on(evaluation.graph, found)] = None
        used = None
        with contained("following suspect values"):
            used = self._suspects.follow(evaluation, number)
        self._sound_suspects([used] if used else [])
        # A guard's policy is for its own call, and an evaluation that waits may mask the value.
        if evaluation.use is not Use.RETURN and not self.recorder.waiting:
            self._sound_suspects(self._suspects.dropped(self.recorder.registry))

    def _judge(self, fault: Fault | None, evaluation: Evaluation, number: int) -> bool:
        """Sound a fault, or keep it if it is only suspect. Return whether there was an alarm."""
        if fault is None:
            return False
        if fault.suspicion is not None:
            if not self.policies():
                return False
            scope = block.scope if (block := self.current_block()) else None
            is_ours = self._skippers.are_evaluating
            if not self._suspects.add(fault, evaluation, number, scope, is_ours):
                return False
            return self.sound(replace(fault, suspicion=None), evaluation, number)
        # The evaluation in which a gradient overflowed is the one that experiments can change.
        earlier = self._suspects.take(fault.key)
        if earlier and earlier.facts.suspicion is Suspicion.GRADIENT_OVERFLOW and earlier.searched:
            fault = earlier.as_a_fault(wording.used_later(fault.when))
            return self.sound(fault, earlier.evaluation, earlier.number)
        if earlier and earlier.is_shown_by(evaluation):  # so is the one that first tested it
            return self.sound(earlier.as_shown(), earlier.evaluation, earlier.number)
        return self.sound(fault, evaluation, number)

    def _sound_suspects(self, suspects: Iterable[Suspect]) -> None:
        for suspect in list(suspects):
            self.sound(suspect.as_a_fault(), suspect.evaluation, suspect.number)

    def sound(self, fault: Fault, evaluation: Evaluation | None, number: int) -> bool:
        """Raise the alarm for a fault of the evaluation that has this number."""

        def add_history(report: Report) -> Report:
            if evaluation is not None:
                report = self._history.add_to(report, evaluation, number)
            report, self._listeners = self._with_listeners(report), ()
            return report

        self.faulty = evaluation
        training = partial(self._history.training.run, evaluation) if evaluation else lambda: None
        try:
            alarm = Alarm(fault, evaluation, add_history, training)
            skipper = self._skippers.current()
            is_new = (skipper.sound if skipper else sound)(alarm, self.policies(), self._options)
            with contained("following reported values"):
                self._aftermath.add(fault, evaluation)
            return is_new
        finally:
            self.faulty = None

    def conclude_suspects(self, scope: Block | None = None, after: int = 0) -> None:
        """Sound what is still suspect at the end of a run or a block, since evaluation `after`."""
        self.catch_up()
        with paused():
            self._sound_suspects(self._suspects.take_all(scope, after))

    def conclude_tested(self) -> None:
        """Sound the computed NaN that was tested and not masked, although the run goes on."""
        self.catch_up()
        with paused():
            self._sound_suspects(self._suspects.take_tested())

    def note_on_training(self) -> str | None:
        """Return the note for the end of a run that blew up and stayed finite."""
        with paused():
            return divergence.note_at_the_end(self._history.training.run, self._options)

    def current_block(self) -> Block | None:
        """Return the innermost open block of this thread or task."""
        block = _block.get()
        while block is not None and not (block.is_open and block.monitor is self):
            block = block.outer
        return block

    def policies(self) -> list[Policy]:
        """Return the policies for an alarm. An inner block's replaces ours, unless we see all."""
        if (block := self.current_block()) is None:
            return [self.policy]
        return [self.policy, block.policy] if self._sees_all else [block.policy]

    @property
    def is_strict(self) -> bool:
        """Whether this thread or task is checked for silent faults."""
        block = self.current_block()
        return bool(block and block.is_strict) or any(p.strict for p in self.policies())

    def _with_listeners(self, report: Report) -> Report:
        for listener in self._listeners:
            report = listener.add_to(report)
        return report

    def _preview(self, evaluation: Evaluation, live: list[LiveValue]) -> None:
        """Prepare the checks of an evaluation before it runs."""
        strict = self.is_strict
        if not strict and not self._fast_path.is_wanted:
            return
        known = {value.var: value.array for value in live if value.array is not None}
        evaluation.last_ops = self._fast_path.cut(evaluation.graph, known)
        if not strict:
            return
        known |= self._trace_late(evaluation.graph)
        inspection = silent_faults.inspect(evaluation.graph, evaluation.wanted, known)
        evaluation.inspection = inspection
        if inspection is not None and inspection.bad_index:
            evaluations.flush(self.recorder)  # an earlier fault comes first
            self(replace(evaluation, last_ops=None))

    def _trace_late(self, graph: Graph) -> dict[Var, mx.array]:
        """Trace the calls that were compiled before the recording. Return their frozen arrays."""
        late = [node for node in walk(graph.nodes) if node.late_trace is not None]
        allowed = [node for node in late if not node.needs_user_python or self.traces_again]
        at_risk = filter(_has_labels_or_tokens, set(late) - set(allowed))
        for name in {node.options["name"] for node in at_risk} - self._unchecked:
            self._unchecked.add(name)
            warn(_UNCHECKED.format(name))
        part = Graph({}, allowed)
        with contained("tracing again"):
            preparation.add_missing_traces(part)
        graph.inputs.update(part.inputs)
        return {var: given.array for var, given in part.inputs.items()}

    @contextmanager
    def under(self, policy: Policy) -> Iterator[Block]:
        """Send the alarms of this thread or task to `policy`, for one guarded call."""
        self.catch_up()
        earlier, outer = _block.get(), self.current_block()
        block = Block(self, policy, self.is_strict, outer or earlier, scope=outer and outer.scope)
        try:
            _block.set(block)
            yield block
            self.catch_up()
        finally:
            block.is_open = False
            _block.set(earlier)

    @contextmanager
    def run_under(self, policy: Policy) -> Iterator[Block]:
        """Treat a block as a run of its own, whose suspect values are judged as it ends."""
        with self.under(policy) as block:
            block.scope = block
            try:
                with _concluding(self, block), self._skippers.block(policy, self.training):
                    yield block
            finally:
                list(self._suspects.take_all(block))

    @property
    def notes(self) -> list[str]:
        """The remarks for the summary."""
        return list(self._notes)

    def summary(self, caveat: str = "") -> Report:
        """Return the report of a run that raised no alarm. `caveat` ends its headline."""
        checked = f"{counted(self.arrays, 'array')} from {counted(self.recorder.ops, 'op')}"
        text = f"nothing found in {checked}"
        if self.recorder.unseen:
            text += f", but could not see into {counted(len(self.recorder.unseen), 'call')}"
        if self.recorder.failed:
            text += ", but part of the recording failed"
        report = Report(False, text + caveat, unseen=tuple(self.recorder.unseen))
        return self._with_listeners(report.with_notes(*self._notes))

    def catch_up(self) -> None:
        """Check what `async_eval` has started."""
        interrupts.raise_undelivered()
        with paused():
            evaluations.flush(self.recorder)


def _has_labels_or_tokens(call: Node) -> bool:
    """Return whether a compiled call takes or gives integers, other than keys and counters."""
    integers = (var for var in (*call.inputs, *call.outputs) if var.dtype in INTEGERS)
    return any(var.dtype != mx.uint64 and not compat.may_be_a_key(var) for var in integers)


def _remember_draws(evaluation: Evaluation) -> None:
    try:
        earlier_draws.remember(evaluation)
    except Exception as error:
        warn_once("remembering random draws", error)


def current() -> Monitor | None:
    """Return the monitor that checks this thread's evaluations."""
    listener = thread.recorder.listener if thread.recorder else None
    return listener if isinstance(listener, Monitor) else None


@contextmanager
def running(monitor: Monitor) -> Iterator[None]:
    """Check this thread's evaluations for a block."""
    with recording(monitor.recorder), _concluding(monitor, None):
        yield


@contextmanager
def _concluding(monitor: Monitor, scope: Block | None) -> Iterator[None]:
    """Judge the suspect values after a block, also if it raises, for one may be the cause."""
    try:
        yield
    except NonFiniteError:
        raise
    except (Exception, SystemExit):
        interrupts.raise_undelivered()  # the better account of a failed `memoryview`
        compat.finish_failed_evaluation()
        monitor.conclude_suspects(scope)
        raise
    monitor.conclude_suspects(scope)
