"""Probabilities underflow early in a long loop."""

import mlx.core as mx

A = mx.array([[0.9, 0.1], [0.2, 0.8]])
e = mx.array([0.1, 0.2])
a = mx.ones(2) / 2
for _ in range(200):
    a = (a @ A) * e  # UPSTREAM
print(a / a.sum())
