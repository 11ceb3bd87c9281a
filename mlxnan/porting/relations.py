"""What the values of a failing check show by themselves: a factor, a term, an activation."""

import itertools
from collections.abc import Iterator

import mlx.core as mx
import numpy as np

from mlxnan.porting import values
from mlxnan.porting.forcing import Check, Run
from mlxnan.porting.mlx_model import array_to_numpy
from mlxnan.report.sections.comparison import Cause

_ACTIVATIONS = "relu gelu gelu_approx gelu_fast_approx silu sigmoid tanh relu6 leaky_relu elu mish"


def gap(got: np.ndarray, right: np.ndarray) -> float:
    """Return the relative error of a whole array."""
    return values.error(got.reshape(1, -1), right.reshape(1, -1))


def factor(got: np.ndarray, right: np.ndarray) -> float:
    """Return the multiple of `right` that is nearest to `got`."""
    size = np.sum(right * right, dtype=np.float64)
    return float(np.sum(got * right, dtype=np.float64) / size) if size else 0.0


def is_reordered(got: np.ndarray, right: np.ndarray) -> bool:
    """Return whether two arrays hold the same values, to the last digits of either dtype."""
    return np.allclose(np.sort(got, None), np.sort(right, None), 1e-4, 1e-5 * np.std(right))


def of_values(check: Check, run: Run, tolerance: float) -> Cause | None:
    """Return the simple change that turns the reference's value into the port's, if one does."""
    got, right = check.got.data, check.expected
    if not check.fits:
        return Cause("shape", port=str(list(got.shape)), reference=str(list(right.shape)))
    if check.got.is_float != (right.dtype.kind in "fc"):
        other = "integers" if check.got.is_float else "floats"
        return Cause("dtype", port=check.got.dtype, reference=other)
    if not np.isfinite(check.error):
        return Cause("not-finite", port=check.got.dtype) if np.isfinite(right).all() else None
    if right.dtype.kind == "f":
        fits = [(values.error(*pair), cause) for *pair, cause in _guesses(check, run, tolerance)]
        error, cause = min(fits, key=lambda fit: fit[0], default=(np.inf, None))
        if error <= min(tolerance, check.error / 3):
            return cause
    elif right.dtype.kind in "iu" and np.ptp(offsets := got.astype(int) - right.astype(int)) == 0:
        return Cause("shifted", port=f"{offsets.flat[0]:+}")
    return Cause("shuffled") if is_reordered(got, right) else None


def _guesses(
    check: Check, run: Run, tolerance: float
) -> Iterator[tuple[np.ndarray, np.ndarray, Cause]]:
    """Yield two arrays that are equal if a cause is true, and that cause."""
    kept = ... if check.got.padding is None else ~check.got.padding
    got, right = check.got.data[kept], check.expected[kept]
    if got.size > 2:
        if times := factor(got, right):
            yield got / times, right, Cause("factor", port=f"{times:.4g}")
        offset = np.mean(got - right)
        yield got - offset, right, Cause("shifted", port=f"{offset:+.4g}")
    terms = [
        (name, term[kept])
        for name, term in _earlier_values(check, run)
        if term.shape == check.expected.shape and term.dtype.kind == "f"
    ]
    for name, term in terms:
        if times := factor(got - right, term):
            cause = Cause("term", name, f"{1 + times:.3g}" if abs(1 + times) > 0.01 else "0")
            yield got - times * term, right, cause
    # An activation is after the last module, on one side only, or in a gated MLP.
    last = [term for _, term in terms[-2:]]
    for source in (*last[-1:], got, right):
        yield from _activations(source, 1.0, got, right, tolerance)
    for source, gate in itertools.permutations(last, 2):
        yield from _activations(source, gate, got, right, tolerance)


def _earlier_values(check: Check, run: Run) -> Iterator[tuple[str, np.ndarray]]:
    """Yield by name the input of a check's owner, and what its modules took and gave until then."""
    owner = check.owner
    yield from (("", x.data) for x in owner.inputs[:1])
    for each in itertools.takewhile(lambda each: each is not check, run.checks.values()):
        if each.call.parent is owner and not each.slot:
            yield f"{each.side} of {each.call.path.removeprefix(f'{owner.path}.')}", each.expected


def _activations(
    source: np.ndarray,
    gate: np.ndarray | float,
    got: np.ndarray,
    right: np.ndarray,
    tolerance: float,
) -> Iterator[tuple[np.ndarray, np.ndarray, Cause]]:
    import mlx.nn as nn  # `import mlxnan` leaves it to the program

    array = mx.array(np.array(source, np.float32, order="C"))
    results = {"": source * gate}
    results |= {x: array_to_numpy(getattr(nn, x)(array)) * gate for x in _ACTIVATIONS.split()}
    own, theirs = (min(results, key=lambda x: values.error(results[x], y)) for y in (got, right))
    if own != theirs and values.error(results[own], got) <= tolerance:
        yield results[theirs], right, Cause("activation", port=own, reference=theirs)
