"""A generator, a hash and a checksum all wrap by design."""

import mlx.core as mx

state = mx.arange(1, 9, dtype=mx.uint32)
for _ in range(4):
    state = state * 1664525 + 1013904223
cells = mx.array([[3, 900], [4000, 77]])
buckets = ((cells[:, 0] * 73856093) ^ (cells[:, 1] * 19349663)) % 1024
data = mx.array([250, 3, 200, 9], mx.uint8)
deltas = data - mx.concatenate([mx.zeros(1, mx.uint8), data[:-1]])
print(state.tolist(), buckets.tolist(), mx.cumsum(deltas).tolist())
