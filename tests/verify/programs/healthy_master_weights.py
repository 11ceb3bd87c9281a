"""Tiny updates go into float32 weights, and the forward pass is bfloat16."""

import mlx.core as mx

mx.random.seed(0)
x, w = mx.random.normal((16, 8)).astype(mx.bfloat16), mx.ones(8)


def loss_of(w):
    return mx.vmap(lambda row: (row * w.astype(mx.bfloat16)).sum())(x).square().mean()


for _ in range(30):
    w = w - 1e-5 * mx.grad(loss_of)(w)
    mx.eval(w)
print(w.tolist())
