"""Computes a capture's results again: eagerly here, and compiled in a child process."""

from collections.abc import Iterator
from dataclasses import replace

import mlx.core as mx

from mlxnan import checks
from mlxnan.captures.contents import Contents
from mlxnan.fusion import hazards, priming
from mlxnan.fusion.case import Case
from mlxnan.fusion.lab import Lab
from mlxnan.graph import devices
from mlxnan.graph.nodes import Graph, Input, Var, Window, walk
from mlxnan.graph.program import Program
from mlxnan.graph.replay import replay


def _with_results(window: Window, arrays: list[mx.array]) -> Window:
    devices.evaluate(arrays)
    pairs = zip(window.values, arrays, strict=True)
    return Window(window.graph, [replace(v, held=Input(x, "earlier")) for v, x in pairs])


def eager(window: Window) -> Window:
    return _with_results(window, replay(window.graph, [value.var for value in window.values]))


def compiled(contents: Contents, lab: Lab, with_users_cache: bool) -> Window:
    """With this machine's kernels, or else from nothing, after the capture's earlier traces."""
    window = contents.window
    earlier = [] if with_users_cache else list(map(priming.without_data, contents.earlier))
    job = window.graph, [value.var for value in window.values], earlier
    (arrays,) = lab.run(lab.cache(with_users_cache), _compiled_results, *job)
    return _with_results(window, arrays)


def _compiled_results(
    graph: Graph, wanted: list[Var], earlier: list[Program]
) -> Iterator[list[mx.array]]:
    priming.prime(earlier)
    yield replay(graph, wanted, Case(graph, {}).compiling(set(walk(graph.nodes)), {}))


def has_traces(graph: Graph) -> bool:
    return any(node.trace is not None for node in walk(graph.nodes))


def uncompiled(window: Window) -> Window:
    """As the Python would run without `mx.compile`, so with nothing frozen. It edits the nodes."""
    graph = hazards.thaw(window.graph, lambda trace, shapes: trace.again(shapes)).graph  # type: ignore[misc]
    for node in walk(graph.nodes):
        node.trace = node.late_trace = None
    return Window(graph, window.values)


def bad_counts(window: Window) -> list[tuple[int, int]]:
    """For each result, its NaN and its Inf."""
    found = [checks.statistics(value.held.array) for value in window.values]
    return [(each.nan, each.posinf + each.neginf) for each in found]
