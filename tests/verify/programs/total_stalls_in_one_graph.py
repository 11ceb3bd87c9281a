"""Rows are added up one by one in bfloat16, and evaluated once."""

import mlx.core as mx

mx.random.seed(0)
rows = mx.random.uniform(0.5, 1, (700, 4)).astype(mx.bfloat16)
total = mx.zeros(4, mx.bfloat16)
for row in rows:
    total = total + row  # ORIGIN
print("right" if (total / 700).min().item() > 0.7 else "wrong")
