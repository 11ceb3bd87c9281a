"""The distance of a point to itself is 0, and has no slope."""

import mlx.core as mx

x = mx.array([[0.1, 0.2], [0.3, 0.7]])
print(mx.grad(lambda x: mx.sqrt(((x[:, None] - x[None]) ** 2).sum(-1)).sum())(x))
