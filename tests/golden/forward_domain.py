"""A log of a negative number, in one row of a batch."""

import mlx.core as mx

x = mx.array([[1.0, 2.0], [3.0, -4.0], [5.0, 6.0]])
print(mx.log(x).sum().item())
