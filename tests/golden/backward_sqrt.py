"""The gradient of a square root at 0."""

import mlx.core as mx

print(mx.grad(lambda x: mx.sqrt(x * x).sum())(mx.array([0.0, 2.0])))
