"""Healthy: a left-to-right model has log(0) transitions, and its scores are printed each step."""

import mlx.core as mx

moves = mx.log(mx.array([[0.6, 0.4, 0.0], [0.0, 0.7, 0.3], [0.0, 0.0, 1.0]]))
emits = mx.log(mx.array([[0.9, 0.1], [0.2, 0.8], [1.0, 0.0]]))
best = total = mx.log(mx.array([1.0, 0.0, 0.0]))
for symbol in (0, 1, 1, 0):
    paths = best[:, None] + moves
    best = paths.max(axis=0) + emits[:, symbol]
    total = mx.logsumexp(total[:, None] + moves, axis=0) + emits[:, symbol]
    print(best.tolist(), total.tolist(), paths.argmax(axis=0).tolist())
