"""Says in one sentence why an element is not finite.

To add a cause, edit only this file: write a function that takes the `OpAtIndex` and returns a
`Cause`, or None if it does not apply, and list it in `_CAUSES`. The first that applies is
reported. Gradients and tangents have their causes in `_of_derivative` and `_of_higher_derivative`.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import mlx.core as mx
import numpy as np

from mlxnan.checks import masks
from mlxnan.checks.dtypes import dtype_name
from mlxnan.graph import ops, trees
from mlxnan.graph.devices import SMALLEST_NORMAL
from mlxnan.origin import inside_op
from mlxnan.origin.mask_overflow import written_values
from mlxnan.replay.edits import Reduction
from mlxnan.replay.one_op import Index, OpAtIndex, element
from mlxnan.replay.tapped_run import TappedRun, op_name, operands, unmoved
from mlxnan.report.words import counted, number, unrounded

_FLUSHED = f"The GPU treats values under {SMALLEST_NORMAL:.2g} as 0."


class Cause(NamedTuple):
    """Why an element is not finite, for the headline and for the row "Why"."""

    title: str
    why: str
    names_op: bool = False  # the title does, so that the headline gives the line
    inside_op: bool | None = False  # see `inside_op.is_inside`


def cause(tapped: TappedRun, tap: int, index: Index) -> Cause:
    """Return why an element that was born at a tap is not finite."""
    if (op := element(tapped, tap, index)) is None:
        return _of_summed_gradients(tapped, tap, index)
    if op.derivative and (found := _derivative_overflows(op, _tangents(tapped, tap, index))):
        return found
    is_inside = inside_op.is_inside(op)
    if op.is_higher_order:
        found = _of_higher_derivative(op)
        is_inside = found.inside_op
    elif op.derivative:
        found = _of_derivative(op, is_inside)
    else:
        found = next(filter(None, (explain(op) for explain in _CAUSES)))
    flushed = _FLUSHED if inside_op.fails_for_a_subnormal(op) else None
    why = " ".join(filter(None, (found.why, flushed, _lost_epsilon(tapped, tap, op))))
    return found._replace(why=why, inside_op=is_inside)


def overflowing_constant(op: OpAtIndex) -> float | None:
    """Return a finite Python number among the op's arguments that its dtype cannot hold."""
    limit = mx.finfo(op.array.dtype).max
    if op.name not in ops.ELEMENTWISE | {"full", "full_like", "setitem", "pad"}:
        return None
    numbers = [n for n in written_values(op.node) if isinstance(n, (int, float))]
    too_large = [n for n in numbers if limit < abs(n) < math.inf]
    # Of two, as the bounds of a clip are, it is the one that became this element.
    return max(too_large, key=lambda n: math.copysign(math.inf, n) == op.value, default=None)


def _limit(dtype: mx.Dtype) -> str:
    return f"{dtype_name(dtype)} ends at {number(mx.finfo(dtype).max)}"


def _expression(op: OpAtIndex) -> str | None:
    numbers = op.numbers()
    if numbers is None or len(trees.arrays(op.call)) < len(op.node.inputs):
        return None
    # The bounds of a domain are whole numbers, as is the exponent that a negative base needs.
    has_bounds = op.name in ops.DOMAINS and not ops.DOMAINS[op.name].only_not_zero
    spelled = [(unrounded if has_bounds else number)(value) for value in numbers]
    if op.name == "power" and spelled[0].startswith("-"):
        spelled[0] = f"({spelled[0]})"
    if op.name in ops.SYMBOLS:
        return f" {ops.SYMBOLS[op.name]} ".join(spelled)
    return f"{op.name}({', '.join(spelled)})"


def outside_domain(op: OpAtIndex) -> ops.Domain | None:
    """Return the op's domain, if its finite operand lies outside it."""
    domain, numbers = ops.DOMAINS.get(op.name), op.numbers()
    if domain is None or numbers is None or len(numbers) <= domain.operand:
        return None
    value = op.as_the_device_reads(numbers[domain.operand])
    if isinstance(value, complex) or not math.isfinite(value):
        return None
    if op.name == "power" and value < 0 and not abs(numbers[1]) % 1 > 0:
        return None  # the exponent is whole, or is not finite itself
    return None if domain.holds(value) else domain


