"""The report of bad results alone. A diagnosis adds to it, or fails and leaves it at that."""

from dataclasses import replace

from mlxnan import checks
from mlxnan.checks import masks
from mlxnan.checks.dtypes import dtype_name
from mlxnan.checks.masks import Mask
from mlxnan.core.source import Frame
from mlxnan.failures import first_line, warn, warn_once
from mlxnan.graph import collectives
from mlxnan.graph.devices import device_for
from mlxnan.graph.nodes import Evaluation, Graph, Value, Var
from mlxnan.graph.walk import walk
from mlxnan.replay import limits
from mlxnan.report import wording
from mlxnan.report.model import BadResult
from mlxnan.report.report import Report
from mlxnan.report.sections.ranks import Ranks
from mlxnan.report.words import spelled


def report_without_origin(evaluation: Evaluation, alarming: dict[Var, Mask], when: str) -> Report:
    names = {
        var: name
        for node in evaluation.graph.nodes
        if node.trace is not None
        for var, name in zip(node.outputs, node.trace.output_names, strict=True)
    }
    results = tuple(
        _bad_result(value, alarming[value.var], value.name or names.get(value.var))
        for value in evaluation.values
        if value.var in alarming
    )
    headline, when = wording.without_origin(results), wording.when(evaluation.graph.nodes, when)
    return Report(True, headline, when, results=results, unseen=unseen(evaluation.graph))


def _bad_result(value: Value, mask: Mask, name: str | None) -> BadResult:
    array = value.held.array
    dtype, nan = dtype_name(array.dtype), masks.count(mask & masks.nan(array))
    name = name or f"{dtype} {list(array.shape) or 'scalar'}"
    return BadResult(name, dtype, tuple(array.shape), nan, masks.count(mask) - nan)


def unseen(graph: Graph) -> tuple[Frame, ...]:
    sites = [held.site for held in graph.inputs.values() if held.source == "unseen"]
    sites += [node.site for node in walk(graph.nodes) if node.op == "opaque"]
    return tuple(dict.fromkeys(site.frame for site in sites if site.frame))


def undiagnosed(
    evaluation: Evaluation, bad: list[Value], when: str, error: Exception
) -> Report | None:
    """Without a replay nothing tells a mask from an overflow, so only NaN raises the alarm."""
    hidden = bool(unseen(evaluation.graph))
    too_large = isinstance(error, limits.TooLarge)
    # A call that could not be seen into often cannot be replayed either.
    if not hidden and not too_large:
        warn_once("diagnosis", error)
    with device_for(evaluation.graph):
        results = [v for v in bad if v.is_result and checks.statistics(v.held.array).nan]
        if not results:
            if too_large and any(value.is_result for value in bad):
                warn(f"a result holds an Inf that may be a mask or a fault. {error}")
            return None
        found = report_without_origin(
            evaluation, {v.var: masks.nan(v.held.array) for v in results}, when
        )
    if too_large:
        return replace(found, why=str(error))
    reason = f"The diagnosis failed: {first_line(error)}"
    return replace(found, why=wording.CANNOT_REPLAY if hidden else reason)


def has_arrived(report: Report) -> bool:
    place = report.origin
    return place is not None and place.op in collectives.NAMES and place.part == "value"


def report_from_other_rank(report: Report) -> Report:
    """No cause or fix that a replay of this rank's ops could find would hold for it."""
    place = report.origin
    assert place is not None
    value, origin = spelled(place.value), replace(place, operands=())
    why = f"Another rank sent the {value}"
    if place.op in collectives.SUMS:
        why += ", or the sum overflowed" if place.kind == "inf" else ", or two sent opposite Infs"
    return Report(
        found=True,
        headline=f"{value} arrived through a collective, {place.op}",
        when=report.when,
        origin=origin,
        nan=origin if report.nan == place else report.nan,
        why=f"{why}. In a replay, no op of this rank makes it.",
        path=report.path,
        results=report.results,
        unseen=report.unseen,
        ranks=Ranks(born_here=False, collective=place.op),
    )
