"""The report of bad results alone. A diagnosis adds to it, or fails and leaves it at that."""

from dataclasses import replace

from mlxnan import checks
from mlxnan.checks.formats import dtype_name
from mlxnan.diagnose import limits, masks
from mlxnan.diagnose.masks import Mask
from mlxnan.failures import first_line, tell, warn_once
from mlxnan.graph.devices import device_for
from mlxnan.graph.nodes import Graph, Value, Var, Window, walk
from mlxnan.inquiry import headlines
from mlxnan.report.data import BadResult, Frame
from mlxnan.report.whole import Report


def report(window: Window, alarming: dict[Var, Mask], when: str) -> Report:
    names = {
        var: name
        for node in window.graph.nodes
        if node.trace is not None
        for var, name in zip(node.outputs, node.trace.output_names, strict=True)
    }
    results = tuple(
        _bad_result(value, alarming[value.var], value.name or names.get(value.var))
        for value in window.values
        if value.var in alarming
    )
    headline, when = headlines.without_origin(results), headlines.when(window.graph.nodes, when)
    return Report(True, headline, when, results=results, unseen=unseen(window.graph))


def _bad_result(value: Value, mask: Mask, name: str | None) -> BadResult:
    array = value.held.array
    dtype, nan = dtype_name(array.dtype), masks.count(mask & masks.nan(array))
    name = name or f"{dtype} {list(array.shape) or 'scalar'}"
    return BadResult(name, dtype, tuple(array.shape), nan, masks.count(mask) - nan)


def unseen(graph: Graph) -> tuple[Frame, ...]:
    sites = [held.site for held in graph.inputs.values() if held.source == "unseen"]
    sites += [node.site for node in walk(graph.nodes) if node.op == "opaque"]
    return tuple(dict.fromkeys(site.frame for site in sites if site.frame))


def undiagnosed(window: Window, bad: list[Value], when: str, error: Exception) -> Report | None:
    """Without a replay nothing tells a mask from an overflow, so only NaN raises the alarm."""
    hidden = bool(unseen(window.graph))
    too_large = isinstance(error, limits.TooLarge)
    # A call that could not be seen into often cannot be replayed either.
    if not hidden and not too_large:
        warn_once("diagnosis", error)
    with device_for(window.graph):
        results = [v for v in bad if v.is_result and checks.statistics(v.held.array).nan]
        if not results:
            if too_large and any(value.is_result for value in bad):
                tell(f"a result holds an Inf that may be a mask or a fault. {error}")
            return None
        found = report(window, {v.var: masks.nan(v.held.array) for v in results}, when)
    if too_large:
        return replace(found, why=str(error))
    reason = f"The diagnosis failed: {first_line(error)}"
    return replace(found, why=headlines.CANNOT_REPLAY if hidden else reason)
