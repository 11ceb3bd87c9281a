"""Sums over many evaluations cancel, and their exact values are gone."""

import mlx.core as mx

mx.random.seed(0)
s, q = mx.zeros(64), mx.zeros(64)
for _ in range(50):
    x = 4000 + 0.1 * mx.random.normal((64,))
    s, q = s + x, q + x * x
    mx.eval(s, q)
var = q / 50 - (s / 50) ** 2  # UPSTREAM
print(mx.sqrt(var))
