"""Changes a loaded capture: its device, its dtype, its random keys, or whether it is compiled."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace

import mlx.core as mx

from mlxnan.captures.schema import Contents, Unusable
from mlxnan.checks.dtypes import dtype_name, dtype_named
from mlxnan.containment import suppressed
from mlxnan.diagnose.capture_runs import has_traces
from mlxnan.fusion import stale_trace
from mlxnan.fusion.prebuild import without_data
from mlxnan.graph import devices, ops, trees
from mlxnan.graph.construct import Shape, new_node
from mlxnan.graph.devices import DEVICES, device_name, is_device, made_default
from mlxnan.graph.nodes import Call, Evaluation, Graph, Node, Trace, Var
from mlxnan.graph.walk import Visit, walk
from mlxnan.replay import edits
from mlxnan.replay.edits import EVERYTHING, Edit, widener
from mlxnan.replay.interpreter import Run, replay
from mlxnan.sampling import draws, earlier_draws

FLOATS = (mx.float16, mx.bfloat16, mx.float32, mx.float64)
_CPU = DEVICES["cpu"]
LoadCopy = Callable[[], Contents]  # gives a copy that may be edited


@dataclass(frozen=True)
class WhatIfOptions:
    """The changes with which to run a capture."""

    dtype: str | None = None
    device: str | None = None
    compile: bool = True
    seed: int | None = None


@dataclass(frozen=True)
class Staged:
    """A capture, ready to run on this machine."""

    contents: Contents
    device: str
    changes: tuple[str, ...]
    notes: tuple[str, ...]


def has_gpu() -> bool:
    """Return whether MLX can run an op on a GPU here."""
    with suppressed(ValueError, RuntimeError) as refusal:
        mx.eval(mx.add(0, 0, stream=mx.gpu))
    return refusal.error is None


def apply_what_if(load_copy: LoadCopy, changes: WhatIfOptions) -> Staged:
    """Load a copy of a capture, and make the changes to it."""
    contents, made, notes = load_copy(), [], []
    was = "gpu" if "gpu" in _devices_of(contents) else "cpu"
    stays = was == "gpu" and has_gpu() and changes.dtype != "float64"  # which only the CPU has
    device = changes.device or ("gpu" if stays else "cpu")
    if device == "gpu" and not has_gpu():
        raise Unusable("MLX has no GPU on this machine")
    if device != was:
        to_device(contents, devices.device_named(device))
    if changes.device or device != was:
        made.append(f"on the {device.upper()}")
    with made_default(devices.device_named(device)):
        if not changes.compile:
            if not has_traces(contents.evaluation.graph):
                notes.append("Nothing in the capture was compiled.")
            contents = replace(contents, evaluation=uncompiled(contents.evaluation), earlier=())
            made.append("uncompiled")
        if changes.dtype is not None:
            name, dtype = changes.dtype, dtype_named(changes.dtype)
            old = _dtypes_to_replace(contents, dtype)
            apply_cast(contents, edits.cast(old, dtype))
            replaced = " and ".join(map(dtype_name, old))
            made.append(f"with {name} for {replaced}" if old else f"in {name}")
            if not old:
                notes.append(f"The capture was already in {name}.")
        if changes.seed is not None:
            graph = earlier_draws.with_draws(contents.evaluation.graph)
            if not draws.draws(graph):
                notes.append("The capture holds no random draw.")
            evaluation = Evaluation(draws.reseeded(graph, changes.seed), contents.evaluation.values)
            contents = replace(contents, evaluation=evaluation)
            made.append(f"with seed {changes.seed}")
    return Staged(contents, device, tuple(made), tuple(notes))


def uncompiled(evaluation: Evaluation) -> Evaluation:
    """Return it as the Python would run without `mx.compile`. This edits the nodes."""

    def stored(trace: Trace, shapes: list[Shape]) -> Trace:
        assert trace.again is not None
        return trace.again(shapes)

    graph = stale_trace.retrace_and_compare(evaluation.graph, stored).graph
    for node in walk(graph.nodes):
        node.trace = node.late_trace = None
    return Evaluation(graph, evaluation.values)


def _traces(contents: Contents) -> list[Trace]:
    called = [node.trace for node in walk(contents.evaluation.graph.nodes) if node.trace]
    return list(dict.fromkeys([*called, *contents.retraces.values(), *contents.earlier]))


def _graphs(contents: Contents) -> Iterator[Graph]:
    yield contents.evaluation.graph
    if contents.guilty is not None:
        yield contents.guilty
    for trace in _traces(contents):
        yield trace.frozen
        yield Graph({}, trace.body.nodes)


def _nodes(contents: Contents) -> list[Node]:
    return list(dict.fromkeys(node for graph in _graphs(contents) for node in walk(graph.nodes)))


def _variables(graph: Graph) -> Iterator[Var]:
    yield from graph.inputs
    for node in walk(graph.nodes):
        yield from node.outputs
        yield from (var for body in node.bodies for var in body.params)


def _devices_of(contents: Contents) -> set[str]:
    """Return the devices of a capture's nodes, and of their `stream=` arguments."""
    found = (x for n in _nodes(contents) for x in (n.device, *trees.leaves(n.template)))
    return {device_name(x) for x in found if is_device(x)}


