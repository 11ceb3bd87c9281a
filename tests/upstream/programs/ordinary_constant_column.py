"""A constant column has no spread, in exact arithmetic too."""

import mlx.core as mx

x = mx.array([[1.0, 0.5], [2.0, 0.5], [4.0, 0.5]])
centred = x - x.mean(0)
print((centred / mx.sqrt(mx.square(centred).mean(0))).tolist())
