"""Small edits of the source that may keep MLX from building the wrong kernel."""

from collections.abc import Iterator

import mlx.core as mx

from mlxnan.fusion import prebuild
from mlxnan.fusion.regions import Unit
from mlxnan.graph import ops, trees
from mlxnan.graph.nodes import Node
from mlxnan.graph.walk import Visit
from mlxnan.replay.edits import Edit, Scope, hook_for
from mlxnan.replay.program import Program, compiled_calls, compiling
from mlxnan.replay.symptom import FailureTest

_MOST_UNITS = 6
# The actions to try, the simplest first, and how the report words each.
TITLES = {
    "barrier after": "mx.contiguous around {op} at {line}",
    "barrier on numbers": "mx.contiguous(mx.array(c)) for the number c in {op} at {line}",
    "barrier before": "mx.contiguous on the operands of {op} at {line}",
    "barrier on gradient": "a custom vjp with mx.contiguous(cotangent) after {op} at {line}",
}


def candidates(region: list[Unit]) -> dict[Edit, Node]:
    """Return the edits to try, in order, each with an op of the region that it applies to."""
    pairs = [(a, unit.node) for a in TITLES for unit in region[:_MOST_UNITS] if _suits(a, unit)]
    return {Edit(Scope.line_of(Visit(node)), action): node for action, node in pairs}


def _suits(action: str, unit: Unit) -> bool:
    if action == "barrier on numbers":
        has_number = any(type(leaf) in (int, float) for leaf in trees.leaves(unit.node.template))
        has_float = any(mx.issubdtype(var.dtype, mx.inexact) for var in unit.node.inputs)
        return has_number and has_float and ops.display_name(unit.node) in ops.ELEMENTWISE
    return action != "barrier on gradient" or unit.gradient is not None


def first_that_works(
    symptom: FailureTest, call: int, tries: list[Edit], earlier: list[Program]
) -> Iterator[tuple[Edit, list[mx.array]]]:
    """Yield the first edit with which the whole compiled evaluation is healthy, and its results."""
    prebuild.prebuild_kernels(earlier)
    calls = compiled_calls(symptom.graph)
    symptom.fails(hook=compiling(calls))  # so that the kernels of the real run are there
    for edit in tries:
        results = symptom.run(hook=compiling(calls, {calls[call].trace: hook_for([edit])}))
        if not symptom.persists(results):
            yield edit, list(results.values())  # the parent has other `Var`s
            return
