"""Tells the overflow of a mask's constant, such as -1e9 in float16, from that of a value."""

import math
from typing import Any

import mlx.core as mx
import numpy as np

from mlxnan import checks
from mlxnan.checks import masks
from mlxnan.checks.masks import Mask
from mlxnan.graph import collectives, ops, trees
from mlxnan.graph.nodes import Node
from mlxnan.replay.tapped_run import TappedRun, op_name

SMALLEST = 9_000  # BERT's mask is -10,000, which bfloat16 rounds to -9,984
_FAR = 1e8  # from here on a constant hides the value that it is added to, and may be positive
_USUAL = [-65504.0, -3.3895314e38, -3.4028235e38, *(-(10.0**n) for n in range(4, 39))]
_DEEPEST = 32  # taps between the constant and its overflow
# The leading parameters of some ops, up to the one that only says where or how many.
_PLACED_BY = {
    **dict.fromkeys(("getitem", "setitem"), "a index"),
    "full": "shape",
    "pad": "a pad_width",
    "roll": "a shift",
}


def written_values(node: Node) -> list[Any]:
    """Return the leaves of a call, without those of an index or a shape, which are no values."""
    name = ops.display_name(node)
    parameters = _PLACED_BY.get("getitem" if name.startswith("at.") else name, "")
    if not parameters:
        return trees.leaves(node.template)
    *before, last = parameters.split()
    args, kwargs = node.template
    others = [value for key, value in kwargs.items() if key != last]
    return trees.leaves((args[: len(before)], args[len(before) + 1 :], others))


def constants(node: Node) -> list[float]:
    """Return the large finite numbers that are written in a call."""
    leaves = written_values(node)
    numbers = [float(x) for x in leaves if isinstance(x, (int, float, np.floating))]
    tables = [x for x in leaves if isinstance(x, np.ndarray) and x.dtype.kind == "f" and x.size]
    numbers += [float(table.min()) for table in tables]
    return [number for number in numbers if SMALLEST <= abs(number) < math.inf]


class MaskedElements:
    """Follows large values back to a constant that was written, and then added, scaled or cast."""

    def __init__(self, tapped: TappedRun) -> None:
        self._tapped = tapped
        self._known: dict[int, Mask] = {}

    def of(self, i: int, depth: int = 0) -> Mask:
        """Return the elements of a tap that hold a mask's constant, or the Inf that it became."""
        i = self._tapped.repeats.get(i, i)
        if i not in self._known:
            tap, value = self._tapped.taps[i], self._tapped.values[i]
            is_real = mx.issubdtype(value.dtype, mx.floating) and value.size
            is_worth_it = is_real and not tap.derivative and depth < _DEEPEST and _is_large(value)
            self._known[i] = self._find(i, depth) if is_worth_it else mx.array(False)
        return self._known[i]

    def _find(self, i: int, depth: int) -> Mask:
        tap, value = self._tapped.taps[i], self._tapped.values[i]
        large = (value <= -SMALLEST) | (value.astype(mx.float32) >= _FAR)
        if tap.visit is None:
            return _near(value, _USUAL)
        name, parents = op_name(tap), self._tapped.parents[i]
        if tap.is_computed and name in (*ops.PRODUCTS, "clip", "maximum", "minimum"):
            return mx.array(False)
        if name in ops.SUMS or name in collectives.SUMS:  # a total of masked scores is negative
            large = value <= -SMALLEST
        if tap.is_computed and name == "multiply" and not self._has_a_switch(i):
            given = [each for each in (self.of(j, depth + 1) for j in parents) if each.size > 1]
            return large & self._joined(i, given)  # one large factor only scales the other
        written = constants(tap.visit.node) if tap.is_computed and name != "divide" else []
        if name == "subtract" and not ops.is_reflected(tap.visit.node):
            written = [-number for number in written]
        # A negative constant does not excuse the +inf of another number in the same call.
        infinite = masks.inf(value) if max(written, default=0) >= _FAR else value == -mx.inf
        own = large & (infinite | _near(value, written) | (name == "multiply"))
        if not any(number < 0 or number >= _FAR for number in written):
            own = mx.array(False)
        return own | (large & self._joined(i, [self.of(j, depth + 1) for j in parents]))

    def _has_a_switch(self, i: int) -> bool:
        """Return whether an operand holds nothing but 0, 1 and -1, as in `(1 - keep) * -1e9`."""
        operands = (self._tapped.values[j] for j in self._tapped.parents[i])
        return any(((x == 0) | (mx.abs(x.astype(mx.float32)) == 1)).all() for x in operands)

    def _joined(self, i: int, given: list[Mask]) -> Mask:
        """Return where the operands' elements are in the output, or everywhere if not known."""
        tap, shape = self._tapped.taps[i], self._tapped.layouts[i].shape
        is_in_place = op_name(tap) in ops.ELEMENTWISE or not tap.is_computed
        found = mx.array(False)
        for mask in given:
            sizes = zip(mask.shape[::-1], shape[::-1], strict=False)
            fits = mask.ndim <= len(shape) and all(n in (1, size) for n, size in sizes)
            found = found | (mask if is_in_place and fits else mask.any())
        return found


def _is_large(value: mx.array) -> bool:
    found = checks.statistics(value)
    low, high = found.finite_min or 0, found.finite_max or 0
    return bool(found.posinf or found.neginf) or low <= -SMALLEST or high >= _FAR


def _near(value: mx.array, numbers: list[float]) -> Mask:
    """Return the elements that are one of the numbers, with a score added or after rounding."""
    wide, found = value.astype(mx.float32), mx.array(False)
    for number in numbers:
        share = 0.005 if abs(number) >= _FAR or value.dtype == mx.bfloat16 else 0.001
        found = found | (mx.abs(wide - number) <= share * abs(number))
    return found
