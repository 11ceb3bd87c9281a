"""The check of one graph for silent faults: its indices before it runs, its swallowers after."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

import mlx.core as mx
import numpy as np

from mlxnan import checks
from mlxnan.containment import REFUSALS, suppressed
from mlxnan.core.search import shortest_prefix
from mlxnan.graph import indexing, trees
from mlxnan.graph.collectives import is_collective
from mlxnan.graph.indexing import Limit
from mlxnan.graph.nodes import Call, Graph, Node, Var
from mlxnan.graph.walk import Visit, reads, walk, writes
from mlxnan.replay.interpreter import CannotReplay, Run, replay
from mlxnan.silent import discards, liveness, swallowers
from mlxnan.silent.liveness import Live
from mlxnan.silent.probes import Operands, Picks, Probe
from mlxnan.silent.spans import Screen, is_within, measured


class BadIndex(NamedTuple):
    """A gather or a scatter with an index out of range."""

    visit: Visit
    limit: Limit
    indices: np.ndarray
    outside: np.ndarray  # a mask of them
    variables: dict[trees.Path, Var]  # of the operands, by their place in the call
    source: Var  # the one that is indexed


class Operand(NamedTuple):
    """What goes into a swallower."""

    visit: Visit
    var: Var
    array: mx.array
    axis: int | None


class Swallow(NamedTuple):
    """An operand with the bad elements that its op made finite."""

    operand: Operand
    bad: swallowers.Bad


class Inspection:
    """The check of one graph. Making it checks the indices, and `swallows` does the rest.

    `known` has the program's own lazy arrays for what the top-level nodes read, so that nothing
    is computed twice. Without them, and inside a body, the operands come from a replay.
    """

    def __init__(
        self, graph: Graph, wanted: list[Var], known: Mapping[Var, mx.array] | None = None
    ) -> None:
        self.graph, self.wanted = graph, wanted
        self.bad_index: BadIndex | None = None
        self.operands: list[Operand] = []
        self._late: list[tuple[Visit, Operands]] = []
        if live := liveness.behind(graph.nodes, wanted):
            self._inspect(live, _Arrays(graph, known), known is not None)

    def _inspect(self, live: list[Live], known: Mapping[Var, mx.array], are_real: bool) -> None:
        """Check in order, so that no index is evaluated before the gathers behind it pass."""
        screen = Screen(known, are_real)
        waiting = _after_collectives(self.graph) if any(map(_has_collective, live)) else set()
        for top in live:
            waits = top.node in waiting
            suspects = screen.suspects(top, may_evaluate=not waits)
            gathers = list(_operands(top.node, suspects.gathers, known).items())
            for visit, found in _operands(top.node, suspects.swallowers, known).items():
                axis = swallowers.axis_of(visit.node, found.call)
                self.operands += [Operand(visit, *item, axis) for item in found.arrays.items()]
            if waits:
                self._late += gathers
            elif bad_index := _first_bad_index(gathers):
                self.bad_index = bad_index
                return

    @property
    def is_over(self) -> bool:
        """Whether nothing is left to look at once the graph has run."""
        return not self.operands and not self._late

    def start(self) -> None:
        """Start evaluating the operands. Only the thread that runs the graph may call it."""
        if not self.is_over:
            late = [list(found.arrays.values()) for _, found in self._late]
            mx.async_eval([operand.array for operand in self.operands], late)

    def late_bad_index(self) -> BadIndex | None:
        """Check the indices from other ranks, which had to wait for their collectives."""
        late, self._late = self._late, []
        return _first_bad_index(late)

    def swallows(self) -> Iterator[Swallow]:
        """Yield the swallowed NaNs that a result depends on, in the order that they ran."""
        flags = checks.nonfinite([operand.array for operand in self.operands])
        found = [
            Swallow(operand, bad)
            for operand, flag in zip(self.operands, flags, strict=True)
            if flag
            and (bad := swallowers.bad_elements(operand.visit.node, operand.array, operand.axis))
            and not self._passes_it_on(operand.visit)
        ]
        if found and self._reach(found):
            yield from (one for one in found if len(found) == 1 or self._reach([one]))

    def _passes_it_on(self, visit: Visit) -> bool:
        """Ask an op that swallows only in some kernels whether it has given a NaN this time."""
        if not swallowers.is_only_on_a_gpu(visit.node):
            return False
        outputs: list[mx.array] = []

        def hook(other: Visit, call: Call, run: Run) -> list[mx.array]:
            given = run(call)
            if other == visit:
                outputs.extend(given)
            return given

        with suppressed(CannotReplay, *REFUSALS):  # as inside `vmap`
            replay(self.graph, [], hook)
            return any(checks.statistics(output).nan for output in outputs)
        return True

    def narrowed(self, swallow: Swallow) -> Swallow:
        """Drop the bad elements at either end that reach no result, as in a padded row."""
        mask = np.array(swallow.bad.mask)
        places = np.flatnonzero(mask)

        def only(some: np.ndarray) -> Swallow:
            part = np.zeros(mask.size, bool)
            part[some] = True
            bad = swallow.bad._replace(mask=mx.array(part).reshape(mask.shape))
            return Swallow(swallow.operand, bad)

        def from_the_first_that_reaches(some: np.ndarray) -> np.ndarray:
            if self._reach([only(some[:1])]):
                return some
            return some[shortest_prefix(len(some), lambda n: self._reach([only(some[:n])])) - 1 :]

        return only(from_the_first_that_reaches(from_the_first_that_reaches(places)[::-1]))

    def _reach(self, some: list[Swallow]) -> bool:
        starts = {o.visit: discards.Swallowed(bad.mask, o.axis) for o, bad in some}
        return len(starts) < len(some) or discards.reach(self.graph, self.wanted, starts)


def first_fault(graph: Graph, wanted: list[Var]) -> BadIndex | Swallow | None:
    """Return a graph's first silent fault, by replay alone. A NaN from `allow` counts too."""
    inspection = Inspection(graph, wanted)
    return inspection.bad_index or inspection.late_bad_index() or next(inspection.swallows(), None)


