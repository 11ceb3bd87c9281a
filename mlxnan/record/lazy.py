"""The recording between two evaluations.

Like MLX's own lazy graph it points only backwards, so what the program drops is freed.
"""

import itertools
import weakref
from collections import deque
from collections.abc import Iterable
from functools import partial

import mlx.core as mx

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
        self.reads: list[LiveValue] = []  # what the program evaluated while the step was open

    def drop(self) -> None:
        """Let go of all that it read. Its pending outputs can no longer be replayed."""
        if self.node is not None:
            self.dropped_at, self.node, self.inputs = self.node.site, None, {}

    def use(self, slot: "LiveValue") -> None:
        if slot.step is not self and slot not in self.inputs:
            self.inputs[slot] = None
            slot.uses += 1


class LiveValue:
    """One value of the program: pending with a `step`, or settled as an `input`."""

    __slots__ = ("array", "input", "owners", "step", "time", "uses", "var")

    def __init__(
        self, var: Var, step: PendingNode | None = None, held: Input | None = None
    ) -> None:
        self.var = var
        self.step = step
        self.input = held
        self.time = next(_clock)
        # A snapshot, from when another step first reads it. A lazy array costs no memory.
        self.array: mx.array | None = held.array if held else None
        self.owners: list[int] = []  # the ids of Python objects that have had this value
        self.uses = 0  # steps that read it

    def mark_evaluated(self, held: Input) -> None:
        """Forget how it was made."""
        self.step, self.input = None, held


class _Owner(weakref.ref):  # type: ignore[type-arg]
    __slots__ = ("slot",)
    slot: LiveValue


class Registry:
    """The slot of each Python array. Arrays take weak references but no attributes."""

    def __init__(self) -> None:
        self._owners: dict[int, _Owner] = {}

    def get(self, array: mx.array) -> LiveValue | None:
        owner = self._owners.get(id(array))
        return None if owner is None else owner.slot

    def bind(self, array: mx.array, slot: LiveValue) -> LiveValue:
        key = id(array)
        # The callback runs no Python, in which an exception from a signal handler would be lost.
        owner = _Owner(array, partial(self._owners.pop, key))
        owner.slot = slot
        slot.owners = [*self._holders(slot), key] if slot.owners else [key]
        self._owners[key] = owner
        return slot

    def unbind(self, array: mx.array) -> None:
        self._owners.pop(id(array), None)

    def is_held(self, slot: LiveValue) -> bool:
        """Return whether a Python object of the program's has this value now."""
        return bool(self._holders(slot))

    def _holders(self, slot: LiveValue) -> list[int]:
        find = self._owners.get
        return [key for key in slot.owners if (owner := find(key)) and owner.slot is slot]

    def live(self) -> list[tuple[mx.array, LiveValue]]:
        pairs = [(owner(), owner.slot) for owner in list(self._owners.values())]
        return [(array, slot) for array, slot in pairs if array is not None]

    def clear(self) -> None:
        self._owners.clear()


# A counter that nothing reads, such as an optimizer's, grows a chain that no evaluation ends.
COUNTING = frozenset(
    {"add", "subtract", *(f"array.__{op}__" for op in ("add", "iadd", "radd", "sub", "isub"))}
)
_LONGEST_COUNT = 64


def cut_a_long_count(step: PendingNode, slot: LiveValue, array: mx.array) -> None:
    """Sums of integers can hide no fault, so how they were made is not needed."""
    if not mx.issubdtype(slot.var.dtype, mx.integer):
        return
    earlier = [source.step for source in step.inputs if source.step is not None]
    if all(other.count for other in earlier):
        step.count = 1 + max((other.count for other in earlier), default=0)
    if step.count >= _LONGEST_COUNT and step.node is not None:
        slot.array = snapshot(array)
        slot.mark_evaluated(Input(slot.array, "data", step.node.site))


def upstream(roots: Iterable[LiveValue]) -> tuple[list[LiveValue], list[PendingNode]]:
    """The roots and every slot that they are made from, and the steps between, in order."""
    slots = dict.fromkeys(roots)
    steps: set[PendingNode] = set()
    stack = list(slots)
    while stack:
        slot = stack.pop()
        step = slot.step
        if step is not None and step.dropped_at is not None:
            slot.mark_evaluated(Input(slot.array, "dropped", step.dropped_at))
        elif step is not None and step.node is None:
            # It left a compile trace by a side effect, so it is made of that trace's constants.
            slot.mark_evaluated(Input(slot.array, "data"))
        elif step is not None and step not in steps:
            steps.add(step)
            new = [source for source in step.inputs if source not in slots]
            slots.update(dict.fromkeys(new))
            stack += new
    return list(slots), sorted(steps, key=lambda step: step.time)


def graph_of(slots: list[LiveValue], steps: list[PendingNode]) -> Graph:
    """The graph of what `upstream` found."""
    inputs = {slot.var: slot.input for slot in slots if slot.input is not None}
    return Graph(inputs, [step.node for step in steps if step.node is not None])


class Unfinished:
    """Transforms of which the program has evaluated only some outputs.

    A loss that is kept for later is next to nothing in MLX's graph. But to replay it we would
    need the weights of its step, so only so many are kept.
    """

    MOST_BYTES = 64 << 20
    MOST_EVALUATIONS = 256
    ALWAYS = 2  # the last evaluations, whatever their size

    def __init__(self) -> None:
        self._evaluations: list[tuple[list[weakref.ref[PendingNode]], int]] = []

    def add(self, steps: list[PendingNode]) -> None:
        held = {slot for step in steps for slot in step.inputs}
        size = sum(slot.array.nbytes for slot in held if slot.array is not None)
        kept = [w for w in self._evaluations if any(step() for step in w[0])]
        kept.append(([weakref.ref(step) for step in steps], size))
        total = sum(size for _, size in kept)
        while len(kept) > self.ALWAYS and (
            total > self.MOST_BYTES or len(kept) > self.MOST_EVALUATIONS
        ):
            oldest, size = kept.pop(0)
            total -= size
            for step in filter(None, (reference() for reference in oldest)):
                step.drop()
        self._evaluations = kept


_MOST_RECENT_BYTES = 1 << 20
_MOST_RECENT = 16


class EarlierGraphs:
    def __init__(self) -> None:
        self._evaluations: deque[tuple[list[Input], int]] = deque()
        self._bytes = 0

    def add(self, graph: Graph, made: list[Input]) -> None:
        """Link the arrays that an evaluation made to its graph, until later ones need the room."""
        inherits = any(held.made_by for held in graph.inputs.values())
        if not made or not (inherits or any(node.trace for node in graph.nodes)):
            return
        size = sum(held.array.nbytes for held in (*graph.inputs.values(), *made))
        if size > _MOST_RECENT_BYTES or any(node.late_trace for node in graph.nodes):
            return
        for held in made:
            held.made_by = graph
        self._evaluations.append((made, size))
        self._bytes += size
        while self._bytes > _MOST_RECENT_BYTES or len(self._evaluations) > _MOST_RECENT:
            oldest, size = self._evaluations.popleft()
            self._bytes -= size
            for held in oldest:
                held.made_by = None
