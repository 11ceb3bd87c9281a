"""A value that is squared at every step."""

import mlx.core as mx

x = mx.array(2.0)
for _ in range(10):
    x = x * x
    print(x.item())
