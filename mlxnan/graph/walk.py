"""The walks over a graph that need no replay: its nodes and visits, data flow, and slices."""

from collections.abc import Callable, Iterator
from typing import Any, Literal, NamedTuple

from mlxnan.graph import ops
from mlxnan.graph.nodes import Graph, Input, Node, Site, Var


class Visit(NamedTuple):
    """One execution of a node. The body of a compiled function is visited once per call."""

    node: Node
    parent: "Visit | None" = None
    role: str = "call"  # of the parent's body that holds the node

    def ancestry(self) -> list["Visit"]:
        """Return this visit and those around it, innermost first."""
        return [self, *(self.parent.ancestry() if self.parent else ())]

    @property
    def top(self) -> Node:
        """The node of the graph itself that is, or holds, this one."""
        return self.parent.top if self.parent else self.node

    @property
    def site(self) -> Site:
        """The node's site, completed by the compiled calls that led to it."""
        site = self.node.site
        for outer in self.ancestry()[1:]:
            if outer.node.op == "compile":
                site = site.within(outer.node.site)
        return site

    @property
    def phase(self) -> Literal["forward", "backward"]:
        """The pass that the op runs in, which is backward inside a user's vjp rule."""
        return "backward" if any(outer.role == "vjp" for outer in self.ancestry()) else "forward"

    @property
    def transformed(self) -> bool:
        """Whether MLX differentiates or vectorises this visit."""
        return any(outer.node.op not in ops.INLINE for outer in self.ancestry()[1:])


def walk(nodes: list[Node]) -> Iterator[Node]:
    """Yield every node, those in bodies included, each after the node that holds it."""
    for node in nodes:
        yield node
        for body in node.bodies:
            yield from walk(body.nodes)


def visits(nodes: list[Node], parent: Visit | None = None, role: str = "call") -> Iterator[Visit]:
    """Yield every visit that a replay can make, each after the one that holds it."""
    for node in nodes:
        yield (visit := Visit(node, parent, role))
        for body in node.bodies:
            yield from visits(body.nodes, visit, body.role)


def calls_compiled(graph: Graph) -> bool:
    """Return whether a graph calls a compiled function, with or without its trace."""
    return any(node.op == "compile" for node in walk(graph.nodes))


def writes(node: Node) -> list[Var]:
    """Return every value that a node makes, inside its bodies too."""
    inner = [var for body in node.bodies for var in body.params]
    inner += [var for body in node.bodies for child in body.nodes for var in writes(child)]
    return inner + node.outputs


def reads(node: Node) -> list[Var]:
    """Return every value that a node takes from outside, by argument or by closure."""
    own = set(writes(node))
    return list(dict.fromkeys(var for var in _mentions(node) if var not in own))


def _mentions(node: Node) -> Iterator[Var]:
    yield from node.inputs
    for body in node.bodies:
        for child in body.nodes:
            yield from _mentions(child)
        yield from body.outputs


def follow(
    graph: Graph, known: dict[Var, Any], transfer: Callable[[Visit, list[Any]], Any]
) -> None:
    """Propagate facts forward: `transfer` maps those of an op's operands to one for its outputs."""
    facts = dict(known)

    def run(nodes: list[Node], parent: Visit | None, role: str) -> None:
        for node in nodes:
            visit, operands = Visit(node, parent, role), list(map(facts.get, node.inputs))
            if not node.bodies:
                facts.update(dict.fromkeys(node.outputs, transfer(visit, operands)))
            for body in node.bodies:
                if body.role == "call":
                    facts.update(zip(body.params, operands, strict=False))
                run(body.nodes, visit, body.role)
            if node.bodies and node.op != "grad":  # which returns no value of its body
                returned = list(map(facts.get, node.bodies[0].outputs))
                facts.update(zip(node.outputs, returned, strict=False))

    run(graph.nodes, None, "call")


def backward_slice(graph: Graph, wanted: list[Var], known: dict[Var, Input]) -> Graph:
    """Return the part of a graph that computes `wanted`, starting from `known` where it can."""
    needed, kept = set(wanted), []
    for node in reversed(graph.nodes):
        made = needed.intersection(writes(node))
        if made.difference(known) or not made.isdisjoint(wanted):
            needed.difference_update(made)
            needed.update(reads(node))
            kept.append(node)
    inputs = graph.inputs | known
    return Graph({var: given for var, given in inputs.items() if var in needed}, kept[::-1])


def with_earlier(graph: Graph) -> Graph:
    """Extend a graph back through the earlier graphs that its inputs are still linked to."""
    inputs, nodes, seen = {}, dict[Node, None](), {graph}

    def add(part: Graph) -> None:
        for var, given in part.inputs.items():
            if given.made_by is None:
                inputs[var] = given
            elif given.made_by not in seen:
                seen.add(given.made_by)
                add(given.made_by)
        nodes.update(dict.fromkeys(part.nodes))

    add(graph)
    return Graph(inputs, list(nodes))
