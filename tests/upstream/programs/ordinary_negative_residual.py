"""The log of a residual that is simply negative."""

import mlx.core as mx

mx.random.seed(0)
x, w = mx.random.normal((8, 4)), mx.random.normal((4,))
residual = x @ w - 0.5
print(mx.log(residual).sum().item())
