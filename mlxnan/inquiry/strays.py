"""The report of an index that is out of range."""

from functools import partial
from typing import Any

import numpy as np

from mlxnan.budget import Budget
from mlxnan.checks.formats import dtype_name
from mlxnan.diagnose import knowledge, terms
from mlxnan.diagnose.names import Names
from mlxnan.diagnose.silent.inspection import Inspection, Stray
from mlxnan.graph.nodes import Graph, Var, calls_compiled
from mlxnan.graph.replay import Visit
from mlxnan.inquiry import headlines, questions
from mlxnan.report.data import Place
from mlxnan.report.silent import Silent
from mlxnan.report.whole import Report


def find(graph: Graph, wanted: list[Var], when: str) -> Report | None:
    """By a replay that runs no gather before its indices have passed."""
    inspection = Inspection(graph, wanted)
    stray = inspection.stray or inspection.late_stray()
    return stray and report(graph, stray, when)


def report(graph: Graph, stray: Stray, when: str) -> Report:
    visit, limit = stray.visit, stray.limit
    index = tuple(int(i) for i in np.argwhere(stray.outside)[0])
    value, indices = int(stray.indices[index]), limit.indices
    dtype = dtype_name(indices.dtype) if limit.path in stray.variables else "int"
    origin = place(
        visit,
        kind="index",
        dtype=dtype,
        shape=stray.indices.shape,
        count=int(stray.outside.sum()),
        index=index,
        value=str(value),
    )
    name = f"{origin.module} ({origin.name})" if origin.module else origin.name
    found = Report(
        True,
        f"index {value:,} out of range in {name}",
        headlines.when([visit.top], when),
        origin=origin,
        why=_why(graph, stray, value),
        compile_only=compile_only(graph),
        inside_op=False,
        silent=section("index", origin, low=limit.low, bound=limit.bound),
    )
    in_terms = partial(terms.add_index_terms, graph, visit)
    return questions.attempt("placing the origin in the model", found, in_terms, Budget())


def compile_only(graph: Graph) -> bool | None:
    """A function is not traced again for a silent fault, so what its trace froze is untried."""
    return None if calls_compiled(graph) else False


def place(visit: Visit, **facts: Any) -> Place:
    """The op of a visit, with what is wrong in its operand."""
    site, in_rule = visit.site, any(outer.role == "vjp" for outer in visit.ancestry())
    return Place(
        op=knowledge.name(visit.node),
        phase="backward" if in_rule else "forward",
        module=site.module_name,
        input=None,
        stack=site.stack,
        **facts,
    )


def section(kind: Any, at: Place, **more: Any) -> Silent:
    return Silent(kind, at.op, at.frame, at.module, at.shape, at.count, at.index, at.value, **more)


def _why(graph: Graph, stray: Stray, value: int) -> str:
    limit, node = stray.limit, stray.visit.node
    shape = f"{_source_name(graph, stray) or 'The array'} has shape {list(limit.source.shape)}"
    axis = f" on axis {limit.axis}" if limit.axis is not None else ""
    valid = f"takes {limit.low:,} to {limit.bound - 1:,}{axis}" if limit.bound else "is empty"
    writes = any(word in node.op for word in ("setitem", ".at.", "put_", "update"))
    harm = "writes to stray memory or nowhere" if writes else "reads stray memory"
    return f"{shape} and {valid}, but got {value:,}. MLX does not check: it {harm}, or crashes."


def _source_name(graph: Graph, stray: Stray) -> str | None:
    node, var = stray.visit.node, stray.source
    if var in node.weights and node.site.module is not None:
        return node.site.module.name(node.weights[var])
    return Names(graph).of([var])[0]