def _constant_overflows(op: OpAtIndex) -> Cause | None:
    if (constant := overflowing_constant(op)) is None:
        return None
    becomes = number(math.copysign(math.inf, constant))
    why = f"{_limit(op.dtype)}, so the constant {number(constant)} acts as {becomes}."
    return Cause(f"{dtype_name(op.array.dtype)} overflow of a constant", why)


def _nan_constant(op: OpAtIndex) -> Cause | None:
    kinds = (float, np.ndarray, np.floating)
    constants = [leaf for leaf in trees.leaves(op.call) if isinstance(leaf, kinds)]
    if not math.isnan(abs(op.value)) or not any(np.isnan(c).any() for c in constants):
        return None
    return Cause("NaN", f"{op.name} was given the NaN as a Python number or a numpy array.")


def _domain(op: OpAtIndex) -> Cause | None:
    if (domain := outside_domain(op)) is None:
        return None
    why = f"{_expression(op)} is {number(op.value)}: {op.name} needs {domain.needs}."
    if domain.only_not_zero:
        return Cause("division by zero", why, names_op=True)
    at_zero = op.name in ops.LOGARITHMS and not math.isnan(op.value)
    return Cause("log of zero" if at_zero else number(op.value), why, names_op=at_zero)


def _too_few_elements(op: OpAtIndex) -> Cause | None:
    """Explain a mean or a variance that divides by a count of 0."""
    if op.name not in ops.AVERAGES or not op.operands:
        return None
    count, ddof = op.operands[0].size // op.array.size, Reduction.of(op.node).ddof
    if count > ddof:
        return None
    shape = list(op.operands[0].shape)
    if not count:
        why = f"{op.name} divides by the number of elements, and shape {shape} gives it none."
        return Cause(f"{op.name} of no elements", why, names_op=True)
    why = f"With ddof={ddof}, {op.name} needs at least {counted(ddof + 1, 'element')}"
    why += f", but shape {shape} gives it {count:,}, so it divides by 0."
    return Cause(f"{op.name} of {counted(count, 'element')}", why, names_op=True)


def _masked_label(op: OpAtIndex) -> Cause | None:
    """Explain the +inf of `cross_entropy`: one op on a GPU, and a subtraction on the CPU."""
    inner = op.node.site.stack[-1] if op.node.site.stack else None
    in_the_loss = inner is not None and inner.in_mlx and inner.function == "cross_entropy"
    if op.name == "fast.cross_entropy" and len(op.operands) == 2:
        logits, labels = op.operands
        label = labels[op.index].item() if labels.shape == op.array.shape else None
        is_class = isinstance(label, int) and 0 <= label < logits.shape[-1]
        logit = logits[op.index][label].item() if is_class else None
    elif in_the_loss and op.name == "subtract" and (numbers := op.numbers()):
        logit = numbers[1]
    else:
        return None
    if (logit, op.value) != (-math.inf, math.inf):
        return None
    return Cause("+inf", "The logit of the label is -inf, so its probability is 0.")


def _from_inf(op: OpAtIndex) -> Cause | None:
    numbers, value = op.numbers(), number(op.value)
    if numbers is not None:
        if all(math.isfinite(abs(n)) for n in numbers):
            return None
        return Cause(value, f"{_expression(op)} is {value}.")
    infinite = [x for x in op.operands if isinstance(x, mx.array) and masks.inf(x).any()]
    if not infinite:
        return None
    if "softmax" in op.name and (_row(op, infinite[0]) == -mx.inf).all():
        return Cause(value, f"A whole row is -inf, which leaves {op.name} nothing to weigh.")
    return Cause(value, f"{op.name} makes {value} of the Inf that it is given.")


def _row(op: OpAtIndex, operand: mx.array) -> mx.array:
    """Return the part of an operand that an op along axes takes together with the element."""
    if (axis := Reduction.of(op.node).axis) is None:
        return operand
    axes = {n % operand.ndim for n in np.atleast_1d(axis)}
    has_the_axes = len(op.index) == operand.ndim  # a reduction's tangent may have lost them
    others = (i for n, i in enumerate(op.index) if not has_the_axes or n not in axes)
    return operand[tuple(slice(None) if n in axes else next(others) for n in range(operand.ndim))]


