"""The suspect values of a run, which stay quiet until what follows tells whether they do harm.

The rules raise the alarm when one is read, saved or swallowed, or reaches a loss or a weight. This
keeps those to which nothing has happened yet: a test or a mask settles one, and one that is left
when the run ends is a fault.
"""

import time
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, replace

from mlxnan.checks.masks import Mask
from mlxnan.containment import contained
from mlxnan.diagnose import preparation
from mlxnan.diagnose.fault import Fault, Suspicion
from mlxnan.graph.nodes import Evaluation, Input, Use, Var
from mlxnan.graph.ops import REVERSE_MODE
from mlxnan.graph.walk import walk
from mlxnan.origin import search
from mlxnan.origin.births import BirthAnalysis
from mlxnan.origin.search import ReplayedFault
from mlxnan.record.lazy import Registry, upstream
from mlxnan.silent import discards
from mlxnan.silent.uses import Uses

# The inputs of a suspect's evaluation give its report the experiments. Beyond this size they are
# let go after so many further evaluations, for they may be a whole model.
_MOST_BYTES_KEPT = 64 << 20
_EVALUATIONS_KEPT = 4


@dataclass(eq=False)
class Suspect:
    """A fault that waits. It holds the inputs of its replay, and none of the arrays."""

    facts: Fault
    number: int  # of its evaluation
    evaluation: Evaluation | None
    searched: tuple[Evaluation, dict[Var, Mask]] | None  # for the origin, and the bad elements
    holders: set[Var]  # the evaluated arrays that have its values
    was_read: bool = False
    is_unused: bool = False  # a gradient that only we have evaluated, such as one that is dropped
    scope: object = None  # the part of the run at whose end it is judged

    @classmethod
    def of(cls, fault: Fault, evaluation: Evaluation, number: int) -> "Suspect":
        """Keep a fault that has a suspicion."""
        holders, searched = set(fault.garbage) or _carrying(evaluation, fault.key), None
        if (replayed := fault.replayed) is not None:
            searched, tapped = (replayed.evaluation, replayed.alarming), replayed.analysis.tapped
            path = replayed.causal_path.taps if replayed.causal_path and not fault.garbage else []
            holders.update(tapped.taps[i].var for i in path if tapped.taps[i].side == "input")
        facts = replace(fault, replayed=None)
        return cls(facts, number, evaluation, searched, holders, evaluation.use is Use.READ)

    def without_replay(self, note: str | None = None) -> Fault:
        """Return the fault as far as it is known, no longer suspect."""
        fault = self.facts
        assert fault.suspicion is not None
        notes = *fault.notes, *filter(None, [note or fault.suspicion.value])
        return replace(fault, suspicion=None, notes=notes, started=time.monotonic())

    def as_a_fault(self, note: str | None = None) -> Fault:
        """Return the fault, replayed again if its inputs are still here."""
        fault = self.without_replay(note)
        if self.searched is not None:
            evaluation, alarming = self.searched
            with contained("replaying a suspect value"), preparation.replayable(evaluation.graph):
                analysis = BirthAnalysis(evaluation.graph, list(alarming))
                path = search.locate(analysis, alarming)
                replayed = ReplayedFault(evaluation, analysis, path, alarming, True)
                return replace(fault, replayed=replayed)
        return fault

    def is_shown_by(self, evaluation: Evaluation) -> bool:
        """Return whether it is a tested value that an evaluation takes, and can be replayed."""
        taken = {*evaluation.graph.inputs, *(value.var for value in evaluation.values)}
        is_tested = self.facts.suspicion is Suspicion.TESTED
        return is_tested and self.searched is not None and not self.holders.isdisjoint(taken)

    def as_shown(self) -> Fault:
        """Return the fault of a tested value that a result has shown after all."""
        fault = replace(self.as_a_fault(), notes=self.facts.notes)
        if fault.silent is None or fault.silent.kind != "tested":
            return fault
        origin = fault.origin and replace(fault.origin, path=fault.origin.path[:-1])
        return replace(fault, origin=origin, silent=None, is_before_silent_op=False)

    def let_go_if_large(self) -> None:
        """Keep only the origin, if the inputs are large."""
        inputs = self.evaluation.graph.inputs.values() if self.evaluation else ()
        if sum(given.array.nbytes for given in inputs) > _MOST_BYTES_KEPT:
            self.evaluation = self.searched = None
            self.facts = replace(self.facts, bad_index=None)


