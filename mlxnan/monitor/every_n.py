"""The calls between two checks of `every=N`, kept so that they can be run again."""

from collections.abc import Iterator, Sequence
from operator import is_
from typing import Any

import mlx.core as mx

from mlxnan.checks import compare
from mlxnan.containment import contained
from mlxnan.diagnose.preparation import own_recording
from mlxnan.graph import trees
from mlxnan.history.sources import CallHistory
from mlxnan.monitor import array_provenance
from mlxnan.monitor.alarm import Alarm
from mlxnan.monitor.checked_call import CheckedCall, alarm_for_nan, any_nonfinite, when_of
from mlxnan.monitor.kept_results import MOST_BYTES_KEPT, KeptResults
from mlxnan.record.calls import Args, Kwargs
from mlxnan.record.state_snapshot import Snapshot, StateView
from mlxnan.record.traces import CompiledFunction, LiveTrace
from mlxnan.replay.steps import Sources, replay_steps
from mlxnan.report.wording import Unknown

_ARRAYS_ONLY = frozenset({mx.array})


class UncheckedCalls:
    """Holds the state from its start, and of each call only what the one before did not give."""

    def __init__(self, compiled: CompiledFunction, inputs: StateView, outputs: StateView) -> None:
        self._compiled, self._outputs = compiled, outputs
        self._start = Snapshot(inputs, outputs)
        self._one_state = compiled.inputs is compiled.outputs
        self._log: list[tuple[int, LiveTrace, bool, Sources]] = []
        self._returned: list[mx.array] = []  # by the last call
        self._left: list[Any] | None = None  # in the state, by the last call
        self._reached: tuple[list[mx.array], list[mx.array]] | None = None
        self.is_lost = False
        self.results = KeptResults()

    def call(self, args: Args, kwargs: Kwargs) -> Any:
        """Make and log an unchecked call. Each function call here costs a tiny step 1%."""
        compiled, state, left = self._compiled, self._outputs, self._left
        is_flat = not kwargs and _ARRAYS_ONLY.issuperset(map(type, args))
        arguments = args if is_flat else trees.arrays((args, kwargs))
        if self.results.large:
            self.results.reduce_large(arguments)
        now = state.peek() if self._one_state else ()
        if left and len(now) == len(left) and all(map(is_, now, left)):
            returned = self._returned
            sources: Sources
            if len(returned) == 1 and id(returned[0]) not in map(id, arguments):
                sources = array_provenance.copies(arguments)  # a loss out, and a new batch in
            else:
                sources = _locate(arguments, returned)
        else:
            sources = _locate([*arguments, *trees.arrays(compiled.inputs)], self._last_outputs())
            state.arrays()  # the program may have changed its form
        result, traced = compiled.run(args, kwargs, own_recording)
        if traced is not None:
            made_trace = traced.trace.body.calls == 1
            self._log.append((compiled.calls, traced, made_trace, sources))
            if made_trace or state.has_tuples:
                state.arrays()  # a trace can change its form, and MLX makes new tuples
            self._left = state.peek()
            self._returned = [result] if type(result) is mx.array else trees.arrays(result)
            self.results.add(self._returned)
        return result

    def _last_outputs(self) -> list[mx.array]:
        return self._returned + (self._outputs.arrays_in(self._left) if self._left else [])

    def alarms(self, checked: CheckedCall | None, history: CallHistory) -> Iterator[Alarm]:
        """Yield an alarm for each bad call. Meanwhile `undo` goes back to before that call.

        `checked` is the call after these, if it has run.
        """
        kept = self.results.arrays() + ([] if checked else self._last_outputs())
        if not self._log or not any_nonfinite(kept + (checked.operands if checked else [])):
            return  # nothing bad came before the checked call
        alarms, has_alarmed = self._replayed_alarms(checked, history), False
        while True:  # the caller acts on each alarm outside the containment
            alarm = None
            with contained("replaying the calls between two checks") as replaying:
                alarm = next(alarms, None)
            self.is_lost |= replaying.error is not None
            if alarm is None:
                break
            has_alarmed = True
            yield alarm
        if self.is_lost and not has_alarmed and not (checked and any_nonfinite(checked.changed())):
            when = f"the calls up to {when_of(self._compiled, self._log[-1][0])}"
            if alarm := alarm_for_nan(["output"] * len(kept), kept, when, Unknown.CALLS_DIFFER):
                yield alarm

    def _replayed_alarms(
        self, checked: CheckedCall | None, history: CallHistory
    ) -> Iterator[Alarm]:
        if any(traced.exchanges.listed for _, traced, _, _ in self._log):
            self.is_lost = True
            return
        for _ in self._replay():  # to know beforehand whether the replay can be trusted
            pass
        check = f"The check of {checked.when}" if checked else "A check of the last calls"
        note = f"{check} noticed it, and a replay found this call."
        for call in self._replay():
            if any_nonfinite(call.changed()) and (alarm := call.detect(history)):
                yield alarm.with_note(Unknown.CALLS_DIFFER.value if self.is_lost else note)
            history.note(call.number, call.traced.trace, call.outputs, call.operands)

    def undo(self) -> bool:
        """Restore the state from before the call that is being replayed, or from the start."""
        if self._reached is None or self.is_lost:
            return self._start.restore()
        return self._put_back(*self._reached)

    def _replay(self) -> Iterator[CheckedCall]:
        """Run the calls again, and set `is_lost` if they go another way.

        They do if the program updated an array in place, which leaves no sign.
        """
        outputs: list[mx.array] = []
        kept = iter(self.results.small)
        steps = replay_steps((traced.trace, sources) for _, traced, _, sources in self._log)
        for (number, traced, made_trace, _), (operands, new) in zip(self._log, steps, strict=True):
            self._reached, outputs = (outputs, operands) if outputs else None, new
            repeated = list(map(compare.repeats, _small_results(traced, outputs), kept))
            self.is_lost |= not all(repeated)
            call = CheckedCall(self._compiled, number, traced, operands, outputs, made_trace)
            call.carry_provenance()
            yield call
        self.is_lost |= not all(map(compare.repeats, outputs, self._last_outputs()))
        for replayed, real in zip(outputs, self._last_outputs(), strict=False):
            array_provenance.share(real, replayed)  # the checked call took the real ones

    def _put_back(self, outputs: list[mx.array], operands: list[mx.array]) -> bool:
        """Restore the state from the ends of both lists, or the start if its form changed."""
        pairs = (self._compiled.outputs, outputs), (self._compiled.inputs, operands)
        counts = [len(trees.arrays(tree)) for tree, _ in pairs]
        if any(count > len(arrays) for count, (_, arrays) in zip(counts, pairs, strict=True)):
            return self._start.restore()
        for count, (tree, arrays) in zip(counts, pairs, strict=True):
            trees.assign(tree, iter(arrays[len(arrays) - count :]))
        return False


def _locate(operands: Sequence[mx.array], outputs: list[mx.array]) -> Sources:
    if set(map(id, outputs)).isdisjoint(map(id, operands)):
        return array_provenance.copies(operands)
    position = {id(array): i for i, array in enumerate(outputs)}
    return [
        position[id(x)] if id(x) in position else array_provenance.copies([x])[0] for x in operands
    ]


def _small_results(traced: LiveTrace, outputs: list[mx.array]) -> list[mx.array]:
    """Return the outputs of a call that `KeptResults.small` has too."""
    named = zip(outputs, traced.trace.output_names, strict=True)
    return [x for x, name in named if name.startswith("output") and x.nbytes <= MOST_BYTES_KEPT]
