"""The report as JSON. Fields are only ever added."""

import dataclasses
from typing import Any

from mlxnan.core.source import Place
from mlxnan.report.findings import STANDARD_SECTIONS, Findings
from mlxnan.report.model import Fix, KernelFault, json_fields, place_json

FORMAT = 1
_FIX = "change finite moved reference value verdict flaw code frame"


def as_dict(report: Findings) -> dict[str, Any]:
    """Return every field of a report. A standard section that it lacks is None."""
    fields = json_fields(
        report,
        " ".join(each.name for each in dataclasses.fields(Findings) if each.name != "sections"),
        origin=_place(report.origin),
        nan=_place(report.nan),
        written=_place(report.written),
        path=[json_fields(step, "op module value phase") for step in report.path],
        fixes=list(map(_fix, report.fixes)),
        kernel=report.kernel and _fault(report.kernel),
    )
    absent = dict.fromkeys(kind.json_field for kind in STANDARD_SECTIONS)
    present = {section.json_field: section.as_json() for section in report.sections}
    return {"format": FORMAT} | fields | absent | present


def _place(place: Place | None) -> dict[str, Any] | None:
    return None if place is None else place_json(place)


def _fix(fix: Fix) -> dict[str, Any]:
    more = {"next_origin": place_json(fix.next_origin)} if fix.next_origin else {}
    return json_fields(fix, _FIX) | more


def _fault(fault: KernelFault) -> dict[str, Any]:
    real, region = fault.real, fault.region
    names = "name call lines cause smallest whole alternatives after wrong index compiled eager"
    given = {"name": (real or region).name, "call": real and real.call, "whole": real}
    return region.as_json() | json_fields(fault, f"{names} rounding source reconstructed", **given)
