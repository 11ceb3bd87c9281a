"""The recording between two evaluations.

Like MLX's own lazy graph it points only backwards, so what the program drops is freed.
"""

import itertools
import weakref
from collections.abc import Iterable
from functools import partial

import mlx.core as mx

from mlxnan.graph.nodes import Graph, Input, Node, Site, Var
from mlxnan.graph.trees import snapshot

_clock = itertools.count()


class Step:
    """A top-level node, or a compile trace (which has none), with all it reads from outside."""

    __slots__ = ("__weakref__", "count", "dropped_at", "inputs", "node", "reads", "time")

    def __init__(self, node: Node | None = None) -> None:
        self.node = node
        self.count = 0  # its place in a chain of nothing but integer sums, if it is in one
        self.dropped_at: Site | None = None
        self.time = next(_clock)
        self.inputs: dict[Slot, None] = {}
        self.reads: list[Slot] = []  # what the program evaluated while the step was open

    def drop(self) -> None:
        """Let go of all that it read. Its pending outputs can no longer be replayed."""
        if self.node is not None:
            self.dropped_at, self.node, self.inputs = self.node.site, None, {}

    def use(self, slot: "Slot") -> None:
        if slot.step is not self and slot not in self.inputs:
            self.inputs[slot] = None
            slot.uses += 1


class Slot:
    """One value of the program: pending with a `step`, or settled as an `input`."""

    __slots__ = ("array", "input", "owners", "step", "time", "uses", "var")

    def __init__(self, var: Var, step: Step | None = None, held: Input | None = None) -> None:
        self.var = var
        self.step = step
        self.input = held
        self.time = next(_clock)
        # A snapshot, from when another step first reads it. A lazy array costs no memory.
        self.array: mx.array | None = held.array if held else None
        self.owners: list[int] = []  # the ids of Python objects that have had this value
        self.uses = 0  # steps that read it

    def settle(self, held: Input) -> None:
        """Forget how it was made."""
        self.step, self.input = None, held


class _Owner(weakref.ref):  # type: ignore[type-arg]
    __slots__ = ("slot",)
    slot: Slot


class Registry:
    """The slot of each Python array. Arrays take weak references but no attributes."""

    def __init__(self) -> None:
        self._owners: dict[int, _Owner] = {}

    def get(self, array: mx.array) -> Slot | None:
        owner = self._owners.get(id(array))
        return None if owner is None else owner.slot

    def bind(self, array: mx.array, slot: Slot) -> Slot:
        key = id(array)
        # The callback runs no Python, in which an exception from a signal handler would be lost.
        owner = _Owner(array, partial(self._owners.pop, key))
        owner.slot = slot
        slot.owners = [*self._holders(slot), key] if slot.owners else [key]
        self._owners[key] = owner
        return slot

    def unbind(self, array: mx.array) -> None:
        self._owners.pop(id(array), None)

    def is_held(self, slot: Slot) -> bool:
        """Return whether a Python object of the program's has this value now."""
        return bool(self._holders(slot))

    def _holders(self, slot: Slot) -> list[int]:
        find = self._owners.get
        return [key for key in slot.owners if (owner := find(key)) and owner.slot is slot]

    def live(self) -> list[tuple[mx.array, Slot]]:
        pairs = [(owner(), owner.slot) for owner in list(self._owners.values())]
        return [(array, slot) for array, slot in pairs if array is not None]

    def clear(self) -> None:
        self._owners.clear()


# A counter that nothing reads, such as an optimizer's, grows a chain that no evaluation ends.
COUNTING = frozenset(
    {"add", "subtract", *(f"array.__{op}__" for op in ("add", "iadd", "radd", "sub", "isub"))}
)
_LONGEST_COUNT = 64


def cut_a_long_count(step: Step, slot: Slot, array: mx.array) -> None:
    """Sums of integers can hide no fault, so how they were made is not needed."""
    if not mx.issubdtype(slot.var.dtype, mx.integer):
        return
    earlier = [source.step for source in step.inputs if source.step is not None]
    if all(other.count for other in earlier):
        step.count = 1 + max((other.count for other in earlier), default=0)
    if step.count >= _LONGEST_COUNT and step.node is not None:
        slot.array = snapshot(array)
        slot.settle(Input(slot.array, "data", step.node.site))


def upstream(roots: Iterable[Slot]) -> tuple[list[Slot], list[Step]]:
    """The roots and every slot that they are made from, and the steps between, in order."""
    slots = dict.fromkeys(roots)
    steps: set[Step] = set()
    stack = list(slots)
    while stack:
        slot = stack.pop()
        step = slot.step
        if step is not None and step.dropped_at is not None:
            slot.settle(Input(slot.array, "dropped", step.dropped_at))
        elif step is not None and step.node is None:
            # It left a compile trace by a side effect, so it is made of that trace's constants.
            slot.settle(Input(slot.array, "data"))
        elif step is not None and step not in steps:
            steps.add(step)
            new = [source for source in step.inputs if source not in slots]
            slots.update(dict.fromkeys(new))
            stack += new
    return list(slots), sorted(steps, key=lambda step: step.time)


def graph_of(slots: list[Slot], steps: list[Step]) -> Graph:
    """The graph of what `upstream` found."""
    inputs = {slot.var: slot.input for slot in slots if slot.input is not None}
    return Graph(inputs, [step.node for step in steps if step.node is not None])


class Unfinished:
    """Transforms of which the program has evaluated only some outputs.

    A loss that is kept for later is next to nothing in MLX's graph. But to replay it we would
    need the weights of its step, so only so many are kept.
    """

    MOST_BYTES = 64 << 20
    MOST_WINDOWS = 256
    ALWAYS = 2  # the last windows, whatever their size

    def __init__(self) -> None:
        self._windows: list[tuple[list[weakref.ref[Step]], int]] = []

    def add(self, steps: list[Step]) -> None:
        held = {slot for step in steps for slot in step.inputs}
        size = sum(slot.array.nbytes for slot in held if slot.array is not None)
        kept = [w for w in self._windows if any(step() for step in w[0])]
        kept.append(([weakref.ref(step) for step in steps], size))
        total = sum(size for _, size in kept)
        while len(kept) > self.ALWAYS and (
            total > self.MOST_BYTES or len(kept) > self.MOST_WINDOWS
        ):
            oldest, size = kept.pop(0)
            total -= size
            for step in filter(None, (reference() for reference in oldest)):
                step.drop()
        self._windows = kept
