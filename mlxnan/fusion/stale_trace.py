"""What a trace froze, found by tracing the function again and comparing node by node."""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from itertools import zip_longest
from typing import Any

import mlx.core as mx
import numpy as np

from mlxnan.checks import compare
from mlxnan.containment import suppressed
from mlxnan.graph import trees
from mlxnan.graph.construct import Shape, copy_node, with_body
from mlxnan.graph.nodes import Graph, Input, Node, Site, Trace, Var
from mlxnan.graph.walk import backward_slice, walk
from mlxnan.replay.interpreter import replay
from mlxnan.report.model import Hazard
from mlxnan.report.words import number

Retrace = Callable[[Trace, list[Shape]], Trace]


@dataclass(frozen=True)
class Retraced:
    """What tracing again has shown."""

    hazards: tuple[Hazard, ...]
    graph: Graph  # as the same Python would run now, uncompiled


def retrace_and_compare(graph: Graph, retrace: Retrace) -> Retraced:
    """Return the hazards of a graph's compiled calls. One that made its trace has none."""
    calls = [
        n for n in _ops(graph.nodes) if n.trace and n.trace.again and not n.options["made_trace"]
    ]
    operands = iter(replay(graph, [var for node in calls for var in node.inputs]))
    fresh: dict[Any, tuple[Trace, list[Hazard]]] = {}
    bodies: dict[Node, Trace] = {}
    for node in calls:
        assert node.trace is not None
        shapes = [tuple(next(operands).shape) for _ in node.inputs]
        key = node.trace, tuple(shapes)
        if key not in fresh:
            fresh[key] = compare_traces(node.trace, shapes, node.site, retrace)
        if fresh[key][1] or frozen_key(node.trace, node.site):
            bodies[node] = fresh[key][0]
    found = [hazard for _, hazards in fresh.values() for hazard in hazards]
    found += filter(None, (frozen_key(node.trace, node.site) for node in calls if node.trace))
    unique = {(h.kind, h.frame.file, h.frame.line): h for h in reversed(found)}
    return Retraced(tuple(reversed(unique.values())), with_bodies(graph, bodies))


def frozen_key(trace: Trace, call: Site) -> Hazard | None:
    """Return a hazard if a draw's key is no input, so that every call has the same noise."""
    draws = _frozen_draws(trace)
    if not draws or not (frame := draws[0].site.within(call).frame):
        return None
    advice = (
        f"every call of {trace.name}() repeats the random draw of its first. "
        "Add mx.random.state to inputs and outputs."
    )
    return Hazard("frozen-key", frame, advice)


def _frozen_draws(trace: Trace) -> list[Node]:
    splits = [node for node in walk(trace.body.nodes) if node.op == "random.next_key"]
    return splits if splits and splits[0].inputs[0] in _frozen_vars(trace) else []


def _frozen_vars(trace: Trace) -> set[Var]:
    return {*trace.frozen.inputs, *(v for node in walk(trace.frozen.nodes) for v in node.outputs)}


def with_bodies(graph: Graph, traces: dict[Node, Trace]) -> Graph:
    """Give calls their new bodies. Uncompiled, each draw takes the key from the one before."""
    key: Var | None = None

    def copy(node: Node) -> Node:
        nonlocal key
        trace = traces.get(node, node.trace)
        if trace is None:
            bodies = [replace(b, nodes=list(map(copy, b.nodes))) for b in node.bodies]
            return replace(node, bodies=bodies)
        body = trace.body.nodes
        if draws := _frozen_draws(trace):
            body = [*([copy_node(key, draws[0].inputs[0])] if key else []), *body]
            key = Var(mx.uint32)
            body.append(copy_node(draws[-1].outputs[0], key))
        return with_body(replace(node, bodies=[trace.body]), body)

    frozen = {var: held for trace in traces.values() for var, held in trace.frozen.inputs.items()}
    return Graph(graph.inputs | frozen, list(map(copy, graph.nodes)))


def compare_traces(
    old: Trace, shapes: list[Shape], call: Site, retrace: Retrace
) -> tuple[Trace, list[Hazard]]:
    """Return a new trace for a call's shapes, and the values that the old one froze."""
    traced_at = [tuple(shape) for shape, _ in old.kinds]
    same_shape = retrace(old, traced_at)
    if leaked := _leaked(same_shape):  # which have no values, so the new trace cannot be replayed
        lost = (_lost_state(same_shape, node, var, call) for var, node in leaked.items())
        return old, list(filter(None, lost))
    hazards = [h for c in _changes(old, same_shape) if (h := _hazard(old, same_shape, c, call))]
    if shapes == traced_at:
        return same_shape, hazards
    new = retrace(old, shapes)
    for change in _changes(same_shape, new):
        advice = (
            f"{old.name}() keeps {change.then} from the shapes that it was traced at, where this "
            f"call needs {change.now}. Drop shapeless=True, or read no .shape or .size here."
        )
        if frame := change.node.site.within(call).frame:
            hazards.append(Hazard("baked-shape", frame, advice))
    return new, hazards


def _leaked(trace: Trace) -> dict[Var, Node]:
    """Return the frozen arrays that an earlier trace left behind, each with its first reader."""
    found: dict[Var, Node] = {}
    for node in _live_ops(trace):
        for var in node.inputs:
            if var in trace.frozen.inputs and not _has_values(trace.frozen.inputs[var].array):
                found.setdefault(var, node)
    return found


