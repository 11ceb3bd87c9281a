"""Healthy: +inf means no road, and some towns stay out of reach."""

import math

import mlx.core as mx

roads = [(0, 1, 3.0), (1, 2, 1.0), (2, 0, 4.0), (3, 0, 2.0)]
distance = mx.where(mx.eye(4) > 0, 0.0, math.inf)
for start, end, length in roads:
    distance[start, end] = length
for via in range(4):
    distance = mx.minimum(distance, distance[:, via, None] + distance[None, via])
    mx.eval(distance)
print(distance.tolist())
print((distance / 60).max(axis=1).tolist(), mx.exp(-distance).sum().item())
