"""Runs one failing op again by itself, to tell whether it is at fault or its exact result is bad.

`run` is the one way to do so. `wider`, `is_inside` and `cross_check` vary the dtype, the device
and the library. `shrink_operands` varies the shapes, to find the smallest call that fails.
"""

import math
import operator
import warnings
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import mlx.core as mx
import numpy as np

from mlxnan.checks import masks
from mlxnan.checks.dtypes import dtype_name, to_numpy
from mlxnan.containment import REFUSALS, suppressed
from mlxnan.core import progress
from mlxnan.core.search import shortest_prefix
from mlxnan.graph import trees
from mlxnan.graph.nodes import Call
from mlxnan.graph.ops import ATTENTION, ELEMENTWISE, HAVE_FLOAT64, MOVES, is_reflected
from mlxnan.replay.edits import widener
from mlxnan.replay.one_op import OpAtIndex, run_alone
from mlxnan.report.model import Opinion
from mlxnan.report.words import number

Axes = list[tuple[int, int]]  # which operand, and which of its axes
Tangents = dict[int, mx.array] | None  # by the position of their operand

_FLOATS = [mx.float16, mx.bfloat16, mx.float32]
_LARGEST_FACTOR = 1e18  # a few hundred squares of it add up to the end of float32
# With what numpy raises for other arguments than its own, and for an op that it lacks.
_REFUSALS = (*REFUSALS, IndexError, AttributeError, np.linalg.LinAlgError)


def run(
    element: OpAtIndex, call: Call, on_the_cpu: bool = False, tangents: Tangents = None
) -> mx.array:
    """Return the array that holds the element, computed from these arguments."""
    node, position, arriving = element.node, element.position, element.arriving
    return run_alone(node, call, position, arriving, tangents, element.under_grad, on_the_cpu)


def can_run(element: OpAtIndex, tangents: Tangents = None) -> bool:
    """Return whether `run` can compute the element: no draw, and no second derivative."""
    complete = len(trees.arrays(element.call)) == len(element.node.inputs)
    known = "function" not in element.node.options and not element.node.op.startswith("random.")
    first_order = element.derivative == ("vjp",) and element.arriving is not None
    return complete and known and (first_order or bool(tangents) or not element.derivative)


def _attempt(element: OpAtIndex, compute: Callable[[], Any]) -> Any:
    """Return the element of what `compute` gives, or None if that is refused."""
    with suppressed(*_REFUSALS):
        array = compute()
        if isinstance(array, mx.array):
            mx.eval(array)  # so that MLX refuses here if it does, and not inside numpy
            array = np.asarray(array) if array.dtype == mx.float64 else array
        return array[element.index].item() if array.shape == element.array.shape else None
    return None


def _in(element: OpAtIndex, dtype: mx.Dtype, call: Call, tangents: Tangents = None) -> Any:
    # Older versions of MLX abort, rather than raise, on some ops that lack float64.
    if dtype == mx.float64 and element.name not in ELEMENTWISE | HAVE_FLOAT64:
        return None
    wide = trees.map_leaves(widener(_FLOATS, dtype), call)
    return _attempt(element, lambda: run(element, wide, dtype == mx.float64, tangents))


def _wider_dtypes(element: OpAtIndex) -> list[mx.Dtype]:
    if element.dtype not in _FLOATS:
        return []
    return [mx.float64] if element.dtype == mx.float32 else [mx.float32, mx.float64]


def wider(element: OpAtIndex, tangents: Tangents = None) -> tuple[str, Any] | None:
    """Return the narrowest wider dtype in which the element is finite, and its value there."""
    if not can_run(element, tangents) or fails_for_a_subnormal(element):
        return None
    for dtype in _wider_dtypes(element):
        value = _in(element, dtype, element.call, tangents)
        if value is not None and math.isfinite(abs(value)):
            return dtype_name(dtype), value
    return None


def wider_derivative(element: OpAtIndex, tangents: Tangents) -> tuple[str, Any] | None:
    """Return `wider` for a derivative. Ones stand in for the operands that it did not read."""
    node, known = element.node, tangents or {element.position: element.array}
    leaves = zip(trees.leaves(node.template), trees.leaves(element.call), strict=True)
    operands = [leaf for hole, leaf in leaves if hole is trees.Hole]
    for n, var in enumerate(node.inputs):
        if operands[n] is None:
            operands[n] = mx.ones(known.get(n, var).shape or (), var.dtype, stream=mx.cpu)
    whole = replace(element, call=trees.fill(node.template, operands))
    found = wider(whole, tangents)
    again = found and _attempt(whole, lambda: run(whole, whole.call, tangents=tangents))
    return None if again is None or math.isfinite(abs(again)) else found


