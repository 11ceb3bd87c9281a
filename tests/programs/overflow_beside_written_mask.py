"""An overflow to -inf lands in an array that already holds a written -inf."""

import mlx.core as mx

scores = mx.array([1.0, 2.0, 3.0, 4.0], dtype=mx.float16)
scores[0] = -mx.inf
for _ in range(5):
    scores = scores - 0.5
    mx.eval(scores)
repeats = mx.array([0.0, 1.0, 300.0, 2.0], dtype=mx.float16)
penalty = mx.square(repeats)  # ORIGIN
scores = scores - penalty
for _ in range(20):
    scores = scores - 0.5
    mx.eval(scores)
allowed = scores[1:]
print((allowed - allowed.mean()).tolist())
