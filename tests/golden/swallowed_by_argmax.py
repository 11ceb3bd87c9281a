"""A NaN that only an argmax sees."""

import mlx.core as mx

counts = mx.array([0.0, 2.0])
print(mx.argmax(counts / counts).item())
