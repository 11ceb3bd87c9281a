"""Turns `Contents` into a JSON document and tensors, in the newest format."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import Any

import mlx.core as mx

from mlxnan.captures import values
from mlxnan.captures.schema import BIRTH_KINDS, OPTIONS, ArrayOfOp, Contents, SavedOp
from mlxnan.checks.dtypes import dtype_name
from mlxnan.core.source import Frame, Origin, Place
from mlxnan.graph import devices, trees
from mlxnan.graph.nodes import Body, Graph, Input, Node, Site, Trace, Var
from mlxnan.replay import opaque
from mlxnan.sampling import earlier_draws

_LINES_AROUND = 3
TABLES = ("arrays", "frames", "sites", "vars", "nodes", "bodies", "traces")
_KIND_NAMES = {kind: name for name, kind in BIRTH_KINDS.items()}


def encode(contents: Contents) -> tuple[dict[str, Any], dict[str, mx.array]]:
    """Return the document, and the tensors by name."""
    guilty = opaque.runs_in(contents.guilty) if contents.guilty else {}
    writer = _Writer(opaque.runs_in(contents.evaluation.graph) | guilty)
    return writer.document(contents), writer.tensors


class _Writer:
    def __init__(self, opaque_runs: dict[Node, opaque.Runs]) -> None:
        self.tensors: dict[str, mx.array] = {}
        self._opaque_runs = opaque_runs
        self._tables: dict[str, list[Any]] = {name: [] for name in TABLES}
        self._positions: dict[Any, int] = {}
        self._alive: list[mx.array] = []  # arrays go by their ids
        self._sources: dict[str, dict[str, str]] = defaultdict(dict)

    def document(self, contents: Contents) -> dict[str, Any]:
        head: dict[str, Any] = {
            "versions": contents.versions,
            "report": contents.report,
            "graph": self.graph(contents.evaluation.graph),
            "results": [[self.var(value.var), value.name] for value in contents.evaluation.values],
            "drawn": [
                [self.var(var), self.graph(link)]
                for var, link in earlier_draws.links(contents.evaluation.graph).items()
            ],
            "earlier": list(map(self.trace, contents.earlier)),
            "retraces": [
                [self.trace(old), list(map(list, shapes)), self.trace(new)]
                for (old, shapes), new in contents.retraces.items()
            ],
            "witness": contents.witness and self.saved_op(contents.witness),
            "fingerprints": [
                [self.array_of_op(p), *found] for p, found in contents.fingerprints.items()
            ],
        }
        if contents.guilty is not None:
            head["guilty"] = self.graph(contents.guilty)
        named = contents.variables.items()
        head["variables"] = [[self.var(v), n] for v, n in named if ("vars", v) in self._positions]
        return head | self._tables | {"sources": self._sources}

    def _entry(self, table: str, key: Any, make: Callable[[], Any]) -> int:
        if (table, key) not in self._positions:
            entry = make()
            self._positions[table, key] = len(self._tables[table])
            self._tables[table].append(entry)
        return self._positions[table, key]

    def array(self, array: mx.array) -> int:
        def make() -> dict[str, Any]:
            entry, tensor = values.encode_array(array)
            if tensor is not None:
                self.tensors[str(len(self._alive))] = tensor
            self._alive.append(array)
            return entry

        return self._entry("arrays", id(array), make)

    def constant(self, value: Any) -> Any:
        return values.encode_constant(value, self.array)

    def var(self, var: Var) -> int:
        return self._entry("vars", var, lambda: dtype_name(var.dtype))

    def vars(self, variables: Iterable[Var]) -> list[int]:
        return list(map(self.var, variables))

    def frame(self, frame: Frame) -> int:
        def make() -> dict[str, Any]:
            for offset in range(-_LINES_AROUND, _LINES_AROUND + 1):
                if text := frame.text(offset):
                    self._sources[frame.file][str(frame.line + offset)] = text
            names = ("file", "line", "function", "qualified_name", "column", "end_column", "in_mlx")
            return {name: getattr(frame, name) for name in names}

        return self._entry("frames", frame, make)

    def site(self, site: Site) -> int:
        def make() -> dict[str, Any]:
            module = site.module and [site.module.name(), site.module.class_name]
            stack = list(map(self.frame, site.stack))
            return {"stack": stack, "module": module, "allowed": site.allowed}

        return self._entry("sites", site, make)

    def graph(self, graph: Graph) -> dict[str, Any]:
        inputs = [self.input(var, given) for var, given in graph.inputs.items()]
        return {"inputs": inputs, "nodes": list(map(self.node, graph.nodes))}

    def input(self, var: Var, given: Input) -> dict[str, Any]:
        provenance = [
            [_KIND_NAMES.get(part.kind, "fault"), self.array(part.mask), self.origin(part.origin)]
            for part in given.provenance
        ]
        return {
            "var": self.var(var),
            "array": self.array(given.array),
            "source": given.source,
            "site": self.site(given.site),
            "name": given.name,
            "marks": provenance,
        }

    def origin(self, origin: Origin) -> dict[str, Any]:
        places = {"origin": origin.place, "nan": origin.nan, "written": origin.written}
        return {name: place and self.place(place) for name, place in places.items()} | {
            "title": origin.title,
            "why": origin.why,
            "path": [[step.op, step.module, step.value, step.phase] for step in origin.path],
            "inside_op": origin.inside_op,
            "unseen": origin.unseen,
            "time": origin.time,
        }

    def place(self, place: Place) -> dict[str, Any]:
        names = ("op", "kind", "phase", "module", "input", "part", "dtype", "shape", "count")
        entry = {name: getattr(place, name) for name in (*names, "index", "value", "operands")}
        return entry | {"stack": list(map(self.frame, place.stack))}

    def node(self, node: Node) -> int:
        return self._entry("nodes", node, lambda: self._node(node))

    def _node(self, node: Node) -> dict[str, Any]:
        options: dict[str, Any] = dict(node.options)
        saved = [name for name in OPTIONS.get(node.op, ()) if name in options]
        rare = {
            "options": {name: self.constant(options[name]) for name in saved},
            "weights": [[self.var(var), name] for var, name in node.weights.items()],
            "bodies": list(map(self.body, node.bodies)),
            "traced_late": node.needs_user_python,
            "runs": [
                [list(map(self.array, side)) for side in run]
                for run in self._opaque_runs.get(node, ())
            ],
        }
        holes: Any = (tuple(trees.Hole for _ in node.inputs), {})
        entry = {
            "op": node.op,
            "call": self.constant(holes if node.op == "opaque" else node.template),
            "inputs": self.vars(node.inputs),
            "outputs": self.vars(node.outputs),
            "site": self.site(node.site),
            "device": devices.device_name(node.device),
        } | {name: value for name, value in rare.items() if value}
        return entry | {"trace": self.trace(node.trace)} if node.trace else entry

    def body(self, body: Body) -> int:
        def make() -> dict[str, Any]:
            return {
                "role": body.role,
                "params": self.vars(body.params),
                "nodes": list(map(self.node, body.nodes)),
                "returns": self.constant(body.template),
                "outputs": self.vars(body.outputs),
                "names": [[self.var(var), name] for var, name in body.names.items()],
                "calls": body.calls,
            }

        return self._entry("bodies", body, make)

    def trace(self, trace: Trace) -> int:
        def make() -> dict[str, Any]:
            sources = trace.sources.items()
            return {
                "name": trace.name,
                "body": self.body(trace.body),
                "frozen": self.graph(trace.frozen),
                "kinds": [[list(shape), dtype_name(dtype)] for shape, dtype in trace.kinds],
                "shapeless": bool(trace.shapeless),
                "output_names": trace.output_names,
                "site": self.site(trace.site),
                "array_names": [[self.var(k), name] for k, name in sources if isinstance(k, Var)],
                "number_names": [
                    [self.constant(k), name] for k, name in sources if not isinstance(k, Var)
                ],
                "holders": trace.holders,
            }

        return self._entry("traces", trace, make)

    def array_of_op(self, array_of_op: ArrayOfOp) -> list[Any]:
        around, position, derivative = array_of_op
        return [list(map(self.node, around)), position, derivative]

    def saved_op(self, saved_op: SavedOp) -> dict[str, Any]:
        return {
            "port": self.array_of_op(saved_op.port),
            "operands": list(map(self.array, saved_op.operands)),
            "arriving": None if saved_op.arriving is None else self.array(saved_op.arriving),
            "result": self.array(saved_op.result),
        }
