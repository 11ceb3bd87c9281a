"""A difference of two scalars is no schedule."""

import mlx.core as mx

a, b = mx.array(3.0), mx.array(5.0)
print(mx.sqrt(a - b / 1.0))
