"""Finds an evaluation's inputs, intermediates and gradients by the user's names for them."""

import re
from collections import Counter
from collections.abc import Callable, Sequence
from pathlib import PurePath

import mlx.core as mx

from mlxnan.graph import ops
from mlxnan.graph.names import Names
from mlxnan.graph.nodes import Evaluation, Graph, Input, Site, Var
from mlxnan.graph.walk import backward_slice, walk, writes
from mlxnan.replay.interpreter import replay
from mlxnan.replay.taps import LazyTaps, Tap

Where = str | int


def own_step(evaluation: Evaluation) -> Graph:
    """Return the graph without the training step before, which only gave it a key and a model.

    That step is in it because its next key stayed lazy, or `grad` left its params in the model.
    """
    graph = evaluation.graph
    if not (wanted := [value.var for value in evaluation.values] + evaluation.wanted):
        return graph
    words = [v for node in graph.nodes if node.bodies for v in writes(node) if v.dtype == mx.uint32]
    keys = [v for v, x in zip(words, replay(graph, words), strict=True) if x.shape == (2,)]
    params = [v for node in graph.nodes if node.op in ops.GRADS for v in node.bodies[0].params]
    arrays = zip(keys + params, replay(graph, keys + params), strict=True)
    passed_on = {var: Input(array, "earlier") for var, array in arrays}
    return backward_slice(graph, wanted, passed_on)


def inputs(graph: Graph, variables: dict[Var, str]) -> dict[str, mx.array]:
    """Return by name what the graph starts from, and what its transformed calls are given.

    Where several calls have an argument of one name, the last of them has it without a number.
    """
    names = Names(graph)
    given = [var for node in reversed(graph.nodes) if node.bodies for var in node.inputs]
    wanted = list(dict.fromkeys([*given, *graph.inputs]))
    taken: Counter[str] = Counter()
    found = {}
    for var, array in zip(wanted, replay(graph, wanted), strict=True):
        name = names.of([var])[0] or variables.get(var) or _unnamed(graph, var)
        taken[name] += 1
        found[name if taken[name] == 1 else f"{name} #{taken[name]}"] = array
    return found


def _unnamed(graph: Graph, var: Var) -> str:
    """Name a value by the line that made it, or else by the first that reads it."""
    readers = (node.site for node in graph.nodes if var in node.inputs)
    site = graph.inputs[var].site if var in graph.inputs else Site()
    frame = site.frame or next(readers, site).frame
    return f"{PurePath(frame.file).name}:{frame.line}" if frame else "input"


def values(graph: Graph, where: Sequence[Where], op: str | None) -> list[mx.array]:
    """Return the output of each op at a place, in the order they ran."""
    return _outputs(graph, where, op, ())


def gradients(graph: Graph, where: Sequence[Where], op: str | None) -> list[mx.array]:
    """Return the gradient of each such output that has one, or that of a weight in each call."""
    if len(where) == 1 and op is None and (calls := _of_weight(graph, str(where[0]))):
        return [sum(uses[1:], uses[0]) for uses in calls]
    if not (found := _outputs(graph, where, op, ("vjp",))):
        raise LookupError(f"no gradient flows through {_spell(where, op)}")
    return found


def _tapped(graph: Graph, wanted: Callable[[Tap], bool]) -> list[tuple[Tap, mx.array]]:
    """Return the wanted taps with lazy arrays. In `vmap`, only a whole batch can be evaluated."""
    lazy = LazyTaps(graph, [])
    pairs = [(tap, x) for tap, x in zip(lazy.taps, lazy.arrays, strict=True) if wanted(tap)]
    lazy.close()
    widest: Counter[object] = Counter()
    for tap, _ in pairs:
        widest[tap.visit, tap.position] = max(widest[tap.visit, tap.position], tap.batch)
    return [(tap, x) for tap, x in pairs if tap.batch == widest[tap.visit, tap.position]]


def _outputs(
    graph: Graph, where: Sequence[Where], op: str | None, derivative: tuple[str, ...]
) -> list[mx.array]:
    tests, names_a_line = list(map(_test_for, where)), any(map(_line_of, where))

    def is_there(tap: Tap) -> bool:
        visit = tap.visit
        if visit is None or visit.node.bodies or tap.side != "output":
            return False
        if any(outer.role != "call" for outer in visit.ancestry()) and not names_a_line:
            return False  # a custom rule runs under a module's name, but is not its output
        return op in (None, ops.display_name(visit.node)) and all(t(visit.site) for t in tests)

    found = _tapped(graph, is_there)
    if not found:
        raise LookupError(f"no op ran at {_spell(where, op)}")
    # A checkpointed op runs twice and has its gradient the second time, so go by its place.
    lists = [graph.nodes, *(body.nodes for node in walk(graph.nodes) for body in node.bodies)]
    numbers = {node: number for nodes in lists for number, node in enumerate(nodes)}
    by_op: dict[object, dict[tuple[str, ...], mx.array]] = {}
    for tap, array in found:
        around = tap.visit.ancestry() if tap.visit else ()
        key = tap.position, *((numbers[visit.node], visit.role) for visit in around)
        by_op.setdefault(key, {}).setdefault(tap.derivative, array)
    return [arrays[derivative] for arrays in by_op.values() if derivative in arrays]


def _of_weight(graph: Graph, name: str) -> list[list[mx.array]]:
    def is_use(tap: Tap) -> bool:
        visit = tap.visit
        if visit is None or tap.side != "operand" or tap.derivative != ("vjp",):
            return False
        attribute, module = visit.node.weights.get(tap.var), visit.site.module
        return bool(attribute and module and f".{module.name(attribute)}".endswith(f".{name}"))

    found = _tapped(graph, is_use)
    whole = {s.visit.site.module.name() for s, _ in found if s.visit and s.visit.site.module}
    if len(whole) > 1:
        raise LookupError(f"{name} is a weight of several modules: {', '.join(sorted(whole)[:3])}")
    calls: dict[object, list[mx.array]] = {}
    for tap, array in found:
        calls.setdefault(tap.visit and tap.visit.top, []).append(array)
    return list(calls.values())


def _line_of(place: Where) -> tuple[str, int] | None:
    if isinstance(place, int):
        return "", place
    match = re.fullmatch(r"(.+):(\d+)", place)
    return (match[1], int(match[2])) if match else None


def _test_for(place: Where) -> Callable[[Site], bool]:
    if not isinstance(place, (str, int)):
        raise TypeError(
            f"a place is 'file.py:41', a line number or a module path, and got {place!r}"
        )
    if (line := _line_of(place)) is None:
        return lambda site: site.module is not None and f".{place}." in f".{site.module.name()}."
    parts = PurePath(line[0]).parts
    return lambda site: any(
        frame.line == line[1]
        and (PurePath(frame.file).parts[-len(parts) :] == parts if parts else not frame.in_mlx)
        for frame in site.stack
    )


def _spell(where: Sequence[Where], op: str | None) -> str:
    places = [f"line {place}" if isinstance(place, int) else place for place in where]
    return " in ".join(places or ["any place"]) + (f" that is called {op}" if op else "")
