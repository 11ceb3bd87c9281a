"""Turns a JSON document of format 1 and its tensors into `Contents`, and trusts nothing in them."""

from collections.abc import Callable
from functools import partial
from typing import Any, Generic, TypeVar, get_args

import mlx.core as mx

from mlxnan.captures import schema, validate, values
from mlxnan.captures.read_divergence import decode_divergence
from mlxnan.captures.schema import ArrayOfOp, Contents, RangeSummary, Retraces, SavedOp, Unusable
from mlxnan.captures.values import count, counts, finite, one_of, optional, several, typed
from mlxnan.checks import dtypes
from mlxnan.core.source import Frame, Origin, PathStep, Place
from mlxnan.graph import devices, modules, nodes
from mlxnan.graph.construct import Shape, blank
from mlxnan.graph.nodes import (
    Body,
    Evaluation,
    Graph,
    Input,
    Node,
    Provenance,
    Site,
    Trace,
    Value,
    Var,
)
from mlxnan.replay import opaque
from mlxnan.report.sections.history import Growth, History, Point
from mlxnan.sampling import earlier_draws

T = TypeVar("T")

_PHASES = ("forward", "backward")
_TITLES_THAT_NAME_THE_OP = ("division by zero", "log of zero")  # format 1 has no field for that
_ROLES = ("call", "vjp", "jvp", "vmap")


def decode(document: dict[str, Any], tensors: dict[str, mx.array]) -> Contents:
    """Return checked contents. The evaluation's results are blank, since a replay computes them."""
    contents = _Reader(document, tensors).contents()
    validate.check_graph(contents)
    return contents


class _Table(Generic[T]):
    """Entries that others refer to by position. Each is read once, when first needed."""

    def __init__(self, entries: Any, read: Callable[[Any], T]) -> None:
        self._entries, self._read = typed(entries, list), read
        self._done: dict[int, T] = {}
        self._open: set[int] = set()

    def __getitem__(self, position: Any) -> T:
        if count(position, len(self._entries) - 1) not in self._done:
            if position in self._open:
                raise ValueError("an entry contains itself")
            self._open.add(position)
            self._done[position] = self._read(self._entries[position])
        return self._done[position]

    def each(self, positions: Any) -> list[T]:
        return [self[position] for position in typed(positions, list)]

    def get(self, position: Any) -> T | None:
        return None if position is None else self[position]


