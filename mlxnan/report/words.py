"""How numbers and places are spelled, in every view."""

import difflib
import math
import os
import re
from collections.abc import Iterable, Sequence
from contextlib import suppress

from mlxnan.core import notebook
from mlxnan.core.source import Frame

_KERNEL_NAME_WIDTH = 40


def number(value: complex) -> str:
    """Return a number with six digits, or whole where it is compared with 65,504."""
    if isinstance(value, complex):
        return f"{value:.6g}"
    if math.isnan(value):
        return "NaN"
    if math.isinf(value):
        return "+inf" if value > 0 else "-inf"
    return f"{value:,.0f}" if 1e4 <= abs(value) < 1e9 else f"{value:.6g}"


def unrounded(value: complex) -> str:
    """Return `number`, with more digits if that would pass a fraction off as a whole number."""
    text = number(value)
    if isinstance(value, float) and math.isfinite(value) and not value.is_integer():
        spellings = (text, *(f"{value:,.{digits}g}" for digits in range(7, 18)))
        return next(x for x in spellings if not float(x.replace(",", "")).is_integer())
    return text


def spelled(value: str) -> str:
    """Return the `value` of a place as a sentence spells it."""
    return "NaN" if value == "nan" else value


def counted(count: int, noun: str) -> str:
    """Return "1 op" or "2 ops"."""
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def few(lines: Sequence[str], most: int = 3, lead: str = "and ") -> list[str]:
    """Return the first lines, and one that counts the rest."""
    rest = len(lines) - most
    return [*lines[:most], f"{lead}{rest:,} more"] if rest > 0 else list(lines)


def listed(items: Iterable[object], most: int = 3) -> str:
    """Return "a and b", or "a, b, c and 3 more"."""
    *words, last = few(list(map(str, items)), most, lead="")
    return f"{', '.join(words)} and {last}" if words else last


def did_you_mean(name: str, known: Iterable[str]) -> str:
    """Return a question that offers the nearest known name, to end an error, or nothing."""
    near = difflib.get_close_matches(name, list(known), 1)
    return f'. Did you mean "{near[0]}"?' if near else ""


def kernel_name(name: str) -> str:
    """Return a kernel's name without its middle if it is long, as it names every op."""
    return name if len(name) <= _KERNEL_NAME_WIDTH else f"{name[:22]}...{name[-15:]}"


def in_any_layer(path: str) -> str:
    """Return a module's path with `*` for each index."""
    return re.sub(r"(?<![^.])\d+(?![^.])", "*", path)


def location(frame: Frame) -> str:
    """Return a file and line, as short as still leads to the file."""
    file = frame.file
    if (cell := notebook.cell_number(file)) is not None:
        return f"Cell {cell}, line {frame.line}"
    if (marker := f"site-packages{os.sep}") in file:
        file = file.rpartition(marker)[2]
    elif os.path.isabs(file):
        with suppress(FileNotFoundError):  # the program may have deleted its working folder
            file = file.removeprefix(os.path.join(os.getcwd(), ""))
    return f"{file}:{frame.line}"


def at(frame: Frame | None) -> str:
    """Return " at file:line", to follow the name of an op, or nothing."""
    return f" at {location(frame)}" if frame else ""


def op_in(phase: str, op: str) -> str:
    """Return an op's name, which in the backward pass is "grad of" it."""
    return f"grad of {op}" if phase == "backward" else op
