"""The calls between two checks of `every=N`, kept so that they can be run again."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from operator import is_
from typing import Any

import mlx.core as mx

from mlxnan.failures import warn_once
from mlxnan.graph import trees
from mlxnan.graph.program import Program
from mlxnan.guard.held import HeldCall, any_nonfinite, carry_marks, copy_with_marks, give_marks
from mlxnan.record.compiled import Compilation, Traced
from mlxnan.record.snapshot import Snapshot
from mlxnan.report.data import Report

# A returned array up to this size, such as a loss, is kept for the next check. Its NaN may never
# reach the state.
_MOST_BYTES_KEPT = 4096


# The number of a call, its trace, and for each operand either itself or its position among the
# outputs of the call before.
_Logged = tuple[int, Traced, list[Any]]


def _locate(operands: list[mx.array], outputs: list[mx.array]) -> list[Any]:
    position = {id(array): i for i, array in enumerate(outputs)}
    return [position[id(x)] if id(x) in position else copy_with_marks(x) for x in operands]


class Stretch:
    """Holds the state from its start, and of each call only what the one before did not give."""

    def __init__(self, compilation: Compilation) -> None:
        self._compilation = compilation
        self._start = Snapshot(compilation.inputs, compilation.outputs)
        self._log: list[_Logged] = []
        self._last_outputs: list[mx.array] = []
        self._reached: tuple[list[mx.array], list[mx.array]] | None = None
        self.results: list[mx.array] = []

    def sources(self, arguments: list[mx.array], state: list[mx.array]) -> list[Any]:
        """Where each operand of the next call comes from."""
        outputs, self._last_outputs = self._last_outputs, []
        start = len(outputs) - len(state)
        if start < 0 or not all(map(is_, state, outputs[start:])):
            return _locate(arguments + state, outputs)
        # The usual case: nobody has touched the state since the last call.
        return [*_locate(arguments, outputs[:start]), *range(start, len(outputs))]

    def add(
        self,
        traced: Traced | None,
        sources: list[Any],
        returned: list[mx.array],
        state: list[mx.array],
    ) -> None:
        if traced is not None:
            self._log.append((self._compilation.calls, traced, sources))
            self._last_outputs = returned + state
            self.results += [x.__copy__() for x in returned if x.nbytes <= _MOST_BYTES_KEPT]

    def alarms(self, checked: HeldCall, is_new: Callable[[Report], bool]) -> Iterator[Report]:
        """A report for each bad call, in order. Meanwhile `undo` goes back to before that call."""
        if not any_nonfinite(checked.operands + self.results):
            return  # nothing bad came before the checked call
        note = f"The check of {checked.when} noticed it, and a replay found this call."
        try:
            for call in self._replay():
                if any_nonfinite(call.changed()) and (report := call.examine(is_new)):
                    yield replace(report, notes=(*report.notes, note))
        except Exception as error:
            warn_once("replaying the calls between two checks", error)

    def undo(self) -> bool:
        """As `Snapshot.restore`, to before the call that is being replayed."""
        return self._put_back(*self._reached) if self._reached else self._start.restore()

    def _replay(self) -> Iterator[HeldCall]:
        outputs: list[mx.array] = []
        for number, traced, sources in self._log:
            operands = [outputs[x] if isinstance(x, int) else x for x in sources]
            self._reached = (outputs, operands) if outputs else None
            # These are the kernels that the real calls ran, so the bits are the same.
            outputs = Program.of(traced.trace, operands).compiled()
            call = HeldCall(self._compilation, number, traced, operands, outputs)
            carry_marks(call)
            yield call
        for twin, real in zip(outputs, self._last_outputs, strict=False):
            give_marks(real, twin)  # the checked call took the real ones

    def _put_back(self, outputs: list[mx.array], operands: list[mx.array]) -> bool:
        """State comes last among both. If its form has changed since, the start has to do."""
        pairs = (self._compilation.outputs, outputs), (self._compilation.inputs, operands)
        counts = [len(trees.arrays(tree)) for tree, _ in pairs]
        if any(count > len(arrays) for count, (_, arrays) in zip(counts, pairs, strict=True)):
            return self._start.restore()
        for count, (tree, arrays) in zip(counts, pairs, strict=True):
            trees.assign(tree, iter(arrays[len(arrays) - count :]))
        return False
