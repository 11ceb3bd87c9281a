"""The report that the facts of a fault give by themselves, before any experiment."""

from dataclasses import replace

from mlxnan import compat
from mlxnan.containment import contained
from mlxnan.core.source import Origin
from mlxnan.diagnose.fault import Fault
from mlxnan.graph import collectives
from mlxnan.report import wording
from mlxnan.report.report import Report
from mlxnan.report.sections.ranks import Ranks


def first_report(fault: Fault) -> Report:
    """Return the report of what detection found. It gives a bare one rather than fail."""
    with contained("wording the report"):
        return _worded(fault)
    return Report(True, "a fault that could not be described", fault.when, results=fault.results)


def _worded(fault: Fault) -> Report:
    report = Report(
        True,
        _headline(fault),
        fault.when,
        why=fault.unknown and fault.unknown.value.format(error=fault.error),
        results=fault.results,
        compile_only=fault.compile_only,
        verdict=wording.KERNEL if fault.compile_only else None,
        unseen=fault.unseen,
        notes=fault.notes,
    ).with_section(fault.silent)
    if fault.origin is not None:
        report = with_origin(report, fault.origin)
    return _from_another_rank(report) if fault.is_from_another_rank else report


def with_origin(report: Report, origin: Origin) -> Report:
    """Return the report with the places, the reason and the path of an origin."""
    report = replace(report, why=origin.why, path=origin.path)
    if origin.unseen:
        frames = filter(None, (origin.place.frame, *report.unseen))
        return replace(report, unseen=tuple(dict.fromkeys(frames)))
    places = replace(report, origin=origin.place, nan=origin.nan, written=origin.written)
    return replace(places, inside_op=origin.inside_op)


def _headline(fault: Fault) -> str:
    if fault.origin is not None and not fault.is_at_silent_op:
        silent = fault.silent if fault.is_before_silent_op else None
        return wording.headline(fault.origin, compat.platform_name(), silent)
    if fault.silent is not None and not fault.results:
        return wording.headline_of_silent_op(fault.silent, fault.place)
    return wording.headline_without_origin(fault.results, fault.unknown)


def _from_another_rank(report: Report) -> Report:
    """Return the report without its cause, which a replay of this rank's ops cannot know."""
    place = report.origin
    assert place is not None
    headline, why = wording.from_another_rank(place, place.op in collectives.SUMS)
    origin = replace(place, operands=())
    nan = origin if report.nan == place else report.nan
    report = replace(report, headline=headline, why=why, origin=origin, nan=nan)
    report = replace(report, compile_only=None, inside_op=None)
    return report.with_section(Ranks(born_here=False, collective=place.op))
