"""One sentence on why an element is not finite. Each cause is a function that may decline."""

import math
from collections.abc import Callable
from typing import NamedTuple

import mlx.core as mx
import numpy as np

from mlxnan.checks import masks
from mlxnan.checks.dtypes import dtype_name
from mlxnan.graph import ops, trees
from mlxnan.graph.devices import SMALLEST_NORMAL
from mlxnan.graph.ops import ADD_AN_EPSILON
from mlxnan.origin import inside_op
from mlxnan.replay.one_op import OpAtIndex
from mlxnan.replay.tapped_run import TappedRun, op_name, operands, unmoved
from mlxnan.report.words import number

FLUSHED = f"The GPU treats values under {SMALLEST_NORMAL:.2g} as 0."


class Cause(NamedTuple):
    """Why an element is not finite, for the headline and for the row "Why"."""

    title: str
    why: str
    names_op: bool = False  # the title does, so that the headline gives the line


def cause(element: OpAtIndex) -> Cause:
    if element.derivative:
        found = _of_derivative(element)
    else:
        found = next(filter(None, (explain(element) for explain in _CAUSES)))
    if inside_op.fails_for_a_subnormal(element):
        return found._replace(why=f"{found.why} {FLUSHED}")
    return found


def overflowing_constant(element: OpAtIndex) -> float | None:
    """A finite Python number among the op's arguments that its dtype cannot hold."""
    limit = mx.finfo(element.array.dtype).max
    numbers = [n for n in trees.leaves(element.call) if isinstance(n, (int, float))]
    takes_values = element.name in ops.ELEMENTWISE | {"full", "full_like", "setitem", "pad"}
    return next((n for n in numbers if takes_values and limit < abs(n) < math.inf), None)


def _limit(element: OpAtIndex) -> str:
    dtype = element.dtype
    return f"{dtype_name(dtype)} ends at {number(mx.finfo(dtype).max)}"


def _expression(element: OpAtIndex) -> str | None:
    numbers = element.numbers()
    if numbers is None:
        return None
    spelled = [number(value) for value in numbers]
    if element.name == "power" and spelled[0].startswith("-"):
        spelled[0] = f"({spelled[0]})"
    if element.name in ops.SYMBOLS:
        return f" {ops.SYMBOLS[element.name]} ".join(spelled)
    return f"{element.name}({', '.join(spelled)})"


def outside_domain(element: OpAtIndex) -> ops.Domain | None:
    domain, numbers = ops.DOMAINS.get(element.name), element.numbers()
    if domain is None or numbers is None or len(numbers) <= domain.operand:
        return None
    value = element.as_the_device_reads(numbers[domain.operand])
    if isinstance(value, complex) or not math.isfinite(value):
        return None
    if element.name == "power" and value < 0 and numbers[1] == round(numbers[1]):
        return None
    return None if domain.holds(value) else domain


def _constant_overflows(element: OpAtIndex) -> Cause | None:
    if (constant := overflowing_constant(element)) is None:
        return None
    becomes = number(math.copysign(math.inf, constant))
    why = f"{_limit(element)}, so the constant {number(constant)} acts as {becomes}."
    return Cause(f"{dtype_name(element.array.dtype)} overflow of a constant", why)


def _nan_constant(element: OpAtIndex) -> Cause | None:
    kinds = (float, np.ndarray, np.floating)
    constants = [leaf for leaf in trees.leaves(element.call) if isinstance(leaf, kinds)]
    if not math.isnan(abs(element.value)) or not any(np.isnan(c).any() for c in constants):
        return None
    return Cause("NaN", f"{element.name} was given the NaN as a Python number or a numpy array.")


def _domain(element: OpAtIndex) -> Cause | None:
    if (domain := outside_domain(element)) is None:
        return None
    why = f"{_expression(element)} is {number(element.value)}: {element.name} needs {domain.needs}."
    if domain.only_not_zero:
        return Cause("division by zero", why, names_op=True)
    at_zero = element.name in ops.LOGARITHMS and not math.isnan(element.value)
    return Cause("log of zero" if at_zero else number(element.value), why, names_op=at_zero)


def _masked_label(element: OpAtIndex) -> Cause | None:
    """The one op of a GPU, or the subtraction that the CPU has in its place."""
    inner = element.node.site.stack[-1] if element.node.site.stack else None
    in_the_loss = inner is not None and inner.in_mlx and inner.function == "cross_entropy"
    if element.name == "fast.cross_entropy" and len(element.operands) == 2:
        logits, labels = element.operands
        logit = logits[element.index][labels[element.index]].item()
    elif in_the_loss and element.name == "subtract" and (numbers := element.numbers()):
        logit = numbers[1]
    else:
        return None
    if (logit, element.value) != (-math.inf, math.inf):
        return None
    return Cause("+inf", "The logit of the label is -inf, so its probability is 0.")


