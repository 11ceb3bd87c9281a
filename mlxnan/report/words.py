"""How numbers and places are spelled, in every view."""

import math
import os
from typing import Any

from mlxnan.core.source import Frame


def number(value: complex) -> str:
    if isinstance(value, complex):
        return f"{value:.6g}"
    if math.isnan(value):
        return "NaN"
    if math.isinf(value):
        return "+inf" if value > 0 else "-inf"
    return f"{value:,.0f}" if 1e4 <= abs(value) < 1e9 else f"{value:.6g}"


def spelled(value: str) -> str:
    """The `value` of a place, for a sentence."""
    return "NaN" if value == "nan" else value


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def location(frame: Frame) -> str:
    """A file and line, as short as still leads to the file."""
    file = frame.file
    if (marker := f"site-packages{os.sep}") in file:
        file = file.rpartition(marker)[2]
    elif os.path.isabs(file):
        file = file.removeprefix(os.path.join(os.getcwd(), ""))
    return f"{file}:{frame.line}"


def at(frame: Frame | None) -> str:
    """To follow the name of an op."""
    return f" at {location(frame)}" if frame else ""


def op_in(phase: str, op: str) -> str:
    return f"grad of {op}" if phase == "backward" else op


def line_fields(frame: Frame | None) -> dict[str, Any]:
    """A line, in JSON."""
    return {"file": frame and frame.file, "line": frame and frame.line}
