"""A fused kernel that loses the sign of a constant zero."""

import mlx.core as mx


@mx.compile
def decay(x):
    return mx.exp(x / -0.0)


print(decay(mx.array([1.0, 2.0])))
