"""The last few evaluations that compiled calls went into, while they are small.

A wrong kernel or a frozen trace often gives a finite value, and the NaN comes evaluations later.
"""

from collections import deque

from mlxnan.graph.nodes import Graph, Input

MOST_BYTES = 1 << 20
MOST_WINDOWS = 16


class Recent:
    def __init__(self) -> None:
        self._windows: deque[tuple[list[Input], int]] = deque()
        self._bytes = 0

    def add(self, graph: Graph, made: list[Input]) -> None:
        """Link the arrays that a window made to its graph, until later ones need the room."""
        inherits = any(held.made_by for held in graph.inputs.values())
        if not made or not (inherits or any(node.trace for node in graph.nodes)):
            return
        size = sum(held.array.nbytes for held in (*graph.inputs.values(), *made))
        if size > MOST_BYTES or any(node.late_trace for node in graph.nodes):
            return
        for held in made:
            held.made_by = graph
        self._windows.append((made, size))
        self._bytes += size
        while self._bytes > MOST_BYTES or len(self._windows) > MOST_WINDOWS:
            oldest, size = self._windows.popleft()
            self._bytes -= size
            for held in oldest:
                held.made_by = None
