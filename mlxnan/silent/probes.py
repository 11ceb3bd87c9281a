"""Brings out the operands of ops that ran inside a compiled function or a transform."""

from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

import mlx.core as mx

from mlxnan.graph import trees
from mlxnan.graph.construct import copy_node
from mlxnan.graph.nodes import Call, Graph, Node, Var
from mlxnan.graph.ops import DIFFERENTIATE
from mlxnan.graph.walk import Visit, reads
from mlxnan.replay import grad_mode
from mlxnan.replay.interpreter import Run, replay

Picks = Mapping[Visit, list[Var]]
Exposed = dict[tuple[Visit, Var], Var]


class Operands(NamedTuple):
    """The lazy operands of one op. Each enclosing `vmap` adds a leading axis to `arrays`."""

    call: Call  # as the op saw it, for its shapes and constants
    arrays: dict[Var, mx.array]


class Probe:
    """A copy of one top-level node that gives the picked operands, and stops at the last."""

    def __init__(self, top: Node, picks: Picks) -> None:
        self._picks = picks
        self._on_the_way = {outer.node for visit in picks for outer in visit.ancestry()}
        self._twins: dict[Node, Visit] = {}
        # MLX runs a rule only when the transforms around it run to their end.
        cut = all(outer.role == "call" for visit in picks for outer in visit.ancestry())
        self.nodes, self.exposed = self._open([top], None, "call", cut)

    def operands(self, known: Mapping[Var, mx.array]) -> dict[Visit, Operands]:
        """Replay the copy lazily, and return the picked operands of each visit."""
        found: dict[Visit, Operands] = {}

        def hook(visit: Visit, call: Call, run: Run) -> list[mx.array]:
            if visit.node in self._twins:
                found[self._twins[visit.node]] = Operands(call, {})
            return run(call)

        inputs = {var: known[var] for node in self.nodes for var in reads(node)}
        arrays = replay(Graph({}, self.nodes), list(self.exposed.values()), hook, inputs)
        for (visit, var), array in zip(self.exposed, arrays, strict=True):
            found[visit].arrays[var] = array
        return found

    def _open(
        self, nodes: list[Node], parent: Visit | None, role: str, cut: bool
    ) -> tuple[list[Node], Exposed]:
        last = max((i for i, node in enumerate(nodes) if node in self._on_the_way), default=-1)
        opened: list[Node] = []
        exposed: Exposed = {}
        for i, node in enumerate(nodes[: last + 1] if cut else nodes):
            visit = Visit(node, parent, role)
            if node in self._on_the_way and node.bodies:
                node, inner = self._holder(visit, cut and i == last)
                exposed |= inner
            elif node in self._on_the_way and visit in self._picks:
                for var in dict.fromkeys(self._picks[visit]):
                    exposed[visit, var] = Var(var.dtype)
                    copy = copy_node(var, exposed[visit, var])
                    opened.append(replace(copy, site=node.site, weights=node.weights))
                self._twins[node := replace(node)] = visit
            opened.append(node)
        return opened, exposed

    def _holder(self, visit: Visit, cut: bool) -> tuple[Node, Exposed]:
        node, bodies = visit.node, []
        exposed: Exposed = {}
        for body in node.bodies[:1] if cut else node.bodies:
            nodes, inner = self._open(body.nodes, visit, body.role, cut)
            bodies.append(replace(body, nodes=nodes))
            exposed |= inner
        node = replace(node, bodies=bodies, trace=None, late_trace=None)
        if not cut and node.op != "vmap":
            return node, exposed  # later nodes may read what a body made
        leaving = [key for key in exposed if _runs_inside(key[0], visit)]
        inside = [exposed[key] for key in leaving]
        outside = [Var(var.dtype) for var in inside]
        _add_outputs(node, inside, outside, cut)
        return node, exposed | dict(zip(leaving, outside, strict=True))


def _add_outputs(node: Node, inside: list[Var], outside: list[Var], only: bool) -> None:
    body, holes = node.bodies[0], [trees.Hole] * len(inside)
    if node.op == "vmap":
        axes = 0 if only else (node.options.get("out_axes", 0), 0)
        node.options = node.options | {"out_axes": axes}
    elif node.op != "compile":
        if node.op in DIFFERENTIATE:
            body.nodes = grad_mode.wrapped(body.nodes)
        node.op, node.options = "call", {}
    body.template = holes if only else (body.template, holes)
    body.outputs = inside if only else body.outputs + inside
    node.outputs = outside if only else node.outputs + outside


def _runs_inside(visit: Visit, holder: Visit) -> bool:
    """Return whether a visit runs before `holder` ends. A rule waits for its transform."""
    waits_for: tuple[str, ...] = ()
    for outer in visit.ancestry():
        if outer == holder:
            break
        if outer.node.op in waits_for:
            waits_for = ()
        if outer.role != "call":
            waits_for = ("vmap",) if outer.role == "vmap" else DIFFERENTIATE
    return not waits_for
