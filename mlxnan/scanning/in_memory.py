"""`mlxnan.scan`."""

from collections.abc import Iterator, Mapping
from typing import Any

import mlx.core as mx
import numpy as np

from mlxnan.compat import is_random_state
from mlxnan.record.state import paused
from mlxnan.scanning.measuring import measure_array, measure_runs
from mlxnan.scanning.results import ArrayScan, Scan
from mlxnan.scanning.tensors import RUN, runs_of


def scan(tree: Any) -> Scan:
    """Count the NaN and Inf in an array, a tree of arrays or an `nn.Module`.

    The result maps each dotted name to counts, the first bad index and the finite range, and
    prints the arrays that need a look. It evaluates the arrays, and never raises an alarm.
    """
    if not _is_array(tree) and _children(tree) is None:
        raise TypeError(
            "tree must be an array, an nn.Module, or a dict, list or tuple of them, "
            f"but got {type(tree).__name__}"
        )
    found: dict[str, ArrayScan] = {}
    with paused():
        for name, array in _named(tree, ()):
            while name in found:  # {"a.b": x, "a": {"b": y}} must lose neither
                name += "'"
            found[name] = _measure(array)
    return Scan(found)


def _is_array(value: Any) -> bool:
    return isinstance(value, mx.array) or (
        isinstance(value, np.ndarray) and value.dtype.kind in "biufc"
    )


def _children(tree: Any) -> list[tuple[Any, Any]] | None:
    if isinstance(tree, dict):
        return list(dict.items(tree))  # a module may have a layer called `items`
    if isinstance(tree, Mapping):
        return list(tree.items())
    if isinstance(tree, (list, tuple)) or is_random_state(tree):
        return list(enumerate(tree))
    return None


def _named(tree: Any, path: tuple[str, ...]) -> Iterator[tuple[str, Any]]:
    if _is_array(tree):
        yield ".".join(path), tree
    for key, child in _children(tree) or ():
        yield from _named(child, (*path, str(key)))


def _measure(array: Any) -> ArrayScan:
    if isinstance(array, np.ndarray):
        return measure_runs(array.dtype.name, array.shape, runs_of(np.asarray(array), RUN))
    return measure_array(array)
