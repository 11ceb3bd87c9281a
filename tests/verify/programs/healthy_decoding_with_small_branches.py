"""Branches that start near 0 vanish in a residual stream, and a cache grows."""

import mlx.core as mx
import mlx.nn as nn

mx.random.seed(0)
layers = [nn.Linear(16, 16) for _ in range(10)]
for layer in layers:
    layer.set_dtype(mx.bfloat16)
x = mx.random.normal((1, 16)).astype(mx.bfloat16)
cache = x
for position in range(1000, 1020):
    h = mx.fast.rope(x[None], 16, traditional=False, base=1e4, scale=1, offset=position)[0]
    for layer in layers:
        h = h + 1e-5 * layer(h)
    cache = mx.concatenate([cache, h])
    x = mx.softmax(h @ cache.T, -1) @ cache
    mx.eval(x, cache)
print(x.argmax().item())
