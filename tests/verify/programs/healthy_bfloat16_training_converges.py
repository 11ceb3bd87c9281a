"""Near the minimum the updates round away, as they should."""

import mlx.core as mx

mx.random.seed(0)
x = mx.random.normal((64, 8)).astype(mx.bfloat16)
y = x @ mx.random.normal((8,)).astype(mx.bfloat16)
w = mx.zeros(8, mx.bfloat16)
for _ in range(400):
    w = w - 0.1 * mx.grad(lambda w: (x @ w - y).square().mean())(w)
    mx.eval(w)
print(w.tolist())