class Suspects:
    """The open suspects, at most one for each origin."""

    def __init__(self) -> None:
        self._open: dict[Hashable, Suspect] = {}
        # The origins whose missing values or overflows the program has shown that it deals with.
        self._handled: set[Hashable] = set()

    def add(
        self, fault: Fault, evaluation: Evaluation, number: int, scope: object, is_ours: bool
    ) -> bool:
        """Keep a suspect fault. Return True if nothing could still settle it.

        `is_ours` says that the program did not ask for the evaluation.
        """
        suspect, suspicion = Suspect.of(fault, evaluation, number), fault.suspicion
        suspect.scope = scope
        suspect.is_unused = is_ours and suspicion is Suspicion.GRADIENT_OVERFLOW
        if suspicion is Suspicion.TESTED and not suspect.holders:
            return True
        if suspicion in OF_AN_ORIGIN:
            inputs = evaluation.graph.inputs
            is_tested = any(inputs[var].is_tested for var in suspect.holders & inputs.keys())
            if is_tested or not suspect.holders.isdisjoint(_uses(evaluation).tested):
                self._handled.add(fault.key)
            if fault.key in self._handled:
                self._open.pop(fault.key, None)
                return False
        first = self._open.setdefault(fault.key, suspect)
        first.was_read |= suspect.was_read
        first.is_unused &= suspect.is_unused
        if suspicion is not Suspicion.TESTED:
            first.facts = replace(first.facts, garbage=first.facts.garbage | fault.garbage)
            first.holders = set(first.facts.garbage) or first.holders | suspect.holders
        return False

    def follow(self, evaluation: Evaluation, number: int) -> Suspect | None:
        """Settle those that an evaluation tests or discards. Return one whose garbage it uses."""
        uses = _uses(evaluation) if self._open else None
        for key, suspect in list(self._open.items()):
            assert uses is not None
            if number > suspect.number + _EVALUATIONS_KEPT:
                suspect.let_go_if_large()
            taken = suspect.holders & evaluation.graph.inputs.keys()
            if garbage := {var: m for var, m in suspect.facts.garbage.items() if var in taken}:
                del self._open[key]
                if discards.spoiled(evaluation.graph, evaluation.wanted, [], garbage):
                    return suspect
            elif self._is_settled(suspect, evaluation, taken, uses):
                del self._open[key]
                if suspect.facts.suspicion in OF_AN_ORIGIN:
                    self._handled.add(key)
        return None

    def _is_settled(
        self, suspect: Suspect, evaluation: Evaluation, taken: set[Var], uses: Uses
    ) -> bool:
        suspicion, carrying = suspect.facts.suspicion, _carrying(evaluation, suspect.facts.key)
        if taken:
            suspect.holders |= carrying
        if suspicion in OF_AN_ORIGIN and not taken.isdisjoint(uses.tested):
            return True
        if suspicion is Suspicion.GRADIENT_OVERFLOW and not carrying:
            nodes = walk(evaluation.graph.nodes)
            # Python has tested what was read, if training goes on and is finite again.
            if suspect.was_read and any(node.op in REVERSE_MODE for node in nodes):
                return True
            if taken and taken.isdisjoint(uses.flowing):  # compared with a bound
                return True
        is_passed_on = not carrying.isdisjoint(evaluation.wanted)
        return not is_passed_on and not taken.isdisjoint(uses.flowing)

    def take(self, key: Hashable) -> Suspect | None:
        """Remove and return the suspect of an origin."""
        return self._open.pop(key, None)

    def dropped(self, registry: Registry) -> Iterator[Suspect]:
        """Remove and yield those that were tested, and that the program can no longer mask."""
        tested = {k: s for k, s in self._open.items() if s.facts.suspicion in _OF_A_VALUE}
        values = upstream(live for _, live in registry.live())[0] if tested else []
        for key, suspect in tested.items():
            is_raised = suspect.facts.suspicion is Suspicion.RAISED
            if is_raised or suspect.holders.isdisjoint(live.var for live in values):
                yield self._open.pop(key)

    def first_tested(self) -> Suspect | None:
        """Return the first that `take_tested` would."""
        return next((s for s in self._open.values() if s.facts.suspicion in _OF_A_VALUE), None)

    def take_tested(self) -> Iterator[Suspect]:
        """Remove and yield those that an op computed, and that were tested or made MLX raise."""
        for key in [key for key, each in self._open.items() if each.facts.suspicion in _OF_A_VALUE]:
            yield self._open.pop(key)

    def take_all(self, scope: object, after: int = 0) -> Iterator[Suspect]:
        """Remove and yield those of one scope, or with None all, but none up to an evaluation."""
        for key, suspect in list(self._open.items()):
            if scope in (None, suspect.scope) and suspect.number > after:
                del self._open[key]
                if not suspect.is_unused:
                    yield suspect


OF_AN_ORIGIN = Suspicion.MISSING, Suspicion.GRADIENT_OVERFLOW
_OF_A_VALUE = Suspicion.TESTED, Suspicion.RAISED


def _uses(evaluation: Evaluation) -> Uses:
    return Uses(evaluation.graph, evaluation.wanted)


def _carrying(evaluation: Evaluation, key: Hashable) -> set[Var]:
    """Return the evaluated arrays that have bad elements of one origin."""

    def carries(given: Input) -> bool:
        return any(part.origin.place.key == key for part in given.provenance)

    return {value.var for value in evaluation.values if carries(value.held)}
