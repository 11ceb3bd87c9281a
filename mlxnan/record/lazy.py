"""The recording between two evaluations.

Like MLX's own lazy graph it points only backwards, so what the program drops is freed.
"""

import itertools
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from operator import attrgetter
from types import MethodType

import mlx.core as mx

from mlxnan.checks.dtypes import INTEGERS
from mlxnan.graph.nodes import Graph, Input, Node, Site, Var
from mlxnan.graph.trees import snapshot

_clock = itertools.count()


class PendingNode:
    """A top-level node, or a compile trace (which has none), with all it reads from outside."""

    __slots__ = ("__weakref__", "count", "dropped_at", "inputs", "node", "reads", "time")

    def __init__(self, node: Node | None = None) -> None:
        self.node = node
        self.count = 0  # its place in a chain of nothing but integer sums, if it is in one
        self.dropped_at: Site | None = None
        self.time = next(_clock)
        self.inputs: dict[LiveValue, None] = {}
        self.reads: Sequence[LiveValue] = ()  # what the program evaluated while the node was open

    def drop(self) -> None:
        """Let go of all that it read. Its pending outputs can no longer be replayed."""
        if self.node is not None:
            self.dropped_at, self.node, self.inputs = self.node.site, None, {}

    def use(self, *values: "LiveValue") -> None:
        """Note that this node reads these values."""
        for live in values:
            if live.step is not self and live not in self.inputs:
                self.inputs[live] = None
                live.uses += 1


class LiveValue:
    """One value of the program: pending while it has a `step`, and then an `input`."""

    __slots__ = ("array", "input", "owners", "step", "uses", "var")

    def __init__(
        self, var: Var, step: PendingNode | None = None, input: Input | None = None
    ) -> None:
        self.var = var
        self.step = step  # the node that makes it, until it is evaluated
        self.input = input
        # A snapshot, from when another node first reads it. A lazy array costs no memory.
        self.array: mx.array | None = input.array if input else None
        self.owners: tuple[int, ...] = ()  # the ids of Python objects that have had this value
        self.uses = 0  # the number of pending nodes that read it

    def mark_evaluated(self, input: Input) -> None:
        """Make it an input of later graphs, and forget how it was made."""
        self.step, self.input = None, input


class _Owner(weakref.ref):  # type: ignore[type-arg]
    __slots__ = ("live",)
    live: LiveValue


class Registry:
    """Maps each Python array to its `LiveValue`. Arrays take weak references but no attributes."""

    def __init__(self) -> None:
        self._owners: dict[int, _Owner] = {}
        self._pop: Callable[..., object] = self._owners.pop

    def get(self, array: mx.array) -> LiveValue | None:
        """Return an array's value, if it is known."""
        owner = self._owners.get(id(array))
        return None if owner is None else owner.live

    def bind(self, array: mx.array, live: LiveValue) -> LiveValue:
        """Give an array a value until it is freed or bound again, and return that value."""
        key = id(array)
        # The callback runs no Python, in which an exception from a signal handler would be lost.
        owner = _Owner(array, MethodType(self._pop, key))  # a `partial` is three objects
        owner.live = live
        live.owners = (*self._holders(live), key) if live.owners else (key,)
        self._owners[key] = owner
        return live

    def unbind(self, array: mx.array) -> None:
        """Forget an array's value."""
        self._owners.pop(id(array), None)

    def is_held(self, live: LiveValue) -> bool:
        """Return whether a Python object of the program's has this value now."""
        for key in live.owners:  # noqa: SIM110, it runs for each op
            if (owner := self._owners.get(key)) and owner.live is live:
                return True
        return False

    def _holders(self, live: LiveValue) -> list[int]:
        find = self._owners.get
        return [key for key in live.owners if (owner := find(key)) and owner.live is live]

    def live(self) -> list[tuple[mx.array, LiveValue]]:
        """Return each known array that still exists, with its value."""
        pairs = [(owner(), owner.live) for owner in list(self._owners.values())]
        return [(array, live) for array, live in pairs if array is not None]

    @property
    def is_empty(self) -> bool:
        return not self._owners

    def keep_only(self, is_kept: Callable[[LiveValue], bool]) -> None:
        """Forget the arrays whose values fail a test."""
        for array, live in self.live():
            if not is_kept(live):
                self.unbind(array)

    def clear(self) -> None:
        """Forget all arrays."""
        self._owners.clear()


