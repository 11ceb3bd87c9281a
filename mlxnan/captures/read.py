"""A JSON document of format 1 and its tensors, as `Contents`. Nothing in them is trusted."""

from functools import partial
from typing import Any

import mlx.core as mx

from mlxnan.captures import arrays, constants, origins, validate
from mlxnan.captures.schema import (
    BIRTH_KINDS,
    ArrayOfOp,
    Contents,
    RangeSummary,
    Retraces,
    SavedOp,
    Unusable,
)
from mlxnan.captures.validate import (
    OPTIONS,
    Table,
    count,
    counts,
    one_of,
    optional,
    plain_ops,
    several,
    typed,
)
from mlxnan.checks import dtypes
from mlxnan.core.source import Frame
from mlxnan.graph import devices, modules
from mlxnan.graph.construct import Shape, blank
from mlxnan.graph.nodes import Body, Evaluation, Graph, Input, Node, Site, Trace, Value, Var
from mlxnan.graph.provenance import Provenance
from mlxnan.replay import opaque
from mlxnan.report.sections.history import History
from mlxnan.sampling import earlier_draws

_SOURCES = ("data", "file", "given", "earlier", "unseen", "dropped")
_ROLES = ("call", "vjp", "jvp", "vmap")


def decode(document: dict[str, Any], tensors: dict[str, mx.array]) -> Contents:
    """The arrays of the evaluation's values are blank: a replay computes them."""
    contents = _Reader(document, tensors).contents()
    validate.check_graph(contents)
    return contents


