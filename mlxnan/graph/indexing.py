"""The indices of each gather and scatter, and the range that they must lie in.

MLX checks none of them. A call here may hold arrays, or the `Var`s that stand for them.
"""

import math
import numbers
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import mlx.core as mx
import numpy as np

from mlxnan.checks.dtypes import dtype_name
from mlxnan.core import interrupts
from mlxnan.graph.nodes import Call, Node, Var
from mlxnan.graph.trees import Path

Arguments = dict[str, tuple[Path, Any]]  # by name: where each is in the call, and what it is
_SLICING = frozenset({slice, type(...), type(None)})


class Limit(NamedTuple):
    """Each of `indices` must be at least `low`, and below `bound`."""

    path: Path  # to the indices, within (args, kwargs)
    indices: Any  # an array, a number, or nested lists of numbers
    low: int
    bound: int
    source: Any  # the array that is indexed
    axis: int | None  # of the source; None for several axes taken as one
    part: int | None = None  # the one element of `indices` that this is about


def limits(op: str, call: Call) -> list[Limit]:
    """Return the range that each index of a call must lie in. MLX must have accepted the call."""
    if op not in _GATHERS:
        return []
    rule, names = _GATHERS[op]
    return list(rule(by_name(names, call)))


def takes_indices(op: str) -> bool:
    """Return whether an op is a gather or a scatter."""
    return op in _GATHERS


def writes_a_subscript(op: str) -> bool:
    """Return whether an op is `x[index] = ...`, or an update through `x.at[index]`."""
    return op in _SUBSCRIPTS and op != "array.__getitem__"


def has_indices(node: Node) -> bool:
    """Return whether a node is a gather or a scatter, and not just a slice."""
    if node.op in _SUBSCRIPTS:
        index = node.template[0][1]
        return not _SLICING.issuperset(map(type, index if type(index) is tuple else (index,)))
    return node.op in _GATHERS


def by_name(names: str, call: Call) -> Arguments:
    """Return a call's arguments by name, given the names of the leading parameters."""
    args, kwargs = call
    found: Arguments = {name: ((1, name), value) for name, value in kwargs.items()}
    for i, (name, value) in enumerate(zip(names.split(), args, strict=False)):
        found[name] = (0, i), value
    return found


def clamped(op: str, call: Call) -> Call:
    """Return the call with each index moved into its range, so that it is safe on any values."""
    try:
        found = limits(op, call)
    except (IndexError, ValueError) as error:
        interrupts.pass_on(error)
        return call  # an edit has changed a shape, and MLX will refuse the call
    for limit in found:
        if limit.low < limit.bound:
            call = _changed(call, limit.path, limit)
    return call


def _changed(tree: Any, path: Path, limit: Limit) -> Any:
    if not path:
        return _clip(tree, limit)
    copy: Any = dict(tree) if isinstance(tree, dict) else list(tree)
    copy[path[0]] = _changed(tree[path[0]], path[1:], limit)
    return tuple(copy) if isinstance(tree, tuple) else copy


def _clip(indices: Any, limit: Limit) -> Any:
    if not isinstance(indices, mx.array):
        return np.clip(indices, limit.low, limit.bound - 1).tolist()
    fits = np.iinfo(dtype_name(indices.dtype))
    low, high = max(limit.low, fits.min), min(limit.bound - 1, fits.max)
    inside = mx.clip(indices, mx.array(low, indices.dtype), mx.array(high, indices.dtype))
    if limit.part is None:
        return inside
    return mx.where(mx.arange(indices.size) == limit.part, inside, indices)


def is_array(item: Any) -> bool:
    """Return whether an argument is an array, or a `Var` that stands for one."""
    return isinstance(item, (mx.array, Var))


def _is_index(item: Any) -> bool:
    if is_array(item):
        return bool(mx.issubdtype(item.dtype, mx.integer))
    return isinstance(item, numbers.Integral) and not isinstance(item, bool)


