"""Noise that is evaluated in one evaluation and does its harm in a later one.

An array that a few ops made from a draw stays linked to those ops for as long as it lives.
"""

from dataclasses import replace
from itertools import islice

from mlxnan.graph.nodes import Evaluation, Graph, Input, Node, Var
from mlxnan.graph.walk import reads, visits, walk
from mlxnan.sampling.draws import Source, is_draw, is_noise, source_of

MOST_OPS = 32
MOST_BYTES = 1 << 20  # that a link keeps alive


def remember(evaluation: Evaluation) -> None:
    """Link the arrays that this evaluation made from noise."""
    graph = evaluation.graph
    small = [node for node in graph.nodes if not node.bodies or _size([node]) <= MOST_OPS]
    if not any(map(is_noise, walk(small))):
        return
    behind: dict[Var, list[Node]] = {var: [] for var in graph.inputs}
    for node in small:
        operands = reads(node)
        is_traced = all(inner.late_trace is None for inner in walk([node]))
        if is_traced and all(var in behind for var in operands):
            nodes = [*dict.fromkeys(n for var in operands for n in behind[var]), node]
            if _size(nodes) <= MOST_OPS:
                behind.update(dict.fromkeys(node.outputs, nodes))
    for value in evaluation.values:
        if any(map(is_noise, walk(nodes := behind.get(value.var, [])))):
            link(value.held, nodes, graph)


def _size(nodes: list[Node]) -> int:
    return len(list(islice(walk(nodes), MOST_OPS + 1)))


def link(held: Input, nodes: list[Node], graph: Graph) -> None:
    """Note that `nodes` made the array from inputs of `graph`."""
    inputs = {var: graph.inputs[var] for n in nodes for var in reads(n) if var in graph.inputs}
    if sum(given.array.nbytes for given in inputs.values()) <= MOST_BYTES:
        # The copies have no links of their own, so a random walk holds no chain of its steps.
        for var, given in inputs.items():
            inputs[var] = replace(given, made_by=None, drawn_by=None, link=None)
        held.drawn_by = Graph(inputs, nodes)


def links(graph: Graph) -> dict[Var, Graph]:
    """Return how inputs were drawn. A line that also draws in this graph is counted there only."""
    found = {var: held.drawn_by for var, held in graph.inputs.items() if held.drawn_by}
    here = _sources(graph) if found else set()
    return {var: earlier for var, earlier in found.items() if not _sources(earlier) <= here}


def _sources(graph: Graph) -> set[Source]:
    return {source_of(visit) for visit in visits(graph.nodes) if is_draw(visit.node)}


def with_draws(graph: Graph) -> Graph:
    """Return the graph, starting from the draws behind its inputs."""
    if not (linked := links(graph)):
        return graph
    parts = [*linked.values(), graph]
    inputs = {var: held for part in parts for var, held in part.inputs.items()}
    # An input that another link starts from keeps its value until its own link has run.
    needed = {var for earlier in linked.values() for var in earlier.inputs}
    inputs = {var: held for var, held in inputs.items() if var not in linked or var in needed}
    return Graph(inputs, list(dict.fromkeys(node for part in parts for node in part.nodes)))
