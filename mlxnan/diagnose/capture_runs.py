"""Runs a capture's evaluation again: eagerly here, or compiled in a child process."""

from collections.abc import Iterator
from dataclasses import replace

import mlx.core as mx

from mlxnan.captures.schema import Contents
from mlxnan.fusion import prebuild
from mlxnan.graph import devices
from mlxnan.graph.nodes import Evaluation, Graph, Input, Var
from mlxnan.graph.walk import walk
from mlxnan.replay.interpreter import replay
from mlxnan.replay.program import Program, compiling
from mlxnan.replay.sandbox import Sandbox


def _with_results(evaluation: Evaluation, arrays: list[mx.array]) -> Evaluation:
    devices.evaluate(arrays)
    pairs = zip(evaluation.values, arrays, strict=True)
    return Evaluation(evaluation.graph, [replace(v, held=Input(x, "earlier")) for v, x in pairs])


def run_eagerly(evaluation: Evaluation) -> Evaluation:
    """Return an evaluation with the results of an uncompiled replay."""
    wanted = [value.var for value in evaluation.values]
    return _with_results(evaluation, replay(evaluation.graph, wanted))


def run_compiled(contents: Contents, sandbox: Sandbox, with_users_cache: bool) -> Evaluation:
    """Return it run in a child, with this machine's kernels or after the earlier traces."""
    evaluation = contents.evaluation
    earlier = [] if with_users_cache else list(map(prebuild.without_data, contents.earlier))
    job = evaluation.graph, [value.var for value in evaluation.values], earlier
    (arrays,) = sandbox.run(sandbox.cache(with_users_cache), _compiled_results, *job)
    return _with_results(evaluation, arrays)


def _compiled_results(
    graph: Graph, wanted: list[Var], earlier: list[Program]
) -> Iterator[list[mx.array]]:
    prebuild.prebuild_kernels(earlier)
    yield replay(graph, wanted, compiling(set(walk(graph.nodes))))


def has_traces(graph: Graph) -> bool:
    """Return whether a graph has a call that can be compiled again."""
    return any(node.trace is not None for node in walk(graph.nodes))
