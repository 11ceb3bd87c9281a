"""Decides which runs of something are checked: the first ones, and then ever fewer."""

import math
from collections.abc import Hashable
from dataclasses import dataclass, field

from mlxnan.graph.nodes import Node
from mlxnan.graph.walk import walk

_CHEAP, _COSTLY = 0.125, 3.0  # the gap after a check, as a share of the runs so far
_MOST_CHEAP_OPS, _MOST_CHEAP_VALUES = 400, 1 << 22
_EARLY = 4  # runs, among which the gap at most doubles
_FIRST_SHAPES = 8
_MOST_KINDS, _MOST_SHAPES = 4096, 256  # that are remembered


@dataclass
class _Count:
    runs: int = 0
    checked_at: int = 0

    def advance(self, growth: float) -> bool:
        """Count a run, and return whether it is due."""
        self.runs += 1
        share = growth if self.checked_at >= _EARLY else min(growth, 1)
        return self.runs - self.checked_at >= int(share * self.checked_at)


@dataclass
class _Kind:
    growth: float
    deadline: float = math.inf  # the run by which the next check is due
    all: _Count = field(default_factory=_Count)
    new_shapes: _Count = field(default_factory=_Count)
    shapes: set[Hashable] = field(default_factory=set)


class Schedule:
    """Counts the runs of each kind. A growing cache gives new shapes for ever, so they thin too."""

    def __init__(self) -> None:
        self._kinds: dict[Hashable, _Kind] = {}

    def due(self, kind: Hashable, shapes: Hashable = (), nodes: list[Node] | None = None) -> int:
        """Count a run of some nodes. Return the runs since the last check, or 0 to skip it."""
        seen = self._kinds.pop(kind) if kind in self._kinds else _Kind(_growth(nodes))
        self._kinds[kind] = seen
        if len(self._kinds) > _MOST_KINDS:
            del self._kinds[next(iter(self._kinds))]
        is_due = seen.all.advance(seen.growth) or seen.all.runs >= seen.deadline
        if shapes not in seen.shapes:
            if len(seen.shapes) < _MOST_SHAPES:
                seen.shapes.add(shapes)
            if seen.new_shapes.advance(seen.growth) or seen.new_shapes.runs <= _FIRST_SHAPES:
                is_due, seen.new_shapes.checked_at = True, seen.new_shapes.runs
        if not is_due:
            return 0
        gap, seen.all.checked_at = seen.all.runs - seen.all.checked_at, seen.all.runs
        seen.deadline = math.inf
        return gap

    def check_within(self, kind: Hashable, runs: float) -> None:
        """Make a kind due after so many more runs at the latest."""
        self._kinds[kind].deadline = self._kinds[kind].all.runs + runs - 1


def _growth(nodes: list[Node] | None) -> float:
    if nodes is None:
        return _COSTLY
    inner = list(walk(nodes))
    values = sum(math.prod(var.shape or ()) for node in inner for var in node.inputs)
    return _CHEAP if len(inner) <= _MOST_CHEAP_OPS and values <= _MOST_CHEAP_VALUES else _COSTLY
