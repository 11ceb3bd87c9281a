"""Comparing one path with another on known inputs, which reach every variant of every kernel."""

import math
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from types import ModuleType
from typing import Any

import mlx.core as mx
import numpy as np

from mlxnan.checks.dtypes import dtype_name
from mlxnan.checks.launch import FLAG_SLOTS
from mlxnan.checks.metal import FLOAT_DTYPES, INDEX_DTYPES

# Enough for three threadgroups, and a multiple of nothing that the kernels step by.
_SIZE = 9001

# A kernel is built for one check and one dtype.
Kernel = tuple[str, mx.Dtype]
KERNELS: list[Kernel] = [
    *((check, dtype) for dtype in FLOAT_DTYPES for check in ("statistics", "nonfinite")),
    *(("first_outside", dtype) for dtype in INDEX_DTYPES),
]

_Arguments = tuple[Any, ...]
_Case = tuple[str, mx.Dtype, _Arguments]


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


def compare(path: ModuleType, reference: ModuleType, kernels: Collection[Kernel]) -> SelfCheck:
    """Run both paths on the cases that reach `kernels`."""
    cases = [
        (check, dtype, arguments) for check, dtype in kernels for arguments in _CASES[check](dtype)
    ]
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


def _ramp(dtype: mx.Dtype, size: int, planted: dict[int, float]) -> mx.array:
    # No subnormals: a GPU's own ops may flush them, and would then be the ones at fault.
    values = np.linspace(-300, 700, size).astype(np.complex64)
    values.imag = values.real / 2
    for count, (position, value) in enumerate(planted.items()):
        imaginary = dtype == mx.complex64 and (count + size) % 2
        (values.imag if imaginary else values.real)[position] = value
    return mx.array(values if dtype == mx.complex64 else values.real.copy()).astype(dtype)


def _statistics_cases(dtype: mx.Dtype) -> Iterator[_Arguments]:
    mixed = {4400: math.inf, 4401: math.nan, 300: -math.inf, _SIZE - 1: math.nan}
    for size, planted in [(_SIZE, {}), (3, {1: -math.inf}), (_SIZE, mixed), (1, {0: math.nan})]:
        yield (_ramp(dtype, size, planted),)


def _flag_cases(dtype: mx.Dtype) -> Iterator[_Arguments]:
    # An odd cycle over two launches shows each slot of the flag kernel different contents.
    cycle = [
        _ramp(dtype, _SIZE, {}),
        _ramp(dtype, _SIZE, {-1: math.nan}),
        _ramp(dtype, 3, {}),
        _ramp(dtype, 3, {1: -math.inf}),
        _ramp(dtype, 40, {0: math.inf}),
    ]
    yield ([cycle[i % len(cycle)] for i in range(2 * FLAG_SLOTS + 1)],)


def _index_cases(dtype: mx.Dtype) -> Iterator[_Arguments]:
    name = dtype_name(dtype)
    low = 0 if name.startswith("u") else -50
    valid = (np.arange(_SIZE) % (50 - low) + low).astype(name)
    invalid = valid.copy()
    invalid[[4400, _SIZE - 1]] = low - 1 if low else np.iinfo(name).max, 50
    for indices in (valid, invalid, invalid[-3:]):
        yield mx.array(indices), low, 49


_CASES = {"statistics": _statistics_cases, "nonfinite": _flag_cases, "first_outside": _index_cases}