class _Reader:
    def __init__(self, document: dict[str, Any], tensors: dict[str, mx.array]) -> None:
        self.document = document
        self.sources = {
            file: {int(line): typed(text, str) for line, text in lines.items()}
            for file, lines in document["sources"].items()
        }
        numbered = list(enumerate(typed(document["arrays"], list)))
        self.arrays = _Table(numbered, partial(_array, tensors))
        self.vars = _Table(document["vars"], lambda name: Var(dtypes.dtype_named(name)))
        self.frames = _Table(document["frames"], self.frame)
        self.sites = _Table(document["sites"], self.site)
        self.nodes = _Table(document["nodes"], self.node)
        self.bodies = _Table(document["bodies"], self.body)
        self.traces = _Table(document["traces"], self.trace)

    def contents(self) -> Contents:
        document = self.document
        results = [(self.vars[var], optional(name, str)) for var, name in document["results"]]
        evaluated = [Value(v, Input(blank((), v.dtype), "earlier"), True, n) for v, n in results]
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
            Evaluation(graph, evaluated),
            typed(document["report"], dict),
            {name: typed(text, str) for name, text in document["versions"].items()},
            self.named(document["variables"]),
            None if (past := document["report"]["history"]) is None else decode_history(past),
            tuple(self.traces.each(document["earlier"])),
            retraces,
            None if document["witness"] is None else self.saved_op(document["witness"]),
            {self.array_of_op(at): _range(*found) for at, *found in document["fingerprints"]},
            *decode_divergence(document["report"]),
            self.graph(document["guilty"]) if "guilty" in document else None,
        )

    def constant(self, value: Any) -> Any:
        return values.decode_constant(value, self.arrays.__getitem__)

    def named(self, pairs: Any) -> dict[Any, str]:
        return {self.vars[var]: typed(name, str) for var, name in pairs}

    def frame(self, entry: Any) -> Frame:
        file = typed(entry["file"], str)
        return Frame(
            file,
            count(entry["line"]),
            typed(entry["function"], str),
            typed(entry["qualified_name"], str),
            None if entry["column"] is None else count(entry["column"]),
            None if entry["end_column"] is None else count(entry["end_column"]),
            typed(entry["in_mlx"], bool),
            self.sources.get(file, {}),
        )

    def site(self, entry: Any) -> Site:
        module = None if entry["module"] is None else modules.named(*several(entry["module"], str))
        return Site(tuple(self.frames.each(entry["stack"])), module, typed(entry["allowed"], bool))

    def graph(self, entry: Any) -> Graph:
        inputs = {self.vars[each["var"]]: self.input(each) for each in entry["inputs"]}
        return Graph(inputs, self.nodes.each(entry["nodes"]))

    def input(self, entry: Any) -> Input:
        provenance = tuple(
            Provenance(schema.BIRTH_KINDS[kind], self.arrays[mask], self.origin(origin))
            for kind, mask, origin in entry["marks"]
        )
        array = self.arrays[entry["array"]]
        source = one_of(entry["source"], *get_args(nodes.Source))
        site, name = self.sites[entry["site"]], optional(entry["name"], str)
        return Input(array, source, site, name, provenance)

    def origin(self, entry: Any) -> Origin:
        path = tuple(
            PathStep(typed(op, str), optional(at, str), optional(v, str), one_of(phase, *_PHASES))
            for op, at, v, phase in entry["path"]
        )
        return Origin(
            place=self.place(entry["origin"]),
            title=typed(entry["title"], str),
            why=typed(entry["why"], str),
            nan=None if entry["nan"] is None else self.place(entry["nan"]),
            written=None if entry["written"] is None else self.place(entry["written"]),
            path=path,
            inside_op=optional(entry["inside_op"], bool),
            unseen=typed(entry["unseen"], bool),
            title_names_the_op=entry["title"] in _TITLES_THAT_NAME_THE_OP,
            time=typed(entry["time"], int),
        )

    def place(self, entry: Any) -> Place:
        return Place(
            op=typed(entry["op"], str),
            kind=one_of(entry["kind"], "nan", "inf", "index", "input"),
            phase=one_of(entry["phase"], *_PHASES),
            module=optional(entry["module"], str),
            input=optional(entry["input"], str),
            stack=tuple(self.frames.each(entry["stack"])),
            dtype=typed(entry["dtype"], str),
            shape=counts(entry["shape"]),
            count=typed(entry["count"], int),
            index=counts(entry["index"]),
            value=typed(entry["value"], str),
            operands=several(entry["operands"], str),
            part=one_of(entry["part"], "value", "gradient", "tangent"),
        )

    def node(self, entry: Any) -> Node:
        op = typed(entry["op"], str)
        if op not in schema.OPTIONS and op not in validate.plain_ops():
            raise Unusable(f"it calls {op[:60]!r}, which is no op of MLX {mx.__version__}")
        known, saved = schema.OPTIONS.get(op, ()), entry.get("options", {}).items()
        options: Any = {one_of(k, *known): self.constant(v) for k, v in saved}  # checked later
        node = Node(
            op,
            self.constant(entry["call"]),
            self.vars.each(entry["inputs"]),
            self.sites[entry["site"]],
            devices.device_named(entry["device"]),
            outputs=self.vars.each(entry["outputs"]),
            weights=self.named(entry.get("weights", ())),
            options=options,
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

    def array_of_op(self, entry: Any) -> ArrayOfOp:
        around, position, derivative = entry
        return ArrayOfOp(tuple(self.nodes.each(around)), count(position), several(derivative, str))

    def saved_op(self, entry: Any) -> SavedOp:
        return SavedOp(
            self.array_of_op(entry["port"]),
            self.arrays.each(entry["operands"]),
            self.arrays.get(entry["arriving"]),
            self.arrays[entry["result"]],
        )


def decode_history(entry: Any) -> History:
    """Reverse `History.as_json`. Raises ValueError, TypeError or KeyError for other data."""

    def call(number: Any) -> int:
        return count(number, 1 << 64)

    def by_name(numbers: Any) -> dict[str, float]:
        return {typed(name, str): finite(value) for name, value in typed(numbers, dict).items()}

    points = tuple(
        Point(call(p["at"]), by_name(p["scalars"]), by_name(p["magnitudes"]))
        for p in typed(entry["points"], list)
    )
    growth = tuple(
        Growth(
            typed(g["name"], str),
            call(g["since"]),
            finite(g["before"]),
            call(g["until"]),
            finite(g["after"]),
        )
        for g in typed(entry["growth"], list)
    )
    unit = one_of(entry["unit"], "call", "evaluation")
    return History(unit, call(entry["failed_at"]), points, growth)


def _range(nonfinite: Any, low: Any, high: Any) -> RangeSummary:
    return RangeSummary(typed(nonfinite, int), optional(low, float), optional(high, float))


def _traced_again(retraces: Retraces, old: Trace, shapes: list[Shape]) -> Trace:
    if (new := retraces.get((old, tuple(map(tuple, shapes))))) is None:
        raise LookupError("the capture holds no trace for these shapes")
    return new


def _array(tensors: dict[str, mx.array], numbered: tuple[int, Any]) -> mx.array:
    """Decode and evaluate an array: `mx.compile` would trace into a lazy constant."""
    array = values.decode_array(numbered[1], tensors.get(str(numbered[0])))
    mx.eval(array)
    return array
