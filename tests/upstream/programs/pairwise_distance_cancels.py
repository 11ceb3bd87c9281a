"""Distances by the expanded square cancel below zero for points that are close together."""

import mlx.core as mx


def distances(a, b):
    lengths = (a * a).sum(-1)[:, None] + (b * b).sum(-1)[None]
    squared = lengths - 2 * a @ b.T  # UPSTREAM
    return mx.sqrt(squared.T)


mx.random.seed(1)
points = 300 + 0.01 * mx.random.normal((12, 3))
print(mx.compile(distances)(points[:6], points[6:]).mean().item())