def _wrapping(path: Path, indices: Any, source: Any, axis: int | None) -> Iterator[Limit]:
    size = math.prod(source.shape) if axis is None else source.shape[axis]
    axis = axis if axis is None else axis % len(source.shape)
    if _is_index(indices) or (isinstance(indices, list) and _only_numbers(indices)):
        yield Limit(path, indices, -size, size, source, axis)
    elif isinstance(indices, list):
        for i, item in enumerate(indices):
            yield from _wrapping((*path, i), item, source, axis)


def _only_numbers(items: list[Any]) -> bool:
    return bool(items) and all(
        _only_numbers(item) if isinstance(item, list) else type(item) is int for item in items
    )


def _subscript(given: Arguments) -> Iterator[Limit]:
    source, (path, index) = given["a"][1], given["index"]
    if not isinstance(index, tuple):
        if source.shape and not isinstance(index, slice):
            yield from _wrapping(path, index, source, 0)
        return
    axis = 0
    for i, item in enumerate(index):
        if item is Ellipsis:
            axis = len(source.shape) - sum(later is not None for later in index[i + 1 :])
        elif item is not None:
            if not isinstance(item, slice):
                yield from _wrapping((*path, i), item, source, axis)
            axis += 1


def _along(default_axis: int | None) -> Callable[[Arguments], Iterator[Limit]]:
    def rule(given: Arguments) -> Iterator[Limit]:
        axis = given["axis"][1] if "axis" in given else default_axis
        return _wrapping(*given["indices"], given["a"][1], axis)

    return rule


def _labels(given: Arguments) -> Iterator[Limit]:
    return _wrapping(*given["targets"], given["logits"][1], -1)


def _matrices(given: Arguments) -> Iterator[Limit]:
    """These indices are cast to unsigned, so a negative one does not wrap."""
    for name, matrices in (("lhs_indices", "a"), ("rhs_indices", "b")):
        if name in given and _is_index(given[name][1]):
            source = given[matrices][1]
            axis = 0 if len(source.shape) == 3 else None
            yield Limit(*given[name], 0, math.prod(source.shape[:-2]), source, axis)


def _segments(given: Arguments) -> Iterator[Limit]:
    source = given["a"][1]
    yield Limit(*given["segments"], 0, source.shape[-1] + 1, source, len(source.shape) - 1)


def _window(given: Arguments) -> Iterator[Limit]:
    """A slice that starts where an array says must also end inside the source."""
    source = given["a"][1]
    sizes = given["slice_size"][1] if "slice_size" in given else given["update"][1].shape
    sizes = (*source.shape[: max(len(source.shape) - len(sizes), 0)], *sizes)
    axes = given["axes"][1]
    for part, axis in enumerate(axes):
        axis %= len(source.shape)
        bound = max(source.shape[axis] - sizes[axis], 0) + 1
        yield Limit(*given["start_indices"], 0, bound, source, axis, part if axes[1:] else None)


_AT = ("add", "subtract", "multiply", "divide", "maximum", "minimum")
_SUBSCRIPTS = ("array.__getitem__", "array.__setitem__", *(f"array.at.{name}" for name in _AT))
_GATHERS: dict[str, tuple[Callable[[Arguments], Iterator[Limit]], str]] = {
    **dict.fromkeys(_SUBSCRIPTS, (_subscript, "a index")),
    "take": (_along(None), "a indices axis"),
    "take_along_axis": (_along(-1), "a indices axis"),
    "put_along_axis": (_along(None), "a indices values axis"),
    "fast.cross_entropy": (_labels, "logits targets"),
    "gather_mm": (_matrices, "a b lhs_indices rhs_indices"),
    "gather_qmm": (_matrices, "a b scales biases lhs_indices rhs_indices"),
    "gather_qqmm": (_matrices, "a b scales lhs_indices rhs_indices"),
    "segmented_mm": (_segments, "a b segments"),
    "slice": (_window, "a start_indices axes slice_size"),
    "slice_update": (_window, "a update start_indices axes"),
}
