"""Small float16 differences square to 0, where the root has no finite slope."""

import mlx.core as mx


def loss(w):
    squares = mx.square(w - 0.0)  # UPSTREAM
    return mx.sqrt(squares.sum(-1)).sum()


print(mx.grad(loss)(mx.array([[0.5, 0.25], [1e-4, -1e-4]], mx.float16)).tolist())
