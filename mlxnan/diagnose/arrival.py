"""Rewrites the report of a value that came out of a collective: its cause is on another rank."""

from dataclasses import replace

from mlxnan.graph import collectives
from mlxnan.report.ranks import Ranks
from mlxnan.report.whole import Report
from mlxnan.report.words import spelled


def has_arrived(report: Report) -> bool:
    place = report.origin
    return place is not None and place.op in collectives.NAMES and place.part == "value"


def retold(report: Report) -> Report:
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