def _as_the_op_sees_it(element: OpAtIndex) -> Call:
    """Return the call with Python numbers rounded to its dtype, as MLX does before the op."""

    def rounded(leaf: Any) -> Any:
        return mx.array(leaf, element.array.dtype).item() if type(leaf) in (int, float) else leaf

    is_arithmetic = element.name in ELEMENTWISE - {"round"}
    return trees.map_leaves(rounded, element.call) if is_arithmetic else element.call


def _in_numpy(element: OpAtIndex, call: Call) -> Any:
    def widest(leaf: Any) -> Any:
        if not isinstance(leaf, mx.array):
            return leaf
        array = to_numpy(leaf)
        return array.astype(np.result_type(array, np.float64)) if masks.is_float(leaf) else array

    def compute() -> Any:
        function = operator.attrgetter(element.name)(np)
        args, kwargs = trees.map_leaves(widest, call)
        kwargs.pop("stream", None)
        args = args[::-1] if is_reflected(element.node) else args
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            return np.asarray(function(*args, **kwargs))

    # Past the second, numpy's positional arguments are not MLX's.
    applies = not element.derivative and len(call[0]) <= 2 and element.name not in MOVES
    return _attempt(element, compute) if applies else None


def _by_differences(element: OpAtIndex, call: Call) -> Any:
    """Return an element-wise op's gradient by finite differences, or NaN if the sides disagree."""
    if element.arriving is None or element.numbers() is None or element.array.dtype == mx.complex64:
        return None
    forward = replace(element, arriving=None, derivative=(), position=0)
    template, operands = trees.split(call)

    def at(step: float) -> Any:
        moved = list(operands)
        wide = moved[element.position].astype(mx.float64, stream=mx.cpu)
        moved[element.position] = mx.add(wide, step, stream=mx.cpu)
        return _in(forward, mx.float64, trees.fill(template, moved))

    scale = max(abs(element.at(operands[element.position])), 1)
    values = {step: at(step) for step in (0, scale / 2**20, -scale / 2**20, scale / 2**24)}
    if None in values.values() or not math.isfinite(abs(element.at(element.output) or 0)):
        return None
    slopes = [(values[step] - values[0]) / step for step in values if step]
    agree = all(math.isclose(x, slopes[0], rel_tol=1e-3, abs_tol=1e-9 / scale) for x in slopes)
    return slopes[0] * element.at(element.arriving) if agree else math.nan


def _exact(element: OpAtIndex) -> Iterator[tuple[str, Any]]:
    """Yield estimates of the exact result, from the least trusted to the most."""
    call = _as_the_op_sees_it(element)
    for dtype in _wider_dtypes(element):
        yield f"in {dtype_name(dtype)}", _in(element, dtype, call)
    yield "in numpy", _in_numpy(element, call)
    yield "by differences", _by_differences(element, call)


def _repeated(element: OpAtIndex) -> Iterator[tuple[str, Any]]:
    call, copies = element.call, trees.map_arrays(mx.contiguous, element.call)
    yield "again", _attempt(element, lambda: run(element, call))
    yield "on contiguous copies", _attempt(element, lambda: run(element, copies))
    if element.node.device != mx.Device(mx.cpu):
        yield "on the CPU", _attempt(element, lambda: run(element, call, on_the_cpu=True))


def _has_finite_operands(element: OpAtIndex) -> bool:
    rounded = replace(element, call=_as_the_op_sees_it(element))
    numbers = rounded.numbers()
    if numbers is not None:
        return all(math.isfinite(abs(n)) for n in [*numbers, rounded.at(rounded.arriving) or 0])
    arrays = [x for x in (*rounded.operands, rounded.arriving) if x is not None]
    return not any(masks.bad(mx.array(x)).any() for x in arrays)


def huge_operand(element: OpAtIndex) -> float | None:
    """Return a finite operand that no implementation of an op which mixes elements could take.

    It lies outside the op's dtype, as a mask of -1e9 does in float16 attention. Or its square
    overflows float32, which is the widest dtype that a kernel can sum products in.
    """
    if element.name in ELEMENTWISE or element.dtype not in _FLOATS:
        return None
    arrays = [x for x in trees.arrays(element.call) if x.size and x.dtype != mx.complex64]
    is_attention = element.name == ATTENTION
    limit = min(mx.finfo(element.dtype).max, _LARGEST_FACTOR)
    for n, array in enumerate(arrays):
        is_mask = is_attention and n > 2
        if (masks.is_float(array) or is_mask) and array.dtype != mx.float64:
            wide = mx.where(masks.bad(array), 0, array).astype(mx.float32)
            largest = max(wide.min().item(), wide.max().item(), key=abs)
            # A norm could rescale values that are all large. One among ordinary ones is bad data.
            is_typical = (mx.abs(wide) > abs(largest) / 1e6).mean().item() > 0.5
            if len(arrays) == 1 and is_typical:
                continue
            if abs(largest) > (mx.finfo(element.dtype).max if is_mask else limit):
                return float(largest)
    return None


