"""Shrinks the operands of an op that fails inside, since some fail only past a certain length."""

from dataclasses import replace

import mlx.core as mx

from mlxnan.containment import suppressed
from mlxnan.diagnose import masks, opinions, progress
from mlxnan.diagnose.operands import Element
from mlxnan.diagnose.search import shortest_prefix
from mlxnan.graph import trees

Axes = list[tuple[int, int]]  # which operand, and which of its axes


def shrink(element: Element) -> Element:
    """Cut each axis from its end and then from its start, for as long as the op still fails."""
    for axes in _groups(element):
        progress.replaying()
        for from_start in (False, True):
            element = _shortest(element, axes, from_start)
    return element


def _arrays(element: Element) -> list[mx.array]:
    return trees.arrays(element.call) + ([] if element.arriving is None else [element.arriving])


def _groups(element: Element) -> list[Axes]:
    """Axes of one length may have to shrink together, as in a product. Then each tries alone."""
    arrays = _arrays(element)
    axes = [(i, axis) for i, array in enumerate(arrays) for axis in range(-array.ndim, 0)]
    lengths = {axis: arrays[axis[0]].shape[axis[1]] for axis in axes}
    by_length = [[a for a in axes if lengths[a] == n] for n in sorted(set(lengths.values()))]
    by_place = [
        [a for a in axes if a[1] == place and lengths[a] > 1] for place in {a[1] for a in axes}
    ]
    inner = [[(0, -1), (1, -2)]] if (1, -2) in lengths else []
    return [group for group in [*by_length, *by_place, *inner, *([a] for a in axes)] if group]


def _shortest(element: Element, axes: Axes, from_start: bool) -> Element:
    arrays = _arrays(element)
    length = max(arrays[i].shape[axis] for i, axis in axes)
    found = {length: element}

    def fails(n: int) -> bool:
        cut = list(arrays)
        for i, axis in axes:
            cut[i] = cut[i][
                (..., slice(-n, None) if from_start else slice(n), *[slice(None)] * (-axis - 1))
            ]
        if (smaller := _still_failing(element, cut)) is not None:
            found[n] = smaller
        return smaller is not None

    return found[shortest_prefix(length, fails)] if length > 1 else element


def _still_failing(element: Element, arrays: list[mx.array]) -> Element | None:
    call = trees.fill(element.node.template, arrays)
    smaller = replace(element, call=call, arriving=None if element.arriving is None else arrays[-1])
    with suppressed(ValueError, RuntimeError):  # the shapes no longer go together
        array = opinions.run(smaller, call)
        if (bad := masks.bad(array)).any():
            smaller = replace(smaller, array=array, index=masks.first(bad, 1)[1], output=None)
            return smaller if opinions.is_inside(smaller) else None
    return None
