"""Healthy: every overflow is squashed, clipped or inverted before anything is evaluated."""

import mlx.core as mx

x = mx.array([-300.0, -1.0, 0.0, 300.0], dtype=mx.float16)
print((1 / (1 + mx.exp(-x))).tolist())
print(mx.tanh(x * x * x).tolist())
print(mx.clip(x * 1000, -60000, 60000).tolist())
print(mx.arctan(1 / x).tolist())
print(mx.isinf(x * x).sum().item())
