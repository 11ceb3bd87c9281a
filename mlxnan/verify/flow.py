"""Which op gives each operand of a graph, through transforms and compiled calls."""

from collections.abc import Callable, Collection

from mlxnan.graph.construct import new_node
from mlxnan.graph.nodes import Graph, Var
from mlxnan.graph.ops import display_name
from mlxnan.graph.walk import Visit, follow

Source = Visit | Var | None  # an op, an input of the graph, or a derivative that MLX took
Test = Callable[[Visit], bool]


class Flow:
    """The ops of a graph in the order they ran, with their `names` and their `sources`."""

    def __init__(self, graph: Graph, results: list[Var]) -> None:
        self.graph = graph
        self.sources: dict[Visit, list[Source]] = {}
        end = new_node("eval", results, [])

        def note(visit: Visit, operands: list[Source]) -> Visit:
            self.sources[visit] = operands
            return visit

        follow(Graph({}, [*graph.nodes, end]), {var: var for var in graph.inputs}, note)
        self.results = dict(zip(results, self.sources.pop(Visit(end)), strict=True))
        self.names = {visit: display_name(visit.node) for visit in self.sources}

    def after(self, starts: Collection[Source], through: Test = lambda visit: True) -> list[Visit]:
        """Return the ops that are computed from `starts`, by way of ops that pass a test."""
        reached, found = set(starts), []
        for visit, sources in self.sources.items():
            if not reached.isdisjoint(sources):
                found.append(visit)
                if through(visit):
                    reached.add(visit)
        return found

    def before(self, is_end: Test, through: Test) -> set[Source]:
        """Return what goes into the ops that pass `is_end`, by way of those that pass `through`."""
        found: set[Source] = set()
        for visit, sources in reversed(self.sources.items()):
            if is_end(visit) or (visit in found and through(visit)):
                found.update(sources)
        return found
