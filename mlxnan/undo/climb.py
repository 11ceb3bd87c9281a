"""Goes back to the state from before a climb of the loss, which `history/` can compute again."""

from collections import deque
from typing import NamedTuple

import mlx.core as mx

from mlxnan.graph.nodes import Input, Var
from mlxnan.graph.trees import Path
from mlxnan.history.divergence import Finding
from mlxnan.history.kept import MOST_STEPS
from mlxnan.history.rerun import State
from mlxnan.history.training import LOOK_BACK_WITHOUT_LOSS
from mlxnan.undo import flow, rollback
from mlxnan.undo.step import Before, Effects, Step


def state_before(climb: Finding) -> State | None:
    """Return the state to go back to, if one was kept with which the last step is healthy."""
    if not climb.made_the_fault:
        return None
    state = climb.state(earliest=climb.section.cause != "batch")
    return state if state is not None and state.number <= climb.section.since else None


class _Change(NamedTuple):
    """The places that one step changed, and what they held before."""

    step: Var  # its first output, which is no reference to a graph
    paths: list[Path]
    values: list[Var | None]  # None for a place that it added
    counters: dict[Var, mx.array]


class Changes:
    """Where the program kept which value at each of the last steps."""

    def __init__(self) -> None:
        self._changes: deque[_Change] = deque(maxlen=MOST_STEPS + LOOK_BACK_WITHOUT_LOSS)

    def add(self, step: Step, after: Before) -> None:
        """Take a step that has ended."""
        before = step.before.places
        changed: dict[Path, Var | None] = {p: None for p in after.places if p not in before}
        changed |= {p: var for p, var in before.items() if after.places.get(p) is not var}
        paths = list(changed)
        if self._changes and paths == self._changes[-1].paths:
            paths = self._changes[-1].paths
        change = _Change(step.node.outputs[0], paths, [*changed.values()], step.before.counters)
        self._changes.append(change)

    def way_back(self, effects: Effects, climb: Finding, state: State) -> dict[Var, Input] | None:
        """Map the training state as it is now to its values in `state`. None if one is missing."""
        assert climb.rerun is not None
        first, then = state.step.nodes[0], dict[Path, Var | None](effects.step.before.places)
        for change in reversed(self._changes):
            then.update(zip(change.paths, change.values, strict=True))
            if change.step is first.outputs[0]:
                break
        else:
            return None
        before = {path: var for path, var in then.items() if var is not None}
        kept = climb.rerun.run.graph.nodes
        nodes = list(dict.fromkeys([*kept[kept.index(first) :], *effects.graph.nodes]))
        marks = flow.marks(first, nodes[1:])
        known = change.counters | state.carried
        found = effects.replaced(before, nodes, marks)
        weights = flow.sources(effects.graph.nodes, effects.step.weights)
        needed = [new for new in found if effects.state.get(new, new) in weights and new in marks]
        earlier = {new: known[was] for new, was in found.items() if was in known}
        if not earlier or any(new.shape and new not in earlier for new in needed):
            return None
        inputs = {new: Input(array, "earlier") for new, array in earlier.items()}
        return rollback.first_states(effects, before, inputs) | inputs
