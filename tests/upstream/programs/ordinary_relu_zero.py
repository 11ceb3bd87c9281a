"""The log of a rectified value, and nothing was rounded."""

import mlx.core as mx

x = mx.array([[1.0, -2.0], [0.5, 3.0]])
rate = x * (x > 0)
print((rate * mx.log(rate)).sum().item())
