"""Tells which values of a training step the next step starts from, so that it can run again."""

from collections import deque

from mlxnan.graph import ops
from mlxnan.graph.nodes import Graph, Node, Var
from mlxnan.graph.walk import reads

_DEEPEST = 12  # ops between a weight or a moment and its new value


class Feedback:
    """`old` takes each new weight and each new piece of an optimizer's state to the one before.

    An update is element-wise, so the old value is the nearest one of the same shape behind the new.
    """

    def __init__(self, graph: Graph, made: list[Var]) -> None:
        self._makers: dict[Var, Node] = {}
        self._same: dict[Var, Var] = {}  # across the boundary of a call
        self.weights: set[Var] = set()  # what a gradient transform reads
        self._add(graph.nodes)
        nearest: dict[Var, tuple[int, Var]] = {}
        for new in made if self.weights else ():
            if (found := self._source(new)) and found[0] < nearest.get(found[1], (_DEEPEST,))[0]:
                nearest[found[1]] = found[0], new
        self.old = {new: old for old, (_, new) in nearest.items()}
        if self.weights.isdisjoint(self.old.values()):
            self.old = {}

    def _add(self, nodes: list[Node]) -> None:
        for node in nodes:
            if node.bodies:
                self._same.update(zip(node.bodies[0].params, node.inputs, strict=False))
            if node.bodies and node.op in ops.INLINE:
                self._add(node.bodies[0].nodes)
                self._same.update(zip(node.outputs, node.bodies[0].outputs, strict=False))
                continue
            self._makers.update(dict.fromkeys(node.outputs, node))
            if node.op in ops.REVERSE_MODE:
                self.weights.update(map(self._first, reads(node)))

    def _first(self, var: Var) -> Var:
        for _ in range(len(self._same)):
            if var not in self._same:
                break
            var = self._same[var]
        return var

    def _source(self, new: Var) -> tuple[int, Var] | None:
        """Return the distance to the nearest value that a step could start from, and that value."""
        queue, seen = deque([(0, self._first(new))]), set()
        while queue:
            depth, var = queue.popleft()
            node = self._makers.get(var)
            if var in seen or var.shape != new.shape or depth > _DEEPEST:
                continue
            seen.add(var)
            name = ops.display_name(node) if node else None
            if node is None or var in self.weights or name in ("zeros", "zeros_like"):
                if depth and var.dtype == new.dtype:
                    return depth, var
            elif name in ops.ELEMENTWISE:
                queue += [(depth + 1, self._first(operand)) for operand in node.inputs]
        return None
