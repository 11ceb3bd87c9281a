"""Keeps a few small evaluations, so that a finite value can be followed back into them."""

import weakref
from collections import deque

from mlxnan.graph.nodes import Graph, Input, Link
from mlxnan.graph.ops import REVERSE_MODE

MOST_OPS = 256
MOST_BYTES = 256 << 10  # of the inputs of one evaluation
# A loop pushes out only its own evaluations, and so leaves those of the set-up.
MOST_LINES, MOST_PER_LINE = 16, 2


class Links:
    """Links arrays to the graph that made them. A link ends with the last of its arrays."""

    def __init__(self) -> None:
        self._by_line: dict[object, deque[weakref.ref[Link]]] = {}

    def add(self, graph: Graph, made: list[Input]) -> None:
        """Link what an evaluation made, unless it is large or takes a gradient."""
        nodes = graph.nodes
        if not made or not nodes or len(nodes) > MOST_OPS:
            return
        size = 0
        for given in graph.inputs.values():
            if (size := size + given.array.nbytes) > MOST_BYTES:
                return
        if any(node.op in REVERSE_MODE for node in nodes):
            return
        link = Link(graph)
        for given in made:
            given.link = link
        line = nodes[-1].site.stack[-1:]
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


def _cut(reference: weakref.ref[Link]) -> None:
    if (link := reference()) is not None:
        link.graph = None
