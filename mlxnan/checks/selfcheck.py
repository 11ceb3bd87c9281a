"""Comparing one path with another on known inputs, which reach every variant of every kernel."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from types import ModuleType
from typing import Any

import mlx.core as mx
import numpy as np

from .formats import dtype_name
from .launch import FLAG_SLOTS
from .metal import FLOAT_DTYPES, INDEX_DTYPES

# Enough for three threadgroups, and a multiple of nothing that the kernels step by.
_SIZE = 9001

_Case = tuple[str, mx.Dtype, tuple[Any, ...]]


@dataclass(frozen=True)
class SelfCheck:
    """How a path fared against a reference. `str()` gives a text to paste into a bug report."""

    path: str
    reference: str
    cases: int
    problems: tuple[str, ...]

    def __str__(self) -> str:
        agreed = f"{self.cases - len(self.problems)} of {self.cases} cases agree"
        return "\n  ".join([f"{self.path} against {self.reference}: {agreed}", *self.problems])


def path_name(path: ModuleType) -> str:
    return path.__name__.rpartition(".")[2]


def compare(path: ModuleType, reference: ModuleType) -> SelfCheck:
    cases = [case for dtype in FLOAT_DTYPES for case in _float_cases(dtype)]
    cases += [case for dtype in INDEX_DTYPES for case in _index_cases(dtype)]
    problems = [_problem(path, reference, case) for case in cases]
    return SelfCheck(path_name(path), path_name(reference), len(cases), (*filter(None, problems),))


def _problem(path: ModuleType, reference: ModuleType, case: _Case) -> str | None:
    check, dtype, arguments = case
    label = f"{check} of {dtype_name(dtype)}"
    try:
        got, expected = (getattr(p, check)(*arguments) for p in (path, reference))
    except Exception as error:
        return f"{label} raised {type(error).__name__}: {error}"
    return None if got == expected else f"{label} gave {got}, not {expected}"


def _float_cases(dtype: mx.Dtype) -> Iterator[_Case]:
    # No subnormals: a GPU's own ops may flush them, and would then be the ones at fault.
    def ramp(size: int, planted: dict[int, float]) -> mx.array:
        values = np.linspace(-300, 700, size).astype(np.complex64)
        values.imag = values.real / 2
        for count, (position, value) in enumerate(planted.items()):
            imaginary = dtype == mx.complex64 and (count + size) % 2
            (values.imag if imaginary else values.real)[position] = value
        return mx.array(values if dtype == mx.complex64 else values.real.copy()).astype(dtype)

    healthy, small = ramp(_SIZE, {}), ramp(3, {1: -math.inf})
    mixed = ramp(_SIZE, {4400: math.inf, 4401: math.nan, 300: -math.inf, _SIZE - 1: math.nan})
    for array in (healthy, small, mixed, ramp(1, {0: math.nan})):
        yield "statistics", dtype, (array,)
    # An odd cycle over two launches shows each slot of the flag kernel different contents.
    cycle = [healthy, ramp(_SIZE, {-1: math.nan}), ramp(3, {}), small, ramp(40, {0: math.inf})]
    yield "nonfinite", dtype, ([cycle[i % len(cycle)] for i in range(2 * FLAG_SLOTS + 1)],)


def _index_cases(dtype: mx.Dtype) -> Iterator[_Case]:
    name = dtype_name(dtype)
    low = 0 if name.startswith("u") else -50
    valid = (np.arange(_SIZE) % (50 - low) + low).astype(name)
    invalid = valid.copy()
    invalid[[4400, _SIZE - 1]] = low - 1 if low else np.iinfo(name).max, 50
    for indices in (valid, invalid, invalid[-3:]):
        yield "first_outside", dtype, (mx.array(indices), low, 49)
