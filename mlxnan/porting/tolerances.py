"""How large an error rounding and quantization explain, at each check."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import Any

import mlx.core as mx
import numpy as np

from mlxnan.porting.calls import Model, Trace
from mlxnan.porting.forcing import Check, CheckKey, Forcer, Run
from mlxnan.porting.mlx_model import quantization
from mlxnan.porting.values import error

# The gap above 1, and the error that any few ops may have. The coarsest dtype is first.
_DTYPES = {"bfloat16": (2.0**-7, 0.02), "float16": (2.0**-10, 0.003), "float32": (2.0**-23, 5e-5)}
_SHAKE = 2  # gaps: several times what one rounding does
_PER_POSITION = 2.0**-21  # the float32 angle of a rotary embedding loses digits as it grows
_SHAKES = 4


def precision(models: Iterable[tuple[Model, Trace]]) -> str:
    """Return the coarsest float dtype of any weight or value."""
    names = {"float32"}
    for model, trace in models:
        names |= {x.dtype for call in trace.calls for x in (*call.inputs, *call.outputs)}
        names |= {x.dtype for each in model.modules.values() for x in model.weights(each).values()}
        if model.coarse_products():
            names.add("float16")
    return next(name for name in _DTYPES if name in names)


def least_tolerance(dtype: str) -> float:
    """Return the error that is never a finding."""
    return _DTYPES[dtype][1]


@dataclass
class Tolerances:
    """The dtype's tolerance, and what each check was seen to need beyond it."""

    dtype: str
    moved: dict[CheckKey, float] = field(default_factory=dict)

    def __call__(self, check: Check) -> float:
        shape = check.expected.shape
        # The error of a few values varies more from one rounding to the next.
        spread = 0.7 + 3 / math.sqrt(shape[-1] if shape else 1)
        return self.least(check) + spread * self.moved.get(check.key, 0)

    def least(self, check: Check) -> float:
        """Return the part that is not measured."""
        positions = max(check.expected.shape[1:-1], default=0)
        least = max(least_tolerance(self.dtype), positions * _PER_POSITION)
        return least if check.got.is_float else 0

    def failing(self, run: Run) -> list[Check]:
        """Return the checks whose error is too large."""
        return [check for check in run.checks.values() if check.error > self(check)]


def measured(forcer: Forcer, run: Run, dtype: str, mirror: Forcer | None) -> Tolerances:
    """Return the tolerances for a run. `mirror` forces a quantized reference with its own values.

    If a check fails, the run is repeated with values and quantized weights moved by about their
    rounding. That shows where rounding is amplified, as by a sharp softmax or a choice of experts.
    """
    tolerances = Tolerances(dtype)
    for number in range(_SHAKES):
        failing = tolerances.failing(run)
        if not failing or (number and not any(map(_could_be_a_choice, failing))):
            break
        shaken = _shaken(forcer, dtype, number).checks
        theirs = _shaken(mirror, dtype, number).checks if mirror else {}
        for key, check in run.checks.items():
            moved = 0.0
            if key in shaken and check.got.data.shape == shaken[key].got.data.shape:
                moved += error(shaken[key].got.data, check.got.data)
            if (other := theirs.get((*forcer.pairs[check.call.key].key, *key[2:]))) is not None:
                moved += other.error
            if math.isfinite(moved):
                tolerances.moved[key] = max(moved, tolerances.moved.get(key, 0))
    # The rounding that tips a choice may come after the last check, where no shake reaches.
    for check in filter(_could_be_a_choice, tolerances.failing(run)):
        is_rounded = dtype != "float32" and not _has_lost_a_row(check)
        if is_rounded and in_float32(forcer, check) <= tolerances(check):
            tolerances.moved[check.key] = 2 * check.error
    return tolerances


def in_float32(forcer: Forcer, check: Check) -> float:
    """Return the error of a check when the code before it computes in float32."""
    again = replace(forcer, widens=True).run(check.owner).checks.get(check.key)
    return math.inf if again is None else again.error


def _has_lost_a_row(check: Check) -> bool:
    """Return whether a row is all 0, as after an overflow in a norm."""
    return bool((~check.got.data.any(-1) & check.expected.any(-1)).any())


def _could_be_a_choice(check: Check) -> bool:
    """Return whether at most half of the rows hold the error, as when a top-k picks another."""
    if not math.isfinite(check.error) or not check.expected.ndim:
        return False
    if not check.got.is_float:
        return True
    gaps = np.square(np.abs(check.got.data - check.expected)).sum(-1)
    return gaps.size < 3 or bool(np.median(gaps) < 0.05 * gaps.max())


def _shaken(forcer: Forcer, dtype: str, number: int) -> Run:
    # Two runs in a row move opposite ways, so that one of them tips each near tie.
    random = np.random.default_rng(number // 2)
    size = np.float32(_SHAKE * _DTYPES[dtype][0] * (-1) ** number)
    modules = forcer.port.modules.values()
    packed = {id(each): (each, each["weight"]) for each in modules if quantization(each)}

    def shake(check: Check) -> np.ndarray:
        data = check.expected
        if data.dtype.kind != "f":
            return data
        return np.asarray(data * (1 + size * random.standard_normal(data.shape, np.float32)))

    def flip(module: Any) -> None:
        # It is lazy, and made anew after each call, so that no second model is held.
        if id(module) in packed:
            module["weight"] = _flipped(packed[id(module)][1], module.bits, number)

    def flip_all() -> None:
        for module, _ in packed.values():
            flip(module)

    return forcer.run(edit=flip_all, choose=shake, on_return=flip)


def _flipped(packed: mx.array, bits: int, seed: int) -> mx.array:
    """Move half of a quantized weight's values by one step, which is 2.4 times their own error."""
    lowest = np.arange(packed.shape[-1] * 32) % bits == 0
    mask = mx.array(np.packbits(lowest, bitorder="little").view(np.uint32))
    random = np.random.default_rng(seed)
    rows, columns = (*packed.shape[:-1], 1), packed.shape[-1:]
    down, across = (mx.array(random.integers(0, 2**32, x, np.uint32)) for x in (rows, columns))
    return packed ^ (((down * (across | 1)) >> 3 ^ down * across << 16) & mask)
