"""The provenance of arrays outside any recording, for when one goes into a guarded call.

An array may pass from one guarded function to another, so an entry belongs to its array and ends
with it. Arrays take no attributes, so it is kept here.
"""

from collections.abc import Sequence

import mlx.core as mx

from mlxnan.core.weak import WeakKeys
from mlxnan.graph import trees
from mlxnan.graph.dag import Dag
from mlxnan.graph.nodes import Provenance

# For each array: a copy of it as it was, and what is known of that.
_known: WeakKeys[mx.array, tuple[mx.array, tuple[Provenance, ...]]] = WeakKeys()


def is_in_use() -> bool:
    """Return whether any live array has a provenance. In a healthy program none has."""
    return bool(_known.entries)


def attach(array: mx.array, provenance: tuple[Provenance, ...]) -> None:
    """Remember where the non-finite elements of an array came from."""
    if provenance:
        _known[array] = trees.snapshot(array), provenance


def of(array: mx.array) -> tuple[Provenance, ...]:
    """Return what was attached, unless the program has updated the array in place since."""
    if array not in _known:
        return ()
    as_it_was, provenance = _known[array]
    now, then = Dag([array, as_it_was]).names
    return provenance if now == then else ()


def share(array: mx.array, original: mx.array) -> None:
    """Give an array the provenance of another with the same values."""
    attach(array, of(original))


def copies(arrays: Sequence[mx.array]) -> list[mx.array]:
    """Return copies that keep their provenance, and are safe from a later `x[i] = ...`."""
    made = list(map(trees.snapshot, arrays))
    if _known.entries:
        for copy, array in zip(made, arrays, strict=True):
            share(copy, array)
    return made