def _random_tail(op: OpAtIndex) -> Cause | None:
    if not op.node.op.startswith("random.") or op.name not in ops.LOGARITHMS:
        return None
    why = f"{op.name} takes the log of a uniform draw, and this draw was at the end of its range."
    return Cause(f"{number(op.value)} noise", why)


def _overflow(op: OpAtIndex) -> Cause | None:
    if (wider := inside_op.wider(op)) is None:
        return None
    dtype = op.dtype
    exact = f"In {wider[0]} this value is {number(wider[1])}"
    if abs(wider[1]) > (limit := mx.finfo(dtype).max):
        looks_equal = number(abs(wider[1])) == number(limit)
        end = f"just past the end of {dtype_name(dtype)}" if looks_equal else f"but {_limit(dtype)}"
        return Cause(f"{dtype_name(dtype)} overflow", f"{exact}, {end}.")
    why = f"{exact}, which fits {dtype_name(dtype)}: a step inside {op.name} does not."
    return Cause(number(op.value), why)


def _huge_operand(op: OpAtIndex) -> Cause | None:
    if (huge := inside_op.huge_operand(op)) is None:
        return None
    wider, limit = inside_op.wider(op), mx.finfo(op.dtype).max
    if wider is not None and abs(wider[1]) > limit:  # the result itself overflows
        return None
    rest = _limit(op.dtype) if abs(huge) > limit else "products of such values overflow float32"
    return Cause(number(op.value), f"{op.name} is given {number(huge)}, but {rest}.")


def _plain(op: OpAtIndex) -> Cause:
    value = number(op.value)
    if expression := _expression(op):
        return Cause(value, f"{expression} is {value} in {dtype_name(op.array.dtype)}.")
    return Cause(value, f"{op.name} gives {value} here with no NaN or Inf to pass on.")


_CAUSES: tuple[Callable[[OpAtIndex], Cause | None], ...] = (
    _constant_overflows,
    _nan_constant,
    _domain,
    _too_few_elements,
    _masked_label,
    _from_inf,
    _random_tail,
    _huge_operand,
    _overflow,
    _plain,
)


def _noun(op: OpAtIndex) -> str:
    return "gradient" if "vjp" in op.derivative else "tangent"


def _too_large(noun: str, dtype: mx.Dtype, exact: str) -> Cause:
    return Cause(f"{dtype_name(dtype)} overflow of a {noun}", f"{exact}, but {_limit(dtype)}.")


def _derivative_overflows(op: OpAtIndex, tangents: dict[int, mx.array]) -> Cause | None:
    wider = inside_op.wider_derivative(op, tangents)
    if wider is None or abs(wider[1]) <= mx.finfo(op.dtype).max:
        return None
    exact = f"In {wider[0]} the {_noun(op)} of {op.name} is {number(wider[1])}"
    return _too_large(_noun(op), op.dtype, exact)


def _tangents(tapped: TappedRun, tap: int, index: Index) -> dict[int, mx.array]:
    """Return the tangents of the operands by position, if the tap is a first tangent."""
    own = tapped.taps[tap]
    return {
        other.position: tapped.values[j][index[: other.batch]]
        for j in tapped.parents[tap]
        if (other := tapped.taps[j]).derivative == own.derivative == ("jvp",)
    }


def _of_summed_gradients(tapped: TappedRun, tap: int, index: Index) -> Cause:
    array, uses = tapped.values[tap], [tapped.values[j] for j in tapped.parents[tap]]
    value, text = number(array[index].item()), "The gradients from several uses of this value"
    total = sum(x[index].item() for x in uses if x.shape == array.shape)
    if mx.finfo(array.dtype).max < abs(total) < math.inf:
        return _too_large("gradient", array.dtype, f"{text} add up to {number(total)}")
    return Cause(f"{value} gradient", f"{text} add up to {value} in {dtype_name(array.dtype)}.")


