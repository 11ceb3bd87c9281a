"""What a graph does with each value: passes it on, only tests it, or masks others by it."""

from collections.abc import Callable, Iterable
from functools import cached_property

from mlxnan.graph import ops
from mlxnan.graph.nodes import Graph, Node, Var
from mlxnan.graph.walk import walk
from mlxnan.silent.swallowers import Role, role_of

_KEEP_A_MASK = ops.LOGIC | ops.MOVES | ops.ELEMENTWISE | ops.COMPARISONS


class Uses:
    """Sets of a graph's values, those in bodies included. It needs no replay."""

    def __init__(self, graph: Graph, wanted: Iterable[Var]) -> None:
        self._nodes, self._wanted = graph.nodes, list(wanted)

    @cached_property
    def needed(self) -> set[Var]:
        """The values that MLX computes for the wanted ones."""
        return _behind(self._nodes, self._wanted, lambda node: True)

    @cached_property
    def flowing(self) -> set[Var]:
        """Those that reach a wanted value by more than a test or a comparison.

        A NaN in one of them shows in a result, goes into a swallower, or has been discarded.
        """
        return _behind(self._nodes, self._wanted, _passes_values)

    @cached_property
    def tested(self) -> set[Var]:
        """Those whose NaN a test would notice."""
        tests = (node for node in walk(self._nodes) if role_of(node) is Role.TEST)
        return _behind(self._nodes, [var for node in tests for var in node.inputs], _passes_values)

    @cached_property
    def masking(self) -> set[Var]:
        """The truths that choose, one by one, which elements of an array are kept."""
        choosers = [var for node in walk(self._nodes) for var in _choosers(node)]
        found = _behind(self._nodes, choosers, _keeps_a_mask)
        return {var for var in found if var.shape != ()}


def _passes_values(node: Node) -> bool:
    return role_of(node) not in (Role.TEST, Role.COMPARISON)


def _keeps_a_mask(node: Node) -> bool:
    name = ops.display_name(node)
    return name in _KEEP_A_MASK or (name in ("any", "all") and node.outputs[0].shape != ())


def _choosers(node: Node) -> list[Var]:
    name = ops.display_name(node)
    if len(node.inputs) < 2:
        return []
    if name in ("where", "setitem"):
        return [node.inputs[name == "setitem"]]
    return node.inputs if name in ops.MASKING or name.startswith("at.") else []


def _behind(nodes: list[Node], ends: Iterable[Var], passes: Callable[[Node], bool]) -> set[Var]:
    """Return the values, and all that they are made from by ops that `passes` accepts."""
    found = set(ends)
    given = frozenset(found)

    def through(nodes: list[Node], live: set[Var]) -> None:
        for node in reversed(nodes):
            if node.bodies:
                into(node, live)
            elif not live.isdisjoint(node.outputs) and passes(node):
                live.update(node.inputs[1:] if node.op in ops.READ_ONLY_A_SHAPE else node.inputs)

    def into(node: Node, live: set[Var]) -> None:
        first = node.bodies[0]
        used = [i for i, var in enumerate(node.outputs) if var in live]
        returned = [first.outputs[i] for i in used if i < len(first.outputs)]
        if used and (node.op == "grad" or len(returned) < len(used)):
            returned = [*first.outputs, *node.inputs]
        # All calls of a compiled function share its values, but each is used in its own way.
        inner = set(given) if node.op == "compile" else live
        inner.update(returned)
        for rule in node.bodies[1:] if used else ():
            inner.update(rule.outputs)
            through(rule.nodes, inner)
        through(first.nodes, inner)
        passed = zip(first.params, node.inputs, strict=False)
        live.update([var for param, var in passed if param in inner])
        if inner is not live:
            found.update(inner)
            live.update(inner.intersection(node.trace.frozen_arrays) if node.trace else ())

    live = set(given)
    through(nodes, live)
    return found | live
