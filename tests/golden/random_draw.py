"""A draw that is negative for some keys."""

import mlx.core as mx

noise = mx.random.uniform(-1, 1, (4,), key=mx.random.key(1))
print(mx.sqrt(noise).sum().item())
