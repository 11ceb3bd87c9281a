"""The report as JSON. Fields are only ever added."""

from dataclasses import asdict
from typing import Any

from mlxnan.report.data import Frame, Place, Report

FORMAT = 1


def as_dict(report: Report) -> dict[str, Any]:
    return {
        "format": FORMAT,
        "found": report.found,
        "headline": report.headline,
        "when": report.when,
        "origin": _place(report.origin),
        "nan": _place(report.nan),
        "written": _place(report.written),
        "why": report.why,
        "path": [asdict(step) for step in report.path],
        "results": [asdict(result) | {"shape": list(result.shape)} for result in report.results],
        "fixes": [asdict(fix) for fix in report.fixes],
        "compile_only": report.compile_only,
        "inside_op": report.inside_op,
        "unseen": [_line(frame) for frame in report.unseen],
        "kernel": None,
        "hazards": [],
        "notes": list(report.notes),
    }


def _place(place: Place | None) -> dict[str, Any] | None:
    if place is None:
        return None
    return {
        "op": place.op,
        "kind": place.kind,
        "phase": place.phase,
        "module": place.module,
        "input": place.input,
        "stack": [_frame(frame) for frame in place.stack],
        "part": place.part,
        "dtype": place.dtype,
        "shape": list(place.shape),
        "count": place.count,
        "index": list(place.index),
        "value": place.value,
        "operands": list(place.operands),
    }


def _line(frame: Frame) -> dict[str, Any]:
    return {"file": frame.file, "line": frame.line}


def _frame(frame: Frame) -> dict[str, Any]:
    columns = {"column": frame.column, "end_column": frame.end_column}
    return _line(frame) | {"function": frame.function} | columns
