"""A quadratic has no real root."""

import mlx.core as mx

a, b, c = mx.array([1.0, 2.0]), mx.array([5.0, 1.0]), mx.array([1.0, 3.0])
print(mx.sqrt(b * b - 4 * a * c))
