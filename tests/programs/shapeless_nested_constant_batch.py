"""A shapeless function calls another compiled one. The last, shorter batch is constant."""

from functools import partial

import mlx.core as mx


@partial(mx.compile, shapeless=True)
def rescale(x, low, high):
    return (x - low) / (high - low)  # ORIGIN


@partial(mx.compile, shapeless=True)
def to_unit_range(x):
    return rescale(x, x.min(keepdims=True), x.max(keepdims=True))


data = mx.array([1.0, 4.0, 2.0, 0.0, 3.0, 6.0, 5.0, 5.0])
for start in range(0, len(data), 3):
    print(to_unit_range(data[start : start + 3]).tolist())
