"""The check of one graph for silent faults: its indices before it runs, its swallowers after."""

import itertools
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import mlx.core as mx
import numpy as np

from mlxnan import checks
from mlxnan.checks import masks
from mlxnan.checks.masks import Mask
from mlxnan.containment import REFUSALS, suppressed
from mlxnan.core.search import shortest_prefix
from mlxnan.graph import indexing, ops, trees
from mlxnan.graph.collectives import is_collective
from mlxnan.graph.indexing import Limit
from mlxnan.graph.nodes import Call, Graph, Node, Var
from mlxnan.graph.walk import Visit, reads, walk, writes
from mlxnan.replay.interpreter import CannotReplay, Run, replay
from mlxnan.silent import discards, liveness, overflows, swallowers
from mlxnan.silent.discards import Start
from mlxnan.silent.liveness import Live
from mlxnan.silent.probes import Operands, Picks, Probe
from mlxnan.silent.spans import Screen, is_within, measured
from mlxnan.silent.swallowers import Role
from mlxnan.silent.uses import Uses

_MOST_BYTES_HELD = 1 << 18  # of an operand, until its graph has run
_LARGEST_MARKER = 1000


class BadIndex(NamedTuple):
    """A gather or a scatter with an index out of range."""

    visit: Visit
    limit: Limit
    indices: np.ndarray
    outside: np.ndarray  # a mask of them
    variables: dict[trees.Path, Var]  # of the operands, by their place in the call
    source: Var  # the one that is indexed

    @property
    def is_read(self) -> bool:
        """Whether the op only fetches values, which the program may then discard."""
        node = self.visit.node
        return ops.display_name(node) in ops.GATHERS or node.op == "fast.cross_entropy"

    @property
    def is_a_marker(self) -> bool:
        """Whether it reads at one small negative index, such as a label of -100."""
        values = np.unique(self.indices[self.outside])
        return self.is_read and len(values) == 1 and -_LARGEST_MARKER <= values[0] < 0


class Operand(NamedTuple):
    """What goes into a swallower, or into an op that would end an overflow."""

    visit: Visit
    var: Var
    array: mx.array
    axis: int | None
    ends_overflow: bool = False


class Swallow(NamedTuple):
    """An operand with the bad elements that its op made finite."""

    operand: Operand
    bad: swallowers.Bad

    @property
    def taints(self) -> bool:
        """Whether it matters only if what the op gives for these elements reaches a result."""
        return self.bad.kind not in ("overflow", "unsolvable")

    def start(self) -> Start:
        """Return where the taint of these elements starts."""
        return Start(self.operand.visit, self.operand.var, self.bad.mask, self.operand.axis)


