"""The checks as callers see them, and the self-check that decides whether to trust the kernels.

The self-check compares two paths on known inputs, which reach every variant of every kernel.
"""

import math
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from itertools import compress
from types import ModuleType
from typing import Any

import mlx.core as mx
import numpy as np

from mlxnan.checks import cpu, metal, plain
from mlxnan.checks.blocks import Statistics
from mlxnan.checks.dtypes import dtype_name
from mlxnan.checks.metal import FLAG_SLOTS, FLOAT_DTYPES
from mlxnan.core import interrupts
from mlxnan.failures import warn

# Enough for three threadgroups, and a multiple of nothing that the kernels step by.
_SIZE = 9001

# A kernel is built for one check and one dtype.
Kernel = tuple[str, mx.Dtype]
_CHECKS = "statistics_of_each", "nonfinite"  # of each path. Both give an answer for each array.
KERNELS = [(check, dtype) for dtype in FLOAT_DTYPES for check in _CHECKS]

# The CPU reads up to this many values in about the time that a GPU takes to launch a kernel and
# answer. A run from a file is no longer than this.
SMALL = 1 << 18

# The path for a Metal GPU, which is `cpu` once the kernels have failed.
_metal_path: ModuleType = metal
# Each kernel is a library to build, so it has its self-check only when it is first needed.
_unchecked: set[Kernel] = set(KERNELS)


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


def nonfinite(arrays: Sequence[mx.array]) -> list[bool]:
    """Return for each array whether it holds a NaN or an Inf."""
    _evaluate(arrays)
    return _run("nonfinite", arrays)


def any_nonfinite(evaluated: Sequence[mx.array]) -> bool:
    """Return whether any of some evaluated arrays is not finite. It is a guard's hot path."""
    if _path() is cpu:
        return not cpu.all_finite(evaluated)
    return True in nonfinite(evaluated)


def any_nan(arrays: Sequence[mx.array]) -> bool:
    """Return whether any array holds a NaN. An Inf does not count."""
    return any(statistics(array).nan for array in compress(arrays, nonfinite(arrays)))


def gains_by_lazy_flags(arrays: Sequence[mx.array]) -> bool:
    """Return whether `lazy_flags` would spare a wait for arrays like these evaluated ones."""
    is_for_a_gpu = _path() is not cpu and sum(array.size for array in arrays) > SMALL
    return is_for_a_gpu and all(map(metal.suits_kernels, arrays))


def lazy_flags(arrays: Sequence[mx.array]) -> list[mx.array] | None:
    """Return a scan to evaluate with the arrays, which is all 0 if they are finite.

    Returns None if the device has no such scan, or its kernels have yet to pass their self-check.
    """
    path = _path()
    is_unchecked = path is metal and any(("nonfinite", x.dtype) in _unchecked for x in arrays)
    return None if path is cpu or is_unchecked else path.lazy_flags(arrays)


def statistics(array: mx.array) -> Statistics:
    """Return the counts of NaN and Inf, the first of them, and the range of the finite values."""
    mx.eval(array)
    found: Statistics = _run("statistics_of_each", [array])[0]
    return found


def statistics_of_each(arrays: Sequence[mx.array]) -> list[Statistics]:
    """Return the `statistics` of many arrays, with one wait for the Metal kernels."""
    _evaluate(arrays)
    large = iter(_run("statistics_of_each", [array for array in arrays if array.size > SMALL]))
    return [next(large) if array.size > SMALL else cpu.statistics(array) for array in arrays]


def scan_path() -> str:
    """Name the path for large arrays on the default device: "metal", "cpu" or "plain"."""
    return _name(_path())


def self_check() -> SelfCheck:
    """Test the default device's own path afresh. On Metal that is the kernels, in use or not."""
    path = _device_path()
    return _compare(path, cpu if path is plain else plain, KERNELS)


def _evaluate(arrays: Sequence[mx.array]) -> None:
    if mx.is_available(mx.gpu):
        # An evaluation that begins on the GPU refuses float64 among its results, even evaluated.
        mx.eval([array for array in arrays if array.dtype == mx.float64])
        arrays = [array for array in arrays if array.dtype != mx.float64]
    mx.eval(*arrays)