def _from_inf(element: OpAtIndex) -> Cause | None:
    numbers, value = element.numbers(), number(element.value)
    if numbers is not None:
        if all(math.isfinite(abs(n)) for n in numbers):
            return None
        return Cause(value, f"{_expression(element)} is {value}.")
    infinite = [x for x in element.operands if isinstance(x, mx.array) and masks.inf(x).any()]
    if not infinite:
        return None
    first = infinite[0]
    row = first[element.index[:-1]] if first.shape == element.array.shape else first
    if "softmax" in element.name and (row == -mx.inf).all():
        return Cause(value, f"A whole row is -inf, which leaves {element.name} nothing to weigh.")
    return Cause(value, f"{element.name} makes {value} of the Inf that it is given.")


def _random_tail(element: OpAtIndex) -> Cause | None:
    if not element.node.op.startswith("random.") or element.name not in ops.LOGARITHMS:
        return None
    why = f"{element.name} takes the log of a uniform draw, and this draw was at the very end."
    return Cause(f"{number(element.value)} noise", why)


def _overflow(element: OpAtIndex) -> Cause | None:
    if inside_op.fails_for_a_subnormal(element):
        return None
    wider, dtype = inside_op.wider(element), element.dtype
    if wider is None or not math.isfinite(abs(wider[1])):
        return None
    exact = f"In {wider[0]} this value is {number(wider[1])}"
    if abs(wider[1]) > mx.finfo(dtype).max:
        return Cause(f"{dtype_name(dtype)} overflow", f"{exact}, but {_limit(element)}.")
    why = f"{exact}, which fits {dtype_name(dtype)}: a step inside {element.name} does not."
    return Cause(number(element.value), why)


def _plain(element: OpAtIndex) -> Cause:
    value = number(element.value)
    if expression := _expression(element):
        return Cause(value, f"{expression} is {value} in {dtype_name(element.array.dtype)}.")
    return Cause(value, f"{element.name} gives {value} here with no NaN or Inf to pass on.")


_CAUSES: tuple[Callable[[OpAtIndex], Cause | None], ...] = (
    _constant_overflows,
    _nan_constant,
    _domain,
    _masked_label,
    _from_inf,
    _random_tail,
    _overflow,
    _plain,
)


def _of_derivative(element: OpAtIndex) -> Cause:
    value, at = number(element.value), _expression(element)
    noun = "gradient" if "vjp" in element.derivative else "tangent"
    forward = element.at(element.output)
    if forward is not None and not math.isfinite(abs(forward)):
        reason = f"{at or element.name} was already {number(forward)} in the forward pass"
    elif outside_domain(element):
        reason = f"{at} has no finite derivative there"
    elif zeros := [x for x in element.operands if isinstance(x, mx.array) and not x.any()]:
        reason = f"MLX's rule for it fails on this input, which is {'all ' * (zeros[0].size > 1)}0"
    elif at is None and element.output is not None and not element.output.all():
        reason = "its result holds a 0, and MLX's rule for it fails here"
    else:
        reason = f"MLX's rule for {at or 'it'} gives that in {dtype_name(element.array.dtype)}"
    if element.at(element.arriving) == 0:
        reason += ", and a gradient of 0 does not cancel that"
    return Cause(f"{value} {noun}", f"The {noun} of {element.name} is {value}: {reason}.")


def lost_epsilon(tapped: TappedRun, tap: int, found: OpAtIndex) -> str:
    """A sentence to follow the cause of the element, with a space before it, or nothing."""
    domain, numbers = ops.DOMAINS.get(found.name), found.numbers()
    if domain is None or numbers is None:
        return ""
    if [found.as_the_device_reads(n) for n in numbers[domain.operand :][:1]] != [0]:
        return ""
    given = operands(tapped, tap)
    maker = list(unmoved(tapped, given[-1 if domain.operand else 0]))[-1]
    if op_name(tapped.taps[maker]) == "sqrt" and (inner := operands(tapped, maker)):
        maker = list(unmoved(tapped, inner[0]))[-1]
    visit, array = tapped.taps[maker].visit, tapped.values[maker]
    if (
        visit is None
        or ops.display_name(visit.node) not in ADD_AN_EPSILON
        or not masks.is_float(array)
    ):
        return ""
    for leaf in trees.leaves(visit.node.template):
        if isinstance(leaf, float) and leaf and not mx.array(leaf, array.dtype):
            return f" The epsilon {number(leaf)} before it is 0 in {dtype_name(array.dtype)}."
        if isinstance(leaf, float) and leaf and not found.as_the_device_reads(leaf):
            return (
                f" The epsilon {number(leaf)} before it is 0 on the GPU, which has no subnormals."
            )
    return ""
