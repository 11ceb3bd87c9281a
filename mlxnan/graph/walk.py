"""Walks over a graph that need no replay: its nodes, their visits, and what each reads."""

from collections.abc import Callable, Iterator
from typing import Any, Literal, NamedTuple

from mlxnan.graph import ops
from mlxnan.graph.nodes import Graph, Node, Site, Var


class Visit(NamedTuple):
    """One execution of a node. The body of a compiled function is visited once per call."""

    node: Node
    parent: "Visit | None" = None
    role: str = "call"  # of the parent's body that holds the node

    def ancestry(self) -> list["Visit"]:
        """This visit and those around it, innermost first."""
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
        """Does MLX differentiate or vectorise this visit?"""
        return any(outer.node.op not in ops.INLINE for outer in self.ancestry()[1:])


# From what is known of an op's operands to what is known of its outputs. None is nothing.
Transfer = Callable[[Visit, list[Any]], Any]


def follow(graph: Graph, known: dict[Var, Any], step: Transfer) -> None:
    facts = dict(known)

    def run(nodes: list[Node], parent: Visit | None, role: str) -> None:
        for node in nodes:
            visit, operands = Visit(node, parent, role), list(map(facts.get, node.inputs))
            if not node.bodies:
                facts.update(dict.fromkeys(node.outputs, step(visit, operands)))
            for body in node.bodies:
                if body.role == "call":
                    facts.update(zip(body.params, operands, strict=False))
                run(body.nodes, visit, body.role)
            if node.bodies and node.op != "grad":  # which returns no value of its body
                returned = list(map(facts.get, node.bodies[0].outputs))
                facts.update(zip(node.outputs, returned, strict=False))

    run(graph.nodes, None, "call")


def walk(nodes: list[Node]) -> Iterator[Node]:
    """Every node, those in bodies included, each after the node that holds it."""
    for node in nodes:
        yield node
        for body in node.bodies:
            yield from walk(body.nodes)


def calls_compiled(graph: Graph) -> bool:
    """Does it call a compiled function, whether or not its trace is at hand?"""
    return any(node.op == "compile" for node in walk(graph.nodes))


def with_earlier(graph: Graph) -> Graph:
    """The graph, starting as far back as its inputs are still linked."""
    inputs, nodes, seen = {}, dict[Node, None](), {graph}

    def add(part: Graph) -> None:
        for var, held in part.inputs.items():
            if held.made_by is None:
                inputs[var] = held
            elif held.made_by not in seen:
                seen.add(held.made_by)
                add(held.made_by)
        nodes.update(dict.fromkeys(part.nodes))

    add(graph)
    return Graph(inputs, list(nodes))


def writes(node: Node) -> list[Var]:
    """Every value that a node makes, inside its bodies too."""
    inner = [var for body in node.bodies for var in body.params]
    inner += [var for body in node.bodies for child in body.nodes for var in writes(child)]
    return inner + node.outputs


def reads(node: Node) -> list[Var]:
    """Every value that a node takes from outside, by argument or by closure."""
    own = set(writes(node))
    return list(dict.fromkeys(var for var in _mentions(node) if var not in own))


def _mentions(node: Node) -> Iterator[Var]:
    yield from node.inputs
    for body in node.bodies:
        for child in body.nodes:
            yield from _mentions(child)
        yield from body.outputs


def visits(nodes: list[Node], parent: Visit | None = None, role: str = "call") -> Iterator[Visit]:
    """Every visit that a replay can make, each after the one that holds it."""
    for node in nodes:
        yield (visit := Visit(node, parent, role))
        for body in node.bodies:
            yield from visits(body.nodes, visit, body.role)
