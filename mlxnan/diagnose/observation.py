"""One replay in which every signal is kept, and the questions that need no further replay."""

from collections import defaultdict
from collections.abc import Container, Iterable
from functools import cached_property

import mlx.core as mx

from mlxnan import checks
from mlxnan.diagnose import progress
from mlxnan.diagnose.taps import Edit, Tapped
from mlxnan.graph.dag import Dag
from mlxnan.graph.nodes import Graph, Var
from mlxnan.graph.replay import Visit


class Observation:
    """The signals from which the wanted values are computed: their arrays and their links."""

    def __init__(self, graph: Graph, wanted: list[Var]) -> None:
        self.graph, self.wanted = graph, wanted
        progress.replaying()
        tapped = Tapped(graph, wanted)
        self.signals = tapped.signals
        self.results = dict(zip(wanted, tapped.results, strict=True))
        self.parents = links(tapped)
        # Signals that lead nowhere are left out. Inside `vmap` they could not be evaluated.
        self.values = {i: tapped.arrays[i] for i in sorted(self.parents)}
        tapped.close()
        mx.eval(list(self.values.values()))
        self.bad = self.nonfinite(self.values)

    def nonfinite(self, arrays: dict[int, mx.array]) -> set[int]:
        flags = checks.nonfinite(list(arrays.values()))
        return {i for i, flag in zip(arrays, flags, strict=True) if flag}

    def replay(self, edit: Edit) -> None:
        """Build the graph again, lazily, passing each observed signal through `edit`."""
        progress.replaying()
        Tapped(self.graph, self.wanted, lambda i, x: edit(i, x) if i in self.values else x).close()

    def ancestors(self, signals: Iterable[int], through: Container[int]) -> set[int]:
        """The signals, and all that they come from by way of `through` only."""
        found = set(signals)
        stack = list(found)
        while stack:
            new = [i for i in self.parents[stack.pop()] if i in through and i not in found]
            found.update(new)
            stack += new
        return found

    def descendants(self, signals: Iterable[int], through: Container[int]) -> set[int]:
        """The signals, and all that come from them by way of `through` only."""
        found = set(signals)
        for i in self.values:
            if i in through and not found.isdisjoint(self.parents[i]):
                found.add(i)
        return found

    def path_to(self, end: int, through: Container[int]) -> list[int]:
        """A chain of signals in `through` that ends at `end`, and goes as far back as it can."""
        path = [end]
        while earlier := [i for i in self.parents[path[-1]] if i in through]:
            path.append(max(earlier))
        return path[::-1]

    @cached_property
    def at_visit(self) -> dict[Visit | None, list[int]]:
        found = defaultdict(list)
        for i in self.values:
            found[self.signals[i].visit].append(i)
        return found


def links(tapped: Tapped) -> dict[int, list[int]]:
    """For each signal behind the results, those it is computed from, as MLX's graph has it."""
    dag = Dag(tapped.arrays)
    number = {name: i for i, name in enumerate(dag.names)}
    parents: dict[int, list[int]] = {}
    stack = list(tapped.results)
    while stack:
        i = stack.pop()
        if i not in parents:
            parents[i] = [number[name] for name in dag.nearest(dag.names[i], number)]
            stack += parents[i]
    return parents
