"""Forward-mode sensitivity of a speed. The value is finite and the tangent is not."""

import mlx.core as mx


def speed(velocity):
    squared = velocity[:, 0] ** 2 + velocity[:, 1] ** 2
    return mx.sqrt(squared)  # ORIGIN


velocity = mx.array([[3.0, 4.0], [0.0, 0.0], [1.0, 0.0]])
(value,), (tangent,) = mx.jvp(speed, [velocity], [mx.ones_like(velocity)])
print(value.tolist())
print(tangent.tolist())