class _Arrays(dict[Var, mx.array]):
    """The arrays of a graph. Those that are not given come from one lazy replay, on first need."""

    def __init__(self, graph: Graph, given: Mapping[Var, mx.array] | None) -> None:
        super().__init__(given or {var: entry.array for var, entry in graph.inputs.items()})
        self._graph = graph

    def __missing__(self, wanted: Var) -> mx.array:
        graph = self._graph
        earlier = Graph(graph.inputs, graph.nodes[:-1])  # nothing reads what the last one makes
        made = [var for node in earlier.nodes for var in writes(node) if var not in self]
        replayed = dict(zip(made, replay(earlier, made), strict=True))
        self.update(replayed)
        return replayed[wanted]


def _operands(top: Node, picks: Picks, known: Mapping[Var, mx.array]) -> dict[Visit, Operands]:
    if not picks:
        return {}
    if not top.bodies:
        call = trees.fill(top.template, [known[var] for var in top.inputs])
        return {v: Operands(call, {var: known[var] for var in picks[v]}) for v in picks}
    probe = Probe(top, picks)
    if any(map(_stops_a_replay, walk(probe.nodes))):
        return _operands(top, dict(list(picks.items())[:-1]), known)
    return probe.operands(known)


def _stops_a_replay(node: Node) -> bool:
    """Return whether it is a collective that has yet to run, or a compiled call with no body."""
    return is_collective(node) or (node.op == "compile" and not node.bodies)


def _first_bad_index(gathers: list[tuple[Visit, Operands]]) -> BadIndex | None:
    for visit, (call, arrays) in gathers:
        operands = list(trees.with_paths(call))
        variables = dict(zip(dict(operands), visit.node.inputs, strict=True))
        for limit in indexing.limits(visit.node.op, call):
            indices = arrays[variables[limit.path]] if limit.path in variables else limit.indices
            if isinstance(indices, mx.array) and is_within(measured(indices), limit):
                continue
            indices = np.array(indices)
            outside = np.asarray((indices < limit.low) | (indices >= limit.bound))
            if limit.part is not None:
                outside &= np.arange(indices.shape[-1]) == limit.part
            if outside.any():
                source = next(variables[at] for at, x in operands if x is limit.source)
                return BadIndex(visit, limit, indices, outside, variables, source)
    return None


def _has_collective(live: Live) -> bool:
    inside = (inner for _, part in live.inside for inner in part)
    return is_collective(live.node) or any(map(_has_collective, inside))


def _after_collectives(graph: Graph) -> set[Node]:
    """Return the top-level nodes that read something from other ranks."""
    received: set[Var] = set()
    found = set()
    for node in graph.nodes:
        if not received.isdisjoint(reads(node)):
            found.add(node)
        if node in found or any(map(is_collective, walk([node]))):
            received.update(writes(node))
    return found