# A counter that nothing reads, such as an optimizer's, grows a chain that no evaluation ends.
COUNTING = frozenset(
    {"add", "subtract", *(f"array.__{op}__" for op in ("add", "iadd", "radd", "sub", "isub"))}
)
_LONGEST_COUNT = 64


def cut_a_long_count(pending: PendingNode, live: LiveValue, array: mx.array) -> None:
    """Make an input of a long chain of integer sums, which can hide no fault."""
    if live.var.dtype not in INTEGERS:
        return
    earlier = [source.step for source in pending.inputs if source.step is not None]
    if all(other.count for other in earlier):
        pending.count = 1 + max((other.count for other in earlier), default=0)
    if pending.count >= _LONGEST_COUNT and pending.node is not None:
        live.array = snapshot(array)
        live.mark_evaluated(Input(live.array, "data", pending.node.site))


def upstream(roots: Iterable[LiveValue]) -> tuple[list[LiveValue], list[PendingNode]]:
    """Return the roots with all that they are made from, and the nodes between, in order."""
    values = dict.fromkeys(roots)
    nodes: set[PendingNode] = set()
    stack = list(values)
    while stack:
        live = stack.pop()
        pending = live.step
        if pending is not None and pending.dropped_at is not None:
            live.mark_evaluated(Input(live.array, "dropped", pending.dropped_at))
        elif pending is not None and pending.node is None:
            # It left a compile trace by a side effect, so it is made of that trace's constants.
            live.mark_evaluated(Input(live.array, "data"))
        elif pending is not None and pending not in nodes:
            nodes.add(pending)
            for source in pending.inputs:
                if source not in values:
                    values[source] = None
                    stack.append(source)
    return list(values), sorted(nodes, key=attrgetter("time"))


def graph_of(values: list[LiveValue], nodes: list[PendingNode]) -> Graph:
    """Build the graph of what `upstream` found."""
    inputs = {live.var: live.input for live in values if live.input is not None}
    return Graph(inputs, [pending.node for pending in nodes if pending.node is not None])


class Unfinished:
    """Transforms of which the program has evaluated only some outputs.

    A loss that is kept for later is next to nothing in MLX's graph. But to replay it we would
    need the weights of its training step, so only so many are kept.
    """

    MOST_BYTES = 64 << 20
    MOST_EVALUATIONS = 256
    ALWAYS = 2  # the last evaluations, whatever their size

    def __init__(self) -> None:
        self._evaluations: list[tuple[list[weakref.ref[PendingNode]], int]] = []

    def add(self, nodes: list[PendingNode]) -> None:
        """Keep those of one evaluation, and drop the oldest that no longer fit."""
        operands = {live for pending in nodes for live in pending.inputs}
        size = sum(live.array.nbytes for live in operands if live.array is not None)
        kept = [(refs, size) for refs, size in self._evaluations if any(ref() for ref in refs)]
        kept.append(([weakref.ref(pending) for pending in nodes], size))
        total = sum(size for _, size in kept)
        while len(kept) > (self.ALWAYS if total > self.MOST_BYTES else self.MOST_EVALUATIONS):
            oldest, size = kept.pop(0)
            total -= size
            for pending in filter(None, (reference() for reference in oldest)):
                pending.drop()
        self._evaluations = kept


_MOST_RECENT_BYTES = 1 << 20
_MOST_RECENT = 16


class EarlierGraphs:
    """The last few small graphs that called a compiled function, for `Input.made_by`."""

    def __init__(self) -> None:
        self._evaluations: deque[tuple[list[Input], int]] = deque()
        self._bytes = 0

    def add(self, graph: Graph, made: list[Input]) -> None:
        """Link the arrays that an evaluation made to its graph, until later ones need the room."""
        inherits = any(input.made_by for input in graph.inputs.values())
        if not made or not (inherits or any(node.trace for node in graph.nodes)):
            return
        size = sum(input.array.nbytes for input in (*graph.inputs.values(), *made))
        if size > _MOST_RECENT_BYTES or any(node.late_trace for node in graph.nodes):
            return
        for input in made:
            input.made_by = graph
        self._evaluations.append((made, size))
        self._bytes += size
        while self._bytes > _MOST_RECENT_BYTES or len(self._evaluations) > _MOST_RECENT:
            oldest, size = self._evaluations.popleft()
            self._bytes -= size
            for input in oldest:
                input.made_by = None
