"""One k-means update, with a centre that attracts no points."""

import mlx.core as mx

mx.random.seed(0)
points = mx.random.normal((20, 2))
centres = mx.array([[-1.0, 0.0], [50.0, 50.0], [1.0, 0.0]])
nearest = mx.square(points[:, None] - centres).sum(axis=-1).argmin(axis=-1)
totals = mx.zeros((3, 2)).at[nearest].add(points)
sizes = mx.zeros((3, 1)).at[nearest].add(1.0)
centres = totals / sizes  # ORIGIN
print(centres.tolist())
