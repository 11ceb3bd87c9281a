"""Imitates rounding, to learn how much of a difference it explains."""

from collections.abc import Iterator
from functools import partial

import mlx.core as mx

from mlxnan.checks import masks
from mlxnan.checks.dtypes import NARROW
from mlxnan.graph import trees
from mlxnan.graph.nodes import Call, Node
from mlxnan.verify.runs import with_wide_floats

ROUNDINGS = 4  # a difference is ordinary up to so many times what one rounding does


def coarsest(node: Node) -> mx.Dtype:
    """Return the float that limits an op's precision. Its output may be in a wider one."""
    dtypes = [var.dtype for var in node.inputs + node.outputs]
    return max([mx.float32, *dtypes], key=step_of)


def gap_and_scale(array: mx.array, reference: mx.array) -> mx.array:
    """Return the largest difference and the largest reference value, where both are finite."""
    wide = reference.dtype if reference.dtype in (mx.complex64, mx.float64) else mx.float32
    array, reference = array.astype(wide), reference.astype(wide)
    gap = mx.abs(array - reference)
    is_finite = gap < mx.inf
    return mx.stack([mx.where(is_finite, x, 0).max() for x in (gap, mx.abs(reference))])


def jittered(array: mx.array, dtype: mx.Dtype, seed: int = 0) -> mx.array:
    """Return an array with each value moved up or down by a step of `dtype`."""
    signs = mx.where(mx.random.bernoulli(0.5, array.shape, key=mx.random.key(seed)), 1.0, -1.0)
    return array * (1 + signs * step_of(dtype)).astype(array.dtype)


def step_of(dtype: mx.Dtype) -> float:
    """Return the distance from 1 to the next number of a dtype."""
    return float(mx.finfo(dtype if dtype in NARROW else mx.float32).eps)


def rounded_calls(call: Call, dtype: mx.Dtype) -> Iterator[Call]:
    """Yield a call in float32 with its floats moved by a step: all upwards, and at random."""
    step, seeds = step_of(dtype), iter(range(1 << 30))

    def moved(leaf: object, is_random: bool) -> object:
        if type(leaf) is float:
            return leaf * (1 - step if is_random else 1 + step)
        if not isinstance(leaf, mx.array) or not masks.is_float(leaf):
            return leaf
        return jittered(leaf, dtype, next(seeds)) if is_random else leaf + step * mx.abs(leaf)

    for is_random in False, True:
        yield trees.map_leaves(partial(moved, is_random=is_random), with_wide_floats(call))
