"""Small edits of the source that may keep MLX from building the wrong kernel."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import mlx.core as mx

from mlxnan.diagnose import knowledge, masks
from mlxnan.fusion import priming
from mlxnan.fusion.case import Case
from mlxnan.fusion.units import Unit, Units
from mlxnan.graph import trees
from mlxnan.graph.nodes import Call, Node
from mlxnan.graph.program import Program
from mlxnan.graph.replay import Hook, Run, Visit, replay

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
        return has_number and has_float and knowledge.name(unit.node) in knowledge.ELEMENTWISE
    return kind != "gradient" or unit.gradient is not None


def first_cure(
    case: Case, call: int, tries: list[Workaround], earlier: list[Program]
) -> Iterator[tuple[Workaround, list[mx.array]]]:
    """The first edit with which the whole compiled window is healthy, and its results. A job."""
    priming.prime(earlier)
    case.fails_compiling(case.calls)  # the kernels that the real run built are still there
    edited, units = case.calls[call], Units(case.program(case.calls[call])).units
    for workaround in tries:
        hook = _at({units[i].node for i in workaround.nodes}, workaround.kind)
        results = replay(
            case.graph, case.alarming, case.compiling(case.calls, {edited.trace: hook})
        )
        if not case.is_failure(results):
            yield workaround, results
            return


def _at(nodes: set[Node], kind: str) -> Hook:
    def hook(visit: Visit, call: Call, run: Run) -> list[mx.array]:
        return EDITS[kind][0](call, run) if visit.node in nodes else run(call)

    return hook
