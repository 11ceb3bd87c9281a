"""A squashed action rounds to 1."""

import mlx.core as mx


def logp(u):
    a = mx.tanh(u)  # UPSTREAM
    return mx.log(1 - a**2).sum()


print(mx.vmap(mx.grad(logp))(mx.array([[0.1, 1.0], [12.0, 0.2]])))