class _Reader:
    def __init__(self, document: dict[str, Any], tensors: dict[str, mx.array]) -> None:
        self.document = document
        self.sources = {
            file: {int(line): typed(text, str) for line, text in lines.items()}
            for file, lines in document["sources"].items()
        }
        numbered = list(enumerate(typed(document["arrays"], list)))
        self.arrays = Table(numbered, partial(_array, tensors))
        self.vars = Table(document["vars"], lambda name: Var(dtypes.dtype_named(name)))
        self.frames = Table(document["frames"], self.frame)
        self.sites = Table(document["sites"], self.site)
        self.nodes = Table(document["nodes"], self.node)
        self.bodies = Table(document["bodies"], self.body)
        self.traces = Table(document["traces"], self.trace)

    def contents(self) -> Contents:
        document = self.document
        results = [(self.vars[var], optional(name, str)) for var, name in document["results"]]
        values = [Value(v, Input(blank((), v.dtype), "earlier"), True, name) for v, name in results]
        retraces = {
            (self.traces[old], tuple(map(counts, shapes))): self.traces[new]
            for old, shapes, new in document["retraces"]
        }
        for old, _ in retraces:
            old.again = partial(_traced_again, retraces, old)
        graph = self.graph(document["graph"])
        for var, entry in document["drawn"]:
            link = self.graph(entry)
            earlier_draws.link(graph.inputs[self.vars[var]], link.nodes, link)
        return Contents(
            Evaluation(graph, values),
            typed(document["report"], dict),
            {name: typed(text, str) for name, text in document["versions"].items()},
            self.named(document["variables"]),
            None if (past := document["report"]["history"]) is None else History.from_json(past),
            tuple(self.traces.each(document["earlier"])),
            retraces,
            None if document["witness"] is None else self.witness(document["witness"]),
            {
                self.port(port): RangeSummary(
                    typed(bad, int), optional(low, float), optional(high, float)
                )
                for port, bad, low, high in document["fingerprints"]
            },
        )

    def constant(self, value: Any) -> Any:
        return constants.decode(value, self.arrays.__getitem__)

    def named(self, pairs: Any) -> dict[Any, str]:
        return {self.vars[var]: typed(name, str) for var, name in pairs}

    def frame(self, entry: Any) -> Frame:
        file = typed(entry["file"], str)
        column, end = (
            None if entry[k] is None else count(entry[k]) for k in ("column", "end_column")
        )
        return Frame(
            file,
            count(entry["line"]),
            typed(entry["function"], str),
            typed(entry["qualified_name"], str),
            column,
            end,
            typed(entry["in_mlx"], bool),
            self.sources.get(file, {}),
        )

    def site(self, entry: Any) -> Site:
        module = None if entry["module"] is None else modules.named(*several(entry["module"], str))
        return Site(tuple(self.frames.each(entry["stack"])), module, typed(entry["allowed"], bool))

    def graph(self, entry: Any) -> Graph:
        inputs = {self.vars[held["var"]]: self.input(held) for held in entry["inputs"]}
        return Graph(inputs, self.nodes.each(entry["nodes"]))

    def input(self, entry: Any) -> Input:
        provenance = tuple(
            Provenance(BIRTH_KINDS[kind], self.arrays[mask], origins.decode(story, self.frames))
            for kind, mask, story in entry["marks"]
        )
        array, source = self.arrays[entry["array"]], one_of(entry["source"], *_SOURCES)
        return Input(
            array, source, self.sites[entry["site"]], optional(entry["name"], str), provenance
        )

    def node(self, entry: Any) -> Node:
        op = typed(entry["op"], str)
        if op not in OPTIONS and op not in plain_ops():
            raise Unusable(f"it calls {op[:60]!r}, which is no op of MLX {mx.__version__}")
        options = entry.get("options", {}).items()
        node = Node(
            op,
            self.constant(entry["call"]),
            self.vars.each(entry["inputs"]),
            self.sites[entry["site"]],
            devices.device_named(entry["device"]),
            outputs=self.vars.each(entry["outputs"]),
            weights=self.named(entry.get("weights", ())),
            options={one_of(k, *OPTIONS.get(op, ())): self.constant(v) for k, v in options},
            bodies=self.bodies.each(entry.get("bodies", [])),
            trace=self.traces.get(entry.get("trace")),
        )
        if op == "opaque":
            runs = [(self.arrays.each(a), self.arrays.each(b)) for a, b in entry.get("runs", ())]
            node.options["function"] = opaque.Recorded(runs)
        if entry.get("traced_late") and (trace := node.trace) is not None:
            node.late_trace, node.options["is_pure"] = (lambda: trace), False
        return node

    def body(self, entry: Any) -> Body:
        return Body(
            one_of(entry["role"], *_ROLES),
            self.vars.each(entry["params"]),
            self.nodes.each(entry["nodes"]),
            self.constant(entry["returns"]),
            self.vars.each(entry["outputs"]),
            self.named(entry["names"]),
            typed(entry["calls"], int),
        )

    def trace(self, entry: Any) -> Trace:
        numbers = {self.constant(k): typed(name, str) for k, name in entry["number_names"]}
        return Trace(
            typed(entry["name"], str),
            self.bodies[entry["body"]],
            self.graph(entry["frozen"]),
            [(counts(shape), dtypes.dtype_named(dtype)) for shape, dtype in entry["kinds"]],
            typed(entry["shapeless"], bool),
            list(several(entry["output_names"], str)),
            self.sites[entry["site"]],
            sources=self.named(entry["array_names"]) | numbers,
            holders={name: typed(tree, str) for name, tree in entry["holders"].items()},
        )

    def port(self, entry: Any) -> ArrayOfOp:
        nodes, position, derivative = entry
        return ArrayOfOp(tuple(self.nodes.each(nodes)), count(position), several(derivative, str))

    def witness(self, entry: Any) -> SavedOp:
        return SavedOp(
            self.port(entry["port"]),
            self.arrays.each(entry["operands"]),
            self.arrays.get(entry["arriving"]),
            self.arrays[entry["result"]],
        )


def _traced_again(retraces: Retraces, old: Trace, shapes: list[Shape]) -> Trace:
    if (new := retraces.get((old, tuple(map(tuple, shapes))))) is None:
        raise LookupError("the capture holds no trace for these shapes")
    return new


def _array(tensors: dict[str, mx.array], numbered: tuple[int, Any]) -> mx.array:
    """Evaluated, as it was in the program: `mx.compile` would trace into a lazy constant."""
    array = arrays.decode(numbered[1], tensors.get(str(numbered[0])))
    mx.eval(array)
    return array
