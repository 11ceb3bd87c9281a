"""The compiled validation keeps the weights of its first call."""

import mlx.core as mx
import mlx.nn as nn
import mlx.optimizers as optim

mx.random.seed(0)
model, optimizer = nn.Linear(4, 1), optim.SGD(0.1)
x = mx.random.normal((32, 4))
y = x.sum(-1, keepdims=True)


@mx.compile
def validate(x, y):
    predicted = model(x)  # ORIGIN compile-only
    return (predicted - y).square().mean()


losses = []
for _ in range(5):
    _, grads = nn.value_and_grad(model, lambda: (model(x) - y).square().mean())()
    optimizer.update(model, grads)
    mx.eval(model.parameters())
    losses.append(validate(x, y).item())
print("right" if losses[-1] < losses[0] else "wrong")