def _of_derivative(op: OpAtIndex, is_inside: bool | None) -> Cause:
    """Explain a derivative that is no overflow. MLX is blamed only if the exact one fits."""
    value, at, noun, forward = number(op.value), _expression(op), _noun(op), op.at(op.output)
    subject = f"MLX's rule for {at or 'it'}" if is_inside else "computing it"
    if forward is not None and not math.isfinite(abs(forward)):
        reason = f"{at or op.name} was already {number(forward)} in the forward pass"
    elif outside_domain(op) and not is_inside:
        reason = f"{at or 'it'} has no finite derivative there"
    elif corner := _corner(op):
        reason = f"{corner}, where {op.name} has no derivative"
    elif op.name == "divide" and op.numbers() == [0]:  # the rule does not read the dividend
        reason = "the divisor is 0"
    elif zeros := [x for x in op.operands if isinstance(x, mx.array) and not x.any()]:
        reason = f"{subject} fails on this input, which is {'all 0' if zeros[0].size > 1 else 0}"
    elif at is None and op.output is not None and not op.output.all():
        reason = f"its result holds a 0, and {subject} fails here"
    elif bad := [n for n in op.numbers() or () if not math.isfinite(abs(n))]:
        reason = f"an operand is {number(bad[0])}"
    else:
        reason = f"{subject} gives that in {dtype_name(op.array.dtype)}"
    if op.at(op.arriving) == 0:
        reason += ", and a gradient of 0 does not cancel that"
    return Cause(f"{value} {noun}", f"The {noun} of {op.name} is {value}: {reason}.")


def _corner(op: OpAtIndex) -> str | None:
    """Return what makes the element's norm or deviation 0, which is the root of a sum of zeros."""
    if op.name not in ("linalg.norm", "std") or not op.operands:
        return None
    row = _row(op, op.operands[0])
    if op.name == "linalg.norm":
        return None if row.any() else "it is taken at a vector that is all 0"
    is_constant = row.size and row.min() == row.max() and not masks.bad(row).any()
    return f"it is taken at values that are all {number(row.max().item())}" if is_constant else None


def _of_higher_derivative(op: OpAtIndex) -> Cause:
    """Explain a second or later derivative. Nothing gives its exact value, so MLX is not blamed."""
    value, at, noun = number(op.value), _expression(op), _noun(op)
    subject = f"This is a second or later derivative of {op.name}"
    # The derivatives of a whole power end in zeros, which MLX may compute as 0 * inf.
    exponent = op.operands[-1] if op.name == "power" else -1
    is_singular = isinstance(exponent, (int, float)) and (exponent < 0 or exponent % 1 > 0)
    if at and is_singular and outside_domain(op):
        return Cause(f"{value} {noun}", f"{subject}, and {at} has no finite one of that order.")
    why = f"{subject}, and computing it for {at or 'this input'} gives {value}"
    why += f" in {dtype_name(op.array.dtype)}."
    return Cause(f"{value} {noun}", why, inside_op=None)


def _lost_epsilon(tapped: TappedRun, tap: int, found: OpAtIndex) -> str:
    """Return a sentence on an epsilon that was meant to keep the operand from 0, or ""."""
    domain, numbers = ops.DOMAINS.get(found.name), found.numbers()
    if domain is None or numbers is None:
        return ""
    if [found.as_the_device_reads(n) for n in numbers[domain.operand :][:1]] != [0]:
        return ""
    given = operands(tapped, tap)
    if not given or not isinstance(found.operands[domain.operand], mx.array):
        return ""  # the 0 is a Python number
    maker = list(unmoved(tapped, given[-1 if domain.operand else 0]))[-1]
    if op_name(tapped.taps[maker]) == "sqrt" and (inner := operands(tapped, maker)):
        maker = list(unmoved(tapped, inner[0]))[-1]
    visit, array = tapped.taps[maker].visit, tapped.values[maker]
    adds_one = op_name(tapped.taps[maker]) in ops.ADD_AN_EPSILON
    if visit is None or not adds_one or not masks.is_float(array):
        return ""
    for leaf in [x for x in trees.leaves(visit.node.template) if isinstance(x, float) and x]:
        if not mx.array(leaf, array.dtype):
            return f"The epsilon {number(leaf)} before it is 0 in {dtype_name(array.dtype)}."
        if not found.as_the_device_reads(leaf):
            return f"The epsilon {number(leaf)} before it is 0 on the GPU, which has no subnormals."
    return ""
