"""The fault of a gather or a scatter whose index is out of range."""

from dataclasses import replace
from typing import Any

import numpy as np

from mlxnan.checks.dtypes import dtype_name
from mlxnan.core.source import Origin, Place
from mlxnan.diagnose.fault import Fault, call_among
from mlxnan.graph import ops
from mlxnan.graph.names import Names
from mlxnan.graph.nodes import Graph, Var
from mlxnan.graph.walk import Visit, calls_compiled
from mlxnan.report import wording
from mlxnan.report.sections.silent import Silent
from mlxnan.silent.inspection import BadIndex, Inspection


def find(
    graph: Graph, wanted: list[Var], when: str, even_if_discarded: bool = False
) -> Fault | None:
    """Return the fault of a bad index, by a replay that runs no gather before it is checked."""
    inspection = Inspection(graph, wanted, only_indices=True)
    if found := inspection.bad_index or inspection.late_bad_index():
        return describe(graph, found, when)
    if even_if_discarded and inspection.discarded:
        fault = describe(graph, inspection.discarded[0], when)
        return replace(fault, notes=(wording.STRAY_NAN,))
    return None


def describe(graph: Graph, found: BadIndex, when: str) -> Fault:
    """Return the fault, whose origin is the op that takes the index."""
    visit, limit = found.visit, found.limit
    index = tuple(int(i) for i in np.argwhere(found.outside)[0])
    value = int(found.indices[index])
    place = place_of(
        visit,
        kind="index",
        dtype=dtype_name(limit.indices.dtype) if limit.path in found.variables else "int",
        shape=found.indices.shape,
        count=int(found.outside.sum()),
        index=index,
        value=str(value),
    )
    return Fault(
        call_among([visit.top], when),
        origin=Origin(place, why=_why(graph, found, value)),
        compile_only=compile_only(graph),
        silent=Silent.at("index", place, limit.low, limit.bound),
        is_at_silent_op=True,
        bad_index=(graph, visit),
    )


def note_on(graph: Graph, found: BadIndex) -> str:
    """Return the note on an index whose values are discarded."""
    place = describe(graph, found, "").place
    assert place is not None
    return wording.discarded_index(place)


def compile_only(graph: Graph) -> bool | None:
    """Return None for a compiled call: a silent fault does not have it traced again."""
    return None if calls_compiled(graph) else False


def place_of(visit: Visit, **facts: Any) -> Place:
    """Return the place of a visit's op, with `facts` on what is wrong in its operand."""
    site, op = visit.site, ops.display_name(visit.node)
    module = site.module_name
    return Place(op, phase=visit.phase, module=module, input=None, stack=site.stack, **facts)


def _why(graph: Graph, found: BadIndex, value: int) -> str:
    limit, node = found.limit, found.visit.node
    shape = f"{_source_name(graph, found) or 'The array'} has shape {list(limit.source.shape)}"
    axis = f" on axis {limit.axis}" if limit.axis is not None else ""
    valid = f"takes {limit.low:,} to {limit.bound - 1:,}{axis}" if limit.bound else "is empty"
    writes = any(word in node.op for word in ("setitem", ".at.", "put_", "update"))
    harm = "writes to stray memory or nowhere" if writes else "reads stray memory"
    return f"{shape} and {valid}, but got {value:,}. MLX does not check: it {harm}, or crashes."


def _source_name(graph: Graph, found: BadIndex) -> str | None:
    node, var = found.visit.node, found.source
    if var in node.weights and node.site.module is not None:
        return node.site.module.name(node.weights[var])
    return Names(graph).of([var])[0]