def _has_values(array: mx.array) -> bool:
    with suppressed(RuntimeError) as evaluating:
        mx.eval(array)
    return evaluating.error is None


def _lost_state(trace: Trace, node: Node, var: Var, call: Site) -> Hazard | None:
    """Return the hazard of a leaked array, unless it is a cache, which is written only once."""
    if var not in trace.rewritten or not (frame := node.site.within(call).frame):
        return None
    name = trace.sources[var]
    advice = (
        f"{trace.name}() updates {_public(name)}, but each call starts from its first value. "
        f"Add {_public(trace.holders.get(name, 'it'))} to inputs and outputs."
    )
    return Hazard("stale-capture", frame, advice)


def _public(name: str) -> str:
    """Spell an optimizer's state as programs do."""
    return re.sub(r"\._state\b", ".state", name)


@dataclass(frozen=True)
class _Difference:
    node: Node
    then: str
    now: str
    source: Any = None  # the new number, or the new trace's frozen array
    is_a_branch: bool = False


def _ops(nodes: list[Node]) -> Iterator[Node]:
    """Yield the nodes, but not those in a nested compiled call, which has its own trace."""
    for node in nodes:
        yield node
        for body in node.bodies if node.op != "compile" else ():
            yield from _ops(body.nodes)


def _live_ops(trace: Trace) -> Iterator[Node]:
    """Yield the ops that reach an output. Others, such as unused optimizer state, may differ."""
    return _ops(backward_slice(Graph({}, trace.body.nodes), trace.body.outputs, {}).nodes)


def _changes(old: Trace, new: Trace) -> Iterator[_Difference]:
    frozen = _frozen_vars(old)
    for a, b in zip_longest(_live_ops(old), _live_ops(new)):
        if a is None or b is None or (a.op, len(a.inputs)) != (b.op, len(b.inputs)):
            yield _Difference(a or b, "one branch", "another", is_a_branch=True)
            return
        for then, now in zip_longest(trees.leaves(a.template), trees.leaves(b.template)):
            if not _equal(then, now):
                source = now if isinstance(now, (int, float)) else None
                yield _Difference(a, _spell(then), _spell(now), source)
                break
        for var, other in zip(a.inputs, b.inputs, strict=True):
            if var in frozen and other in new.frozen.inputs and a.op != "random.next_key":
                then, now = old.frozen_arrays.get(var), new.frozen.inputs[other]
                is_recomputed = then is None and var not in old.frozen.inputs
                then = replay(old.frozen, [var])[0] if then is None else then
                if not (_alike if is_recomputed else _equal)(then, now.array):
                    yield _Difference(a, _spell(then), _spell(now.array), _source(other, now))


def _source(var: Var, held: Input) -> Any:
    """Return what a frozen input is known by: the number it was built from, or its `Var`."""
    if held.source == "data" and held.name is None:
        return held.array.item() if held.array.size == 1 else None
    return var


def _equal(a: Any, b: Any) -> bool:
    if isinstance(a, mx.array):
        return a.dtype == b.dtype and bool(mx.array_equal(a, b, equal_nan=True))
    if isinstance(a, np.ndarray) and isinstance(b, np.ndarray):
        return (a.shape, a.tobytes()) == (b.shape, b.tobytes())
    return repr(a) == repr(b)


def _alike(recomputed: mx.array, real: mx.array) -> bool:
    """Return whether they agree. A replay may round otherwise than the program did."""
    return recomputed.dtype == real.dtype and compare.close(recomputed, real)


def _spell(value: Any) -> str:
    if isinstance(value, mx.array) and value.size == 1:
        value = value.item()
    if isinstance(value, (mx.array, np.ndarray)):
        return f"an array {list(value.shape)}"
    return number(value) if isinstance(value, (int, float)) else repr(value)


def _hazard(old: Trace, new: Trace, change: _Difference, call: Site) -> Hazard | None:
    if not (frame := change.node.site.within(call).frame):
        return None
    if change.is_a_branch:
        advice = (
            f"{old.name}() froze one branch of its Python, as on a flag, train() or eval(), and "
            "would now take another. Pass the flag as an argument, or compile once for each."
        )
        return Hazard("frozen-value", frame, advice)
    name = _name(new, change.source)
    values = f" ({change.then}, now {change.now})" if change.then != change.now else ""
    if isinstance(change.source, Var):
        holder, name = new.holders.get(name or ""), name and _public(name)
        where = "inputs and outputs" if change.source in new.rewritten else "inputs"
        fix = f"Add {_public(holder)} to {where}" if holder else "Pass it as an argument"
        advice = f"{old.name}() still uses the first {name or 'captured array'}{values}. {fix}."
        return Hazard("stale-capture", frame, advice)
    advice = (
        f"{old.name}() froze {name or 'a Python value'}{values}. "
        "Pass it as an argument, as an array if it changes often."
    )
    return Hazard("frozen-value", frame, advice)


def _name(trace: Trace, source: Any) -> str | None:
    if source in trace.sources or not isinstance(source, float):
        return trace.sources.get(source)
    floats = (value for value in trace.sources if isinstance(value, float))
    return next((trace.sources[value] for value in floats if np.float32(value) == source), None)
