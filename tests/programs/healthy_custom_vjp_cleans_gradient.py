"""Healthy: a gradient rule removes the Inf and NaN that the square root sends back."""

import mlx.core as mx


@mx.custom_function
def finite_gradient(x):
    return x


@finite_gradient.vjp
def finite_gradient_vjp(x, cotangent, output):
    return mx.where(mx.isfinite(cotangent), cotangent, 0.0)


def length(x):
    return mx.sqrt(finite_gradient((x * x).sum()))


points = mx.array([[3.0, 4.0], [0.0, 0.0]])
print(mx.vmap(mx.grad(length))(points).tolist())
print(mx.grad(lambda points: length(points[0]) + length(points[1]))(points).tolist())