def _device_path() -> ModuleType:
    if mx.default_device().type == mx.cpu:
        return cpu
    return metal if mx.metal.is_available() else plain


def _path() -> ModuleType:
    path = _device_path()
    return _metal_path if path is metal else path


def _run(check: str, arrays: Sequence[mx.array]) -> list[Any]:
    """Call the function named `check` of the path that suits `arrays`."""
    path = _path()
    if path is not cpu and sum(array.size for array in arrays) <= SMALL:
        path = cpu
    if path is not metal:
        return _call(path, check, arrays)
    # The inputs are already evaluated, so an error here is not the program's own.
    try:
        problems = _check_new_kernels(check, arrays)
        if not problems:
            return _call(metal, check, arrays)
        _give_up_kernels(f"failed their self-check ({problems[0]})")
    except Exception as error:
        interrupts.pass_on(error)
        _give_up_kernels(f"raised {type(error).__name__} ({error})")
    return _call(cpu, check, arrays)


def _call(path: ModuleType, check: str, arrays: Sequence[mx.array]) -> list[Any]:
    answers: list[Any] = getattr(path, check)(arrays)
    return answers


def _check_new_kernels(check: str, arrays: Sequence[mx.array]) -> tuple[str, ...]:
    """Return the problems of the kernels that `check` needs for `arrays`, at their first use."""
    new = _unchecked & {(check, array.dtype) for array in arrays}
    problems = _compare(metal, plain, new).problems if new else ()
    if not problems:
        _unchecked.difference_update(new)
    return problems


def _give_up_kernels(reason: str) -> None:
    global _metal_path
    # A Mac's CPU reads GPU arrays in place, and does not depend on whatever just went wrong.
    _metal_path = cpu
    warn(f"the Metal kernels {reason}. Arrays are checked on the CPU instead.")


def _name(path: ModuleType) -> str:
    """Return "cpu", "metal" or "plain" for that module."""
    return path.__name__.rpartition(".")[2]


def _compare(path: ModuleType, reference: ModuleType, kernels: Collection[Kernel]) -> SelfCheck:
    """Run both paths on the cases that reach `kernels`."""
    cases = [(check, dtype, given) for check, dtype in kernels for given in _CASES[check](dtype)]
    problems = [_problem(path, reference, *case) for case in cases]
    return SelfCheck(_name(path), _name(reference), len(cases), (*filter(None, problems),))


def _problem(
    path: ModuleType, reference: ModuleType, check: str, dtype: mx.Dtype, arrays: list[mx.array]
) -> str | None:
    label = f"{check.removesuffix('_of_each')} of {dtype_name(dtype)}"
    try:
        got, expected = (_call(p, check, arrays) for p in (path, reference))
    except Exception as error:
        interrupts.pass_on(error)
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


def _statistics_cases(dtype: mx.Dtype) -> Iterator[list[mx.array]]:
    mixed = {4400: math.inf, 4401: math.nan, 300: -math.inf, _SIZE - 1: math.nan}
    for size, planted in [(_SIZE, {}), (3, {1: -math.inf}), (_SIZE, mixed), (1, {0: math.nan})]:
        yield [_ramp(dtype, size, planted)]


def _flag_cases(dtype: mx.Dtype) -> Iterator[list[mx.array]]:
    # An odd cycle over two launches shows each slot of the flag kernel different contents.
    cycle = [
        _ramp(dtype, _SIZE, {}),
        _ramp(dtype, _SIZE, {-1: math.nan}),
        _ramp(dtype, 3, {}),
        _ramp(dtype, 3, {1: -math.inf}),
        _ramp(dtype, 40, {0: math.inf}),
    ]
    yield [cycle[i % len(cycle)] for i in range(2 * FLAG_SLOTS + 1)]


_CASES = {"statistics_of_each": _statistics_cases, "nonfinite": _flag_cases}
