"""A row that a written mask hides completely."""

import mlx.core as mx

mask = mx.array([[True, False], [False, False]])
scores = mx.where(mask, mx.ones((2, 2)), -mx.inf)
print(mx.softmax(scores, axis=-1))
