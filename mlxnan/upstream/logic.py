"""Follows a value that exact arithmetic gives too: to a selection, a schedule, a mask or data."""

import math
from collections.abc import Callable, Iterator

import mlx.core as mx
import numpy as np

from mlxnan.checks import masks
from mlxnan.graph import ops, trees
from mlxnan.upstream.finding import Finding
from mlxnan.upstream.tensors import Elements, Tensor, maker, sources

LARGE = 9_000  # BERT's mask is -10,000, which bfloat16 rounds to -9,984
_MOST_STEPS = 2048
_SCALINGS = ("multiply", "divide")
_NEGATIONS = ("invert", "logical_not", "subtract")  # the last as in `1 - mask`
_BOUNDS = ("maximum", "minimum", "clip")

# Gives the finding at some elements, or else the elements to look at next.
Step = Callable[[Elements], Finding | list[Elements]]


def _search(start: Elements, step: Step) -> Finding | None:
    """Walk back depth first. An op's finding goes before one of data."""
    stack: list[tuple[Elements, tuple[Elements, ...]]] = [(start, ())]
    data = None
    for _ in range(_MOST_STEPS):
        if not stack:
            break
        given, path = stack.pop()
        elements = maker(given)
        if isinstance(found := step(elements), Finding):
            return found
        path = (*path, given, elements)
        if elements.tensor.input is not None:
            data = data or Finding("data", elements, path=path)
        stack += [(each, path) for each in reversed(found) if len(each.flat)]
    return data


def _numbers(tensor: Tensor) -> list[float]:
    """Return the Python numbers in an op's call."""
    leaves = trees.leaves(tensor.node.template) if tensor.node else []
    return [float(x) for x in leaves if isinstance(x, (int, float, np.floating))]


def _all(elements: Elements, value: float) -> bool:
    return bool(len(elements.flat) and (elements.values == value).all())


def follow_uniform(
    start: Elements,
    is_reduced: bool = False,
    otherwise: Callable[[Elements], Finding | None] = lambda elements: None,
) -> Finding | None:
    """Follow elements that are all 0, or all -inf, to the selection that left nothing.

    One masked element is no empty selection: a sum or a softmax must have read the whole of it.
    `otherwise` is asked about an op that gives the value without having been given it.
    """

    def step(elements: Elements) -> Finding | list[Elements]:
        return carried(elements) or otherwise(elements) or []

    def carried(elements: Elements) -> Finding | list[Elements]:
        tensor, value, name = elements.tensor, elements.values[0], elements.tensor.name
        is_whole = is_reduced or len(np.unique(elements.flat)) > 1
        empty: Finding | list[Elements] = Finding("empty-selection", elements) if is_whole else []
        if name in ops.RELATIONS:
            return empty
        if value == 0 and (ended := ended_schedule(elements)):
            return ended
        given = sources(elements)
        if name == "where":
            return _chosen(elements, given) or empty
        if name in _NEGATIONS and (name != "subtract" or _numbers(tensor) == [1]):
            return [x for x in given if _all(x, 1 - value)]
        if name.startswith("at.") and given and not any(len(x.flat) for x in given[1:]):
            return Finding("empty-selection", elements)  # no index sent anything here
        if same := [x for x in given if _all(x, value)]:
            is_product = name in (*ops.MASKING, *ops.PRODUCTS) or value != 0
            is_carried = is_product or all(_all(x, 0) for x in given if len(x.flat))
            return same if is_carried or name in ("divide", *_BOUNDS) else []
        if name in ("log", "multiply") and value == -math.inf:
            return [x for x in given if _all(x, 0 if name == "log" else 1)]
        if name in _BOUNDS and len(elements.flat) == 1:
            return next(filter(None, (ended_schedule(maker(x)) for x in given)), [])
        if name in (*ops.PURE_CASTS, "floor_divide") and given and value == 0:
            return _truncated(elements, given)
        are_masks = len(given) > 1 and all(_is_mask(x) for x in given)
        return empty if are_masks and name in (*ops.MASKING, "add", "minimum") else []

    return _search(start, step)


def _is_mask(elements: Elements) -> bool:
    values = elements.values
    return bool(np.isin(values, (0, 1)).all() or (values == -math.inf).any())


def _truncated(elements: Elements, given: list[Elements]) -> Finding | list[Elements]:
    if masks.is_float(elements.tensor.layout) and elements.tensor.name in ops.PURE_CASTS:
        return []
    terms = elements.tensor.written([x.values[0] for x in given])
    exact = terms[0] if elements.tensor.name in ops.PURE_CASTS else terms[0] / terms[1]
    return Finding("rounding", elements, exact) if 0 < abs(exact) < 1 else []


def _chosen(elements: Elements, given: list[Elements]) -> list[Elements]:
    """Return what `where` took for all of these elements, and the condition that chose it."""
    condition, *branches = elements.tensor.written(list(given)) if given else [None]
    if not isinstance(condition, Elements) or len(set(condition.values != 0)) > 1:
        return []
    branch = branches[0 if condition.values[0] else 1]
    return [branch, condition] if isinstance(branch, Elements) else [condition]


