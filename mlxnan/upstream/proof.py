"""Proves a finding by replay: with its elements put right, the origin's element is finite."""

from collections.abc import Iterator

import mlx.core as mx
import numpy as np

from mlxnan.checks import masks
from mlxnan.containment import REFUSALS, suppressed
from mlxnan.graph.devices import smallest_normal
from mlxnan.replay.tapped_run import Replays
from mlxnan.upstream.finding import Finding
from mlxnan.upstream.tensors import Elements, Run, Tensor, as_float64

_MASK = -1e4  # fits every dtype, and leaves room for a score


def removes_the_fault(finding: Finding, origin: Elements) -> bool:
    """Return whether the origin's element is finite once the finding's elements are right."""
    tensor = finding.elements.tensor
    if not tensor.layout.size:  # no array of its shape has an element: the walk saw only such ones
        return True
    again = _later_runs(tensor) if finding.cause == "underflow" else []
    for array in _put_right(finding):
        with suppressed(*REFUSALS):
            later = tensor.run.tapped.values.lazily(x.number for x in again)
            changed = {i: mx.where(x == 0, array, x) for i, x in later.items()}
            changed[tensor.number] = array
            value = _replayed(tensor.run, changed, origin.tensor)[origin.index]
            if finding.is_strict:  # a float32 array would cure any overflow of 16 bits after it
                value = value.astype(origin.tensor.layout.dtype)
            if not masks.bad(value):
                return True
    return False


def _later_runs(tensor: Tensor) -> list[Tensor]:
    """Return the later outputs of the same source in a loop, where a value would underflow anew."""
    later = (Tensor(tensor.run, i) for i in tensor.run.tapped.values if i > tensor.number)
    own = tensor.name, tensor.site, tensor.shape
    return [x for x in later if x.node and (x.name, x.site, x.shape) == own]


def _replayed(run: Run, changed: dict[int, mx.array], wanted: Tensor) -> mx.array:
    """Return one tensor when some taps have new arrays, which may be in an earlier evaluation."""
    if run is wanted.run:
        return Replays(run.tapped).run(changed, wanted.number)
    assert run.reader is not None
    result = _replayed(run, changed, Tensor(run, run.tapped.results[run.reader.tap.var]))
    return _replayed(run.reader.run, {run.reader.number: result}, wanted)


def _put_right(finding: Finding) -> Iterator[mx.array]:
    """Yield arrays that lack the fault, the most faithful first."""
    elements, tensor = finding.elements, finding.elements.tensor
    dtype, value = tensor.layout.dtype, elements.values[0]

    def having(values: np.ndarray, dtype: mx.Dtype = dtype) -> mx.array:
        return mx.array(values.astype(np.int64 if dtype == mx.int64 else np.float32)).astype(dtype)

    if finding.wrong is None or finding.exact_values is None:
        chosen = np.zeros(tensor.shape, bool)
        chosen.flat[elements.flat] = True
        where = mx.array(chosen)
        if finding.cause in ("mask", "data") and abs(value) > -_MASK / 2:
            where = mx.abs(tensor.array.astype(mx.float32)) > -_MASK / 2
        others: dict[str, list[float]] = {
            "mask": [_MASK, 0],
            "empty-selection": [0 if value else 1],
        }
        for other in others.get(finding.cause, [0.5, 2]):
            yield mx.where(where, mx.array(other).astype(dtype), tensor.array)
        return
    real, exact = as_float64(tensor.array), finding.exact_values
    if finding.cause == "wrap":
        yield having(np.where(finding.wrong, exact, real), mx.int64)
        return
    yield having(np.where(finding.wrong, exact, real))
    if dtype.size == 2:
        yield having(np.where(finding.wrong, exact, real), mx.float32)
    if finding.is_strict:
        return
    # The dtype cannot hold the exact value, so take the nearest on its side that it can.
    limits, side = mx.finfo(dtype), np.sign(exact - real)
    smallest = smallest_normal(dtype)
    for step in (np.maximum(np.abs(real) * limits.eps, smallest), np.maximum(np.abs(real), 1) / 64):
        yield having(np.where(finding.wrong, exact + side * step, real))