def _fits(element: OpAtIndex, value: Any) -> bool:
    dtype = mx.float32 if element.dtype == mx.complex64 else element.dtype
    return bool(abs(value) <= mx.finfo(dtype).max)


def fails_for_a_subnormal(element: OpAtIndex) -> bool:
    """Return whether the element is bad because the GPU reads an operand's subnormals as 0."""
    if element.node.device == mx.Device(mx.cpu) or not can_run(element):
        return False
    flushed = trees.map_leaves(element.as_the_device_reads, element.call)
    if all(map(operator.is_, trees.leaves(flushed), trees.leaves(element.call))):
        return False
    as_given = _attempt(element, lambda: run(element, element.call, on_the_cpu=True))
    as_read = _attempt(element, lambda: run(element, flushed, on_the_cpu=True))
    if as_given is None or as_read is None:
        return False
    return math.isfinite(abs(as_given)) and not math.isfinite(abs(as_read))


def is_inside(element: OpAtIndex) -> bool | None:
    """Return whether the operands are finite and the exact result fits. None if nothing tells."""
    if not can_run(element):
        return None
    if not _has_finite_operands(element) or fails_for_a_subnormal(element):
        return False
    if huge_operand(element) is not None:
        return False
    values = [value for _, value in _exact(element) if value is not None]
    if element.derivative:  # MLX's rule fails alike in every dtype, so only a finite value tells
        forward_is_bad = element.output is not None and masks.bad(element.output).any()
        finite = [value for value in values if math.isfinite(abs(value))]
        fits = not forward_is_bad and bool(finite) and all(_fits(element, v) for v in finite)
        return True if fits else None if element.numbers() is None else False
    if values:
        return _fits(element, values[-1])
    return any(v is not None and _fits(element, v) for _, v in _repeated(element)) or None


def cross_check(element: OpAtIndex) -> tuple[Opinion, ...]:
    """Return the element's value from each other way of computing it."""
    found = (*_repeated(element), *_exact(element))
    return tuple(Opinion(how, number(value)) for how, value in found if value is not None)


def shrink_operands(element: OpAtIndex) -> OpAtIndex:
    """Cut each axis from its end and then from its start, for as long as the op still fails."""
    for axes in _groups(element):
        progress.replaying()
        for from_start in (False, True):
            element = _shortest(element, axes, from_start)
    return element


def _arrays(element: OpAtIndex) -> list[mx.array]:
    return trees.arrays(element.call) + ([] if element.arriving is None else [element.arriving])


def _groups(element: OpAtIndex) -> list[Axes]:
    """Return axes to cut together, as those of a product must be, and then each axis alone."""
    arrays = _arrays(element)
    axes = [(i, axis) for i, array in enumerate(arrays) for axis in range(-array.ndim, 0)]
    lengths = {axis: arrays[axis[0]].shape[axis[1]] for axis in axes}
    by_length = [[a for a in axes if lengths[a] == n] for n in sorted(set(lengths.values()))]
    long = [a for a in axes if lengths[a] > 1]
    by_place = [[a for a in long if a[1] == place] for place in {a[1] for a in axes}]
    inner = [[(0, -1), (1, -2)]] if (1, -2) in lengths else []
    return [group for group in [*by_length, *by_place, *inner, *([a] for a in axes)] if group]


def _shortest(element: OpAtIndex, axes: Axes, from_start: bool) -> OpAtIndex:
    arrays = _arrays(element)
    length = max(arrays[i].shape[axis] for i, axis in axes)
    found = {length: element}

    def fails(n: int) -> bool:
        cut, kept = list(arrays), slice(-n, None) if from_start else slice(n)
        for i, axis in axes:
            cut[i] = cut[i][(..., kept, *[slice(None)] * (-axis - 1))]
        if (smaller := _still_failing(element, cut)) is not None:
            found[n] = smaller
        return smaller is not None

    return found[shortest_prefix(length, fails)] if length > 1 else element


def _still_failing(element: OpAtIndex, arrays: list[mx.array]) -> OpAtIndex | None:
    call = trees.fill(element.node.template, arrays)
    smaller = replace(element, call=call, arriving=None if element.arriving is None else arrays[-1])
    with suppressed(ValueError, RuntimeError):  # the shapes no longer go together
        array = run(smaller, call)
        if (bad := masks.bad(array)).any():
            smaller = replace(smaller, array=array, index=masks.first(bad, 1)[1], output=None)
            return smaller if is_inside(smaller) else None
    return None