def to_device(contents: Contents, device: mx.Device) -> None:
    """Move every op that can run there. One that the program sent to the CPU by `stream=` stays."""
    for node in _nodes(contents):
        has_float64 = any(var.dtype == mx.float64 for var in node.inputs + node.outputs)
        node.device = _CPU if has_float64 else device
        if device == _CPU:
            node.template = trees.map_leaves(lambda x: device if is_device(x) else x, node.template)
    if device != _CPU:
        with mx.stream(_CPU):
            replay(contents.evaluation.graph, [], _back_if_refused)
            for program in map(without_data, _traces(contents)):
                program.call(program.arguments.values(), _back_if_refused)


def _back_if_refused(visit: Visit, call: Call, run: Run) -> list[mx.array]:
    """Run an op, moving it to the CPU if the GPU refuses it, which MLX does at the call."""
    if not visit.node.bodies:
        try:
            return run(call)
        except ValueError:
            visit.node.device = _CPU
    return run(call)


def _dtypes_to_replace(contents: Contents, dtype: mx.Dtype) -> list[mx.Dtype]:
    """Return the step's narrowest floats, and all that are narrower than `dtype`.

    So what a float16 model casts to float32 on purpose stays in float32.
    """
    used = {var.dtype for var in _variables(contents.evaluation.graph)}.intersection(FLOATS)
    narrowest = min((kind.size for kind in used), default=0)
    others = [kind for kind in FLOATS if kind in used and kind != dtype]
    return [kind for kind in others if kind.size == narrowest or kind.size < dtype.size]


def apply_cast(contents: Contents, edit: Edit) -> None:
    """Write a cast of everything into the inputs and traces, so that they can be compiled too."""
    assert (edit.scope, edit.action) == (EVERYTHING, "cast")
    new, *old = (dtype_named(str(name)) for name in edit.arguments)
    convert = widener(old, new)
    views = {node for node in _nodes(contents) if ops.display_name(node) == "view"}
    viewed = {node: node.inputs[0].dtype for node in views if node.inputs[0].dtype in old}
    for graph in _graphs(contents):
        for held in graph.inputs.values():
            held.array = convert(held.array)
        for var in _variables(graph):
            var.dtype = convert(var.dtype)
    for trace in _traces(contents):
        trace.kinds = [(shape, convert(kind)) for shape, kind in trace.kinds]
    for node in _nodes(contents):
        if node not in views:
            node.template = trees.map_leaves(convert, node.template)
    _cast_back_before(contents, viewed)
    _cast_own_dtypes(contents.evaluation.graph)


def _cast_back_before(contents: Contents, views: dict[Node, mx.Dtype]) -> None:
    """Give each `view` its operand in the dtype whose bits it was written to read."""
    casts = {}
    for node, dtype in views.items():
        casts[node] = [_cast(node.inputs[0], operand := Var(dtype), node)]
        node.inputs = [operand]
    for nodes in _lists_of_nodes(_graphs(contents)):
        nodes[:] = [each for node in nodes for each in (*casts.get(node, ()), node)]


def _lists_of_nodes(graphs: Iterable[Graph]) -> list[list[Node]]:
    """Return the nodes of each graph and of each body. Calls of one trace share a list."""
    found = [graph.nodes for graph in graphs]
    found += [body.nodes for nodes in found for node in walk(nodes) for body in node.bodies]
    return list({id(nodes): nodes for nodes in found}.values())


def _cast(source: Var, target: Var, like: Node) -> Node:
    cast = new_node("array.astype", [source], [target], like)
    cast.template = (trees.Hole, target.dtype), {}
    return cast


def _cast_own_dtypes(graph: Graph) -> None:
    """Cast the output of an op such as `mx.ones(3)`, whose dtype would promote what follows."""
    own_dtypes: dict[Var, mx.Dtype] = {}

    def hook(visit: Visit, call: Call, run: Run) -> list[mx.array]:
        pairs = list(zip(visit.node.outputs, run(call), strict=True))
        own_dtypes.update({var: x.dtype for var, x in pairs if x.dtype != var.dtype})
        return [x.astype(var.dtype) for var, x in pairs]

    replay(graph, [], hook)
    for nodes in _lists_of_nodes([graph]):
        nodes[:] = [each for node in nodes for each in _with_casts(node, own_dtypes)]


def _with_casts(node: Node, own_dtypes: dict[Var, mx.Dtype]) -> Iterator[Node]:
    yield node
    for position, var in enumerate(node.outputs):
        if var in own_dtypes:
            node.outputs[position] = Var(own_dtypes[var])
            yield _cast(node.outputs[position], var, node)