def follow_emptiness(tensor: Tensor) -> Finding | None:
    """Follow an array with no element to the op that took none from an array that had some."""
    for _ in range(_MOST_STEPS):
        elements = maker(Elements(tensor, np.zeros(0, int)))
        if (tensor := elements.tensor).node is None or tensor.layout.size:
            return None
        given = tensor.operands[:1] if tensor.name in ops.GATHERS else tensor.operands
        if (earlier := next((x for x in given if not x.layout.size), None)) is None:
            return Finding("empty-selection", elements)
        tensor = earlier
    return None


def follow_sign(start: Elements) -> Finding | None:
    """Follow a value through moves, scalings and epsilons, to a schedule or to data."""

    def step(elements: Elements) -> Finding | list[Elements]:
        tensor, value = elements.tensor, elements.values[0]
        if value < 0 and (ended := ended_schedule(elements)):
            return ended
        if value < 0 and _is_only_rounding(elements):
            return Finding("cancellation", elements)
        if tensor.is_move or tensor.name in ops.PURE_CASTS:
            return sources(elements)
        if tensor.name in (*_SCALINGS, "add", "where", *_BOUNDS):
            alike = [x for x in sources(elements) if x.values[0] * value > 0]
            is_scaled = tensor.name in _SCALINGS and value < 0
            return [x for x in alike if is_scaled or math.isclose(x.values[0], value, rel_tol=0.1)]
        return []

    return _search(start, step)


def _is_only_rounding(element: Elements) -> bool:
    """Return whether a difference of two computed terms lies within their rounding errors.

    That tells a cancellation where the exact terms are not known, as for sums over many
    evaluations or the outputs of a convolution.
    """
    tensor = element.tensor
    if tensor.name not in ("add", "subtract") or not masks.is_float(tensor.layout):
        return False
    terms, dtype = [maker(x) for x in sources(element)], tensor.layout.dtype
    if len(terms) < 2 or all(x.tensor.input and x.tensor.input.source != "earlier" for x in terms):
        return False
    roundings = 4 if dtype.size == 2 else 64
    return bool(-element.values[0] <= roundings * mx.finfo(dtype).eps * abs(terms[0].values[0]))


def ended_schedule(elements: Elements) -> Finding | None:
    """Return the finding, if this is a difference that a counter has taken to 0 or below."""
    tensor = elements.tensor
    if tensor.name not in ("add", "subtract") or len(elements.flat) != 1 or elements.values[0] > 0:
        return None
    given = sources(elements)
    terms = tensor.written([x.values[0] for x in given]) if given else []
    if len(terms) != 2 or not all(terms):
        return None
    # What is taken away must grow with the count: `step - 5` is negative before it, not after.
    taken = 1 if tensor.name == "subtract" else int(terms[1] < 0)
    if (terms[1 - taken] < 0) or (tensor.name == "subtract" and terms[1] < 0):
        return None
    parts = tensor.written(list(given))
    if isinstance(parts[taken], Elements):
        count = max(_counts(parts[taken], is_scaled=False, depth=0), default=None)
        return Finding("schedule", elements, constant=count) if count else None
    return Finding("schedule", elements) if _counts_down(tensor, parts[1 - taken]) else None


def _counts_down(tensor: Tensor, rest: Elements | float) -> bool:
    """Return whether a line takes a constant from the scalar that it gave the last time."""
    if not isinstance(rest, Elements) or tensor.layout.size > 1:
        return False
    return tensor.site.frame is not None and maker(rest).tensor.site.frame == tensor.site.frame


def _counts(elements: Elements, is_scaled: bool, depth: int) -> Iterator[float]:
    """Yield the counters that one element is computed from by element-wise ops alone."""
    elements = maker(elements)
    tensor, value = elements.tensor, elements.values[0]
    is_scalar, is_integer = tensor.layout.size == 1, mx.issubdtype(tensor.layout.dtype, mx.integer)
    is_plain = tensor.is_elementwise or tensor.is_move
    if tensor.name == "arange" or (is_scalar and tensor.input is not None):
        if is_scaled if tensor.name == "arange" else is_integer or (is_scaled and value % 1 == 0):
            yield value
    elif is_scalar and is_integer and tensor.name == "add" and _numbers(tensor) == [1]:
        yield value
    elif is_plain and depth < 12:
        for each in sources(elements):
            if len(each.flat):
                shrinks = tensor.name in _SCALINGS and abs(value) < abs(each.values[0])
                yield from _counts(each, is_scaled or shrinks, depth + 1)


def follow_large(start: Elements) -> Finding | None:
    """Follow a very large value to the constant of a mask that was written, or to data."""

    def step(elements: Elements) -> Finding | list[Elements]:
        tensor, value = elements.tensor, elements.values[0]
        is_constant = tensor.input is not None and tensor.input.source == "data"
        written = [value] if is_constant and tensor.layout.size == 1 else _numbers(tensor)
        for number in written if value < 0 and tensor.name != "divide" else ():
            if math.isclose(abs(number), -value, rel_tol=0.01):
                return Finding("mask", elements, constant=number)
        if not tensor.is_move and tensor.name not in (*ops.PURE_CASTS, "add", "where", "multiply"):
            return []
        given = [x for x in sources(elements) if len(x.flat)]
        return [x for x in given if 0.4 <= x.values[0] / value <= 1.1]

    return _search(start, step) if LARGE <= abs(start.values[0]) < math.inf else None
