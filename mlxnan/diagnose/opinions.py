"""Second opinions on one bad element: is it the op's own fault, or is the exact answer bad too?"""

import math
import warnings
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import mlx.core as mx
import numpy as np

from mlxnan import compat
from mlxnan.checks.formats import dtype_name, to_numpy
from mlxnan.diagnose import knowledge, masks
from mlxnan.diagnose.operands import Element, widener
from mlxnan.graph import ops, trees
from mlxnan.graph.nodes import Call
from mlxnan.report.data import Opinion
from mlxnan.report.words import number

_FLOATS = [mx.float16, mx.bfloat16, mx.float32]
# What MLX raises for an op that lacks a dtype or a device, and numpy for other arguments.
_REFUSALS = (TypeError, ValueError, RuntimeError, IndexError, AttributeError, np.linalg.LinAlgError)


def run(element: Element, call: Call, device: Any = None) -> mx.array:
    """The array that holds the element, from these arguments."""
    template, operands = trees.split(call)
    function = ops.function_of(element.node)

    def forward(*arrays: mx.array) -> list[mx.array]:
        args, kwargs = trees.fill(template, arrays)
        return trees.arrays(function(*args, **kwargs))

    with mx.stream(device or element.node.device):
        if element.arriving is None:
            return forward(*operands)[element.position]
        before, (own, *after) = operands[: element.position], operands[element.position :]
        arriving = element.arriving.astype(forward(*operands)[0].dtype)
        return mx.vjp(lambda x: forward(*before, x, *after)[0], [own], [arriving])[1][0]


def can_run(element: Element) -> bool:
    """A draw has no exact answer, and we ask no op for more than its first gradient."""
    complete = len(trees.arrays(element.call)) == len(element.node.inputs)
    known = "function" not in element.node.options and not element.node.op.startswith("random.")
    first_order = element.derivative == ("vjp",) and element.arriving is not None
    return complete and known and (first_order or not element.derivative)


def _attempt(element: Element, compute: Callable[[], Any]) -> Any:
    try:
        array = compute()
        return array[element.index].item() if array.shape == element.array.shape else None
    except _REFUSALS:
        compat.finish_failed_evaluation()
        return None


def _in(element: Element, dtype: mx.Dtype, call: Call) -> Any:
    # Older versions of MLX abort, rather than raise, on some ops that lack float64.
    if dtype == mx.float64 and element.name not in knowledge.ELEMENTWISE | knowledge.HAVE_FLOAT64:
        return None
    device = mx.cpu if dtype == mx.float64 else element.node.device

    def compute() -> mx.array:
        with mx.stream(device):
            return run(element, trees.map_leaves(widener(_FLOATS, dtype), call), device)

    return _attempt(element, compute)


def _wider_dtypes(element: Element) -> list[mx.Dtype]:
    dtype = element.array.dtype
    return [] if dtype not in _FLOATS else [mx.float32] * (dtype != mx.float32) + [mx.float64]


def wider(element: Element) -> tuple[str, Any] | None:
    """The element in the narrowest wider dtype in which it is finite, and that dtype's name."""
    for dtype in _wider_dtypes(element) if can_run(element) else ():
        if (value := _in(element, dtype, element.call)) is not None and math.isfinite(abs(value)):
            return dtype_name(dtype), value
    return None


def _as_the_op_sees_it(element: Element) -> Call:
    """A Python number is rounded to the arrays' dtype first. That is not the op's doing."""

    def rounded(leaf: Any) -> Any:
        return mx.array(leaf, element.array.dtype).item() if type(leaf) in (int, float) else leaf

    is_arithmetic = element.name in knowledge.ELEMENTWISE - {"round"}
    return trees.map_leaves(rounded, element.call) if is_arithmetic else element.call


def _in_numpy(element: Element, call: Call) -> Any:
    def widest(leaf: Any) -> Any:
        if not isinstance(leaf, mx.array):
            return leaf
        array = to_numpy(leaf)
        return array.astype(np.result_type(array, np.float64)) if masks.is_float(leaf) else array

    def compute() -> Any:
        function: Any = np
        for part in element.name.split("."):
            function = getattr(function, part)
        args, kwargs = trees.map_leaves(widest, call)
        kwargs.pop("stream", None)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            return np.asarray(
                function(*(args[::-1] if knowledge.is_reflected(element.node) else args), **kwargs)
            )

    # Past the second, numpy's positional arguments are not MLX's.
    applies = not element.derivative and len(call[0]) <= 2 and element.name not in knowledge.MOVES
    return _attempt(element, compute) if applies else None


def _by_differences(element: Element, call: Call) -> Any:
    """The gradient of an element-wise op, if its slopes from both sides agree."""
    if element.arriving is None or element.numbers() is None or element.array.dtype == mx.complex64:
        return None
    forward = replace(element, arriving=None, derivative=(), position=0)
    template, operands = trees.split(call)

    def at(step: float) -> Any:
        with mx.stream(mx.cpu):
            moved = [
                x.astype(mx.float64) + step if i == element.position else x
                for i, x in enumerate(operands)
            ]
        return _in(forward, mx.float64, trees.fill(template, moved))

    scale = max(abs(element.at(operands[element.position])), 1)
    values = {step: at(step) for step in (0, scale / 2**20, -scale / 2**20, scale / 2**24)}
    if None in values.values() or not math.isfinite(abs(element.at(element.output) or 0)):
        return None
    slopes = [(values[step] - values[0]) / step for step in values if step]
    agree = all(
        math.isclose(slope, slopes[0], rel_tol=1e-3, abs_tol=1e-9 / scale) for slope in slopes
    )
    return slopes[0] * element.at(element.arriving) if agree else math.nan


def _exact(element: Element) -> Iterator[tuple[str, Any]]:
    """From the least trusted to the most."""
    call = _as_the_op_sees_it(element)
    for dtype in _wider_dtypes(element):
        yield f"in {dtype_name(dtype)}", _in(element, dtype, call)
    yield "in numpy", _in_numpy(element, call)
    yield "by differences", _by_differences(element, call)


def _repeated(element: Element) -> Iterator[tuple[str, Any]]:
    call = element.call
    yield "again", _attempt(element, lambda: run(element, call))
    yield (
        "on contiguous copies",
        _attempt(element, lambda: run(element, trees.map_arrays(mx.contiguous, call))),
    )
    if element.node.device != mx.Device(mx.cpu):
        args, kwargs = call
        on_cpu = args, {name: value for name, value in kwargs.items() if name != "stream"}
        yield "on the CPU", _attempt(element, lambda: run(element, on_cpu, mx.cpu))


def _has_finite_operands(element: Element) -> bool:
    seen = replace(element, call=_as_the_op_sees_it(element))
    numbers = seen.numbers()
    if numbers is not None:
        return all(math.isfinite(abs(n)) for n in [*numbers, seen.at(seen.arriving) or 0])
    arrays = [x for x in (*seen.operands, seen.arriving) if x is not None]
    return not any(masks.bad(mx.array(x)).any() for x in arrays)


def _fits(element: Element, value: Any) -> bool:
    dtype = mx.float32 if element.array.dtype == mx.complex64 else element.array.dtype
    return bool(abs(value) <= mx.finfo(dtype).max)


def is_inside(element: Element) -> bool | None:
    """Are the operands finite, and does the exact result fit the dtype? None if nothing tells."""
    if not can_run(element):
        return None
    if not _has_finite_operands(element):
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


def all_opinions(element: Element) -> tuple[Opinion, ...]:
    found = (*_repeated(element), *_exact(element))
    return tuple(Opinion(how, number(value)) for how, value in found if value is not None)
