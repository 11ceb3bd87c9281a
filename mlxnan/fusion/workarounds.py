"""Small edits of the source that may keep MLX from building the wrong kernel."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import mlx.core as mx

from mlxnan.checks import masks
from mlxnan.fusion import prebuild
from mlxnan.fusion.units import Unit, Units
from mlxnan.graph import ops, trees
from mlxnan.graph.nodes import Call, Node
from mlxnan.graph.walk import Visit
from mlxnan.replay.interpreter import Hook, Run, replay
from mlxnan.replay.program import Program
from mlxnan.replay.symptom import Symptom

_MOST_UNITS = 6


class Workaround(NamedTuple):
    kind: str  # a key of EDITS
    unit: int
    nodes: tuple[int, ...]  # every unit on the same piece of source, since an edit changes all


def _after(call: Call, run: Run) -> list[mx.array]:
    return [mx.contiguous(array) for array in run(call)]


def _before(call: Call, run: Run) -> list[mx.array]:
    return run(trees.map_arrays(mx.contiguous, call))


def _constants(call: Call, run: Run) -> list[mx.array]:
    dtype = next(x.dtype for x in trees.arrays(call) if masks.is_float(x))

    def hidden(leaf: Any) -> Any:
        return mx.contiguous(mx.array(leaf, dtype)) if type(leaf) in (int, float) else leaf

    return run(trees.map_leaves(hidden, call))


def _gradient(call: Call, run: Run) -> list[mx.array]:
    barrier = mx.custom_function(lambda x: x)
    barrier.vjp(lambda primal, cotangent, output: mx.contiguous(cotangent))
    return [barrier(array) for array in run(call)]


EDITS = {
    "after": (_after, "mx.contiguous around {op} at {line}"),
    "constants": (_constants, "mx.contiguous(mx.array(c)) for the number c in {op} at {line}"),
    "before": (_before, "mx.contiguous on the operands of {op} at {line}"),
    "gradient": (_gradient, "a custom vjp with mx.contiguous(cotangent) after {op} at {line}"),
}


def candidates(whole: Units, region: list[Unit]) -> list[Workaround]:
    """The simplest edits first."""

    def alike(unit: Unit) -> tuple[int, ...]:
        same = unit.node.op, unit.node.site.stack
        return tuple(i for i, u in enumerate(whole.units) if (u.node.op, u.node.site.stack) == same)

    pairs = [(kind, unit) for kind in EDITS for unit in region[:_MOST_UNITS] if _suits(kind, unit)]
    return [Workaround(kind, whole.units.index(unit), alike(unit)) for kind, unit in pairs]


def _suits(kind: str, unit: Unit) -> bool:
    if kind == "constants":
        has_number = any(type(leaf) in (int, float) for leaf in trees.leaves(unit.node.template))
        has_float = any(mx.issubdtype(var.dtype, mx.inexact) for var in unit.node.inputs)
        return has_number and has_float and ops.display_name(unit.node) in ops.ELEMENTWISE
    return kind != "gradient" or unit.gradient is not None


def first_cure(
    symptom: Symptom, call: int, tries: list[Workaround], earlier: list[Program]
) -> Iterator[tuple[Workaround, list[mx.array]]]:
    """The first edit with which the whole compiled evaluation is healthy, and its results."""
    prebuild.prebuild_kernels(earlier)
    symptom.fails_compiling(symptom.calls)  # the kernels that the real run built are still there
    edited, units = symptom.calls[call], Units(symptom.program(symptom.calls[call])).units
    for workaround in tries:
        hook = _at({units[i].node for i in workaround.nodes}, workaround.kind)
        results = replay(
            symptom.graph, symptom.alarming, symptom.compiling(symptom.calls, {edited.trace: hook})
        )
        if not symptom.is_failure(results):
            yield workaround, results
            return


def _at(nodes: set[Node], kind: str) -> Hook:
    def hook(visit: Visit, call: Call, run: Run) -> list[mx.array]:
        return EDITS[kind][0](call, run) if visit.node in nodes else run(call)

    return hook
