"""The report as JSON. Fields are only ever added."""

from dataclasses import asdict
from typing import Any

from mlxnan.core.source import Frame, PathStep, Place
from mlxnan.report.findings import STANDARD_SECTIONS, Findings
from mlxnan.report.kernel_text import kernel_dict, kernel_op_dict
from mlxnan.report.model import Fix, Hazard, KernelFault
from mlxnan.report.words import line_fields

FORMAT = 1


def as_dict(report: Findings) -> dict[str, Any]:
    return {
        "format": FORMAT,
        "found": report.found,
        "headline": report.headline,
        "when": report.when,
        "origin": _place(report.origin),
        "nan": _place(report.nan),
        "written": _place(report.written),
        "why": report.why,
        "path": [_step(step) for step in report.path],
        "results": [asdict(result) | {"shape": list(result.shape)} for result in report.results],
        "fixes": [_fix(fix) for fix in report.fixes],
        "compile_only": report.compile_only,
        "inside_op": report.inside_op,
        "unseen": [line_fields(frame) for frame in report.unseen],
        "verdict": report.verdict,
        "kernel": report.kernel and _fault(report.kernel),
        "hazards": [_hazard(hazard) for hazard in report.hazards],
        "opinions": [asdict(opinion) for opinion in report.opinions],
        "smallest_shapes": report.smallest_shapes and list(map(list, report.smallest_shapes)),
        "repro": report.repro,
        "capture": report.capture,
        "notes": list(report.notes),
    } | _sections(report)


def _sections(report: Findings) -> dict[str, Any]:
    absent = dict.fromkeys(kind.json_field for kind in STANDARD_SECTIONS)
    return absent | {section.json_field: section.as_json() for section in report.sections}


def _fix(fix: Fix) -> dict[str, Any]:
    return {
        name: getattr(fix, name) for name in ("change", "finite", "moved", "reference", "value")
    }


def _step(step: PathStep) -> dict[str, Any]:
    return {"op": step.op, "module": step.module, "value": step.value, "phase": step.phase}


def _hazard(hazard: Hazard) -> dict[str, Any]:
    chance = {} if hazard.probability is None else {"probability": hazard.probability}
    return {"kind": hazard.kind, **line_fields(hazard.frame), "advice": hazard.advice} | chance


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


def _frame(frame: Frame) -> dict[str, Any]:
    columns = {"column": frame.column, "end_column": frame.end_column}
    return line_fields(frame) | {"function": frame.function} | columns


def _fault(fault: KernelFault) -> dict[str, Any]:
    return kernel_dict(fault.region) | {
        "name": (fault.real or fault.region).name,
        "call": fault.real and fault.real.call and line_fields(fault.real.call),
        "lines": [line_fields(frame) for frame in fault.lines],
        "cause": fault.cause,
        "smallest": fault.smallest,
        "whole": fault.real and kernel_dict(fault.real),
        "alternatives": list(fault.alternatives),
        "after": fault.after and kernel_dict(fault.after),
        "wrong": kernel_op_dict(fault.wrong),
        "index": list(fault.index),
        "compiled": fault.compiled,
        "eager": fault.eager,
        "rounding": fault.rounding,
        "source": fault.source,
        "reconstructed": fault.reconstructed,
    }
