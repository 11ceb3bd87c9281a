"""Forty harmless NaNs and Infs come before the one that matters, and more come after."""

import mlx.core as mx

mx.random.seed(0)
x = mx.random.normal((16,))
for _ in range(20):
    x = x + 0.01 * mx.where(x > 0, mx.log(x), 0.0)
    x = x + 0.01 / (1 + mx.exp(200 * x))
compressed = mx.log1p(x)  # ORIGIN
bonus = mx.nan_to_num(mx.sqrt(x))
print((compressed + bonus).sum().item())