class Inspection:
    """The check of one graph. Making it checks the indices, and `swallows` does the rest.

    `known` has the program's own lazy arrays for what the top-level nodes read, so that nothing
    is computed twice. Without them, and inside a body, the operands come from a replay.
    """

    def __init__(
        self,
        graph: Graph,
        wanted: list[Var],
        known: Mapping[Var, mx.array] | None = None,
        only_indices: bool = False,
    ) -> None:
        self.graph, self.wanted, self.uses = graph, wanted, Uses(graph, wanted)
        self.bad_index: BadIndex | None = None
        self.discarded: list[BadIndex] = []  # out of range, but what they fetch reaches no result
        self.has_tests = False
        self._operands: list[Operand] = []
        self._flagged: list[Operand] = []  # whose array is only a flag: has it a NaN or an Inf?
        self._solved: list[Operand] = []
        self._late: list[tuple[Visit, Operands]] = []
        self._known: Mapping[Var, mx.array] = _Arrays(graph, known)
        live = liveness.behind(graph.nodes, wanted)
        self._waiting = _after_collectives(graph) if any(map(_has_collective, live)) else set()
        swallowing = self._check_indices(live, known is not None)
        if self.bad_index is None and not only_indices:
            self._pick(swallowing, ends_overflow=False)
            self._pick(overflows.exposed(graph, wanted), ends_overflow=True)
        self._known = _Arrays(graph, None)  # or MLX could free none of the program's own

    def _check_indices(self, live: list[Live], are_real: bool) -> Picks:
        """Check in order, so that no index is evaluated before the gathers behind it pass."""
        screen = Screen(self._known, are_real)
        swallowing: dict[Visit, list[Var]] = {}
        for top in live:
            waits = top.node in self._waiting
            suspects = screen.suspects(top, may_evaluate=not waits)
            swallowing |= suspects.swallowers
            gathers = list(_operands(top.node, suspects.gathers, self._known).items())
            self._late += gathers if waits else []
            if not waits and (found := self._first_harmful(gathers)):
                self.bad_index = found
                break
        return swallowing

    def _first_harmful(self, gathers: list[tuple[Visit, Operands]]) -> BadIndex | None:
        """Return the first bad index of a scatter, or of a gather whose values reach a result."""
        for found in _bad_indices(gathers):
            if not found.is_read or self.spoiled([Start(found.visit)]):
                return found
            self.discarded.append(found)
        return None

    def _pick(self, picks: Picks, ends_overflow: bool) -> None:
        by_top: dict[Node, dict[Visit, list[Var]]] = {}
        for visit, variables in picks.items():
            if variables := self._worth_a_look(visit.node, variables, ends_overflow):
                by_top.setdefault(visit.top, {})[visit] = variables
        for top, some in by_top.items():
            for visit, found in _operands(top, some, self._known).items():
                axis = swallowers.axis_of(visit.node, found.call)
                for var, array in found.arrays.items():
                    self._add(Operand(visit, var, array, axis, ends_overflow))

    def _worth_a_look(self, node: Node, variables: list[Var], ends_overflow: bool) -> list[Var]:
        role, uses = swallowers.role_of(node), self.uses
        if ends_overflow:
            return variables if node.outputs[0] in uses.needed else []
        if role not in (Role.TEST, Role.COMPARISON):
            return variables
        self.has_tests |= role is Role.TEST
        if role is Role.TEST and node.outputs[0] in uses.masking:
            return []
        data = {var for var in variables if role is Role.TEST and _is_data(self.graph, var)}
        return [var for var in variables if var not in uses.flowing and var not in data]

    def _add(self, operand: Operand) -> None:
        node, can_go_first = operand.visit.node, operand.visit.top not in self._waiting
        role = swallowers.role_of(node)
        is_activation = operand.ends_overflow or role is not Role.CHOICE
        if role is Role.SOLVER and can_go_first:
            self._solved.append(operand)
        elif is_activation and can_go_first and operand.array.nbytes > _MOST_BYTES_HELD:
            self._flagged.append(operand._replace(array=masks.bad(operand.array).any()))
        else:
            self._operands.append(operand)

    @property
    def is_over(self) -> bool:
        """Whether nothing is left to look at."""
        return not (self._operands or self._flagged or self._solved or self._late)

    def may_run(self) -> bool:
        """Return whether the graph is safe to evaluate, and prepare for that."""
        return self.bad_index is None and self.before_run()

    def before_run(self) -> bool:
        """Reduce large operands to flags as they are made, and look at those of LAPACK."""
        for operand in self._flagged:
            if not self._solved:  # which must pass first
                mx.async_eval(operand.array)
        while self._solved and not checks.nonfinite([self._solved[0].array])[0]:
            self._solved.pop(0)
        return not any(_as_swallow(operand) for operand in self._solved[:1])

    def after_run(self) -> None:
        """Start evaluating the operands. Only the thread that runs the graph may call it."""
        self._solved = []
        if not self.is_over:
            late = [list(found.arrays.values()) for _, found in self._late]
            mx.async_eval([operand.array for operand in self._operands + self._flagged], late)

    def late_bad_index(self) -> BadIndex | None:
        """Check the indices from other ranks, which had to wait for their collectives."""
        late, self._late = self._late, []
        return self._first_harmful(late)

    def swallows(self) -> Iterator[Swallow]:
        """Yield each operand with elements that its op must not get, discarded or not."""
        if not self.before_run():
            yield from filter(None, map(_as_swallow, self._solved[:1]))
            return
        flagged, self._flagged = self._flagged, []
        for operand in (operand for operand in flagged if operand.array.item()):
            picks = {operand.visit: [operand.var]}
            (found,) = _operands(operand.visit.top, picks, self._known).values()
            self._operands.append(operand._replace(array=found.arrays[operand.var]))
        flags = checks.nonfinite([operand.array for operand in self._operands])
        for operand in itertools.compress(self._operands, flags):
            if (swallow := _as_swallow(operand)) and not self._passes_it_on(operand.visit):
                yield swallow

    def first_swallowed(self) -> Swallow | None:
        """Return the first NaN that an op makes a wrong result of, whatever its origin."""
        swallows = (s for s in self.swallows() if s.bad.kind not in ("overflow", "tested"))
        return next((s for s in swallows if not s.taints or self.spoiled([s.start()])), None)

    def spoiled(self, starts: list[Start]) -> dict[Var, Mask]:
        """Return the elements of the wanted values that depend on what some ops got."""
        return discards.spoiled(self.graph, self.wanted, starts)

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
        if len(places) == 1 or any(v.node.op == "vmap" for v in swallow.operand.visit.ancestry()):
            return swallow

        def only(some: np.ndarray) -> Swallow:
            part = np.zeros(mask.size, bool)
            part[some] = True
            bad = swallow.bad._replace(mask=mx.array(part).reshape(mask.shape))
            return Swallow(swallow.operand, bad)

        def reaches(some: np.ndarray) -> bool:
            return bool(self.spoiled([only(some).start()]))

        def from_the_first_that_reaches(some: np.ndarray) -> np.ndarray:
            if reaches(some[:1]):
                return some
            return some[shortest_prefix(len(some), lambda n: reaches(some[:n])) - 1 :]

        return only(from_the_first_that_reaches(from_the_first_that_reaches(places)[::-1]))


def first_fault(graph: Graph, wanted: list[Var]) -> BadIndex | Swallow | None:
    """Return a graph's first bad index or swallowed NaN, whatever its origin, by replay alone."""
    inspection = Inspection(graph, wanted)
    return inspection.bad_index or inspection.late_bad_index() or inspection.first_swallowed()


def _as_swallow(operand: Operand) -> Swallow | None:
    if not operand.ends_overflow:
        bad = swallowers.bad_elements(operand.visit.node, operand.array, operand.axis)
        return bad and Swallow(operand, bad)
    infs = masks.inf(operand.array)
    return Swallow(operand, swallowers.Bad("overflow", infs)) if infs.any() else None


def _is_data(graph: Graph, var: Var) -> bool:
    return var in graph.inputs and graph.inputs[var].source in ("data", "file", "given")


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


def _bad_indices(gathers: list[tuple[Visit, Operands]]) -> Iterator[BadIndex]:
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
                yield BadIndex(visit, limit, indices, outside, variables, source)
                break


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
