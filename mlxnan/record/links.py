"""Keeps a few small evaluations, so that a finite value can be followed back into them."""

import weakref
from collections import deque

from mlxnan.graph.nodes import Graph, Input, Link, Var
from mlxnan.graph.ops import REVERSE_MODE

MOST_OPS = 256
MOST_SET_UP_OPS = 2048  # a schedule may come after the ops that draw a model's weights
MOST_BYTES = 256 << 10  # of the inputs of one evaluation
# A loop pushes out only its own evaluations, and so leaves those of the set-up. A line is here
# the pair of those of an evaluation's first and last op.
MOST_LINES, MOST_PER_LINE = 16, 2


class Links:
    """Links arrays to the graph that made them. A link ends with the last of its arrays."""

    def __init__(self) -> None:
        self._by_line: dict[object, deque[weakref.ref[Link]]] = {}

    def add(self, graph: Graph, made: list[Input]) -> None:
        """Link what an evaluation made. A large one is kept in part, and only the first time."""
        if not made or not graph.nodes:
            return
        # A lazy set-up is evaluated with the loop's first step, which so starts at another line.
        line = graph.nodes[0].site.stack[-1:], graph.nodes[-1].site.stack[-1:]
        if not _is_small(graph):
            if line in self._by_line:
                return
            graph = _small_part(graph)
        link = Link(graph)
        for given in made:
            given.link = link
        kept = self._by_line[line] = self._by_line.pop(line, deque())
        kept.append(weakref.ref(link))
        if len(kept) > MOST_PER_LINE:
            _cut(kept.popleft())
        if len(self._by_line) > MOST_LINES:
            self._make_room()

    def _make_room(self) -> None:
        """Forget a line whose arrays are gone, or else the one that ran longest ago."""
        lines = list(self._by_line.items())
        line = next((line for line, kept in lines if not any(ref() for ref in kept)), lines[0][0])
        for reference in self._by_line.pop(line, ()):
            _cut(reference)


def _is_small(graph: Graph) -> bool:
    if len(graph.nodes) > MOST_OPS:
        return False
    size = 0
    for given in graph.inputs.values():
        if (size := size + given.array.nbytes) > MOST_BYTES:
            return False
    return not any(node.op in REVERSE_MODE for node in graph.nodes)


def _small_part(graph: Graph) -> Graph:
    """Return the first ops that need no transform and no large input, as those of a set-up do."""
    part, room = Graph({}, []), MOST_BYTES
    known: set[Var] = set()
    for node in graph.nodes[:MOST_SET_UP_OPS]:
        new = {var: graph.inputs.get(var) for var in node.inputs if var not in known}
        inputs = {var: given for var, given in new.items() if given is not None}
        size = sum(given.array.nbytes for given in inputs.values())
        if not node.bodies and len(inputs) == len(new) and size <= room:
            room -= size
            part.inputs.update(inputs)
            part.nodes.append(node)
            known.update(inputs, node.outputs)
    return part


def _cut(reference: weakref.ref[Link]) -> None:
    if (link := reference()) is not None:
        link.graph = None
